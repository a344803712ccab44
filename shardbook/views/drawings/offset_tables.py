"""The four arrays of a ragged all-to-all, with a row for each device."""

from __future__ import annotations

from collections.abc import Sequence

from shardbook.analysis.ragged import Fault, FaultKind
from shardbook.model.exchange import ARRAY_NAMES, Exchange
from shardbook.views.drawings.ribbons import GUTTER
from shardbook.views.render.scene import (
    FAULT,
    INK,
    MUTED,
    Box,
    Label,
    Rects,
    Scene,
    colour,
    text_width,
)

Entries = dict[tuple[int, int, int], Box]
"""The box of each entry, by device, array and slot."""
_MOST_A_SIDE = 16
_WIDEST = 900


def offset_tables(exchange: Exchange, faults: Sequence[Fault], top: float) -> tuple[Scene, Entries]:
    """Empty if the arrays are too large to read."""
    scene, devices, slots = Scene(), exchange.devices, exchange.arguments.shape[2]
    if max(slots, len(devices)) > _MOST_A_SIDE:
        return scene, {}
    size, pitch, padding = (11, 17, 12) if max(slots, len(devices)) <= 4 else (9, 13, 7)
    cell = text_width(max(map(str, exchange.arguments.ravel().tolist()), key=len), size) + padding
    span = max(slots * cell, 90) + 16
    across = 4 if 4 * span <= _WIDEST else 2
    boxes = {}
    for which, name in enumerate(ARRAY_NAMES):
        x, y = GUTTER + which % across * span, top + which // across * (pitch * len(devices) + 22)
        scene.write(Label(x, y + 6, name, 10, opacity=MUTED))
        for row, device in enumerate(devices):
            strip = Box(x, y + 14 + pitch * row, slots * cell, pitch - 1)
            middle = strip.y + strip.h / 2
            scene.items.append(
                Rects([strip], colour(row), 0.3) if which < 3 else Rects([strip], INK, 0.08)
            )
            if not which % across:
                scene.items.append(Label(GUTTER - 4, middle, f"dev {device}", 9, "end", INK, MUTED))
            for slot, value in enumerate(exchange.arguments[row, which].tolist()):
                box = boxes[device, which, slot] = strip._replace(x=x + slot * cell, w=cell)
                scene.write(Label(box.x + cell / 2, middle, str(value), size, "middle"))
            scene.cover(strip.x + strip.w, strip.y + pitch + 1)
    wrong = []
    for fault in faults:
        for t in fault.transfers:
            if fault.array != "recv_sizes":
                wrong.append(boxes[t.src, ARRAY_NAMES.index(fault.array), t.slot])
            if fault.array == "recv_sizes" or fault.kind is FaultKind.SIZE_MISMATCH:
                wrong.append(boxes[t.dst, 3, t.recv_slot])
    scene.items.append(Rects(wrong, stroke=FAULT, width=1.3))
    return scene, boxes
