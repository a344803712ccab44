"""A value inside ``shard_map``: one card for each device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from shardbook.model.notation import array_type
from shardbook.model.record import Blocks, Value
from shardbook.model.units import format_axes, format_shape, plural
from shardbook.views.drawings import mesh_panel
from shardbook.views.render.document import Drawing
from shardbook.views.render.scene import (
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

_MOST_CARDS = 16
_MOST_LISTED = 64
_CARD = (3, 6)


def format_number(number: object, digits: int = 4) -> str:
    value = np.asarray(number).item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e12:
        return str(int(value))
    if isinstance(value, float) and 10 ** (digits - 1) <= abs(value) < 1e12:
        # An exponent would take more room than the digits that it hides.
        return f"{value:.2f}".rstrip("0").rstrip(".") if digits > 2 else f"{value:.0f}"
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else str(value)


def format_array(array: np.ndarray) -> str:
    if not array.ndim:
        return format_number(array)
    return "[" + ", ".join(map(format_array, array)) + "]"


def matrix_lines(array: np.ndarray, shape: tuple[int, ...], most: tuple[int, int]) -> list[str]:
    """The leading rows and columns, aligned, with … wherever the block of ``shape`` goes on."""
    if not array.size:
        return ["empty"]
    array = np.atleast_1d(array)
    whole = (*shape, *array.shape[len(shape) :])  # A key has a further dimension of integers.
    places = list(itertools.islice(np.ndindex(array.shape[:-1]), most[0]))
    cells = [list(map(format_number, array[place][: most[1]])) for place in places]
    width = max(len(cell) for row in cells for cell in row)
    ending, lines, expected = " …" if whole[-1] > len(cells[0]) else "", [], 0
    for place, row in zip(places, cells):
        number = sum(at * math.prod(whole[dim + 1 : -1]) for dim, at in enumerate(place))
        lines += ["…"] * (number > expected) + [" ".join(x.rjust(width) for x in row) + ending]
        expected = number + 1
    return lines + ["…"] * (expected < math.prod(whole[:-1]))


def varying_text(value: Value) -> str:
    if value.varying is None:
        return "varying axes unknown (check_vma is off)"
    return (
        f"varies along {format_axes(value.varying)}"
        if value.varying
        else "the same on every device"
    )


def block_shape(value: Value, manual: Sequence[str]) -> tuple[int, ...]:
    """As the body saw it: only manual axes divide it."""
    layout = value.layout
    if not (layout and layout.mesh) or layout.spec is None:
        return value.shape
    parts = (layout.mesh.size(a for a in axes if a in manual) for axes in layout.spec)
    return tuple(size // count for size, count in zip(value.shape, parts))


def blocks_drawing(value: Value) -> Drawing:
    blocks = value.blocks
    assert blocks
    mesh, shape = blocks.mesh, block_shape(value, blocks.manual)
    kind = f"{array_type(value.dtype, shape)} on each device, {varying_text(value)}"
    devices = [device for device in mesh.devices if device in blocks.corners]
    notes = [value.remark] if value.remark else []

    def describe() -> str:
        lines = [f"{value.name}: {kind}", *notes]
        for device in devices[:_MOST_LISTED]:
            corner = blocks.corners[device]
            is_whole = corner.shape[: len(shape)] == shape
            cut = "" if is_whole else f" (the first {format_shape(corner.shape)})"
            lines.append(f"{mesh.describe_device(device)}: {format_array(corner)}{cut}")
        if len(devices) > _MOST_LISTED:
            lines.append(f"and {plural(len(devices) - _MOST_LISTED, 'more device')}")
        return "\n    ".join(lines)

    def draw() -> Scene:
        scene = Scene()
        title = shortened(value.name, 60)
        scene.write(Label(0, 7, title, 13, bold=True))
        scene.write(Label(text_width(title, 13) + 8, 8, "per device", 10, opacity=0.7))
        if devices:
            _cards(scene, blocks, devices[:_MOST_CARDS], shape, _classes(value, blocks))
        else:
            boxes = mesh_panel.add_panel(scene, mesh, 0, 18, _classes(value, blocks))
            scene.hotspots += [Hotspot(box, mesh.describe_device(d)) for d, box in boxes.items()]
        more = []
        if len(devices) > _MOST_CARDS:
            more.append(f"the first {_MOST_CARDS} of {len(devices)} devices")
        for line in (
            *kind.replace("device, ", "device,\n").split("\n"),
            *more,
            *(part for note in notes for part in note.replace(". ", ".\n").split("\n")),
        ):
            scene.write(Label(0, scene.height + 7, line, 10.5, opacity=0.85))
        return scene

    return Drawing(draw, describe)


def _classes(value: Value, blocks: Blocks) -> dict[int, int]:
    """Devices that must hold the same values share a colour."""
    axes = blocks.manual if value.varying is None else value.varying
    return {
        device: n for n, row in enumerate(blocks.mesh.arranged(axes).tolist()) for device in row
    }


def _cards(
    scene: Scene,
    blocks: Blocks,
    devices: list[int],
    shape: tuple[int, ...],
    classes: dict[int, int],
) -> None:
    mesh = blocks.mesh
    cards = {
        d: [
            mesh.describe_device(d).removeprefix("device "),
            *matrix_lines(blocks.corners[d], shape, _CARD),
        ]
        for d in devices
    }
    width = max(text_width(line, 9.5) for lines in cards.values() for line in lines) + 12
    height = max(map(len, cards.values())) * 12 + 8
    across = mesh_panel.arrangement(mesh, 4)[0]
    across = max(1, min(across, int(1000 // width)))
    for at, (device, lines) in enumerate(cards.items()):
        box = Box(at % across * width, 20 + at // across * height, width - 3, height - 3)
        scene.items.append(Rects([box], colour(classes[device])))
        scene.items += [
            Label(box.x + 4, box.y + 8 + 12 * row, line, 9.5, fill=ON_COLOUR, bold=not row)
            for row, line in enumerate(lines)
        ]
        values = matrix_lines(blocks.corners[device], shape, (16, 16))
        scene.hotspots.append(Hotspot(box, "\n".join([mesh.describe_device(device), *values])))
        scene.cover(box.x + width, box.y + height)
