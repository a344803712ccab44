"""A block's edge that is sent to a neighbour, and whether it is put where it lies in the array."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardbook.analysis.findings.draft import grouped
from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import syntax
from shardbook.engine.trace import whole_forms
from shardbook.engine.trace.blocks import Axes, Blocks, splits_in
from shardbook.engine.trace.dataflow import Facts, Scope
from shardbook.engine.trace.device_numbers import ring_steps
from shardbook.engine.trace.partial_sums import RESHAPING
from shardbook.engine.trace.sites import Site, Sites
from shardbook.model.observations import HaloFault, StrayHalo

_KEEPING = RESHAPING | dimensions.BY_ELEMENT
_IN_ORDER = ("slice", "dynamic_slice", "pad", "conv_general_dilated", "reduce_window", "cumsum")
"""They take neighbouring elements for neighbours. A lookup or a product need not."""
_FOLDED = {"add": operator.add, "lt": operator.lt, "select_n": lambda at, *cases: cases[at]}


class _Edge(NamedTuple):
    """Less than half of a block, along a dimension that ``axes`` split."""

    cut: Site
    dim: int
    """From the end."""
    axes: Axes
    start: int
    width: int
    length: int

    @property
    def is_last(self) -> bool:
        return 2 * self.start + self.width > self.length


class _Halo(NamedTuple):
    edge: _Edge
    permute: Site
    over: Axes
    steps: frozenset[int]


class _Joining(NamedTuple):
    halo: _Halo
    site: Site
    is_ahead: bool
    """Of the block's own elements, where the last of the device before belong."""

    @property
    def fault(self) -> HaloFault | None:
        """Of the edge, the direction and the side, the one that differs from the other two."""
        edge, _, over, steps = self.halo
        if over != edge.axes:
            return "axis" if set(over).isdisjoint(edge.axes) else None
        is_its_edge, is_its_way = (
            edge.is_last == self.is_ahead,
            (1 if self.is_ahead else -1) in steps,
        )
        if is_its_way:
            return None if is_its_edge else "edge"
        return "direction" if is_its_edge else "side"


def _mirrored(edge: _Edge) -> list[syntax.Edit]:
    """The index for the other end, if the line spells one for each dimension up to that."""
    node = syntax.node_of(edge.cut.calls[0]) if edge.cut.calls else None
    if not isinstance(node, ast.Subscript) or edge.cut.source.is_mapped:
        return []
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    place = len(shape_of(edge.cut.equation.invars[0])) + edge.dim
    if any(ast.unparse(x) in ("...", "None") for x in parts) or not parts[place:]:
        return []
    match part := parts[place]:
        case ast.Slice(lower, upper, None):
            ends = (
                "" if x is None or ast.unparse(x) == "0" else _negated(x) for x in (upper, lower)
            )
            return [syntax.Edit(syntax.span_of(part), ":".join(ends))]
        case ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
            return [syntax.Edit(syntax.span_of(part), str(-1 - ast.literal_eval(part)))]
    return []


def _negated(node: ast.expr) -> str:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return ast.unparse(node.operand)
    return ast.unparse(ast.UnaryOp(ast.USub(), node))


def _is_from_its_end(edge: _Edge) -> bool:
    """A mirrored index is right only if the last edge is counted from the end, with a minus."""
    edits = _mirrored(edge)
    return bool(edits) and ("-" in edits[0].text) != edge.is_last


