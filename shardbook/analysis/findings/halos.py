"""A neighbour's edge that is not put where it lies in the whole array."""

from __future__ import annotations

from collections.abc import Iterator

from shardbook.analysis.findings.draft import Draft, counting_mapped, with_code
from shardbook.model.notation import axes_as_python
from shardbook.model.observations import StrayHalo
from shardbook.model.record import Record
from shardbook.model.units import format_axes


def _in_words(seen: StrayHalo) -> tuple[str, str]:
    """What is wrong, and what to do."""
    along, (neighbour, other) = format_axes(seen.axes), ("before", "after")
    edge, step = "last", "+"
    if not seen.is_ahead:
        neighbour, other, edge, step = other, neighbour, "first", "-"
    if seen.fault == "axis":
        return (
            f"It goes along {format_axes(seen.over)}, but {along} splits that dimension.",
            f"Send it over {axes_as_python(seen.axes)}, with a perm for that axis's size.",
        )
    place = (
        f"On {seen.joined.where} it is put {neighbour} the block's own elements, where the {edge} "
        f"ones of the device {neighbour} it along {along} belong."
    )
    own = "last" if seen.is_last else "first"
    return {
        "direction": (
            f"{place} But it comes from the device {other}. A perm has pairs of (source, target).",
            f"Send it the other way: from each i to i {step} 1.",
        ),
        "edge": (f"{place} But it has that device's {own} ones.", f"Send the {edge} elements."),
        "side": (
            f"{place} But it has the {own} ones of the device {other}.",
            f"On {seen.joined.where}, put each edge on the other side of the block.",
        ),
    }[seen.fault]


def stray_halos(record: Record) -> Iterator[Draft]:
    for seen in record.observed(StrayHalo):
        cause, advice = _in_words(seen)
        lines = (with_code(f"Write {where} so:", code) for where, code in seen.rewritten)
        yield Draft(
            seen.name,
            seen.source.line,
            f"The edge that ppermute sends on {seen.source.where} does not reach its place.",
            counting_mapped(f"It is cut along dimension {seen.dim}. {cause}", seen.source),
            "\n".join([advice, *lines]),
            evidence=[f"Nor does that on {x.where}." for x in seen.others if x != seen.source],
        )
