"""The sharding grid: the array, with one tile for each distinct block."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from shardbook.views.drawings import edges, mesh_panel
from shardbook.views.drawings.edges import GAP, Edge
from shardbook.views.render.document import Drawing, Table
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
    shortened,
    text_width,
)

_MOST_TILES_A_SIDE = 32
_MOST_POINTED_SINGLY = 64
_WIDTH_AIMED_AT = 400
_WIDEST_GRID = 640
_CAPTION_SIZE = 10.5
_BREAKS = re.compile(r"(?<=[,-])|(?= )")


def copies_text(layout: Layout, differ: bool = False) -> str:
    if differ:
        return f"{layout.copies} copies that are not all equal"
    if layout.unreduced:
        sums = (
            f"unreduced: the sum of {layout.partials} devices' parts, over "
            f"{format_axes(layout.unreduced)}"
        )
        return sums + (f", {layout.copies} copies" if layout.copies > 1 else "")
    if layout.is_replicated:
        return f"replicated, {layout.copies} copies"
    return plural(layout.copies, "copy", "copies")


def _wrapped(label: str, columns: int) -> list[str]:
    lines: list[str] = []
    for word in _BREAKS.split(label):
        if lines and len(lines[-1] + word) <= columns:
            lines[-1] += word
        else:
            lines.append(word.strip())
    return lines


@dataclass(frozen=True)
class Grid:
    name: str
    layout: Layout
    role: str = ""
    tied: tuple[str, ...] = ()
    compact: bool = False
    """Summarises sooner, so that several fit one screen."""
    picked: int | None = None
    """A device to outline, with its block."""
    narrow: bool = False
    """So that four fit in a row."""
    copies_differ: bool = False

    @cached_property
    def _edges(self) -> tuple[Edge, Edge]:
        most = _MOST_TILES_A_SIDE
        if self.compact and self.layout.mesh:
            most = 16 if len(self.layout.mesh.devices) <= 64 else 8
        return edges.sides(self.layout, most)

    def drawing(self) -> Drawing:
        return Drawing(
            self.scene, (replace(self, compact=False, narrow=False) if self.compact else self).text
        )

    def _caption(self) -> list[str]:
        layout, (rows, cols) = self.layout, self._edges
        lines = [f"{notation.array_type(layout.dtype, layout.shape)}  {notation.placement(layout)}"]
        if layout.mesh:
            size = (
                f"block {format_shape(layout.shard_shape)}, "
                f"{format_bytes(layout.bytes_per_device)} per device"
            )
            lines += (
                [size, copies_text(layout, self.copies_differ)]
                if layout.copies > 1 or layout.unreduced or self.narrow
                else [f"{size}, 1 copy"]
            )
        else:
            lines.append(format_bytes(layout.nbytes))
        if len(layout.shape) > 2:
            lines.append(f"dimension {', '.join(map(str, rows.dims))} down, {cols.dims[0]} across")
        for edge, noun in ((rows, "rows"), (cols, "columns")):
            lines += [f"… stands for {edge.hidden:,} more {noun} of tiles"] if edge.hidden else []
        if self.tied:
            lines.append(f"sharded alike with {some_of(self.tied)}")
        return lines

    def _tiles(self) -> Iterator[tuple[int, int, int]]:
        """Row, column and block number."""
        rows, cols = self._edges
        for (r, row), (c, col) in itertools.product(enumerate(rows.shown), enumerate(cols.shown)):
            if row != GAP and col != GAP:
                yield r, c, rows.offsets[row] + cols.offsets[col]

    def _owners(self, block: Block, most: int) -> str:
        mesh = self.layout.mesh
        if not mesh:
            return "no device"
        ids = (
            format_ids(block.devices, most)
            if most
            else f"{block.devices[0]} +{len(block.devices) - 1}"
        )
        if mesh.processes:
            ids += " p" + format_ids(sorted({mesh.process(d) or 0 for d in block.devices}), 2)
        return f"Σ {ids}" if self.layout.unreduced else ids

    def text(self) -> str:
        rows, cols = self._edges
        cells = [[label] + ["…"] * len(cols.shown) for label in rows.full_labels()]
        for r, c, number in self._tiles():
            cells[r][c + 1] = self._owners(self.layout.blocks[number], 8)
        first, *rest = self._caption()
        title = " ".join(filter(None, [self.role, self.name]))
        heading = "  ".join(filter(None, [title and title + ":", first])) + "  " + "; ".join(rest)
        if not self.layout.mesh:
            return heading
        table = Table(
            ["devices", *cols.full_labels()] if cols.dims else (),
            cells if cols.dims else [["devices", cells[0][1]]],
        )
        return "\n".join([heading, *("    " + line for line in table.lines())])

    def _tile_labels(self, numbers: list[int], size: float, most_lines: int) -> list[list[str]]:
        """The fullest labels that fit, each as its lines."""
        blocks = self.layout.blocks
        room = min(_WIDTH_AIMED_AT / len(self._edges[1].shown), 132)
        columns = max(int((room - 7) / text_width("0", size)), 4)
        for most in (4, 2, 0) if len(blocks[0].devices) > 1 else (4,):
            labels = [self._owners(blocks[number], most) for number in numbers]
            lines = [[t] if len(t) <= columns else _wrapped(t, columns) for t in labels]
            if max(map(len, lines)) <= most_lines:
                return lines
        return [[label] for label in labels]

    def _tile_width(self, labels: list[list[str]], size: float) -> float:
        cols = self._edges[1]
        count = len(cols.shown)
        longest = max((line for lines in labels for line in lines), key=len)
        wanted = [w for w in cols.widths_wanted() if w * count <= _WIDEST_GRID]
        return max(text_width(longest, size) + 7, (84 if self.narrow else 132) / count, *wanted)

    def scene(self) -> Scene:
        layout, (rows, cols), scene = self.layout, self._edges, Scene()
        title = shortened(self.name, 60)
        scene.write(Label(0, 7, title, 13, bold=True))
        after_title = text_width(title, 13) + 8 if title else 0
        scene.write(Label(after_title, 8, self.role, 10, opacity=MUTED))
        tiles = list(self._tiles())
        longest = max(len(rows.shown), len(cols.shown))
        size = 11 if longest <= 8 else 9 if longest <= 16 else 8
        stack = 3 if layout.copies * layout.partials > 1 else 0
        height = max(size + 5 + stack, (92 if rows.dims else 46) / len(rows.shown))
        most_lines = int((height - stack - 3) // (size + 2))
        labels = self._tile_labels([number for _, _, number in tiles], size, most_lines)
        width = self._tile_width(labels, size) + stack
        top = 20 if title or self.role else 0
        y0 = top + cols.height_on_top
        x0 = edges.draw_left(scene, rows, y0, height)
        edges.draw_top(scene, cols, x0, top, width)
        boxes = {
            number: Box(
                x0 + c * width, y0 + r * height + stack, width - 1.5 - stack, height - 1.5 - stack
            )
            for r, c, number in tiles
        }
        self._paint(scene, boxes, stack)
        ink = ON_COLOUR if layout.mesh and layout.size else INK
        scene.items += [
            Label(
                x + w / 2,
                y + (h + (size + 2) * (2 * n + 1 - len(lines))) / 2,
                line,
                size,
                "middle",
                ink,
            )
            for (x, y, w, h), lines in zip(boxes.values(), labels)
            for n, line in enumerate(lines)
        ]
        right, bottom = x0 + width * len(cols.shown), y0 + height * len(rows.shown)
        scene.cover(right, bottom)
        if layout.mesh and len(layout.mesh.devices) > 1:
            labelled = (
                item.box for item in scene.items if isinstance(item, Label) and top < item.y < y0
            )
            right = max([right + 14, *(box.x + box.w + 6 for box in labelled)])
            self._link_to_mesh(scene, boxes, right, max(y0 - 26, top))
        caption = [shortened(line, 100) for line in self._caption()]
        if max(text_width(line, _CAPTION_SIZE) for line in caption) > right - 6:
            bottom = scene.height  # It would run into the mesh.
        for number, line in enumerate(caption):
            scene.write(Label(0, bottom + 10 + 15 * number, line, _CAPTION_SIZE, opacity=0.85))
        return scene

    def _paint(self, scene: Scene, boxes: dict[int, Box], stack: int) -> None:
        if not self.layout.mesh or not self.layout.size:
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

    def _link_to_mesh(self, scene: Scene, tiles: dict[int, Box], x: float, y: float) -> None:
        layout, mesh = self.layout, self.layout.mesh
        assert mesh
        devices = mesh_panel.add_panel(scene, mesh, x, y, layout.block_number, compact=self.compact)

        def tip(block: Block) -> str:
            return f"{block.index} on {format_ids(block.devices, 16)}"

        def both_at_once() -> Iterator[Hotspot]:
            for number, block in enumerate(layout.blocks):
                # A compact panel of this many devices is too fine to point at.
                if number in tiles or not self.compact:
                    own = [tiles[number]] if number in tiles else []
                    yield Hotspot([*own, *map(devices.__getitem__, block.devices)], tip(block))

        if len(devices) > _MOST_POINTED_SINGLY:
            scene.fine_hotspots = both_at_once
        for number, block in enumerate(
            layout.blocks if len(devices) <= _MOST_POINTED_SINGLY else ()
        ):
            tile, marks = (
                [tiles[number]] if number in tiles else [],
                [devices[d] for d in block.devices],
            )
            scene.hotspots += [Hotspot(box, tip(block), marks) for box in tile]
            scene.hotspots += [
                Hotspot(box, f"{mesh.describe_device(device)} holds {block.index}", tile)
                for device, box in zip(block.devices, marks)
            ]
        if self.picked is not None:
            own = tiles.get(layout.block_number[self.picked])
            outlined = [*filter(None, [own]), devices[self.picked]]
            scene.items.append(Rects(outlined, stroke=INK, width=2.5))
