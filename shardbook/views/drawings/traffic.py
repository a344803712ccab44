"""A traffic matrix, with a load bar for each receiver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardbook.views.render.document import Drawing, Table
from shardbook.views.render.scene import (
    ACCENT,
    FAULT,
    INK,
    MUTED,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    every_nth,
    text_width,
)

_MOST_CELLS_A_SIDE = 64
_MOST_NUMBERED = 16
_WIDEST_SIDE = 320
_SHADES = 8
_BAR_HEIGHT = 44
_TOP = 28


@dataclass(frozen=True, eq=False)
class Traffic:
    matrix: np.ndarray
    """``[sender, receiver]`` over ``devices``."""
    devices: Sequence[int]
    unit: str
    spell: Callable[[int], str] = str
    faulty: Collection[tuple[int, int]] = ()
    """Pairs of device ids."""
    capacity: int | None = None
    sender: int | None = None
    """Its row is outlined, as is the ``receiver``'s column."""
    receiver: int | None = None

    def drawing(self) -> Drawing:
        return Drawing(self.scene, self.text)

    @property
    def _is_numbered(self) -> bool:
        return len(self.devices) <= _MOST_NUMBERED

    def text(self) -> str:
        devices, spell, loads = self.devices, self.spell, self.matrix.sum(axis=0).tolist()
        if not self._is_numbered:
            top, low = loads.index(max(loads)), loads.index(min(loads))
            return (
                f"{self.unit} received: most {spell(loads[top])} (device {devices[top]}), "
                f"least {spell(loads[low])} (device {devices[low]})"
            )
        rows = [[f"from {d}", *map(spell, row)] for d, row in zip(devices, self.matrix.tolist())]
        header = [self.unit, *(f"to {d}" for d in devices)]
        table = Table(header, [*rows, ["load", *map(spell, loads)]])
        return "\n".join("    " + line for line in table.lines())

    @property
    def _per_cell(self) -> int:
        return -(-len(self.devices) // _MOST_CELLS_A_SIDE)

    @cached_property
    def _pooled(self) -> tuple[np.ndarray, list[int]]:
        """Each cell's sum, and the load of each column's busiest device."""
        starts = np.arange(0, len(self.devices), self._per_cell)
        cells = np.add.reduceat(np.add.reduceat(self.matrix, starts, 0), starts, 1)
        return cells, np.maximum.reduceat(self.matrix.sum(axis=0), starts).tolist()

    @cached_property
    def _first_cell(self) -> Box:
        (cells, loads), id_width = self._pooled, text_width(str(max(self.devices)), 9) + 5
        width = height = _WIDEST_SIDE / max(len(cells), 32)
        if self._is_numbered:
            texts = [self.spell(number) for number in (*cells.ravel().tolist(), *loads)]
            width = max(text_width(max(texts, key=len), 9) + 6, id_width, 20)
            height = 17 if len(cells) <= 4 else 14
        return Box(max(id_width, 30), _TOP, width, height)

    def _box(self, row: int, col: int, rows: int = 1, cols: int = 1) -> Box:
        x, y, width, height = self._first_cell
        return Box(x + col * width, y + row * height, cols * width - 0.6, rows * height - 0.6)

    def _strength(self, shade: int) -> float:
        return shade / _SHADES * (0.6 if self._is_numbered else 1)

    def scene(self) -> Scene:
        scene, per_cell = Scene(), self._per_cell
        pooled = f", {per_cell}×{per_cell} devices a cell" if per_cell > 1 else ""
        scene.write(
            Label(0, 6, f"{self.unit}: senders down, receivers across{pooled}", 10, opacity=MUTED)
        )
        self._draw_cells(scene)
        self._draw_outlines(scene)
        self._draw_loads(scene)
        (self._draw_numbers if self._is_numbered else self._draw_key)(scene)
        return scene

    def _draw_cells(self, scene: Scene) -> None:
        cells, (x0, y0, width, height) = self._pooled[0], self._first_cell
        count, ids = len(cells), list(map(str, self.devices[:: self._per_cell]))
        scene.items.append(Rects([self._box(0, 0, count, count)], INK, 0.05))
        shades = np.ceil(cells / max(cells.max(), 1) * _SHADES).astype(int)
        for shade in range(1, _SHADES + 1):
            boxes = [self._box(*at) for at in np.argwhere(shades == shade).tolist()]
            scene.items.append(Rects(boxes, ACCENT, self._strength(shade)))
        across = every_nth(text_width(max(ids, key=len), 9) + 5, width)
        down = every_nth(11, height)
        for at in range(0, count, across if self._is_numbered else max(across, down)):
            scene.write(Label(x0 + (at + 0.5) * width, y0 - 7, ids[at], 9, "middle", INK, MUTED))
        for at in range(0, count, down if self._is_numbered else max(across, down)):
            scene.write(Label(x0 - 4, y0 + (at + 0.5) * height, ids[at], 9, "end", INK, MUTED))

    def _draw_outlines(self, scene: Scene) -> None:
        count = len(self._pooled[0])
        place = {device: at // self._per_cell for at, device in enumerate(self.devices)}
        wrong = [self._box(*at) for at in sorted({(place[a], place[b]) for a, b in self.faulty})]
        outlined = Rects(wrong, stroke=FAULT, width=1.5)
        scene.items.append(outlined if self._is_numbered else Rects(wrong, FAULT))
        chosen = [] if self.sender is None else [self._box(place[self.sender], 0, 1, count)]
        chosen += [] if self.receiver is None else [self._box(0, place[self.receiver], count, 1)]
        scene.items.append(Rects(chosen, stroke=INK, width=1.5))

    @property
    def _floor(self) -> float:
        return _TOP + len(self._pooled[0]) * self._first_cell.h + 8 + _BAR_HEIGHT

    def _draw_loads(self, scene: Scene) -> None:
        loads, (x0, _, width, _), floor = self._pooled[1], self._first_cell, self._floor
        capacity, right = self.capacity, x0 + len(loads) * width
        scale = _BAR_HEIGHT / max(*loads, capacity or 0, 1)
        bars: dict[str, list[Box]] = {ACCENT: [], FAULT: []}
        for col, load in enumerate(loads):
            x, first = x0 + col * width, self.devices[col * self._per_cell]
            fill = FAULT if capacity is not None and load > capacity else ACCENT
            bars[fill].append(Box(x, floor - load * scale, width - 1, load * scale))
            who = f"device {first}"
            if self._per_cell > 1:
                who = f"the busiest of {self._per_cell} devices from {first}"
            top = floor - _BAR_HEIGHT if self._is_numbered else _TOP
            tip, column = f"{who} receives {self.spell(load)}", self._box(0, col, len(loads), 1)
            scene.hotspots.append(Hotspot(Box(x, top, width, floor - top), tip, [column]))
        scene.items += [Rects(boxes, fill) for fill, boxes in bars.items()]
        scene.items.append(Label(x0 - 4, floor - 6, "load", 9, "end", opacity=MUTED))
        level, legend = (max(loads), "most") if capacity is None else (capacity, "room for")
        y = floor - level * scale
        scene.items.append(Rects([Box(x0, y, right - x0 + 3, 0.8)], INK, 0.6))
        scene.write(Label(right + 6, y, f"{legend} {self.spell(level)}", 9, opacity=MUTED))
        scene.cover(right, floor + 4)

    def _draw_numbers(self, scene: Scene) -> None:
        (cells, loads), devices = self._pooled, self.devices
        for (row, col), amount in np.ndenumerate(cells):
            x, y, width, height = box = self._box(row, col)
            text = self.spell(int(amount))
            if amount:
                scene.items.append(Label(x + width / 2, y + height / 2, text, 9, "middle"))
            scene.hotspots.append(
                Hotspot(box, f"device {devices[row]} → device {devices[col]}: {text}")
            )
        for col, load in enumerate(loads):
            x, _, width, _ = self._box(0, col)
            scene.write(Label(x + width / 2, self._floor + 7, self.spell(load), 9, "middle"))

    def _draw_key(self, scene: Scene) -> None:
        """What the shades stand for, where cells are too small for numbers."""
        cells = self._pooled[0]
        x = self._box(0, len(cells)).x + 8
        for shade in range(_SHADES + 1):
            swatch = [Box(x, _TOP + (_SHADES - shade) * 8, 8, 8)]
            scene.items.append(
                Rects(swatch, ACCENT, self._strength(shade)) if shade else Rects(swatch, INK, 0.05)
            )
        for y, amount in ((_TOP + 4, int(cells.max())), (_TOP + _SHADES * 8 + 4, 0)):
            scene.write(Label(x + 12, y, self.spell(amount), 9, opacity=MUTED))
