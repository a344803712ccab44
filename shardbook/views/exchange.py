"""The diagram of one ragged all-to-all."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardbook.analysis.ragged import faults
from shardbook.model.exchange import ARRAY_NAMES, Exchange, Transfer
from shardbook.model.flow import Buffer, Flow, Piece, Ribbon
from shardbook.model.units import format_axes, format_bytes, plural
from shardbook.views.blocks import format_array, format_number
from shardbook.views.document import Drawing, Paragraph, Part, Row, Table
from shardbook.views.ribbons import flow_scene
from shardbook.views.scene import FAULT, INK, MUTED, Box, Label, Rects, Scene, colour, text_width
from shardbook.views.traffic import traffic_drawing

_MATRIX_LEADS_FROM_DEVICES = 16
_MATRIX_LEADS_FROM_ROWS = 2000
_MOST_ROWS_DRAWN_SINGLY = 64
_MOST_RIBBONS = 300
_MOST_LISTED = 64
_ARRAYS_TOP = 184
_WIDEST = 1000
_MOST_SLOTS_TABULATED = 16


def _clipped(start: int, size: int, length: int) -> tuple[int, int]:
    first = min(max(start, 0), length)
    return first, max(min(start + size, length) - first, 0)


@dataclass(frozen=True)
class ExchangeView:
    exchange: Exchange
    sender: int | None = None
    receiver: int | None = None
    step: int = 0
    """Shows the transfers up to this one, counting from 1; all of them if 0."""

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [
            t
            for t in self.exchange.transfers
            if self.sender in (None, t.src) and self.receiver in (None, t.dst)
        ]

    @cached_property
    def _faulty(self) -> set[Transfer]:
        return {transfer for fault in faults(self.exchange) for transfer in fault.transfers}

    @property
    def _is_filtered(self) -> bool:
        return self.sender is not None or self.receiver is not None

    def document(self) -> list[Part]:
        exchange = self.exchange
        rows, padded = int(exchange.traffic.sum()), exchange.bytes_if_padded
        saved = padded - exchange.bytes_moved
        heading = Paragraph(
            f"{exchange.label}: {plural(rows, 'row')}, "
            f"{format_bytes(exchange.bytes_moved)}. The busiest "
            f"receiver has {exchange.imbalance:.2f}× the mean. Padding every slice to the "
            "largest would "
            f"move {format_bytes(padded)}, so this saves {format_bytes(saved)} "
            f"({saved / max(padded, 1):.0%}).",
            lead=f"ragged all-to-all over {format_axes(exchange.axes)},",
        )
        matrix = traffic_drawing(
            exchange.traffic,
            exchange.devices,
            "rows",
            faulty={(t.src, t.dst) for t in self._faulty},
            capacity=exchange.output_rows,
        )
        flow = Drawing(lambda: self._scene(None), self._listing)
        many = len(exchange.devices) >= _MATRIX_LEADS_FROM_DEVICES
        if not self._is_filtered and (many or len(self.transfers) > _MOST_RIBBONS):
            drawings, notes = [matrix], ["Pick a sender or a receiver to see its slices."]
        else:
            both = Drawing(
                lambda: self._scene(matrix.scene), lambda: f"{flow.describe()}\n{matrix.describe()}"
            )
            drawings = [matrix, flow] if many or rows >= _MATRIX_LEADS_FROM_ROWS else [both]
            notes = [
                "Colour follows the sender. Dashed rows are not sent, or not written."
                + " Red marks a fault." * bool(self._faulty)
            ]
        focus = self.transfers[self.step - 1 : self.step] if self.step else []
        listed = (
            [self._table(focus or self.transfers)]
            if (focus or self._is_filtered) and self.transfers
            else []
        )
        return [heading, Row(drawings), *listed, *(Paragraph(note, "muted") for note in notes)]

    def _values(self, t: Transfer) -> str:
        sent = self.exchange.sent
        if sent is None:
            return ""
        start, size = _clipped(t.src_offset, t.size, self.exchange.operand_rows)
        return format_array(
            sent[self.exchange.devices.index(t.src), start : start + min(size, 8)]
        ) + "…" * (size > 8)

    def _table(self, transfers: list[Transfer]) -> Table:
        rows = [
            [
                f"device {t.src} rows {t.src_offset}:{t.src_offset + t.size}",
                f"→ device {t.dst} rows {t.dst_offset}:{t.dst_offset + t.size}",
                self._values(t),
                "FAULT" * (t in self._faulty),
            ]
            for t in transfers[:_MOST_LISTED]
        ]
        rest = len(transfers) - _MOST_LISTED
        return Table((), rows + [[f"and {rest} more", "", "", ""]] * (rest > 0))

    def _listing(self) -> str:
        return "\n".join("    " + line for line in self._table(self.transfers).lines())

    def _buffer(
        self,
        device: int,
        length: int,
        slices: list[tuple[int, int, int]],
        values: np.ndarray | None,
    ) -> Buffer:
        """``slices`` are ``(start, size, colour)``."""
        spans = [(*_clipped(start, size, length), number) for start, size, number in slices]
        if length > _MOST_ROWS_DRAWN_SINGLY:
            return Buffer(
                device, length, tuple(Piece(a, n, str(n), (c,)) for a, n, c in spans if n)
            )
        owners: list[dict[int, None]] = [{} for _ in range(length)]
        for start, size, number in spans:
            for row in range(start, start + size):
                owners[row][number] = None
        partial = values is self.exchange.received and (self.step or self.sender is not None)
        row_values = None if values is None else values[self.exchange.devices.index(device)]

        def label(row: int) -> str:
            if row_values is None or (partial and not owners[row]):
                return "" if owners[row] else "·"
            return "?" if len(owners[row]) > 1 else format_number(row_values[row], digits=2)

        return Buffer(
            device, length, tuple(Piece(r, 1, label(r), tuple(owners[r])) for r in range(length))
        )

    def _ribbon(self, t: Transfer, number: int) -> Ribbon:
        exchange = self.exchange
        (start, readable), (landing, writable) = (
            _clipped(t.src_offset, t.size, exchange.operand_rows),
            _clipped(t.dst_offset, t.size, exchange.output_rows),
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
        shown = self.transfers[: self.step or _MOST_RIBBONS]
        sent, landed = defaultdict(list), defaultdict(list)
        for t in self.transfers:
            sent[t.src].append((t.src_offset, t.size, number[t.src]))
        for t in shown:
            landed[t.dst].append((t.dst_offset, t.size, number[t.src]))
        chosen = {self.sender, self.receiver} - {None}
        peers = [d for group in exchange.groups if not chosen or chosen & set(group) for d in group]
        ribbons = {t: self._ribbon(t, number[t.src]) for t in shown}
        flow = Flow(
            tuple(
                self._buffer(d, exchange.operand_rows, sent[d], exchange.sent)
                for d in peers
                if self.sender in (None, d)
            ),
            tuple(
                self._buffer(d, exchange.output_rows, landed[d], exchange.received)
                for d in peers
                if self.receiver in (None, d)
            ),
            tuple(ribbons.values()),
        )
        tables, entries = self._arrays(_ARRAYS_TOP)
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
            widest_unit=34,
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
        for fault in faults(self.exchange):
            t = fault.transfers[-1]
            size = fault.rows if fault.code == "ragged-overlap" else t.size
            found.append((t.dst, *_clipped(t.dst_offset, size, self.exchange.output_rows)))
        return found

    def _arrays(self, top: float) -> tuple[Scene, dict[tuple[int, int, int], Box]]:
        """The four arrays with a row for each device, and the box of every entry."""
        exchange, scene = self.exchange, Scene()
        devices, slots = exchange.devices, exchange.arguments.shape[2]
        if max(slots, len(devices)) > _MOST_SLOTS_TABULATED:
            return scene, {}
        cell = text_width(max(map(str, exchange.arguments.ravel().tolist()), key=len), 9) + 7
        span = max(slots * cell, 90) + 16
        across = 4 if 4 * span <= _WIDEST - 20 else 2
        boxes, gutter = {}, 58.0
        for which, name in enumerate(ARRAY_NAMES):
            x, y = gutter + which % across * span, top + which // across * (13 * len(devices) + 22)
            scene.write(Label(x, y + 6, name, 10, opacity=MUTED))
            for row, device in enumerate(devices):
                strip = Box(x, y + 14 + 13 * row, slots * cell, 12)
                scene.items.append(
                    Rects([strip], colour(row), 0.3) if which < 3 else Rects([strip], INK, 0.08)
                )
                if not which % across:
                    scene.items.append(
                        Label(gutter - 4, strip.y + 6, f"dev {device}", 9, "end", opacity=MUTED)
                    )
                for slot, value in enumerate(exchange.arguments[row, which].tolist()):
                    box = boxes[device, which, slot] = Box(x + slot * cell, strip.y, cell, 12)
                    scene.write(Label(box.x + cell / 2, box.y + 6, str(value), 9, "middle"))
                scene.cover(strip.x + strip.w, strip.y + 14)
        wrong = []
        for fault in faults(exchange):
            for t in fault.transfers:
                blamed = {"ragged-overlap": [2], "ragged-bounds": [0, 1, 2]}.get(fault.code, [1])
                wrong += [boxes[t.src, which, t.slot] for which in blamed]
                wrong += [boxes[t.dst, 3, t.recv_slot]] * (fault.code == "ragged-size-mismatch")
        scene.items.append(Rects(wrong, stroke=FAULT, width=1.3))
        return scene, boxes
