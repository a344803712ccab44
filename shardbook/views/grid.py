"""The sharding grid: the array, with one tile for each distinct block."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from shardbook.model import notation
from shardbook.model.layout import Block, Layout
from shardbook.model.units import (
    format_axes,
    format_bytes,
    format_ids,
    format_shape,
    plural,
    some_of,
)
from shardbook.views import mesh_panel
from shardbook.views.document import Drawing, Table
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

_MOST_TILES_A_SIDE = 32
_HEAD, _TAIL = 10, 2
_GAP = -1
_WIDEST_GRID = 760


class _Edge:
    """One side of the grid, which runs over one dimension or, at higher ranks, several."""

    def __init__(self, layout: Layout, dims: Sequence[int]) -> None:
        self.dims = dims
        self.ranges = list(itertools.product(*map(layout.edges, dims)))
        strides = [math.prod(layout.counts[dim + 1 :]) for dim in dims]
        steps = [
            range(0, layout.counts[dim] * stride, stride) for dim, stride in zip(dims, strides)
        ]
        self.offsets = list(map(sum, itertools.product(*steps)))
        self.axes = [axis for dim in dims for axis in layout.spec[dim]] if layout.spec else []
        self._sizes = [layout.mesh.shape[axis] for axis in self.axes] if layout.mesh else []
        count = len(self.ranges)
        self.shown = list(range(count))
        if count > _MOST_TILES_A_SIDE:
            self.shown = [*range(_HEAD), _GAP, *range(count - _TAIL, count)]
        self.hidden = count - len(self.shown) + 1 if _GAP in self.shown else 0

    def range_label(self, tile: int) -> str:
        return "…" if tile == _GAP else ",".join(f"{a}:{b}" for a, b in self.ranges[tile])

    def bands(self, level: int) -> Iterator[tuple[int, int, str]]:
        """Each run of shown tiles with one index along an axis: first, length and label."""
        span, first = math.prod(self._sizes[level + 1 :]), 0
        for band, run in itertools.groupby(
            self.shown, lambda tile: None if tile == _GAP else tile // span
        ):
            length = len(list(run))
            if band is not None:
                yield (
                    first,
                    length,
                    f"{shortened(self.axes[level], 12)}={band % self._sizes[level]}",
                )
            first += length

    def full_labels(self) -> list[str]:
        labels = [[] for _ in self.shown]  # type: list[list[str]]
        for level in range(len(self.axes)):
            for first, length, label in self.bands(level):
                for at in range(first, first + length):
                    labels[at].append(label)
        return [
            " ".join([*names, self.range_label(tile)]) for names, tile in zip(labels, self.shown)
        ]


def _sides(layout: Layout) -> tuple[list[int], list[int]]:
    """The dimensions that run down and across. Every split one is among them."""
    rank = len(layout.shape)
    split = [dim for dim, count in enumerate(layout.counts) if count > 1]
    if rank < 2:
        return [], list(range(rank))
    if len(split) > 1:
        return split[:-1], split[-1:]
    return (split if split and split[0] < rank - 1 else [rank - 2]), [rank - 1]


def copies_text(layout: Layout) -> str:
    if layout.unreduced:
        sums = (
            f"unreduced: the sum of {layout.partials} devices' parts, over "
            f"{format_axes(layout.unreduced)}"
        )
        return sums + (f", {layout.copies} copies" if layout.copies > 1 else "")
    if layout.is_replicated:
        return f"replicated, {layout.copies} copies"
    return plural(layout.copies, "copy", "copies")


class Grid:
    def __init__(self, name: str, layout: Layout, role: str = "", tied: Sequence[str] = ()) -> None:
        self._name, self._layout, self._role, self._tied = name, layout, role, tied

    @cached_property
    def _edges(self) -> tuple[_Edge, _Edge]:
        down, across = _sides(self._layout)
        return _Edge(self._layout, down), _Edge(self._layout, across)

    def drawing(self) -> Drawing:
        return Drawing(self.scene, self.text)

    def _caption(self) -> list[str]:
        layout, (rows, cols) = self._layout, self._edges
        lines = [f"{notation.array_type(layout.dtype, layout.shape)}  {notation.placement(layout)}"]
        if layout.mesh:
            size = (
                f"block {format_shape(layout.shard_shape)}, "
                f"{format_bytes(layout.bytes_per_device)} per device"
            )
            lines += (
                [size, copies_text(layout)]
                if layout.copies > 1 or layout.unreduced
                else [f"{size}, 1 copy"]
            )
        else:
            lines.append(format_bytes(layout.nbytes))
        if len(layout.shape) > 2:
            lines.append(
                f"↓ dimension {', '.join(map(str, rows.dims))}  → dimension {cols.dims[0]}"
            )
        for edge, noun in ((rows, "rows"), (cols, "columns")):
            lines += [f"… stands for {edge.hidden:,} more {noun} of tiles"] if edge.hidden else []
        return lines + [f"sharded alike with {some_of(self._tied)}"] * bool(self._tied)

    def _tiles(self) -> Iterator[tuple[int, int, int]]:
        """Row, column and block number."""
        rows, cols = self._edges
        for (r, row), (c, col) in itertools.product(enumerate(rows.shown), enumerate(cols.shown)):
            if row != _GAP and col != _GAP:
                yield r, c, rows.offsets[row] + cols.offsets[col]

    def _owners(self, block: Block, most: int) -> str:
        mesh = self._layout.mesh
        if not mesh:
            return "no device"
        ids = (
            format_ids(block.devices, most)
            if most
            else f"{block.devices[0]} +{len(block.devices) - 1}"
        )
        if mesh.processes:
            ids += " p" + format_ids(sorted({mesh.process(d) or 0 for d in block.devices}), 2)
        return "Σ " * bool(self._layout.unreduced) + ids

    def text(self) -> str:
        rows, cols = self._edges
        cells = [[label] + ["…"] * len(cols.shown) for label in rows.full_labels()]
        for r, c, number in self._tiles():
            cells[r][c + 1] = self._owners(self._layout.blocks[number], 8)
        first, *rest = self._caption()
        title = " ".join(filter(None, [self._role, self._name]))
        heading = "  ".join(filter(None, [title and title + ":", first])) + "  " + "; ".join(rest)
        if not self._layout.mesh:
            return heading
        table = Table(
            ["devices", *cols.full_labels()] if cols.dims else (),
            cells if cols.dims else [["devices", cells[0][1]]],
        )
        return "\n".join([heading, *("    " + line for line in table.lines())])

    def _tile_labels(self, numbers: list[int], size: float) -> tuple[list[str], float]:
        """The fullest labels that fit, and the tile width for them."""
        count, blocks = len(self._edges[1].shown), self._layout.blocks
        for most in (4, 2, 0):
            labels = [self._owners(blocks[number], most) for number in numbers]
            width = text_width(max(labels, key=len), size) + 7
            if width * count <= _WIDEST_GRID or len(blocks[0].devices) < 2:
                break
        return labels, max(width, 132 / count)

    def scene(self) -> Scene:
        layout, (rows, cols), scene = self._layout, self._edges, Scene()
        title = shortened(self._name, 60)
        scene.write(Label(0, 7, title, 13, bold=True))
        scene.write(
            Label(text_width(title, 13) + 8 * bool(title), 8, self._role, 10, opacity=MUTED)
        )
        tiles = list(self._tiles())
        longest = max(len(rows.shown), len(cols.shown))
        size = 11 if longest <= 8 else 9 if longest <= 16 else 8
        labels, width = self._tile_labels([number for _, _, number in tiles], size)
        stack = 3 * (layout.copies * layout.partials > 1 and longest <= 16)
        height = max(size + 5 + stack, (92 if rows.dims else 36) / len(rows.shown))
        if len(cols.shown) <= 8 and cols.dims:
            width = max(width, *(text_width(cols.range_label(t), 9) + 6 for t in cols.shown))
        width += stack
        top = 20 if title or self._role else 0
        x0 = self._left_edge(scene, top + 14 * len(cols.axes) + 13 * len(cols.dims), height)
        y0 = self._top_edge(scene, x0, top, width)
        boxes = {
            number: Box(
                x0 + c * width, y0 + r * height + stack, width - 1.5 - stack, height - 1.5 - stack
            )
            for r, c, number in tiles
        }
        self._paint(scene, boxes, stack)
        ink = ON_COLOUR if layout.mesh and layout.size else INK
        scene.items += [
            Label(x + w / 2, y + h / 2, text, size, "middle", ink)
            for (x, y, w, h), text in zip(boxes.values(), labels)
        ]
        right = x0 + width * len(cols.shown)
        scene.cover(right, y0 + height * len(rows.shown))
        if layout.mesh and len(layout.mesh.devices) > 1:
            self._link_to_mesh(scene, boxes, right + 14, max(y0 - 15, top))
        for line in self._caption():
            scene.write(Label(0, scene.height + 7, shortened(line, 100), 10.5, opacity=0.85))
        return scene

    def _paint(self, scene: Scene, boxes: dict[int, Box], stack: int) -> None:
        if not self._layout.mesh or not self._layout.size:
            scene.items.append(Rects(list(boxes.values()), INK, 0.06, INK, 0.7, dashed=True))
            return
        by_fill = defaultdict(list)
        for number, box in boxes.items():
            by_fill[colour(number)].append(box)
        for fill, same in by_fill.items():
            if stack:  # A second card behind the tile says that there are copies.
                scene.items.append(
                    Rects([Box(x + stack, y - stack, w, h) for x, y, w, h in same], fill, 0.5)
                )
            scene.items.append(Rects(same, fill, stroke=ON_COLOUR if stack else None, width=0.5))

    def _left_edge(self, scene: Scene, y0: float, height: float) -> float:
        rows, x = self._edges[0], 0.0
        for level in range(len(rows.axes)):
            bands = list(rows.bands(level))
            x += max(text_width(label, 9) for _, _, label in bands) + 3
            scene.items += [
                Label(x - 3, y0 + (first + n / 2) * height, label, 9, "end")
                for first, n, label in bands
            ]
            scene.items.append(
                Rects(
                    [
                        Box(x, y0 + first * height + 1, 1.5, n * height - 3.5)
                        for first, n, _ in bands
                    ],
                    INK,
                    0.5,
                )
            )
            x += 6
        if rows.dims:
            labels = list(map(rows.range_label, rows.shown))
            x += text_width(max(labels, key=len), 9) + 4
            scene.items += [
                Label(x - 4, y0 + (at + 0.5) * height, text, 9, "end", opacity=MUTED)
                for at, text in enumerate(labels)
            ]
        return x

    def _top_edge(self, scene: Scene, x0: float, y: float, width: float) -> float:
        cols = self._edges[1]

        def spaced(spans: list[tuple[int, int, str]], opacity: float) -> None:
            """Skips a label that would touch the one before it."""
            free = x0 - 4.0
            for first, length, text in spans:
                span = text_width(text, 9)
                left = x0 + first * width + max((length * width - span) / 2, 0)
                if left >= free + 4:
                    scene.write(Label(left, y + 5, text, 9, opacity=opacity))
                    free = left + span

        for level in range(len(cols.axes)):
            bands = list(cols.bands(level))
            spaced(bands, 1.0)
            scene.items.append(
                Rects(
                    [
                        Box(x0 + first * width + 1, y + 11, n * width - 3.5, 1.5)
                        for first, n, _ in bands
                    ],
                    INK,
                    0.5,
                )
            )
            y += 14
        if cols.dims:
            y += 1
            spaced([(at, 1, cols.range_label(tile)) for at, tile in enumerate(cols.shown)], MUTED)
            y += 12
        return y

    def _link_to_mesh(self, scene: Scene, tiles: dict[int, Box], x: float, y: float) -> None:
        layout, mesh = self._layout, self._layout.mesh
        assert mesh
        overhang = max(
            (
                i.box.x + i.box.w
                for i in scene.items
                if isinstance(i, Label) and i.y > 16 and i.anchor == "start"
            ),
            default=0,
        )
        devices = mesh_panel.add_panel(scene, mesh, max(x, overhang + 6), y, layout.block_number)
        for number, block in enumerate(layout.blocks):
            index, tile = block.index, [tiles[number]] if number in tiles else []
            marks = [devices[device] for device in block.devices]
            scene.hotspots += [
                Hotspot(box, f"{index} on {format_ids(block.devices, 16)}", marks) for box in tile
            ]
            scene.hotspots += [
                Hotspot(box, f"{mesh.describe_device(d)} holds {index}", tile)
                for d, box in zip(block.devices, marks)
            ]
