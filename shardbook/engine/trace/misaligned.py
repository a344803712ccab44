"""Blocks that meet, or are put together, along other dimensions than they were cut from."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax.sharding import PartitionSpec

from shardbook.engine.interop import dimensions, internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import syntax
from shardbook.engine.trace import whole_forms
from shardbook.engine.trace.blocks import REDUCTIONS, Along, Axes, Blocks, spec_with
from shardbook.engine.trace.dataflow import Facts, Scope
from shardbook.engine.trace.sites import Site, Sites
from shardbook.model.layout import Spec, trimmed, with_axes
from shardbook.model.notation import axes_as_python
from shardbook.model.observations import MisalignedBlocks, Rewritten

CUTTING = {"reshape", "split", "slice", "dynamic_slice", "gather", *REDUCTIONS} | {
    "argmax", "argmin", "top_k", "sort"
}  # fmt: skip
"""After these, it may no longer matter how blocks were joined."""


def known_splits(facts: Facts, rank: int) -> Spec:
    """For each dimension, the axes that split it, where that is beyond doubt."""
    along = [x for x in facts if isinstance(x, Along) and isinstance(x.what, tuple)]
    each = ([x for x in along if x.dim == dim - rank] for dim in range(rank))
    return tuple(x[0].what if len(x) == 1 and not x[0].is_merged else () for x in each)  # type: ignore[misc]


def _dims_of(axis: str, spec: Spec) -> list[int]:
    return [dim for dim, axes in enumerate(spec) if axis in axes]


def _is_reordered(one: Axes, other: Axes) -> bool:
    return one != other and set(one) == set(other)


def _meeting(equation: Equation) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Pairs of an operand and its dimension, whose elements meet one by one."""
    if equation.primitive.name == "dot_general":
        pairs = itertools.chain(*dimensions.paired(equation))
        yield from (((0, left), (1, right)) for left, right in pairs)
    elif equation.primitive.name in dimensions.BY_ELEMENT:
        shapes = enumerate(map(shape_of, equation.invars))
        for (one, shape), (other, its) in itertools.combinations(shapes, 2):
            alike = (dim for dim, (n, m) in enumerate(zip(shape, its)) if n == m > 1)
            yield from (((one, dim), (other, dim)) for dim in alike)


def _two_operands(site: Site) -> tuple[ast.expr, ...]:
    """Where the line has them in the equation's order. An einsum may swap its own."""
    match syntax.node_of(site.calls[0]) if site.calls else None:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return left, right
        case ast.Call(_, [left, right]) if whole_forms.called(site) in ("dot", "matmul"):
            return left, right
    return ()


def _spelled(site: Site) -> tuple[str, ...]:
    return tuple(syntax.code_of(site.calls[0].filename, node) for node in _two_operands(site))


def _with_columns_gathered(product: Site, axis: str) -> Rewritten | None:
    nodes, form = _two_operands(product), f"jax.lax.all_gather(…, {axis!r}, axis=1, tiled=True)"
    return product.statement_with(syntax.around(nodes[1], form)) if nodes else None


def _exchanged(site: Site, over: Axes, operand: Facts) -> MisalignedBlocks | None:
    """It cuts the dimension that is split, and joins one that is not."""
    (block,), (result,), params = site.equation.invars, site.equation.outvars, site.equation.params
    cut, joined = params["split_axis"], params["concat_axis"]
    spec = known_splits(operand, len(shape_of(block)))
    # A dimension with one row for each device only says where its parts go.
    if cut == joined or spec[cut] != over or 1 in (shape_of(result)[cut], shape_of(block)[joined]):
        return None
    edits = whole_forms.swapped(site.call) if site.call else ()
    return MisalignedBlocks(
        "",
        site.source,
        cause="exchanged",
        axes=over,
        specs=(spec, with_axes(spec, joined, over)),
        rewritten=site.statement_with(edits) if edits else None,
    )


