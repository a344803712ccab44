"""An exchange in a loop: each receiver's load over the iterations, against its capacity."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardbook.model.exchange import Exchange
from shardbook.model.units import plural
from shardbook.views.render.document import Drawing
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

_MOST_PANELS = 16
_ACROSS = 8
_MOST_BARS = 32
_PANEL = Box(0, 0, 96, 40)


def load_chart(
    runs: Sequence[Exchange], receiver: int | None = None, current: int | None = None
) -> Drawing:
    """``current`` is an iteration to outline."""
    capacity, devices = runs[0].output_rows, runs[0].devices
    each = [dict(zip(run.devices, run.traffic.sum(axis=0).tolist())) for run in runs]
    loads = {device: np.array([load.get(device, 0) for load in each]) for device in devices}
    ranked = sorted(devices, key=lambda device: -loads[device].max())
    shown = sorted(sorted(ranked, key=lambda device: device != receiver)[:_MOST_PANELS])
    per_bar, most = -(-len(runs) // _MOST_BARS), int(loads[ranked[0]].max())
    title = (
        f"Rows received in each of {len(runs):,} iterations. The line is the room: {capacity:,}."
    )
    title += f" A bar is the most of {per_bar}." if per_bar > 1 else ""
    title += f" The busiest {len(shown)} of {len(devices)}." if len(shown) < len(devices) else ""

    def describe() -> str:
        over = sum(max(load.values()) > capacity for load in each)
        worst = f"device {ranked[0]} gets {most:,} in iteration {loads[ranked[0]].argmax()}"
        return f"{title} At the most, {worst}; the room is exceeded in {plural(over, 'iteration')}."

    def draw() -> Scene:
        scene, scale = Scene(), _PANEL.h / max(most, capacity, 1)
        scene.write(Label(0, 6, title, 10, opacity=MUTED))
        for at, device in enumerate(shown):
            x, floor = (
                at % _ACROSS * (_PANEL.w + 14),
                20 + _PANEL.h + at // _ACROSS * (_PANEL.h + 24),
            )
            starts = range(0, len(runs), per_bar)
            width, bars = _PANEL.w / len(starts), dict[str, list[Box]]({ACCENT: [], FAULT: []})
            for n, load in enumerate(np.maximum.reduceat(loads[device], starts).tolist()):
                column = Box(x + n * width, floor - _PANEL.h, width - 0.6, _PANEL.h)
                bars[FAULT if load > capacity else ACCENT].append(
                    column._replace(y=floor - load * scale, h=load * scale)
                )
                scene.hotspots.append(Hotspot(column, f"iteration {starts[n]}: {load:,} rows"))
                if current is not None and n == current // per_bar:
                    scene.items.append(Rects([column], INK, 0.15))
            scene.items += [Rects(boxes, fill) for fill, boxes in bars.items()]
            scene.items.append(Rects([Box(x, floor - capacity * scale, _PANEL.w, 0.8)], INK, 0.7))
            scene.write(Label(x, floor + 8, f"device {device}", 9, bold=device == receiver))
            scene.cover(x + _PANEL.w, floor)
        return scene

    return Drawing(draw, describe)
