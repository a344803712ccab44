"""A dispatch and its combine, as one picture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardbook.analysis.journeys import Path, Place, paths
from shardbook.model.exchange import Exchange
from shardbook.model.units import format_axes, plural
from shardbook.views.drawings.journey import JourneyDrawing
from shardbook.views.drawings.row_buffers import row_text, values_text
from shardbook.views.drawings.traffic import Traffic
from shardbook.views.render.document import Drawing, Lazily, Paragraph, Part, Table

_MOST_DEVICES = 16
_MOST_PATHS = 300
_PAGE = 16


def journey_name(dispatch: Exchange, combine: Exchange) -> str:
    return " → ".join(each.name or each.source.label for each in (dispatch, combine))


@dataclass(frozen=True)
class JourneyView:
    dispatch: Exchange
    combine: Exchange
    sender: int | None = None
    expert: int | None = None
    step: int = 0
    """Counts from 1: senders, or once a device is picked, its paths."""
    row: int | None = None
    """Of the sender's operand."""

    @cached_property
    def _all(self) -> list[Path]:
        return paths(self.dispatch, self.combine)

    @cached_property
    def _picked(self) -> list[Path]:
        if self.sender is None and self.expert is None:
            return []
        return [
            path
            for path in self._all
            if self.sender in (None, path.start and path.start.device)
            and self.expert in (None, path.middle.device)
        ]

    @cached_property
    def steps(self) -> list[list[Path]]:
        if self.sender is not None or self.expert is not None:
            return [[path] for path in self._picked]
        by_sender: dict[int, list[Path]] = {}
        for path in self._all:
            by_sender.setdefault(path.start.device if path.start else -1, []).append(path)
        return list(by_sender.values())

    @cached_property
    def _lit(self) -> list[Path]:
        if self.step:
            return self.steps[self.step - 1]
        if self.row is None or self.sender is None:
            return self._picked
        offsets = ((x, self.row - x.start.row) for x in self._picked if x.start)
        return [path.part(offset, 1) for path, offset in offsets if 0 <= offset < path.size]

    def _cells(self, path: Path) -> list[str]:
        def stop(place: Place | None, values_of: Callable[[int], np.ndarray | None]) -> str:
            if not place:
                return ""
            values = values_of(place.device)
            if path.size == 1:
                return row_text(values, *place)
            rows = f"device {place.device}, rows {place.row}:{place.row + path.size}"
            return f"{rows} {values_text(values, place.row, path.size)}".strip()

        overflows = not 0 <= path.middle.row < self.dispatch.output_rows
        fate = "overflows" if overflows else "to another device" if path.end else "never sent back"
        return [
            stop(path.start, self.dispatch.sent_by) or "never written",
            stop(path.middle, lambda _: None),
            stop(path.end, self.combine.received_by),
            fate if path.is_lost else "",
        ]

    def _table(self, listed: list[Path], shown: int) -> Table:
        header = ["from (first value)", "at the expert", "back at (first value)", "lost"]
        rest = f"and {plural(len(listed[shown:]), 'more slice')}"
        return Table(header, Lazily(self._cells, listed), shown=shown, rest=rest, is_sparse=True)

    def _heading(self) -> list[Part]:
        dispatch = self.dispatch
        loads, sent = dispatch.traffic.sum(axis=0), int(dispatch.traffic.sum())
        lost = sum(path.size for path in self._all if path.is_lost)
        unsent = dispatch.operand_rows * len(dispatch.devices) - sent
        when = "" if dispatch.iteration is None else f", iteration {dispatch.iteration}"
        text = f"{plural(sent, 'row')} out over {format_axes(dispatch.axes)}"
        text += "." if lost else ", and all come back."
        text += (
            f" The senders hold {plural(unsent, 'more row')} that they do not send."
            if unsent > 0
            else ""
        )
        text += (
            f" The busiest expert gets {loads.max():,}, and has room for {dispatch.output_rows:,}."
        )
        lead = f"{journey_name(dispatch, self.combine)}, {dispatch.stage}{when}:"
        never = f"{plural(lost, 'row')} never come{'s' if lost == 1 else ''} back."
        return [
            Paragraph(text, lead=lead),
            *(
                [Paragraph("Red marks where, and × is where a row is left.", "warning", never)]
                if lost
                else []
            ),
        ]

    def _drawing(self, drawn: list[Path], among: int | None = None) -> list[Part]:
        """``among`` counts the slices that were picked, if the others are left out."""

        def tip(path: Path) -> str:
            return " → ".join(filter(None, self._cells(path)))

        made = JourneyDrawing(self.dispatch, self.combine, drawn, tip)
        lit = [path for path in self._lit if among is None or path in drawn]
        drawing = Drawing(
            lambda: made.scene(lit, of_all=among is None, moves=bool(self.step)),
            lambda: "\n".join(f"    {line}" for line in self._table(drawn, _PAGE).lines()),
        )
        dashed = "unused" if among is None else "not on these paths"
        legend = [
            f"Colour follows the sender. Dashed rows are {dashed}; +24 is 24 of them.",
            "" if made.is_by_row else "Numbers count rows.",
            "A row is followed by its place in the expert's buffer.",
            f"These are {len(drawn)} of {among} slices." if among and among > len(drawn) else "",
        ]
        return [drawing, Paragraph(" ".join(filter(None, legend)), "muted")]

    def document(self) -> list[Part]:
        parts, dispatch = self._heading(), self.dispatch
        if self.row is not None and self.sender is not None and not self._lit:
            parts.append(
                Paragraph(
                    "is not sent.",
                    lead=row_text(dispatch.sent_by(self.sender), self.sender, self.row),
                )
            )
        if len(dispatch.devices) <= _MOST_DEVICES and len(self._all) <= _MOST_PATHS:
            parts += self._drawing(self._all)
        elif self._lit:
            whole = self._picked if self._picked and (self.step or self.row is None) else self._lit
            first = (self.step - 1) // _PAGE * _PAGE if self.step and self._picked else 0
            parts += self._drawing(whole[first : first + _PAGE], len(whole))
        else:
            lost = {(x.start.device, x.middle.device) for x in self._all if x.start and x.is_lost}
            matrix = Traffic(
                dispatch.traffic,
                dispatch.devices,
                "rows",
                faulty=lost,
                capacity=dispatch.output_rows,
            )
            parts += [
                matrix.drawing(),
                Paragraph("Pick a sender or an expert to follow its rows.", "muted"),
            ]
        listed = self._lit or [path for path in self._all if path.is_lost]
        return [*parts, *([self._table(listed, _PAGE)] if listed else [])]