class Misalignments(Blocks):
    def __init__(self, sites: Sites) -> None:
        self._found: dict[tuple[Site, Var | None], MisalignedBlocks | None] = {}
        self._rings: set[str] = set()
        """Along these axes, each device may see every block in turn."""
        self._scattered: set[tuple[str, int]] = set()
        super().__init__(sites)

    @property
    def found(self) -> Iterator[tuple[Site, Sequence[Var], MisalignedBlocks]]:
        """Each with its site, and the variables whose names it may be given."""
        for (site, result), seen in self._found.items():
            if not seen or not self._rings.isdisjoint(seen.axes):
                continue
            if seen.cause == "gathered" and self._is_undone(site, seen):
                continue
            yield site, [result] if result else site.equation.invars, seen

    def _is_undone(self, gather: Site, seen: MisalignedBlocks) -> bool:
        """It is cut apart again, or its rows are only worked on and then scattered alike."""
        (result,) = gather.equation.outvars
        users = [s for s in self.sites.all if any(x is result for x in s.equation.invars)]
        dim = _dims_of(seen.axes[0], seen.specs[1])[0]
        is_cut = bool(users) and all(internals.operation_name(s.equation) in CUTTING for s in users)
        return is_cut or (seen.axes[0], dim) in self._scattered

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        facts, name = super().step(equation, operands, scope), equation.primitive.name
        if not (scope.site and scope.manual) or scope.site.backward:
            return facts
        kind, site = internals.COLLECTIVE_KINDS.get(name), scope.site.on_a_line
        over = (
            tuple(x for x in jaxprs.collective_axes(equation) if x in scope.manual) if kind else ()
        )
        if kind == "collective-permute":
            self._rings.update(over)
        elif kind == "reduce-scatter":
            self._scattered.update((x, equation.params["scatter_dimension"]) for x in over)
        elif kind == "all-gather" and over and equation.params["tiled"]:
            self._found[scope.site, None] = self._gathered(scope.site, over, operands[0])
        elif kind == "all-to-all" and over and equation.params["tiled"]:
            self._found[scope.site, None] = _exchanged(scope.site, over, operands[0])
        elif len(operands) > 1 and sum(not scope.manual.isdisjoint(x) for x in operands) > 1:
            specs = [known_splits(x, len(shape_of(v))) for v, x in zip(equation.invars, operands)]
            seen = self._unlike(site, equation, specs) or self._diagonal(site, equation, specs)
            if seen or site.equation is equation:
                self._found[site, None] = seen
        return facts

    def _gathered(self, site: Site, over: Axes, operand: Facts) -> MisalignedBlocks | None:
        (block,), params = site.equation.invars, site.equation.params
        spec = known_splits(operand, len(shape_of(block)))
        dim = params["all_gather_dimension"] % len(spec)
        asked = tuple(over if at == dim else () for at in range(len(spec)))
        seen = MisalignedBlocks("", site.source, cause="gathered", axes=over, specs=(spec, asked))
        if params.get("axis_index_groups") or shape_of(block)[dim] == 1:
            return None
        if _is_reordered(spec[dim], over):
            code = axes_as_python(spec[dim])
            return replace(seen, rewritten=whole_forms.with_argument(site, 1, "axis_name", code))
        own = [dims for axis in over if (dims := _dims_of(axis, spec)) and dim not in dims]
        if not own:
            return None
        if own != [own[0][:1]] * len(over) or site.source.is_mapped:
            return seen
        return replace(seen, rewritten=whole_forms.with_argument(site, 2, "axis", str(own[0][0])))

    def _unlike(
        self, site: Site, equation: Equation, specs: Sequence[Spec]
    ) -> MisalignedBlocks | None:
        for pair in _meeting(equation):
            one, other = (specs[number][dim] for number, dim in pair)
            if one and other and (set(one).isdisjoint(other) or _is_reordered(one, other)):
                return MisalignedBlocks(
                    "",
                    site.source,
                    cause="unlike",
                    axes=tuple(dict.fromkeys((*one, *other))),
                    specs=(specs[pair[0][0]], specs[pair[1][0]]),
                    dims=(pair[0][1], pair[1][1]),
                    operands=_spelled(site),
                )
        return None

    def _diagonal(
        self, site: Site, equation: Equation, specs: Sequence[Spec]
    ) -> MisalignedBlocks | None:
        """Of a layer, ``h @ w``. Between pairs, as in attention, it is ``block-local``."""
        if equation.primitive.name != "dot_general":
            return None
        (rows, columns), (left, right) = specs, map(shape_of, equation.invars)
        is_a_layer = dimensions.paired(equation) == ([(len(rows) - 1, 0)], []) and len(right) == 2
        if not is_a_layer or right[1] == 1 or self.is_transposed(equation.invars[1]):
            return None
        for axis in columns[1]:
            for dim in (dim for dim in _dims_of(axis, rows[:-1]) if left[dim] > 1):
                return MisalignedBlocks(
                    "",
                    site.source,
                    cause="diagonal",
                    axes=(axis,),
                    specs=(rows, columns),
                    dims=(dim, 1),
                    operands=_spelled(site),
                    rewritten=_with_columns_gathered(site, axis),
                )
        return None

    def leave(self, equation: Equation, results: Sequence[Facts], scope: Scope) -> None:
        if not scope.site or scope.site.backward:
            return
        blocks = jaxprs.bodies(equation)[0].outvars
        for facts, spec, block, result in zip(
            results, equation.params["out_specs"], blocks, equation.outvars
        ):
            if not self.may_be_jaxs(spec):
                self._found[scope.site, result] = self._returned(
                    scope, facts, spec, shape_of(block)
                )

    def _returned(
        self, scope: Scope, facts: Facts, spec: PartitionSpec, shape: dimensions.Shape
    ) -> MisalignedBlocks | None:
        assert scope.site
        own, given = known_splits(facts, len(shape)), layouts.plain_spec(spec, len(shape))
        asked = tuple(tuple(x for x in axes if x in scope.manual) for axes in given)
        moved = [
            axis
            for dim, axes in enumerate(asked)
            for axis in axes
            # A dimension of 1 stacks the devices' blocks.
            if (dims := _dims_of(axis, own))
            and (shape[dim] > 1 if dim not in dims else _is_reordered(own[dim], axes))
            and len(dims) == 1
        ]
        if not moved:
            return None
        return MisalignedBlocks(
            "",
            scope.site.source,
            cause="returned",
            axes=tuple(moved),
            specs=(spec_with((), facts, len(shape), given), trimmed(given)),
            is_the_cells=scope.site.is_the_cells,
        )
