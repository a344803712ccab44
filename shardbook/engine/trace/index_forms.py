"""A user's index into a table, written so that it counts from the start of the whole array."""

from __future__ import annotations

import ast
import math

from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.blocks import Axes
from shardbook.engine.trace.sites import Site
from shardbook.model.notation import axes_as_python

OFFSET = "jax.lax.axis_index({axes}) * {length}"
_OR_ZERO = ".get(mode='fill', fill_value=0, wrap_negative_indices=False)"


def _subscript(site: Site) -> ast.Subscript | None:
    """Along the first dimension alone."""
    node = syntax.node_of(site.calls[0]) if site.calls else None
    return node if isinstance(node, ast.Subscript) and type(node.slice) is not ast.Tuple else None


def _instead(node: ast.Subscript, kept: ast.expr, form: str) -> list[Edit]:
    """The part that is kept goes at the dots."""
    (opening, closing), outer, inner = form.split("…"), syntax.span_of(node), syntax.span_of(kept)
    return [Edit(outer[:2] + inner[:2], opening), Edit(inner[2:] + outer[2:], closing)]


def own_rows_of(cut: Site, axes: Axes) -> list[Edit]:
    """For ``table[:n]``, if it has rows for every device."""
    table, rows = cut.equation.invars[0], shape_of(cut.equation.outvars[0])[0]
    count = math.prod(table.aval.sharding.mesh.shape[axis] for axis in axes)
    match _subscript(cut):
        case ast.Subscript(array, ast.Slice(None, ast.expr() as stop, None)) as node:
            length = syntax.as_operand(stop, ast.unparse(stop))
            start = OFFSET.format(axes=axes_as_python(axes), length=length)
            if shape_of(table)[0] >= rows * count and not isinstance(stop, ast.UnaryOp):
                return _instead(node, array, f"jax.lax.dynamic_slice_in_dim(…, {start}, {length})")
    return []


def in_the_whole_table(lookup: Site, axes: Axes) -> list[Edit]:
    form = f"jax.lax.all_gather(…, {axes_as_python(axes)}, tiled=True)"
    return syntax.around(node.value, form) if (node := _subscript(lookup)) else []


def in_its_own_block(lookup: Site, axes: Axes, *, is_summed: bool = False) -> list[Edit]:
    """With zeros for other blocks' rows, and a ``psum`` unless one follows."""
    node, literal = _subscript(lookup), axes_as_python(axes)
    if not node or isinstance(node.slice, ast.Slice):
        return []
    if any(isinstance(x, ast.Call | ast.BinOp) for x in ast.walk(node.value)):
        return []  # The table is named twice.
    table = ast.unparse(node.value)
    offset = OFFSET.format(axes=literal, length=f"len({table})")
    form = f"{table}.at[{syntax.as_operand(node.slice, '…')} - {offset}]{_OR_ZERO}"
    return _instead(node, node.slice, form if is_summed else f"jax.lax.psum({form}, {literal})")
