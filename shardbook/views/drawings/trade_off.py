"""Layouts as points: a step's time against the memory that it needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardbook.model.units import format_bytes, format_seconds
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
)

_PLOT = Box(70, 22, 560, 170)
_MARK = 8
_MOST_TICKS = 6
_ROUND_BYTES = [2**n for n in range(80)]
_ROUND_SECONDS = [digit * 10.0**n for n in range(-15, 15) for digit in (1, 2, 5)]
_WIDE_RANGE = 6
"""Values further apart than this factor get a logarithmic axis."""


class Point(NamedTuple):
    label: str
    memory: float
    seconds: float
    fits: bool | None
    tip: str
    pick: str
    is_yours: bool = False


def _scale(
    values: Sequence[float], round_numbers: Sequence[float]
) -> tuple[Callable[[float], float], list[float], str]:
    """From a value to its share of the axis; the ticks; and what the axis's title must add."""
    least, most = min(values), max(values)
    if most <= least * _WIDE_RANGE or least <= 0:
        # Never so close that a trifle looks like a difference.
        margin = max(most - least, most / 4) * 0.15 or 1
        start, end = max(least - margin, 0), most + margin
        step = next(x for x in round_numbers if x * _MOST_TICKS > end - start)
        ticks = [n * step for n in range(math.ceil(start / step), int(end / step) + 1)]
        return lambda value: (value - start) / (end - start), ticks, ""
    start, end = least / 1.3, most * 1.3
    ticks = [x for x in round_numbers if start <= x <= end]
    ticks = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    return lambda value: math.log(value / start, end / start), ticks, ", on a log scale"


def _meet(a: Box, b: Box, gap: float = 1) -> bool:
    return abs(2 * (a.x - b.x) + a.w - b.w) < a.w + b.w + 2 * gap and (
        abs(2 * (a.y - b.y) + a.h - b.h) < a.h + b.h + 2 * gap
    )


def _name_points(scene: Scene, marks: list[tuple[Point, Box]], taken: list[Box]) -> None:
    """Marks that touch share one label."""
    clusters: list[list[tuple[Point, Box]]] = []
    for point, box in marks:
        near = next((c for c in clusters if any(_meet(box, other, 4) for _, other in c)), None)
        if near is None:
            clusters.append(near := [])
        near.append((point, box))
    for cluster in clusters:
        text, boxes = ", ".join(point.label for point, _ in cluster), [box for _, box in cluster]
        left, right = min(b.x for b in boxes) - 6, max(b.x + b.w for b in boxes) + 6
        y = boxes[0].y + _MARK / 2
        places = (
            Label(x, y + lift, text, 10, anchor, bold=cluster is clusters[0])
            for step in itertools.count()
            for lift in (-12 * step, 12 * step)
            for x, anchor in ((right, "start"), (left, "end"))
        )
        label = next(
            x for x in places if x.box.y > 0 and not any(_meet(x.box, other) for other in taken)
        )
        taken.append(label.box)
        scene.write(label)


def trade_off(points: Sequence[Point], capacity: int, chip: str) -> Scene:
    scene, (x0, y0, width, height) = Scene(), _PLOT
    across, sizes, by_memory = _scale([capacity, *(point.memory for point in points)], _ROUND_BYTES)
    up, times, by_time = _scale([point.seconds for point in points], _ROUND_SECONDS)
    floor, wall = y0 + height, x0 + width * across(capacity)
    scene.items += [
        Rects([Box(wall, y0, x0 + width - wall, height)], FAULT, 0.07),
        Rects([Box(wall, y0, 1, height)], FAULT),
        Rects([Box(x0, y0, 1, height), Box(x0, floor, width, 1)], INK, 0.5),
    ]
    labels = [
        Label(0, 6, f"time of a step{by_time}", 10, opacity=MUTED),
        Label(max(wall, 330), 12, f"{chip} offers {format_bytes(capacity)}", 10, "middle", FAULT),
        Label(
            x0 + width / 2,
            floor + 26,
            f"memory on a device{by_memory}",
            10,
            "middle",
            opacity=MUTED,
        ),
    ]
    for size in sizes:
        x = x0 + width * across(size)
        scene.items.append(Rects([Box(x, floor, 1, 4)], INK, 0.5))
        labels.append(Label(x, floor + 12, format_bytes(size), 9, "middle", opacity=MUTED))
    for seconds in times:
        y, text = floor - height * up(seconds), format_seconds(seconds) if seconds else "0"
        scene.items.append(Rects([Box(x0 - 4, y, 4, 1)], INK, 0.5))
        labels.append(Label(x0 - 7, y, text, 9, "end", opacity=MUTED))
    marks = []
    for point in points:
        x, y = x0 + width * across(point.memory), floor - height * up(point.seconds)
        marks.append((point, Box(x - _MARK / 2, y - _MARK / 2, _MARK, _MARK)))
    for point, box in reversed(marks):
        colour = INK if point.is_yours else ACCENT
        outline = FAULT if point.fits is False else colour
        scene.items.append(Rects([box], colour if point.fits else None, stroke=outline, width=1.5))
        scene.hotspots.append(Hotspot(box, point.tip, pick=point.pick))
    key = "filled: fits · hollow: may not, or does not"
    for label in (*labels, Label(x0 + width / 2, floor + 40, key, 9, "middle", opacity=MUTED)):
        scene.write(label)
    _name_points(scene, marks, [*(label.box for label in labels), *(box for _, box in marks)])
    scene.cover(x0 + width, floor)
    return scene
