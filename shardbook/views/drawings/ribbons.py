"""Senders' buffers above, receivers' below, and a ribbon for each slice that moves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardbook.model.flow import Buffer, Flow, Piece, Ribbon
from shardbook.views.render.scene import (
    FAULT,
    INK,
    MUTED,
    ON_COLOUR,
    Band,
    Box,
    Hotspot,
    Label,
    Mover,
    Rects,
    Scene,
    colour,
    text_width,
)

GUTTER = 58
ROW_WIDTH = 34
_WIDTH = 900
_GAP = 10
_BAR = 22
_TOP, _PITCH = 16, 122
_NARROWEST_LABELLED = 9
_NARROWEST_ROW = 16
"""Below this, empty rows give up their width to the data."""
_SPARE = 24
_MOST_FAULTS_IN_BOLD = 6


def _unused(buffer: Buffer) -> Iterator[tuple[float, float]]:
    """The start and size of each stretch that no data covers."""
    reached = 0.0
    for piece in sorted(piece for piece in buffer.pieces if piece.colours):
        if piece.start > reached:
            yield reached, piece.start - reached
        reached = max(reached, piece.start + piece.size)
    if reached < buffer.length:
        yield reached, buffer.length - reached


class _Scale(NamedTuple):
    unit: float
    """The width of one unit of data."""
    spare: float = math.inf
    """The most width for a stretch without data."""

    def saved(self, size: float) -> float:
        return max(size * self.unit - self.spare, 0)

    def width(self, buffer: Buffer) -> float:
        return buffer.length * self.unit - sum(self.saved(size) for _, size in _unused(buffer))


class Side:
    """A row of buffers, each as wide as what it holds."""

    def __init__(self, buffers: Sequence[Buffer], scale: _Scale, width: float, y: float) -> None:
        self.buffers, self.scale, self.y = buffers, scale, y
        widths = [max(scale.width(buffer), _least_width(buffers)) for buffer in buffers]
        extra = (width - sum(widths)) / len(buffers)
        self.slots = [each + extra for each in widths]
        self.middles = [
            GUTTER + end - slot / 2 for end, slot in zip(accumulate(self.slots), self.slots)
        ]
        self._lefts = {b.device: x - scale.width(b) / 2 for b, x in zip(buffers, self.middles)}
        self._unused = {buffer.device: list(_unused(buffer)) for buffer in buffers}

    def _x(self, device: int | None, at: float) -> float:
        gaps = self._unused[device]
        saved = sum(self.scale.saved(n) * min(max((at - start) / n, 0), 1) for start, n in gaps)
        return self._lefts[device] + at * self.scale.unit - saved

    def span(self, device: int | None, start: float, size: float) -> Box:
        left = self._x(device, start)
        return Box(left, self.y, self._x(device, start + size) - left, _BAR)

    def box(self, device: int, start: float, size: float) -> Box:
        span = self.span(device, start, size)
        return span._replace(w=max(span.w - 0.5, 1))

    def __contains__(self, device: int) -> bool:
        return device in self._lefts


def _least_width(buffers: Sequence[Buffer]) -> float:
    """Room for a device's number."""
    return min(text_width("0000", 10), _WIDTH / len(buffers) / 2)


def _label_sizes(buffers: Sequence[Buffer], unit: float) -> dict[float, float]:
    """By the size of a piece. Pieces of one size are all labelled, or none is."""
    longest: dict[float, float] = defaultdict(float)
    for piece in (piece for buffer in buffers for piece in buffer.pieces):
        longest[piece.size] = max(longest[piece.size], text_width(piece.label, 1))
    return {
        size: next((s for s in (11, 9, 7.5) if width * s <= size * unit - 2), 0)
        for size, width in longest.items()
        if size * unit >= _NARROWEST_LABELLED
    }


