"""The devices of a mesh, side by side."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from shardbook.model.mesh import MeshInfo
from shardbook.model.units import format_axes
from shardbook.views.document import Document, Drawing, Paragraph, Table
from shardbook.views.scene import (
    INK,
    MUTED,
    ON_COLOUR,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    colour,
    shortened,
    text_width,
)

_LONGEST_SIDE = 32
_MOST_LABELLED = 64


def arrangement(mesh: MeshInfo, longest: int = _LONGEST_SIDE) -> tuple[int, str]:
    """How many devices go in a row, and a legend for the directions."""
    count = len(mesh.devices)
    if len(mesh.axes) > 1 and max(mesh.sizes[-1], count // mesh.sizes[-1]) <= longest:
        return mesh.sizes[-1], f"{format_axes(mesh.axes[:-1])}↓ {mesh.axes[-1]}→"
    across = min(count, 4) if count <= 8 else min(2 ** math.ceil(math.log2(count) / 2), longest)
    return across, f"{format_axes(mesh.axes)}→" if mesh.axes else "devices"


def device_label(mesh: MeshInfo, device: int) -> str:
    return f"{device} p{mesh.process(device)}" if mesh.processes else str(device)


def add_panel(
    scene: Scene,
    mesh: MeshInfo,
    x: float,
    y: float,
    colours: Mapping[int, int],
    *,
    large: bool = False,
) -> dict[int, Box]:
    """Draws the legend at ``y`` and the devices below it. Gives each device's box."""
    across, legend = arrangement(mesh)
    count = len(mesh.devices)
    labelled = count <= _MOST_LABELLED or large
    size = 11 if large and count <= _MOST_LABELLED else 9
    width = height = 10.0 if count <= 256 else 7.0
    if labelled:
        widest = max(text_width(device_label(mesh, device), size) for device in mesh.devices)
        width, height = max(widest + 7, size * 2.2), size * (2.2 if count <= 16 else 1.7)
    scene.write(Label(x, y + 6, shortened(legend, 24), 10, opacity=MUTED))
    boxes = {
        device: Box(
            x + at % across * width, y + 15 + at // across * height, width - 1.5, height - 1.5
        )
        for at, device in enumerate(mesh.devices)
    }
    by_fill = defaultdict(list)
    for device, box in boxes.items():
        by_fill[colour(colours[device]) if device in colours else None].append(box)
    for fill, same in by_fill.items():
        scene.items.append(Rects(same, fill) if fill else Rects(same, INK, 0.12))
    for device, box in boxes.items() if labelled else ():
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
    scene.cover(x + across * width, y + 15 + math.ceil(count / across) * height)
    return boxes


def mesh_document(mesh: MeshInfo) -> Document:
    def draw() -> Scene:
        scene = Scene()
        boxes = add_panel(scene, mesh, 0, 0, {}, large=True)
        scene.hotspots += [Hotspot(box, mesh.describe_device(d)) for d, box in boxes.items()]
        return scene

    def describe() -> str:
        across, legend = arrangement(mesh)
        labels = [device_label(mesh, device) for device in mesh.devices]
        labels += [""] * (-len(labels) % across)
        rows = [labels[at : at + across] for at in range(0, len(labels), across)]
        return "\n".join([legend, *Table((), rows).lines()])

    return [Paragraph(mesh.describe(), "muted"), Drawing(draw, describe)]