class Halos(Blocks):
    needs = "ppermute"

    def __init__(self, sites: Sites) -> None:
        self._joinings: dict[_Joining, None] = {}
        self._rearranged: set[_Joining] = set()
        """What reads these may look for the halo on either side."""
        self.permutes: set[Site] = set()
        """Those that send only an edge. No device sees another's whole block through them."""
        super().__init__(sites)

    @property
    def joined(self) -> set[Site]:
        """The permutes whose edges are put beside a block."""
        return {joining.halo.permute for joining in self._joinings}

    @property
    def observations(self) -> Iterator[StrayHalo]:
        free = {joining for joining in self._rearranged if joining.fault == "side"}
        stray = (joining for joining in self._joinings if joining.fault and joining not in free)
        for group in grouped(stray, lambda x: (x.fault, x.halo.edge.axes)):
            (halo, site, is_ahead), fault = group[0], group[0].fault
            assert fault
            yield StrayHalo(
                "",
                halo.permute.source,
                fault=fault,
                axes=halo.edge.axes,
                over=halo.over,
                dim=len(shape_of(halo.edge.cut.equation.invars[0])) + halo.edge.dim,
                is_last=halo.edge.is_last,
                is_ahead=is_ahead,
                joined=site.source,
                others=tuple(other.halo.permute.source for other in group[1:]),
                rewritten=whole_forms.statements(map(self._mending, group)),
            )

    def _mending(self, stray: _Joining) -> tuple[Site, list[syntax.Edit]]:
        """No edits if the same code also makes a halo that needs none, or others."""

        def culprit(joining: _Joining) -> Site:
            return joining.halo.edge.cut if stray.fault == "edge" else joining.halo.permute

        site, edge = culprit(stray), stray.halo.edge
        alike = (x for x in self._joinings if culprit(x).calls[:1] == site.calls[:1])
        if any(x.fault != stray.fault for x in alike):
            return site, []
        if stray.fault == "edge" and _is_from_its_end(edge):
            (edit,) = _mirrored(edge)
            return site, [syntax.Edit(edit.span[:2] * 2, ""), edit]
        return site, whole_forms.sent_back(site) if stray.fault == "direction" else []

    def _numbers(self, atom: Var) -> list[int]:
        """An index that is written out, though JAX may take a few steps over it. Else empty."""
        if not jaxprs.is_variable(atom):
            return [] if shape_of(atom) else [int(atom.val)]
        maker = self.sites.maker(atom)
        if not maker or maker.primitive not in (*_FOLDED, *RESHAPING, "concatenate"):
            return []
        given = list(map(self._numbers, maker.equation.invars))
        if maker.primitive in _FOLDED:
            return list(map(_FOLDED[maker.primitive], *given))
        return [number for each in given for number in each] if all(given) else []

    def _starts(self, equation: Equation) -> dict[int, int]:
        """By dimension, where a slice or a write begins, as far as that is known."""
        name, atoms = equation.primitive.name, equation.invars
        if name == "slice":
            return dict(enumerate(equation.params["start_indices"]))
        if name.startswith("scatter"):
            dims, numbers = dimensions.updated(equation), self._numbers(atoms[1])
            return dict(zip(dims, numbers)) if len(dims) == len(numbers) else {}
        each = map(self._numbers, atoms[-len(shape_of(atoms[0])) :])
        return {dim: numbers[0] for dim, numbers in enumerate(each) if numbers}

    def _edges(self, cut: Site, equation: Equation, block: Facts) -> list[_Edge]:
        before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
        splits = ((dim, axes) for dim, axes in splits_in(block).items() if -dim <= len(before))
        narrow = [(dim, axes) for dim, axes in splits if 2 * after[dim] < before[dim]]
        # A corner goes to a neighbour's neighbour.
        for dim, axes in narrow if len(narrow) == 1 else ():
            start = self._starts(equation).get(dim + len(before))
            if start is not None and not start < before[dim] / 2 < start + after[dim]:
                return [_Edge(cut, dim, axes, start, after[dim], before[dim])]
        return []

    def _sent(self, permute: Site, edge: _Edge) -> Iterator[_Halo]:
        if steps := ring_steps(permute.equation):
            self.permutes.add(permute)
            yield _Halo(edge, permute, jaxprs.collective_axes(permute.equation), steps)

    def _sides(self, equation: Equation, operands: Sequence[Facts]) -> Iterator[tuple[_Halo, bool]]:
        """Each halo that it joins to a block or writes into one, and whether ahead of the rest."""
        name, shape = equation.primitive.name, shape_of(equation.outvars[0])
        for number, facts in enumerate(operands):
            halos = [fact for fact in facts if isinstance(fact, _Halo)]
            if len(halos) != 1 or -halos[0].edge.dim > len(shape):
                continue
            (halo,), dim = halos, halos[0].edge.dim + len(shape)
            if name == "concatenate":
                lengths = [shape_of(atom)[dim] for atom in equation.invars]
                is_along = equation.params["dimension"] == dim and max(lengths) > lengths[number]
                if is_along and lengths[number] == halo.edge.width:
                    yield halo, number < lengths.index(max(lengths))
            elif number and splits_in(operands[0]).get(halo.edge.dim) == halo.edge.axes:
                start = self._starts(equation).get(dim)
                if start is not None:
                    yield halo, 2 * start + halo.edge.width < shape[dim]

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        facts, name = super().step(equation, operands, scope), equation.primitive.name
        if not (scope.site and scope.manual and equation.outvars) or name in _KEEPING:
            return facts
        pieces, site = {x for x in facts if isinstance(x, _Edge | _Halo)}, scope.site.on_a_line
        joined = {x for x in facts if isinstance(x, _Joining)}
        facts -= pieces | joined
        if site.backward:
            return facts
        is_a_write = name.startswith(("concatenate", "scatter", "dynamic_update_slice"))
        is_rolled = internals.operation_name(scope.site.equation).startswith("roll")
        if is_rolled or not (is_a_write or name.startswith(_IN_ORDER)):
            self._rearranged |= joined
        if name in ("slice", "dynamic_slice"):
            return facts.union(self._edges(site, equation, operands[0]))
        if name == "ppermute" and len(pieces) == 1 and isinstance(edge := pieces.pop(), _Edge):
            return facts.union(self._sent(scope.site, edge))
        if not is_a_write:
            return facts
        new = [_Joining(halo, site, ahead) for halo, ahead in self._sides(equation, operands)]
        self._joinings.update(dict.fromkeys(new))
        return facts.union(joined, new)