def _draw_piece(scene: Scene, piece: Piece, box: Box, size: float, room_beside: float) -> None:
    """A sum is layers of its terms' colours. ``size`` is the font's that fits inside, or 0."""
    x, y, span, _ = box
    layer, shown = _BAR / max(len(piece.colours), 1), max(span - 0.5 if span > 3 else span, 1)
    scene.items += [
        Rects([Box(x, y + n * layer, shown, layer)], colour(number))
        for n, number in enumerate(piece.colours)
    ]
    if not piece.label:
        return
    if size < 9 and text_width(piece.label, 9) + 8 <= room_beside:
        scene.write(Label(x + span + 3, y + _BAR / 2, piece.label, 9))
    elif size:
        ink, opacity = (ON_COLOUR, 1.0) if piece.colours else (INK, 0.5)
        label = Label(x + span / 2, y + _BAR / 2, piece.label, size, "middle", ink, opacity)
        if len(piece.colours) > 1:
            left, top, width, height = label.box
            scene.items.append(Rects([Box(left - 1, top - 1, width + 2, height + 2)], "#fff", 0.85))
        scene.items.append(label)


def _draw_buffer(
    scene: Scene, side: Side, buffer: Buffer, slot: float, sizes: Mapping[float, float]
) -> None:
    unused = {gap: side.span(buffer.device, *gap) for gap in _unused(buffer)}
    scene.items.append(Rects(list(unused.values()), INK, 0.05, INK, 0.5, dashed=True))
    squeezed = [gap for gap in unused if side.scale.saved(gap[1])]
    for piece in buffer.pieces:
        if not any(start <= piece.start < start + size for start, size in squeezed):
            box = side.span(buffer.device, piece.start, piece.size)
            room = slot - box.w if piece.size == buffer.length else 0
            _draw_piece(scene, piece, box, sizes.get(piece.size, 0), room)
    for gap in squeezed:
        (x, y, w, h), count = unused[gap], f"+{gap[1]:.0f}"
        scene.hotspots.append(Hotspot(unused[gap], f"{gap[1]:,.0f} rows, drawn narrow"))
        if size := next((s for s in (9, 7.5) if text_width(count, s) <= w - 1), 0):
            scene.items.append(Label(x + w / 2, y + h / 2, count, size, "middle", INK, MUTED))


def draw_side(scene: Scene, side: Side, title: str) -> dict[int, Box]:
    """Gives where each device's name is."""
    buffers, y, names = side.buffers, side.y, {}
    sizes, slots = _label_sizes(buffers, side.scale.unit), list(zip(buffers, side.slots))
    spelled_out = all(text_width(f"device {b.device}", 10) + 4 <= slot for b, slot in slots)
    captioned = all(text_width(b.caption, 9) + 4 <= slot for b, slot in slots)
    for (buffer, slot), middle in zip(slots, side.middles):
        if buffer.device is None:
            scene.items.append(Label(middle, y + _BAR / 2, "…", 13, "middle"))
            continue
        _draw_buffer(scene, side, buffer, slot, sizes)
        if buffer.caption and captioned:
            scene.write(Label(middle, y + _BAR + 21, buffer.caption, 9, "middle", INK, MUTED))
        name = f"device {buffer.device}" if spelled_out else str(buffer.device)
        label = Label(middle, y - 8 if y == _TOP else y + _BAR + 9, name, 10, "middle")
        if text_width(name, 10) + 2 <= slot:
            scene.items.append(label)
            names[buffer.device] = label.box
    scene.items.append(Label(0, y + _BAR / 2, title, 10, opacity=MUTED))
    scene.cover(GUTTER + sum(side.slots), y + _BAR + 17)
    return names


def _widest_unit(buffers: Sequence[Buffer], spare: float, most: float) -> float:
    room, least = _WIDTH - min(_GAP * len(buffers), _WIDTH / 5), _least_width(buffers)
    low, high = 0.0, most
    for unit in (most, *[0.0] * 40):
        unit = unit or (low + high) / 2
        fits = sum(max(_Scale(unit, spare).width(b), least) for b in buffers) <= room
        low, high = (unit, high) if fits else (low, unit)
        if low >= high * 0.999:
            break
    return low


