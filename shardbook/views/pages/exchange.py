"""The diagram of one ragged all-to-all."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardbook.analysis.ragged import Fault, FaultKind, faults
from shardbook.model.exchange import Exchange, Transfer
from shardbook.model.flow import Buffer, Flow, Ribbon
from shardbook.model.units import format_axes, format_bytes, plural
from shardbook.views.drawings.offset_tables import offset_tables
from shardbook.views.drawings.ribbons import flow_scene
from shardbook.views.drawings.row_buffers import (
    Span,
    are_few,
    clipped,
    row_buffer,
    row_text,
    values_text,
)
from shardbook.views.drawings.traffic import Traffic
from shardbook.views.render.document import Drawing, Paragraph, Part, Row, Table
from shardbook.views.render.scene import Scene

_MATRIX_LEADS_FROM_DEVICES = 16
_MATRIX_LEADS_FROM_ROWS = 2000
_MOST_RIBBONS = 300
_MOST_LISTED = 64
_ARRAYS_TOP = 184
_WIDEST = 1000
_PAGE = 16


@dataclass(frozen=True)
class ExchangeView:
    exchange: Exchange
    sender: int | None = None
    receiver: int | None = None
    step: int = 0
    """Shows the transfers up to this one, counting from 1; all of them if 0."""
    row: int | None = None
    """Of the sender's operand."""

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [
            t
            for t in self.exchange.transfers
            if self.sender in (None, t.src) and self.receiver in (None, t.dst)
        ]

    @cached_property
    def _faults(self) -> tuple[Fault, ...]:
        return faults(self.exchange)

    @cached_property
    def _faulty(self) -> set[Transfer]:
        return {transfer for fault in self._faults for transfer in fault.transfers}

    @property
    def _is_filtered(self) -> bool:
        return self.sender is not None or self.receiver is not None

    @cached_property
    def _page(self) -> slice:
        """A filter can leave more transfers than fit. These are the ones around the step."""
        if not self._is_filtered:
            return slice(0, _MOST_RIBBONS)
        first = max(self.step - 1, 0) // _PAGE * _PAGE
        return slice(first, first + _PAGE)

    @cached_property
    def _is_drawn_singly(self) -> bool:
        return are_few((t.src, t.dst, t.size) for t in self.transfers[self._page])

    def _heading(self) -> Paragraph:
        exchange = self.exchange
        padded = exchange.bytes_if_padded
        saved = padded - exchange.bytes_moved
        return Paragraph(
            f"{exchange.label}: {plural(int(exchange.traffic.sum()), 'row')}, "
            f"{format_bytes(exchange.bytes_moved)}. The busiest receiver has "
            f"{exchange.imbalance:.2f}× the mean. Padding every slice to the largest would move "
            f"{format_bytes(padded)}, so this saves {format_bytes(saved)} "
            f"({saved / max(padded, 1):.0%}).",
            lead=f"ragged all-to-all over {format_axes(exchange.axes)},",
        )

    def _legend(self) -> Paragraph:
        text = "Colour follows the sender. Dashed rows are not sent, or not written"
        text += ", by these transfers." if self._is_filtered else "."
        text += "" if self._is_drawn_singly else " Numbers count rows."
        if self._faulty:
            text += " Red marks a fault."
        first, count = self._page.start, len(self.transfers)
        if self._is_filtered and count > _PAGE:
            text += (
                f" These are transfers {first + 1} to {min(first + _PAGE, count)} of {count}; "
                "the slider leads on to the others."
            )
        return Paragraph(text, "muted")

    def document(self) -> list[Part]:
        exchange, chosen = self.exchange, {self.sender, self.receiver} - {None}
        group = next((group for group in exchange.groups if chosen and chosen <= set(group)), None)
        if group and len(exchange.devices) >= max(len(group) + 1, _MATRIX_LEADS_FROM_DEVICES):
            return [
                self._heading(),
                *self._row(),
                *replace(self, exchange=exchange.within(group))._diagram(),
            ]
        return [self._heading(), *self._row(), *self._diagram()]

    def _diagram(self) -> list[Part]:
        exchange = self.exchange
        matrix = Traffic(
            exchange.traffic,
            exchange.devices,
            "rows",
            faulty={(t.src, t.dst) for t in self._faulty},
            capacity=exchange.output_rows,
            sender=self.sender,
            receiver=self.receiver,
        ).drawing()
        focus = self.transfers[self.step - 1 : self.step] if self.step else []
        listed = focus or (self.transfers[self._page] if self._is_filtered else [])
        table = [self._table(listed)] if listed else []
        flow = Drawing(lambda: self._scene(None), self._listing)
        many = len(exchange.devices) >= _MATRIX_LEADS_FROM_DEVICES
        if not self._is_filtered and (many or len(self.transfers) > _MOST_RIBBONS):
            hint = "Red marks a fault. " if self._faulty else ""
            hint += "Pick a sender or a receiver to see its slices."
            return [Row([matrix, *table]), Paragraph(hint, "muted")]
        if many:
            return [flow, self._legend(), Row([matrix, *table])]
        if exchange.traffic.sum() >= _MATRIX_LEADS_FROM_ROWS:
            return [Row([matrix, flow]), *table, self._legend()]
        both = Drawing(
            lambda: self._scene(matrix.scene), lambda: f"{flow.describe()}\n{matrix.describe()}"
        )
        return [both, *table, self._legend()]

    def _values(self, t: Transfer) -> str:
        return values_text(self.exchange.sent_by(t.src), t.src_offset, t.size)

    def _row(self) -> list[Part]:
        exchange, sender, row = self.exchange, self.sender, self.row
        if sender is None or row is None:
            return []
        goes = [
            f"to device {t.dst}, row {t.dst_offset + row - t.src_offset}"
            for t in exchange.transfers
            if t.src == sender and 0 <= row - t.src_offset < t.size
        ]
        text = f"goes {' and '.join(goes)}" if goes else "is not sent"
        return [Paragraph(f"{text}.", lead=row_text(exchange.sent_by(sender), sender, row))]

    def _table(self, transfers: list[Transfer]) -> Table:
        rows = [
            [
                f"device {t.src} rows {t.src_offset}:{t.src_offset + t.size}",
                f"→ device {t.dst} rows {t.dst_offset}:{t.dst_offset + t.size}",
                self._values(t),
                "FAULT" if t in self._faulty else "",
            ]
            for t in transfers[:_MOST_LISTED]
        ]
        if len(transfers) > _MOST_LISTED:
            rows.append([f"and {len(transfers) - _MOST_LISTED} more", "", "", ""])
        return Table((), rows)

    def _listing(self) -> str:
        return "\n".join("    " + line for line in self._table(self.transfers).lines())

    def _ribbon(self, t: Transfer, number: int) -> Ribbon:
        exchange = self.exchange
        (start, readable), (landing, writable) = (
            clipped(t.src_offset, t.size, exchange.operand_rows),
            clipped(t.dst_offset, t.size, exchange.output_rows),
        )
        tip = (
            f"device {t.src}: input_offsets[{t.slot}]={t.src_offset}, "
            f"send_sizes[{t.slot}]={t.size}, "
            f"output_offsets[{t.slot}]={t.dst_offset}\ndevice {t.dst}: "
            f"recv_sizes[{t.recv_slot}]={t.expected}"
            f"\n{self._values(t)}"
        )
        return Ribbon(
            t.src,
            t.dst,
            start,
            landing,
            min(readable, writable),
            number,
            tip.strip(),
            t in self._faulty,
        )

    def _scene(self, matrix: Scene | None) -> Scene:
        exchange = self.exchange
        number = {device: at for at, device in enumerate(exchange.devices)}
        page = self.transfers[self._page]
        shown = page[: self.step - self._page.start] if self.step else page
        sent, landed = defaultdict(list), defaultdict(list)
        for t in page:
            sent[t.src].append((t.src_offset, t.size, number[t.src]))
        for t in shown:
            landed[t.dst].append((t.dst_offset, t.size, number[t.src]))
        chosen = {self.sender, self.receiver} - {None}
        peers = [d for group in exchange.groups if not chosen or chosen & set(group) for d in group]
        if len(peers) > _PAGE:
            involved = chosen.union(*((t.src, t.dst) for t in page))
            peers = [device for device in peers if device in involved]
        ribbons = {t: self._ribbon(t, number[t.src]) for t in shown}
        singly, is_partial = self._is_drawn_singly, bool(self.step) or self.sender is not None

        def landing(device: int, slices: list[Span], values: np.ndarray | None) -> Buffer:
            rows = exchange.output_rows
            return row_buffer(
                device, rows, slices, values, singly=singly, shows_unused=not is_partial
            )

        flow = Flow(
            tuple(
                row_buffer(d, exchange.operand_rows, sent[d], exchange.sent_by(d), singly=singly)
                for d in peers
                if self.sender in (None, d)
            ),
            tuple(
                landing(d, landed[d], exchange.received_by(d))
                for d in peers
                if self.receiver in (None, d)
            ),
            tuple(ribbons.values()),
        )
        tables, entries = offset_tables(exchange, self._faults, _ARRAYS_TOP)
        marks = {
            ribbon: [
                *(entries[t.src, which, t.slot] for which in range(3)),
                entries[t.dst, 3, t.recv_slot],
            ]
            for t, ribbon in ribbons.items()
            if entries
        }
        scene = flow_scene(
            flow,
            of_rows=True,
            marks=marks,
            focus=ribbons[shown[-1]] if self.step and shown else None,
            fault_rows=self._fault_rows(),
        )
        scene.items[:0] = tables.items
        scene.cover(tables.width, tables.height)
        if matrix and tables.width + matrix.width <= _WIDEST:
            scene.place(matrix, tables.width + 30, _ARRAYS_TOP)
        elif matrix:
            scene.place(matrix, 0, scene.height + 10)
        return scene

    def _fault_rows(self) -> list[tuple[int, float, float]]:
        found: list[tuple[int, float, float]] = []
        for fault in self._faults:
            t = fault.transfers[-1]
            size = fault.rows if fault.kind is FaultKind.OVERLAP else t.size
            found.append((t.dst, *clipped(t.dst_offset, size, self.exchange.output_rows)))
        return found
