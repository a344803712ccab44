"""Pages about arrays: one, a pytree of them, or one device's share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shardbook.analysis.folding import Folded, bytes_per_device, like_leaves
from shardbook.model import notation
from shardbook.model.layout import Layout
from shardbook.model.record import Value
from shardbook.model.units import format_bytes, format_shape, plural, some_of
from shardbook.views.drawings import blocks
from shardbook.views.drawings.grid import Grid, copies_text
from shardbook.views.render.document import (
    Brief,
    Document,
    Drawing,
    Lazily,
    Paragraph,
    Part,
    Row,
    Table,
)

MOST_ROWS = 40
_MOST_TILES_FOLDED = 4096


def value_drawing(
    value: Value,
    role: str = "",
    *,
    compact: bool = False,
    picked: int | None = None,
    narrow: bool = False,
) -> Drawing | None:
    if value.layout:
        grid = Grid(
            value.name, value.layout, role, value.tied, compact, picked, narrow, value.copies_differ
        )
        return grid.drawing()
    return blocks.blocks_drawing(value) if value.blocks else None


def summary(value: Value) -> str:
    """One line on a value's type and placement."""
    if value.blocks and not value.layout:
        text = (
            f"{notation.array_type(value.dtype, value.shape)} per device, "
            f"{blocks.varying_text(value)}"
        )
    else:
        where = (
            notation.placement(value.layout)
            if value.layout
            else ""
            if value.removed
            else "sharding unknown"
        )
        text = f"{notation.array_type(value.dtype, value.shape)} {where}".strip()
    if value.removed:
        text += " (removed by the compiler)"
    if value.copies_differ:
        text += ", with copies that are not all equal"
    if value.tied:
        text += f", alike {some_of(value.tied)}"
    return text


def value_document(value: Value, role: str = "", picked: int | None = None) -> list[Part]:
    drawing = value_drawing(value, role, picked=picked)
    if drawing is None:
        return [Paragraph(f"{summary(value)}. {value.remark}".strip(), lead=f"{value.name}:")]
    if value.remark and value.layout:
        return [drawing, Paragraph(value.remark, "muted")]
    return [drawing]


def _copies(layout: Layout, differ: bool) -> str:
    if differ:
        return f"{layout.copies}, not all equal"
    return (
        copies_text(layout)
        if layout.unreduced
        else f"{layout.copies}, whole"
        if layout.is_replicated
        else str(layout.copies)
    )


def _leaf_row(group: Folded[Value]) -> list[str]:
    value, layout = group.first, group.first.layout
    cells = ["unknown", "", "", ""]
    if layout:
        size = format_bytes(bytes_per_device(group.items))
        cells = [
            notation.placement(layout),
            format_shape(layout.shard_shape),
            size,
            _copies(layout, value.copies_differ),
        ]
    name = Brief.of(group.name, 40, notation.short_name)
    name = name.between("", f" × {len(group.items)}") if group.items[1:] else name
    return [value.role, name, notation.array_type(value.dtype, value.shape), *cells]


def leaf_table(
    values: Sequence[Value],
    shown: int | None = MOST_ROWS,
    *,
    roles: bool = False,
    picks: Mapping[int, str] | None = None,
) -> list[Part]:
    """A row for each leaf. If there are too many to show, like ones share one, largest first."""
    groups = like_leaves(values)
    groups.sort(key=lambda group: -bytes_per_device(group.items))
    budget, drawn = _MOST_TILES_FOLDED, set()
    is_short = len(values) <= MOST_ROWS
    for value in values if is_short else (group.first for group in groups):
        budget -= (
            min(len(value.layout.mesh.devices), 64) if value.layout and value.layout.mesh else 1
        )
        if budget < 0:
            break
        drawn.add(id(value))
    if shown is None or len(values) <= shown:
        groups = [Folded(value.name, [value]) for value in values]
    hidden = [value for group in groups[shown:] for value in group.items]
    start, size = 0 if roles else 1, format_bytes(bytes_per_device(hidden))
    header = ["role", "array", "type", "sharding", "block", "per device", "copies"]
    table = Table(
        header[start:],
        Lazily(lambda group: _leaf_row(group)[start:], groups),
        Lazily(
            lambda x: (
                value_drawing(x.first, compact=not is_short) if id(x.first) in drawn else None
            ),
            groups,
        ),
        code=range(1 - start, 5 - start),
        anchors=[picks[id(group.first)] for group in groups] if picks else (),
        shown=shown,
        rest=f"and {plural(len(hidden), 'smaller array')}, {size} per device",
    )
    return [table]


def mesh_lines(values: Sequence[Value]) -> list[Part]:
    meshes = [v.layout.mesh if v.layout else v.blocks.mesh if v.blocks else None for v in values]
    return [Paragraph(mesh.describe(), "muted") for mesh in dict.fromkeys(filter(None, meshes))]


def arrays_document(values: Sequence[Value]) -> Document:
    if not values:
        return [Paragraph("There are no arrays here.", "muted")]
    if len(values) == 1 and values[0].name == values[0].variable:
        return [*mesh_lines(values), *value_document(values[0])]
    if not all(value.layout for value in values):
        shown = [part for value in values[:MOST_ROWS] for part in value_document(value)]
        if len(values) > MOST_ROWS:
            shown.append(Paragraph(f"and {len(values) - MOST_ROWS} more", "muted"))
        return [*mesh_lines(values), *shown]
    whole = sum(value.layout.nbytes for value in values if value.layout)
    total = (
        f"{plural(len(values), 'array')}: {format_bytes(whole)} in all, "
        f"{format_bytes(bytes_per_device(values))} per device"
    )
    return [*mesh_lines(values), *leaf_table(values), Paragraph(total)]


def notations(value: Value) -> list[Part]:
    layout = value.layout
    if not layout or not layout.mesh:
        return []
    rows = []
    if layout.spec is not None:
        rows.append(("PartitionSpec", notation.placement(layout)))
        rows.append(("JAX type", notation.jax_type(layout)))
    rows.append(("XLA", Brief.of(notation.xla_annotation(layout), 160)))
    return [
        Table((), rows + [(f"axis {axis}", role) for axis, role in notation.axis_roles(layout)])
    ]


def device_document(value: Value, device: int, corner: np.ndarray | str) -> Document:
    if value.layout and value.layout.mesh:
        mesh, block = value.layout.mesh, value.layout.block_on(device)
        shape = tuple(stop - start for start, stop in block.ranges)
        holds = f"holds {value.name}{block.index}"
    else:
        assert value.blocks
        mesh, shape, holds = (
            value.blocks.mesh,
            value.shape,
            f"holds {notation.array_type(value.dtype, value.shape)}",
        )
    heading = Paragraph(holds, lead=mesh.describe_device(device))
    if isinstance(corner, str):
        return [heading, Paragraph(corner, "muted")]
    return [heading, Paragraph("\n".join(blocks.matrix_lines(corner, shape, (16, 16))), "code")]


def side_by_side(values: Sequence[Value]) -> Row:
    drawings = (
        value_drawing(
            v, "" if v.role == "intermediate" else v.role, compact=True, narrow=len(values) > 3
        )
        for v in values
    )
    return Row(list(filter(None, drawings)))
