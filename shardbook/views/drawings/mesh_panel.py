"""The devices of a mesh, side by side."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from shardbook.model.mesh import MeshInfo
from shardbook.model.units import format_axes
from shardbook.views.render.document import Document, Drawing, Paragraph, Table
from shardbook.views.render.scene import (
    INK,
    MUTED,
    ON_COLOUR,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    colour,
    every_nth,
    shortened,
    text_width,
)

_LONGEST_SIDE = 32
_MOST_LABELLED = 64


def arrangement(mesh: MeshInfo, longest: int = _LONGEST_SIDE) -> tuple[int, str]:
    """How many devices go in a row, and a legend for the directions."""
    count = len(mesh.devices)
    if len(mesh.axes) > 1 and max(mesh.sizes[-1], count // mesh.sizes[-1]) <= longest:
        return mesh.sizes[-1], f"{format_axes(mesh.axes[:-1])} down, {mesh.axes[-1]} across"
    across = min(count, 4) if count <= 8 else min(2 ** math.ceil(math.log2(count) / 2), longest)
    return across, f"along {format_axes(mesh.axes)}" if mesh.axes else "devices"


def device_label(mesh: MeshInfo, device: int) -> str:
    return f"{device} p{mesh.process(device)}" if mesh.processes else str(device)


def _cell(mesh: MeshInfo, style: str) -> tuple[float, float, float]:
    """A device's width, height and font size, which is 0 if it has no label."""
    count = len(mesh.devices)
    if style == "compact" and count > 16:
        side = 10.0 if count <= 64 else 7.0 if count <= 256 else 5.0
        return side, side, 0
    if style != "large" and count > _MOST_LABELLED:
        side = 10.0 if count <= 256 else 7.0
        return side, side, 0
    size = 9 if style != "large" or count > _MOST_LABELLED else 13 if count <= 16 else 11
    widest = max(text_width(device_label(mesh, device), size) for device in mesh.devices)
    width = max(widest + 7, size * (3 if size == 13 else 2.2))
    return width, size * (2.2 if count <= 16 else 1.7), size


def add_panel(
    scene: Scene,
    mesh: MeshInfo,
    x: float,
    y: float,
    colours: Mapping[int, int],
    *,
    compact: bool = False,
) -> dict[int, Box]:
    """Draws the legend at ``y`` and the devices below it. Gives each device's box."""
    lines = arrangement(mesh)[1].replace(" down, ", " down,\n").split("\n")
    for line in lines:
        scene.write(Label(x, y + 6, shortened(line, 24), 9, opacity=MUTED))
        y += 11
    return _add_devices(scene, mesh, x, y + 4, colours, "compact" if compact else "plain")


def _add_devices(
    scene: Scene, mesh: MeshInfo, x: float, y: float, colours: Mapping[int, int], style: str
) -> dict[int, Box]:
    across, (width, height, size) = arrangement(mesh)[0], _cell(mesh, style)
    gap = 1.5 if width > 5 else 1
    boxes = {
        device: Box(x + at % across * width, y + at // across * height, width - gap, height - gap)
        for at, device in enumerate(mesh.devices)
    }
    by_fill = defaultdict(list)
    for device, box in boxes.items():
        by_fill[colour(colours[device]) if device in colours else None].append(box)
    for fill, same in by_fill.items():
        scene.items.append(Rects(same, fill) if fill else Rects(same, INK, 0.12))
    for device, box in boxes.items() if size else ():
        ink = ON_COLOUR if device in colours else INK
        scene.items.append(
            Label(
                box.x + box.w / 2,
                box.y + box.h / 2,
                device_label(mesh, device),
                size,
                "middle",
                ink,
            )
        )
    scene.cover(x + across * width, y + math.ceil(len(boxes) / across) * height)
    return boxes


def _mesh_scene(mesh: MeshInfo) -> Scene:
    """Where the rows and columns are the mesh's own, their edges name the axes."""
    scene, (across, legend) = Scene(), arrangement(mesh)
    if len(mesh.axes) < 2 or not legend.endswith(" across"):
        scene.write(Label(0, 6, shortened(legend, 60), 10, opacity=MUTED))
        boxes = _add_devices(scene, mesh, 0, 15, {}, "large")
    else:
        places = [
            [f"{shortened(a, 12)}={n}" for n in range(size)] for a, size in mesh.shape.items()
        ]
        rows = [" ".join(place) for place in itertools.product(*places[:-1])]
        width, height, _ = _cell(mesh, "large")
        longest = text_width(places[-1][-1], 9)
        x = max(text_width(rows[-1], 9) + 6, longest / 2)
        boxes = _add_devices(scene, mesh, x, 15, {}, "large")
        for at, text in enumerate(rows):
            scene.items.append(Label(x - 6, 14 + (at + 0.5) * height, text, 9, "end", INK, MUTED))
        for at in range(0, across, every_nth(longest + 4, width)):
            scene.write(Label(x + (at + 0.5) * width, 6, places[-1][at], 9, "middle", INK, MUTED))
    scene.hotspots += [Hotspot(box, mesh.describe_device(d)) for d, box in boxes.items()]
    return scene


def mesh_document(mesh: MeshInfo) -> Document:
    def describe() -> str:
        across, legend = arrangement(mesh)
        labels = [device_label(mesh, device) for device in mesh.devices]
        labels += [""] * (-len(labels) % across)
        rows = [labels[at : at + across] for at in range(0, len(labels), across)]
        return "\n".join([legend, *Table((), rows).lines()])

    return [Paragraph(mesh.describe(), "muted"), Drawing(lambda: _mesh_scene(mesh), describe)]