def lay_out(
    rows: Sequence[Sequence[Buffer]], widest_unit: float, *, squeezes: bool = False
) -> list[Side]:
    """With ``squeezes``, unused stretches are drawn narrow if the data needs the width."""
    spare, units = math.inf, [_widest_unit(row, math.inf, widest_unit) for row in rows]
    if squeezes and min(units) < _NARROWEST_ROW:
        gaps = max(sum(len(list(_unused(buffer))) for buffer in row) for row in rows)
        spare = min(_SPARE, _WIDTH / 3 / max(gaps, 1))
        units = [_widest_unit(row, spare, widest_unit) for row in rows]
    # A buffer that is alone in its row is magnified. The others share a scale.
    scales = [
        _Scale(unit if len(row) == 1 else min(units), spare) for row, unit in zip(rows, units)
    ]
    needed = (sum(max(x.width(b) + _GAP, 64) for b in row) for row, x in zip(rows, scales))
    width = min(_WIDTH, max(needed))
    return [Side(row, x, width, _TOP + n * _PITCH) for n, (row, x) in enumerate(zip(rows, scales))]


def band_between(start: Box, end: Box, number: int, opacity: float, inset: float = 0) -> Band:
    return Band(
        Box(start.x + inset, start.y + start.h + 1, start.w - 2 * inset, 0),
        Box(end.x + inset, end.y - 1, end.w - 2 * inset, 0),
        colour(number),
        opacity,
    )


def flow_scene(
    flow: Flow,
    *,
    of_rows: bool = False,
    marks: Mapping[Ribbon, Sequence[Box]] | None = None,
    focus: Ribbon | None = None,
    fault_rows: Sequence[tuple[int, float, float]] = (),
) -> Scene:
    """``marks`` are further boxes to outline with a ribbon. ``fault_rows`` are on receivers."""
    scene, rows = Scene(), (flow.senders, flow.receivers)
    sources, targets = lay_out(rows, ROW_WIDTH if of_rows else 96, squeezes=of_rows)
    draw_side(scene, sources, "before")
    draw_side(scene, targets, "after")
    opacity = 0.15 if focus else 0.6
    few_faults = sum(ribbon.faulty for ribbon in flow.ribbons) <= _MOST_FAULTS_IN_BOLD
    spots = []
    # Narrow ribbons come last, so that wide ones do not shield them from the pointer.
    for ribbon in sorted(flow.ribbons, key=lambda r: -r.size):
        start = sources.box(ribbon.src, ribbon.src_offset, ribbon.size)
        end = targets.box(ribbon.dst, ribbon.dst_offset, ribbon.size)
        inset = (start.w - 40 / len(flow.senders)) / 2 if flow.as_lines else 0
        band = band_between(start, end, ribbon.colour, opacity, inset)
        if ribbon == focus:
            band = band._replace(opacity=0.9, stroke=INK)
            scene.movers.append(Mover(band, 0, 0.7))
        if ribbon.faulty:
            band = band._replace(stroke=FAULT, dashed=True, width=1.5 if few_faults else 0.5)
        scene.items.append(band)
        ends = [start, end, *(marks or {}).get(ribbon, ())]
        spots.append(Hotspot(band, ribbon.tip, ends))
        if ribbon == focus:
            scene.items.append(Rects(ends, stroke=INK, width=2))
    scene.hotspots[:0] = spots
    boxes = [targets.box(d, start, size) for d, start, size in fault_rows if d in targets]
    outlines = [Box(x, y - 1, max(w, 3), h + 2) for x, y, w, h in boxes]
    scene.items.append(Rects(outlines, stroke=FAULT, width=2.5 if few_faults else 1.3))
    return scene
