"""A treemap of arrays: nested by path, sized by bytes on a device, coloured by split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardbook.model.layout import Layout, axes_in
from shardbook.model.notation import array_type, path_of, placement
from shardbook.model.units import format_axes, format_bytes, plural
from shardbook.views.drawings.bars import add_key
from shardbook.views.render.scene import (
    GREY,
    INK,
    ON_COLOUR,
    PALETTE,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    columns,
    text_width,
)

_WIDTH, _HEIGHT, _TOP = 790, 172, 17
_SIZE, _LINE, _HEADING = 9.5, 11, 13
_MOST_HEADINGS = 2
_FEWEST_LETTERS = 6
_SMALLEST_TILE = 450
"""In square pixels. Smaller ones share a tile, so that a thousand leaves make a light picture."""
WHOLE = "whole on every device"
_WHOLE_FILL, _WHOLE_EDGE = PALETTE[1], "#8A1C00"
_SPLIT_FILLS = [PALETTE[n] for n in (0, 3, 7, 5, 6, 2, 8)]


@dataclass(frozen=True)
class Leaves:
    """Like leaves, which share a tile."""

    name: str
    layout: Layout
    count: int
    pick: str
    copies_differ: bool = False

    @cached_property
    def nbytes(self) -> int:
        return self.count * self.layout.bytes_per_device

    @cached_property
    def split(self) -> str:
        layout = self.layout
        if self.copies_differ:
            return "unequal copies"
        if not layout.mesh or (layout.copies == 1 and not layout.is_split):
            return "not on the mesh" if not layout.unreduced else "unreduced"
        if not layout.is_split:
            return WHOLE
        axes = [a for a, n in layout.mesh.shape.items() if n > 1 and a in axes_in(layout.spec)]
        return f"split over {format_axes(axes)}" if axes else "split without axis names"


@dataclass
class _Node:
    label: str = ""
    children: list[_Node] = field(default_factory=list)
    leaves: list[Leaves] = field(default_factory=list)
    """All below it, the largest first."""

    @cached_property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.leaves)


def _keys(name: str) -> list[str]:
    """A place in a list keeps its brackets."""
    return [f"[{key}]" if key == "*" or key.isdecimal() else key for key in path_of(name)]


def _joined(*keys: str) -> str:
    return ".".join(filter(None, keys)).replace(".[", "[")


def _tree(label: str, paths: Sequence[tuple[list[str], Leaves]]) -> _Node:
    """A chain of single children is one node."""
    below: dict[object, list[tuple[list[str], Leaves]]] = defaultdict(list)
    for number, (path, leaves) in enumerate(paths):
        below[path[0] if path else number].append((path[1:], leaves))
    if len(paths) == 1:
        return _Node(_joined(label, *paths[0][0]), [], [paths[0][1]])
    children = [_tree(key if isinstance(key, str) else "", own) for key, own in below.items()]
    if len(children) == 1:
        children[0].label = _joined(label, children[0].label)
        return children[0]
    return _Node(label, children, [leaves for _, leaves in paths])


def _squarified(sizes: Sequence[float], box: Box) -> Iterator[Box]:
    """Bruls, Huizing and van Wijk's layout, for sizes that do not grow."""
    x, y, w, h = box
    scale = w * h / sum(sizes)
    areas = [size * scale for size in sizes]
    while areas:
        side, count = max(min(w, h), 1e-9), 1

        def worst(row: Sequence[float], side: float = side) -> float:
            thickness = sum(row) / side
            return max(row[0] / thickness**2, thickness**2 / row[-1])

        while count < len(areas) and worst(areas[: count + 1]) <= worst(areas[:count]):
            count += 1
        thickness, at = sum(areas[:count]) / side, 0.0
        for length in (area / thickness for area in areas[:count]):
            yield Box(x, y + at, thickness, length) if w >= h else Box(x + at, y, length, thickness)
            at += length
        x, y, w, h = (
            (x + thickness, y, w - thickness, h) if w >= h else (x, y + thickness, w, h - thickness)
        )
        del areas[:count]


def _ending(path: str, most: int) -> str:
    """The end of a path says most. Empty if too little of it fits."""
    keys = path.split(".")
    endings = (("…" if n else "") + ".".join(keys[n:]) for n in range(len(keys)))
    cut = keys[-1][: most - 1] + "…" if most >= _FEWEST_LETTERS else ""
    return next((text for text in (*endings, cut) if columns(text) <= most), "")


