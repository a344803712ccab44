"""Whether a block's sum is divided by the block's own count, and so wants a ``pmean``.

The numbers alone cannot tell: with two rows on each device, half a sum looks like a mean.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from shardbook.engine.interop.aliases import Equation
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.blocks import splits_in
from shardbook.engine.trace.dataflow import Facts
from shardbook.engine.trace.sites import Site

_OF_NUMBERS = ("len", "float", "int", "float32", "prod")


class _Sum(NamedTuple):
    terms: int
    rows: int
    devices: int
    dims: Set[int | None]
    """Those that are split, counted from either end. None stands for all."""


def _is_a_size(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) or syntax.name_called(node) == "len"


def _divisor(scaling: Site) -> ast.expr | None:
    """The side that is a number, with its variables written out."""
    match syntax.node_of(scaling.calls[0]):
        case ast.BinOp(left, ast.Mult(), right):
            sides = [right, left]
        case ast.BinOp(right=right) | ast.AugAssign(value=right) | ast.Call(args=[_, right]):
            sides = [right]
        case _:
            sides = []
    for side in (syntax.inlined(x, scaling.calls[0], _is_a_size) for x in sides):
        calls = (x for x in ast.walk(side) if isinstance(x, ast.Call))
        if all(syntax.name_called(call) in _OF_NUMBERS for call in calls):
            return side
    return None


def _dims_counted(node: ast.AST) -> Iterator[int | None]:
    match node:
        case ast.Call(ast.Name("len")):
            yield 0
        case ast.Subscript(ast.Attribute(attr="shape"), ast.Constant(int(dim))):
            yield dim
        case ast.Subscript(ast.Attribute(attr="shape"), ast.UnaryOp(_, ast.Constant(int(dim)))):
            yield -dim
        case ast.Attribute(attr="size" | "shape"):
            yield None
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _dims_counted(child)


def may_count_the_block(scaling: Site) -> bool:
    """Not if its line scales by a number that is written out, or that comes from elsewhere."""
    node = syntax.node_of(scaling.calls[0]) if scaling.calls else None
    divisor = _divisor(scaling) if isinstance(node, ast.BinOp | ast.AugAssign) else None
    return not divisor or bool([*_dims_counted(divisor)])


def axes_counted(scaling: Site) -> set[str]:
    """Those whose devices its line divides by, as ``/ axis_size('d')`` or ``/ psum(1, 'd')``."""
    node = syntax.node_of(scaling.calls[0]) if scaling.calls else None
    match node:
        case ast.BinOp(_, ast.Div(), divisor) | ast.AugAssign(_, ast.Div(), divisor):
            count = syntax.inlined(divisor, scaling.calls[0], _is_a_size)
        case _:
            return set()
    match syntax.name_called(count), count:
        case ("axis_size", ast.Call(args=[axes])) | (
            "psum",
            ast.Call(args=[ast.Constant(1), axes]),
        ):
            names = [getattr(x, "value", None) for x in getattr(axes, "elts", [axes])]
            return {*map(str, names)} if all(isinstance(x, str) for x in names) else set()
    return set()


class BlockCounts:
    def __init__(self) -> None:
        self.means: set[Site] = set()
        self.miscounted: dict[Site, str] = {}
        """With a divisor that comes from the block's count, but is no multiple of it."""
        self._sums: dict[Site, _Sum] = {}

    def note(self, site: Site, total: Equation, operands: Sequence[Facts], axes: Set[str]) -> None:
        shapes, params = list(map(shape_of, total.invars)), total.params
        split = [[d for d, own in splits_in(x).items() if axes & {*own}] for x in operands]
        is_a_product = total.primitive.name == "dot_general"
        summed = params["dimension_numbers"][0][0] if is_a_product else params.get("axes", ())
        self._sums[site] = _Sum(
            terms=math.prod(shapes[0][dim] for dim in summed),
            rows=math.prod(shapes[0][dim] for dim in split[0] if -dim <= len(shapes[0])),
            devices=math.prod(total.invars[0].aval.sharding.mesh.shape.get(x, 1) for x in axes),
            dims={
                None,
                *(n for x, own in zip(shapes, split) for d in own for n in (d, d + len(x))),
            },
        )

    def divided(self, site: Site, scaling: Site, number: float) -> None:
        if site not in self._sums or not math.isfinite(number):
            return
        terms, rows, devices, dims = self._sums[site]

        def is_among(*counts: float) -> bool:
            return any(math.isclose(number, count, rel_tol=1e-6) for count in counts)

        if scaling.calls[:1] == site.calls[:1] or not scaling.calls:
            is_a_mean = is_among(terms, rows)
        elif not (divisor := _divisor(scaling)):
            is_a_mean = False
        elif not dims.isdisjoint(_dims_counted(divisor)):
            if any(isinstance(x, ast.Add | ast.Sub) for x in ast.walk(divisor)):
                self.miscounted[site] = ast.unparse(divisor)
                return
            multiple = rows * round(number / max(rows, 1)) * isinstance(divisor, ast.BinOp)
            is_a_mean = is_among(terms, rows, multiple)
        else:  # A variable from elsewhere may hold either count.
            is_a_variable = isinstance(divisor, ast.Name | ast.Attribute)
            is_the_whole = is_among(terms * devices, rows * devices)
            is_a_mean = is_a_variable and is_among(terms, rows) and not is_the_whole
        if is_a_mean:
            self.means.add(site)
