"""The compiler's own account of its temporaries: where each one is, and when it is live."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from shardbook.hlo.parse import Shape, shapes_in

_ALLOCATION = re.compile(r"^allocation \d+: (.*)\n((?: value: .*\n)*)", re.MULTILINE)
_VALUE = re.compile(
    r"<\d+ ([\w.\-]+)(?:\{([\d,]*)\})?( \(phi\))? @\d+> \(size=(\d+),offset=(\d+)\): (\w+\[.*)"
)
_RANGE = re.compile(r"^    ([\w.\-]+)\{([\d,]*)\}:(\d+)-(\d+)$", re.MULTILINE)
_TIME = re.compile(r"^    \d+:([\w.\-]+)$", re.MULTILINE)
# A TPU's other spaces are its host's memory and those on the chip. A GPU's first is for NCCL.
_ELSEWHERE = {"tpu": re.compile(r"color [1-9]"), "gpu": re.compile(r"color 5")}


class Made(NamedTuple):
    """An instruction's result, or one element of it."""

    instruction: str
    element: str = ""


@dataclass
class Span:
    """One array's stay in one place. A loop's state is one, through all its iterations."""

    made: Made
    shape: Shape
    nbytes: int
    start: int
    end: int
    first: Made
    """What gave it its first value."""


class Assignment(NamedTuple):
    order: list[str]
    """The instructions by time, with each loop's body once."""
    ends: dict[Made, int]
    spans: list[Span]


def read_assignment(text: str, platform: str) -> Assignment:
    """``text`` has XLA's buffer assignment and its live ranges."""
    ranges = {Made(name, i): (int(a), int(b)) for name, i, a, b in _RANGE.findall(text)}
    spans: list[Span] = []
    for kind, values in _ALLOCATION.findall(text):
        is_elsewhere = platform in _ELSEWHERE and _ELSEWHERE[platform].search(kind)
        if "preallocated-temp" not in kind or is_elsewhere:
            continue
        places: dict[tuple[str, str], list[tuple[Span, bool]]] = defaultdict(list)
        for name, index, phi, size, offset, shape in _VALUE.findall(values):
            if (made := Made(name, index)) in ranges and (shapes := shapes_in(shape)):
                span = Span(made, shapes[0], int(size), *ranges[made], made)
                places[offset, size].append((span, bool(phi)))
        for tenants in places.values():
            spans += _in_turn(sorted(tenants, key=lambda tenant: tenant[0].start))
    return Assignment(_TIME.findall(text), {made: end for made, (_, end) in ranges.items()}, spans)


def _in_turn(tenants: list[tuple[Span, bool]]) -> list[Span]:
    """The values of one place, as spans that do not overlap. A phi only passes a value on."""
    spans: list[Span] = []
    passed_on_to = -1
    for span, is_phi in tenants:
        last = spans[-1] if spans else None
        if last and is_phi:
            last.end = passed_on_to = max(last.end, span.end)
        elif last and span.start <= passed_on_to and span.shape == last.shape:
            last.made, last.end = span.made, max(last.end, span.end)
        else:
            if last and last.end >= span.start:
                span.end, last.end = max(span.end, last.end), span.start - 1
            spans.append(span)
            passed_on_to = -1
    return [span for span in spans if span.start <= span.end]


def _aliases(text: str) -> list[tuple[str, str]]:
    header = text.partition("\n")[0].partition("input_output_alias=")[2]
    return re.findall(r"\{(\d*)\}: \((\d+), ", header)


def aliased_outputs(text: str) -> set[int]:
    """The results that reuse a donated argument, from a module's first line."""
    return {int(index or 0) for index, _ in _aliases(text)}


def aliased_parameters(text: str) -> set[int]:
    """The donated arguments that they reuse."""
    return {int(number) for _, number in _aliases(text)}
