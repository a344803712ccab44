"""What a search found: the best layout, then all that were compiled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardbook.model.record import Record
from shardbook.model.search import Outcome, seconds_of
from shardbook.model.units import format_bytes, format_seconds, plural
from shardbook.views.drawings.trade_off import Point, trade_off
from shardbook.views.pages.estimate import expected_time
from shardbook.views.pages.findings import finding_boxes
from shardbook.views.render.document import Document, Drawing, Paragraph, Part, Table

YOURS = "yours"
_FITS = {True: "yes", None: "in doubt", False: "no"}
_ABOUT_THE_SAME = 0.02


class Entry(NamedTuple):
    label: str
    words: str
    record: Record

    @property
    def fits(self) -> bool | None:
        return self.record.memory.fits if self.record.memory else None

    @property
    def memory(self) -> int | None:
        return self.record.memory.total if self.record.memory else None

    @property
    def time(self) -> str:
        estimate, seconds = self.record.estimate, seconds_of(self.record)
        if not (estimate and math.isfinite(seconds) and (seconds or estimate.complete)):
            return "unknown"
        return ("" if estimate.complete else "at least ") + format_seconds(seconds)


def entries(outcome: Outcome) -> list[Entry]:
    found = [Entry(str(n), x.proposal.words, x.record) for n, x in enumerate(outcome.candidates, 1)]
    return [*found, *([Entry(YOURS, "your own layout", outcome.yours)] if outcome.yours else [])]


def _beside_yours(best: Entry, yours: Entry) -> str:
    if yours.fits is False:
        return f"Yours needs {format_bytes(yours.memory)}, and does not fit."
    is_known = all(x.record.estimate and x.record.estimate.complete for x in (best, yours))
    if not (is_known and seconds_of(best.record)):
        return ""
    ratio = seconds_of(yours.record) / seconds_of(best.record)
    if abs(ratio - 1) <= _ABOUT_THE_SAME:
        return "Yours takes about as long."
    return f"Yours takes {ratio:.3g} times as long" + ("." if yours.fits else ", and may not fit.")


def _answer(outcome: Outcome, best: Entry, yours: Entry | None) -> Iterator[Part]:
    target, estimate = outcome.target, best.record.estimate
    held = f"{format_bytes(best.memory)} of each device's {format_bytes(target.capacity)}"
    time = estimate and expected_time(estimate) or "an unknown time"
    if best.fits is False:
        lead, text = (
            f"No layout fits {target}.",
            f"The nearest is {best.words}, which needs {held}.",
        )
    else:
        lead, text = f"Best for {target}:", f"{best.words}. It takes {time}. It holds {held}."
        text += "" if best.fits else " Whether that fits is in doubt."
        text += f" {_beside_yours(best, yours)}" if yours else ""
    yield Paragraph(text.rstrip(), lead=lead)
    if not best.fits:
        yield from finding_boxes(x for x in best.record.findings if x.code == "does-not-fit")
    if best.fits is False and best.memory:
        chips = math.ceil(best.memory / target.capacity) * target.chips
        yield Paragraph(f"If all of it could be split further, {chips:,} chips would hold it.")
    if estimate and estimate.unknown:
        unknown = f"{estimate.unknown[0]}{', and more' if estimate.unknown[1:] else ''}"
        yield Paragraph(f"{unknown}. The ranking leaves that out.", "note", "Unknown:")


def _chart(outcome: Outcome, listed: list[Entry]) -> Iterator[Part]:
    points = [
        Point(
            x.label,
            x.memory,
            seconds,
            x.fits,
            f"{x.label}: {x.words}\n{x.time}",
            str(number),
            x.label == YOURS,
        )
        for number, x in enumerate(listed)
        if x.memory is not None and math.isfinite(seconds := seconds_of(x.record))
    ]
    target = outcome.target
    if points:
        yield Drawing(lambda: trade_off(points, target.capacity, target.hardware.name), str)


def _table(listed: list[Entry]) -> Table:
    rows = [
        [
            x.label,
            x.words,
            " ".join(f"{axis}={size}" for axis, size in x.record.mesh.shape.items()),
            x.time,
            format_bytes(x.memory),
            _FITS[x.fits],
        ]
        for x in listed
    ]
    tones = {(n, 5): "error" for n, x in enumerate(listed) if x.fits is False}
    tones |= {(0, 3): "best"} if listed[0].fits else {}
    return Table(["rank", "layout", "mesh", "step", "memory", "fits"], rows, code=[2], tones=tones)


def search_document(outcome: Outcome, cell: str = "") -> Document:
    """``cell`` is the best layout as a cell, if a cell was searched."""
    remarks = [Paragraph(remark, "note") for remark in outcome.remarks]
    if not outcome.candidates:
        return [
            Paragraph("No layout was compiled.", lead=f"Nothing found for {outcome.target}."),
            *remarks,
        ]
    listed = entries(outcome)
    how = (
        f"{plural(outcome.ranked, 'layout')} got a rough price. Those listed were compiled by "
        f"{listed[0].record.compiler}, and priced for {outcome.target}. Nothing was timed."
    )
    return [
        *_answer(outcome, listed[0], listed[-1] if outcome.yours else None),
        *remarks,
        *([Paragraph(cell, "code")] if cell else []),
        *_chart(outcome, listed),
        _table(listed),
        Paragraph(how, "muted"),
    ]
