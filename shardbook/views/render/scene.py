"""A picture's geometry, computed once. SVG and matplotlib both draw it."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Paul Tol's "light" scheme, made for colour-blind readers and dark labels, with lavender in
# place of its grey, which would read as padding. Nine, so that no power of two gives stripes.
PALETTE = (
    "#77AADD", "#EE8866", "#EEDD88", "#44BB99", "#FFAABB",
    "#99DDFF", "#BBCC33", "#C3B1E8", "#AAAA00",
)  # fmt: skip
INK = "currentColor"
"""Follows the notebook's theme."""
ON_COLOUR = "#111111"
FAULT = "#E8262F"
ACCENT = "#3B82D6"
GREY = "#999999"
MUTED = 0.7
FONT = "DejaVu Sans Mono"
_ADVANCE = 0.605


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def text_width(text: str, size: float) -> float:
    """Exact, because pictures use a monospaced font. That is how labels never overlap."""
    return columns(text) * size * _ADVANCE


def every_nth(needed: float, pitch: float) -> int:
    """The power of two by which to thin labels that are ``needed`` long and ``pitch`` apart."""
    return 2 ** max(math.ceil(math.log2(needed / pitch) - 1e-9), 0)


def shortened(text: str, most: int) -> str:
    return (
        text if len(text) <= most else text[: most // 2] + "…" + text[len(text) - (most - 1) // 2 :]
    )


class Box(NamedTuple):
    x: float
    y: float
    w: float
    h: float


class Rects(NamedTuple):
    boxes: Sequence[Box]
    fill: str | None = None
    opacity: float = 1.0
    stroke: str | None = None
    width: float = 1.0
    dashed: bool = False


class Band(NamedTuple):
    """A ribbon that curves from the top edge of ``start`` down to that of ``end``."""

    start: Box
    end: Box
    fill: str | None
    opacity: float = 0.55
    stroke: str | None = None
    width: float = 1.5
    dashed: bool = False

    def outline(self) -> list[tuple[float, float]]:
        """A start, a cubic curve, a line, and a cubic curve back."""
        (x0, y0, w0, _), (x1, y1, w1, _) = self.start, self.end
        mid = (y0 + y1) / 2
        down = [(x0, y0), (x0, mid), (x1, mid), (x1, y1)]
        return [*down, (x1 + w1, y1), (x1 + w1, mid), (x0 + w0, mid), (x0 + w0, y0)]


class Label(NamedTuple):
    """``y`` is the middle of the line."""

    x: float
    y: float
    text: str
    size: float = 11
    anchor: str = "start"
    fill: str = INK
    opacity: float = 1.0
    bold: bool = False

    @property
    def box(self) -> Box:
        width = text_width(self.text, self.size)
        left = self.x - width * {"start": 0, "middle": 0.5, "end": 1}[self.anchor]
        return Box(left, self.y - self.size / 2, width, self.size)


Item = Rects | Band | Label


class Hotspot(NamedTuple):
    """While the pointer is over ``area``, it and the ``marks`` are outlined."""

    area: Box | Band | list[Box | Band]
    tip: str
    marks: Sequence[Box] = ()
    pick: str = ""
    """What a click on it chooses."""


class Mover(NamedTuple):
    """Rows that slide along a ribbon, in a live picture."""

    band: Band
    start: float
    seconds: float


@dataclass
class Scene:
    width: float = 0
    height: float = 0
    items: list[Item] = field(default_factory=list)
    hotspots: list[Hotspot] = field(default_factory=list)
    parts: list[tuple[float, float, Scene]] = field(default_factory=list)
    movers: list[Mover] = field(default_factory=list)
    fine_hotspots: Callable[[], Iterable[Hotspot]] = tuple
    """Too many for a file, so only a live picture has them."""

    def cover(self, x: float, y: float) -> None:
        self.width, self.height = max(self.width, x), max(self.height, y)

    def place(self, part: Scene, x: float, y: float) -> None:
        self.parts.append((x, y, part))
        self.cover(x + part.width, y + part.height)

    def write(self, label: Label) -> None:
        """Adds a label, and grows to hold it."""
        self.items.append(label)
        box = label.box
        self.cover(box.x + box.w + 2, box.y + box.h + 3)

    def flattened(self, x: float = 0, y: float = 0) -> Iterator[tuple[float, float, Item]]:
        yield from ((x, y, item) for item in self.items)
        for dx, dy, part in self.parts:
            yield from part.flattened(x + dx, y + dy)
