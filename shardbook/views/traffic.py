"""A traffic matrix, with a load bar for each receiver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from shardbook.views.document import Drawing, Table
from shardbook.views.scene import (
    ACCENT,
    FAULT,
    INK,
    MUTED,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    text_width,
)

_MOST_CELLS_A_SIDE = 64
_MOST_NUMBERED = 16
_SHADES = 8
_BAR_HEIGHT = 44


def traffic_drawing(
    matrix: np.ndarray,
    devices: Sequence[int],
    unit: str,
    spell: Callable[[int], str] = str,
    *,
    faulty: Collection[tuple[int, int]] = (),
    capacity: int | None = None,
) -> Drawing:
    """``matrix`` is ``[sender, receiver]`` over ``devices``; ``faulty`` holds pairs of ids."""
    loads = matrix.sum(axis=0)

    def describe() -> str:
        if len(devices) > _MOST_NUMBERED:
            top, low = int(loads.argmax()), int(loads.argmin())
            return (
                f"{unit} received: most {spell(int(loads[top]))} (device {devices[top]}), "
                f"least {spell(int(loads[low]))} (device {devices[low]})"
            )
        rows = [[f"from {d}", *map(spell, row)] for d, row in zip(devices, matrix.tolist())]
        table = Table(
            [unit, *(f"to {d}" for d in devices)], [*rows, ["load", *map(spell, loads.tolist())]]
        )
        return "\n".join("    " + line for line in table.lines())

    return Drawing(lambda: _scene(matrix, devices, unit, spell, faulty, capacity), describe)


def _scene(
    matrix: np.ndarray,
    devices: Sequence[int],
    unit: str,
    spell: Callable[[int], str],
    faulty: Collection[tuple[int, int]],
    capacity: int | None,
) -> Scene:
    per_cell = -(-len(devices) // _MOST_CELLS_A_SIDE)
    starts = np.arange(0, len(devices), per_cell)
    cells = np.add.reduceat(np.add.reduceat(matrix, starts, 0), starts, 1)
    loads = np.maximum.reduceat(matrix.sum(axis=0), starts).tolist()
    ids, count, numbered = (
        list(devices[::per_cell]),
        len(starts),
        len(devices) <= _MOST_NUMBERED,
    )
    id_width = text_width(str(max(ids)), 9) + 5
    width = height = 384 / max(count, 32)
    if numbered:
        texts = [spell(number) for number in (*cells.ravel().tolist(), *loads)]
        width, height = max(text_width(max(texts, key=len), 9) + 6, id_width, 20), 14
    x0, y0, scene = max(id_width, 30), 28, Scene()
    pooled = f", {per_cell}×{per_cell} devices a cell" * (per_cell > 1)
    scene.write(Label(0, 6, f"{unit}: sender↓ receiver→{pooled}", 10, opacity=MUTED))

    def box(row: int, col: int) -> Box:
        return Box(x0 + col * width, y0 + row * height, width - 0.6, height - 0.6)

    scene.items.append(Rects([Box(x0, y0, count * width, count * height)], INK, 0.05))
    shades = np.ceil(cells / max(cells.max(), 1) * _SHADES).astype(int)
    for shade in range(1, _SHADES + 1):
        strength = shade / _SHADES * (0.6 if numbered else 1)
        scene.items.append(
            Rects([box(*at) for at in np.argwhere(shades == shade).tolist()], ACCENT, strength)
        )
    for at in range(0, count, int(np.ceil(id_width / width))):
        scene.items.append(
            Label(x0 + (at + 0.5) * width, y0 - 7, str(ids[at]), 9, "middle", opacity=MUTED)
        )
    for at in range(0, count, int(np.ceil(11 / height))):
        scene.items.append(
            Label(x0 - 4, y0 + (at + 0.5) * height, str(ids[at]), 9, "end", opacity=MUTED)
        )
    place = {device: at // per_cell for at, device in enumerate(devices)}
    wrong = {(place[src], place[dst]) for src, dst in faulty}
    scene.items.append(
        Rects([box(*at) for at in sorted(wrong)], stroke=FAULT, width=1.8 if numbered else 1)
    )

    floor = y0 + count * height + 8 + _BAR_HEIGHT
    scale = _BAR_HEIGHT / max(*loads, capacity or 0, 1)
    bars = [
        Box(x0 + at * width, floor - load * scale, width - 1, load * scale)
        for at, load in enumerate(loads)
    ]
    over = [capacity is not None and load > capacity for load in loads]
    scene.items += [
        Rects([b for b, o in zip(bars, over) if o == is_over], fill)
        for is_over, fill in ((False, ACCENT), (True, FAULT))
    ]
    scene.items.append(Label(x0 - 4, floor - 6, "load", 9, "end", opacity=MUTED))
    level, legend = (max(loads), "most") if capacity is None else (capacity, "room for")
    scene.items.append(Rects([Box(x0, floor - level * scale, count * width + 3, 0.8)], INK, 0.6))
    scene.write(
        Label(
            x0 + count * width + 6,
            floor - level * scale,
            f"{legend} {spell(level)}",
            9,
            opacity=MUTED,
        )
    )
    for col, load in enumerate(loads):
        who = (
            f"device {ids[col]}"
            if per_cell == 1
            else f"the busiest of {per_cell} devices from {ids[col]}"
        )
        area = Box(x0 + col * width, floor - _BAR_HEIGHT, width, _BAR_HEIGHT)
        column = Box(x0 + col * width, y0, width, count * height)
        scene.hotspots.append(
            Hotspot(
                area if numbered else column._replace(h=floor - y0),
                f"{who} receives {spell(load)}",
                [column],
            )
        )
        for row, amount in enumerate(cells[:, col].tolist()) if numbered else ():
            cell = box(row, col)
            scene.items += [
                Label(cell.x + cell.w / 2, cell.y + cell.h / 2, spell(amount), 9, "middle")
            ] * bool(amount)
            scene.hotspots.append(
                Hotspot(cell, f"device {ids[row]} → device {ids[col]}: {spell(amount)}")
            )
        scene.items += [
            Label(x0 + (col + 0.5) * width, floor + 7, spell(load), 9, "middle")
        ] * numbered
    scene.cover(x0 + count * width, floor + 14)
    return scene
