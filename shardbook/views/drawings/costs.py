"""Memory over a program's course, and where a step's time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from shardbook.model.hardware import Breakdown
from shardbook.model.record import CATEGORIES, Memory
from shardbook.model.units import format_axes, format_bytes, format_seconds
from shardbook.views.render.scene import (
    FAULT,
    GREY,
    INK,
    MUTED,
    Box,
    Label,
    Rects,
    Scene,
    colour,
    shortened,
    text_width,
)

_WIDTH, _HEIGHT, _TOP, _LINE = 240, 96, 34, 16
_BAR = 110
_MOST_AXES = 4
_TALLEST_CAPACITY = 4
"""In peaks. Higher than that, its line would flatten the rest."""
WORDS = {
    "argument": "arguments",
    "output": "outputs",
    "saved": "saved for backward",
    "gathered": "gathered",
    "temporary": "temporaries",
    "overhead": "overhead",
}
FILLS = {category: colour(number) for number, category in enumerate(CATEGORIES)} | {
    "overhead": GREY
}


def by_category(memory: Memory) -> dict[str, int]:
    """At the peak."""
    sizes: Counter[str] = Counter()
    if not memory.peak:
        outputs = memory.outputs - memory.aliased
        sizes.update(argument=memory.arguments, output=outputs, temporary=memory.temporaries)
    for buffer in memory.peak:
        sizes[buffer.category] += buffer.nbytes
    return {category: sizes[category] for category in CATEGORIES}


def peak_time(memory: Memory) -> int:
    return max(range(len(memory.course)), key=lambda time: sum(memory.course[time]))


def memory_course(memory: Memory) -> Scene:
    """The overhead is the gaps in one allocation, which is held from start to end."""
    scene, at_peak, capacity = Scene(), by_category(memory), memory.capacity or 0
    has_line = 0 < capacity <= _TALLEST_CAPACITY * memory.total
    scale = _HEIGHT / max(memory.total, capacity if has_line else 0, 1)
    pitch, floor = _WIDTH / len(memory.course), _TOP + _HEIGHT
    scene.write(Label(0, 7, "Memory on a device", 11, bold=True))
    heights, keys = [0.0] * len(memory.course), []
    for number, category in enumerate(CATEGORIES):
        is_overhead = category == "overhead"
        sizes = [at_peak[category] if is_overhead else row[number] for row in memory.course]
        fill = FILLS[category]
        boxes = _steps(heights, [size * scale for size in sizes], pitch, floor)
        heights = [height + size * scale for height, size in zip(heights, sizes)]
        if boxes:
            scene.items.append(Rects(boxes, fill))
            keys.append((fill, f"{WORDS[category]} {format_bytes(at_peak[category])}"))
    x, peak = (peak_time(memory) + 0.5) * pitch, f"peak {format_bytes(memory.total)}"
    half = text_width(peak, 10) / 2
    scene.items.append(Rects([Box(x - 0.5, _TOP - 5, 1, _HEIGHT + 5)], INK))
    scene.write(Label(min(max(x, half), _WIDTH - half), _TOP - 12, peak, 10, "middle"))
    scene.write(Label(0, floor + 9, "start", 10, opacity=MUTED))
    scene.write(Label(_WIDTH, floor + 9, "end", 10, "end", opacity=MUTED))
    left, y = _WIDTH + 10, _TOP - 12
    if capacity:
        ink = FAULT if memory.total > capacity else INK
        said = f"capacity {format_bytes(capacity)}" + ("" if has_line else ", far above")
        scene.write(Label(left + 14, y, said, 10))
        if has_line:
            lines = [Box(0, floor - capacity * scale - 1, _WIDTH, 2), Box(left, y - 1, 10, 2)]
            scene.items.append(Rects(lines, ink))
    # In the order of the layers, so that nothing rests on colour.
    for row, (fill, text) in enumerate(reversed(keys)):
        y = floor - 5 - _LINE * (len(keys) - 1 - row)
        scene.items.append(Rects([Box(left, y - 5, 10, 10)], fill))
        scene.write(Label(left + 14, y, text, 10))
    return scene


def _steps(
    below: Sequence[float], heights: Sequence[float], pitch: float, floor: float
) -> list[Box]:
    """One layer of a stacked chart, with equal neighbours joined."""
    boxes: list[Box] = []
    for time, (base, height) in enumerate(zip(below, heights)):
        box = Box(time * pitch, floor - base - height, pitch, height)
        if boxes and (boxes[-1].y, boxes[-1].h) == (box.y, box.h):
            boxes[-1] = boxes[-1]._replace(w=boxes[-1].w + pitch)
        else:
            boxes.append(box)
    return [box for box in boxes if box.h]


def time_parts(breakdown: Breakdown) -> list[tuple[str, float]]:
    waits = sorted(breakdown.exposed, key=lambda wait: -wait[1])
    parts = [("compute", breakdown.compute), ("memory", breakdown.memory)]
    shown = waits if len(waits) <= _MOST_AXES else waits[: _MOST_AXES - 1]
    parts += [(f"waiting on {format_axes(axes) if axes else 'devices'}", s) for axes, s in shown]
    if rest := waits[len(shown) :]:
        parts.append(("waiting on other axes", sum(seconds for _, seconds in rest)))
    return parts


def time_bars(breakdown: Breakdown) -> Scene:
    """Each part starts where the last one ends, so that together they span the step."""
    scene, parts = Scene(), [(shortened(name, 26), s) for name, s in time_parts(breakdown)]
    scene.write(Label(0, 7, "Where the time goes", 11, bold=True))
    x = left = max(text_width(name, 10) for name, _ in parts) + 6
    for number, (name, seconds) in enumerate(parts):
        y, length = _TOP - 6 + 18 * number, seconds / (breakdown.total or 1) * _BAR
        scene.items += [
            Label(left - 6, y, name, 10, "end"),
            Rects([Box(left, y - 7, _BAR, 14)], GREY, opacity=0.15),
            Rects([Box(x, y - 7, length, 14)], colour(5 + min(number, 2))),
        ]
        scene.write(Label(left + _BAR + 6, y, format_seconds(seconds), 10))
        x += length
    return scene
