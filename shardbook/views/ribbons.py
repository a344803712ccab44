"""Senders' buffers above, receivers' below, and a ribbon for each slice that moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardbook.model.flow import Buffer, Flow, Ribbon
from shardbook.views.scene import (
    FAULT,
    INK,
    MUTED,
    ON_COLOUR,
    Band,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    colour,
    text_width,
)

_WIDTH = 960
_GUTTER = 58
_GAP = 10
_BAR = 22
_TOP, _BOTTOM = 16, 138


def _buffers(
    scene: Scene, buffers: Sequence[Buffer], width: float, unit: float, y: float
) -> dict[int, float]:
    """Draws one side, and gives the left edge of each device's buffer."""
    slot, lefts = width / len(buffers), {}
    for at, buffer in enumerate(buffers):
        left = lefts[buffer.device] = _GUTTER + at * slot + (slot - buffer.length * unit) / 2
        scene.items.append(
            Rects([Box(left, y, buffer.length * unit, _BAR)], INK, 0.05, INK, 0.5, dashed=True)
        )
        for piece in buffer.pieces:
            x, span = left + piece.start * unit, piece.size * unit
            inset = 0.5 * (span > 3)
            for n, number in enumerate(piece.colours):
                stripe = span / len(piece.colours)
                last = n == len(piece.colours) - 1
                scene.items.append(
                    Rects([Box(x + n * stripe, y, stripe - inset * last, _BAR)], colour(number))
                )
            size = next((s for s in (11, 9, 7.5) if text_width(piece.label, s) <= span - 1), None)
            if piece.label and size:
                ink, opacity = (ON_COLOUR, 1.0) if piece.colours else (INK, 0.5)
                scene.items.append(
                    Label(x + span / 2, y + _BAR / 2, piece.label, size, "middle", ink, opacity)
                )
        names = (f"device {buffer.device}", str(buffer.device))
        name = next((n for n in names if text_width(n, 10) + 4 <= slot), "")
        scene.items.append(
            Label(
                _GUTTER + (at + 0.5) * slot,
                y - 8 if y == _TOP else y + _BAR + 9,
                name,
                10,
                "middle",
            )
        )
    return lefts


def flow_scene(
    flow: Flow,
    *,
    widest_unit: float = 96,
    marks: Mapping[Ribbon, Sequence[Box]] | None = None,
    focus: Ribbon | None = None,
    fault_rows: Sequence[tuple[int, float, float]] = (),
) -> Scene:
    """``marks`` are further boxes to outline with a ribbon. ``fault_rows`` are on receivers."""
    scene, sides = Scene(), (flow.senders, flow.receivers)
    longest = [max(max(buffer.length for buffer in side), 1) for side in sides]
    unit = min(
        widest_unit,
        *(
            (_WIDTH / len(side) - min(_GAP, _WIDTH / len(side) / 5)) / n
            for side, n in zip(sides, longest)
        ),
    )
    width = min(
        _WIDTH, max(len(side) * max(n * unit + _GAP, 64) for side, n in zip(sides, longest))
    )
    sources, targets = (
        _buffers(scene, flow.senders, width, unit, _TOP),
        _buffers(scene, flow.receivers, width, unit, _BOTTOM),
    )
    scene.items += [
        Label(0, y + _BAR / 2, text, 10, opacity=MUTED)
        for y, text in ((_TOP, "before"), (_BOTTOM, "after"))
    ]
    opacity = 0.15 if focus else 0.55 if len(flow.ribbons) <= 24 else 0.38
    # Narrow ribbons come last, so that wide ones do not shield them from the pointer.
    for ribbon in sorted(flow.ribbons, key=lambda r: -r.size):
        x0, x1 = (
            sources[ribbon.src] + ribbon.src_offset * unit,
            targets[ribbon.dst] + ribbon.dst_offset * unit,
        )
        span = max(ribbon.size * unit - 0.5, 0.75)
        band = Band(x0, _TOP + _BAR + 1, x1, _BOTTOM - 1, span, colour(ribbon.colour), opacity)
        if ribbon == focus:
            band = band._replace(opacity=0.9, stroke=INK)
        scene.items.append(band._replace(stroke=FAULT, dashed=True) if ribbon.faulty else band)
        ends = [
            Box(x0, _TOP, span, _BAR),
            Box(x1, _BOTTOM, span, _BAR),
            *(marks or {}).get(ribbon, ()),
        ]
        scene.hotspots.append(Hotspot(band, ribbon.tip, ends))
        if ribbon == focus:
            scene.items.append(Rects(ends, stroke=INK, width=2))
    boxes = [
        Box(targets[d] + start * unit, _BOTTOM - 1, max(size * unit, 3), _BAR + 2)
        for d, start, size in fault_rows
        if d in targets
    ]
    scene.items.append(Rects(boxes, stroke=FAULT, width=2.5))
    scene.cover(_GUTTER + width, _BOTTOM + _BAR + 17)
    return scene