class _Painter:
    def __init__(self) -> None:
        self.scene = Scene()
        self.tiles: dict[str, list[Box]] = defaultdict(list)
        self.labels: list[Label] = []

    def _lines(self, lines: Sequence[str], box: Box, fill: str, *, bold: bool) -> None:
        most = int((box.w - 5) / text_width("m", _SIZE))
        name, *rest = lines
        fitting = [name] if (name := _ending(name, most)) else []
        # A count may join the name, where there is room.
        if name and rest and rest[0].startswith("×") and columns(f"{name} {rest[0]}") <= most:
            fitting = [f"{name} {rest.pop(0)}"]
        fitting += [line for line in rest if name and line and columns(line) <= most]
        for row, line in enumerate(fitting[: int((box.h - 1) // _LINE)]):
            y = box.y + 7 + _LINE * row
            self.labels.append(Label(box.x + 3, y, line, _SIZE, fill=fill, bold=bold))

    def _tile(self, node: _Node, box: Box, label: str) -> None:
        first, count = node.leaves[0], sum(each.count for each in node.leaves)
        layout, size = first.layout, format_bytes(node.nbytes)
        tip = f"{first.name}\n{array_type(layout.dtype, layout.shape)} {placement(layout)}"
        if node.leaves[1:]:
            tip = f"{plural(count, 'small array')}, the largest {tip}"
        elif count > 1:
            tip += f" × {count}"
        self.scene.hotspots.append(
            Hotspot(box, f"{tip}\n{size} per device, {first.split}", (), first.pick)
        )
        inner = Box(box.x + 0.5, box.y + 0.5, max(box.w - 1, 0.3), max(box.h - 1, 0.3))
        self.tiles[first.split].append(Box(*(round(side, 1) for side in inner)))
        is_whole = first.split == WHOLE
        split = "whole" if is_whole else first.split.removeprefix("split ")
        times = f"× {count}" if count > 1 and not node.leaves[1:] else ""
        self._lines([label or "?", times, split, size], box, ON_COLOUR, bold=is_whole)

    def _gathered(self, node: _Node, box: Box) -> list[_Node]:
        """Its children, with the small ones that are split alike as one."""
        least = _SMALLEST_TILE * node.nbytes / (box.w * box.h)
        small: dict[str, list[Leaves]] = defaultdict(list)
        for leaves in (x for child in node.children if child.nbytes < least for x in child.leaves):
            small[leaves.split].append(leaves)
        children = [child for child in node.children if child.nbytes >= least]
        for each in small.values():
            each.sort(key=lambda leaves: -leaves.nbytes)
            count = sum(leaves.count for leaves in each)
            label = f"{count:,} small arrays" if each[1:] else "".join(path_of(each[0].name)[-1:])
            children.append(_Node(label, [], each))
        return sorted(children, key=lambda child: -child.nbytes)

    def paint(self, node: _Node, box: Box, prefix: str = "", headings: int = 0) -> None:
        label = _joined(prefix, node.label)
        if min(box.w, box.h) < 1:
            return  # Its outline would make far too much of it.
        if not node.children:
            self._tile(node, box, label)
            return
        if label and headings < _MOST_HEADINGS and box.h >= 4 * _HEADING and box.w >= 70:
            size = f" {format_bytes(node.nbytes)}"
            has_room = text_width(label + size, _SIZE) + 8 < box.w
            self.scene.items.append(
                Rects([Box(box.x + 1, box.y + 1, box.w - 2, box.h - 2)], INK, 0.1)
            )
            self._lines([label + size if has_room else label], box, INK, bold=not headings)
            box = Box(box.x + 2, box.y + _HEADING, box.w - 4, box.h - _HEADING - 2)
            label, headings = "", headings + 1
        children = self._gathered(node, box)
        for child, inner in zip(children, _squarified([child.nbytes for child in children], box)):
            self.paint(child, inner, label, headings)


def bytes_by_split(everything: Sequence[Leaves]) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for leaves in everything:
        sizes[leaves.split] += leaves.nbytes
    return dict(sorted(sizes.items(), key=lambda pair: -pair[1]))


def model_map(everything: Sequence[Leaves]) -> Scene:
    sized = sorted((leaves for leaves in everything if leaves.nbytes), key=lambda x: -x.nbytes)
    sizes = bytes_by_split(sized)
    splits = sorted(split for split in sizes if split.startswith("split"))
    fills = dict.fromkeys(sizes, GREY) | {WHOLE: _WHOLE_FILL}
    fills |= {split: _SPLIT_FILLS[n % len(_SPLIT_FILLS)] for n, split in enumerate(splits)}
    painter = _Painter()
    scene = painter.scene
    scene.write(Label(0, 7, "The model, by bytes on a device", 11, bold=True))
    painter.paint(_tree("", [(_keys(x.name), x) for x in sized]), Box(0, _TOP, _WIDTH, _HEIGHT))
    for split, boxes in painter.tiles.items():
        edge = _WHOLE_EDGE if split == WHOLE else None
        scene.items.append(Rects(boxes, fills[split], stroke=edge, width=1))
    scene.items += sorted(painter.labels, key=lambda label: (label.fill, label.bold))
    scene.cover(_WIDTH, _TOP + _HEIGHT)
    add_key(
        scene, {f"{split} {format_bytes(n)}": fills[split] for split, n in sizes.items()}, _WIDTH
    )
    return scene
