"""A program as one flat list of steps on arrays, with its loops and calls opened."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Jaxpr, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.read.outline.indexing import can_follow, indexing
from shardbook.engine.read.useful_work import own_flops
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.layout import Spec

Indices = tuple[int | None, ...]
_VIEWS = internals.RELABELLING | internals.IDENTITIES | {"broadcast_in_dim", "iota", "slice"}
_BRIEF = 8
"""A view that lasts no more equations than this is taken to be fused away."""
_DECISIVE = frozenset({"dot_general", "conv_general_dilated", "gather", internals.RAGGED_DOT})
"""Their operands can disagree on how the result is to be split."""


@dataclass(eq=False, slots=True)
class Node:
    """An array. Each of its dimensions has a number of its own."""

    dims: range
    shape: tuple[int, ...]
    itemsize: float
    is_data: bool = False
    """Whether it depends on an argument. Any device can make any block of one that does not."""
    is_late: bool = False
    """Whether it waits for a matrix multiplication."""
    is_view: bool = False
    maker: Site | None = None
    """The last decisive step behind it."""

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * self.itemsize


@dataclass(eq=False, slots=True)
class Step:
    name: str
    operands: list[tuple[Node, Indices]]
    results: list[tuple[Node, Indices]]
    count: float
    site: Site | None
    flops: float = 0
    whole: frozenset[int] = frozenset()
    shifts: tuple[tuple[int, int], ...] = ()
    needs: Sequence[Spec | None] = ()
    """For the operands and then the results."""

    @property
    def is_decisive(self) -> bool:
        return self.name in _DECISIVE


@dataclass
class _Scope:
    parent: Site | None
    count: float
    is_manual: bool = False
    nodes: dict[Var, Node] = field(default_factory=dict)


def _in_order(node: Node) -> tuple[Node, Indices]:
    return node, tuple(range(len(node.shape)))


def _whole(node: Node) -> tuple[Node, Indices]:
    return node, (None,) * len(node.shape)


class Steps:
    def __init__(self, program: Program) -> None:
        self.all: list[Step] = []
        self.made: dict[tuple[Site, Var], Node] = {}
        self.unfollowed: dict[str, None] = {}
        self.dimensions = 0
        self._site_of = {id(site.equation): site for site in program.sites.all}
        self.inputs = {v: self._node(v, is_data=True) for v in program.jaxpr.invars}
        self.outputs, self.peak = self._body(
            program.jaxpr, list(self.inputs.values()), _Scope(None, 1)
        )

    def _node(
        self, atom: Var, *, is_data: bool = False, is_late: bool = False, is_view: bool = False
    ) -> Node:
        shape, dtype = shape_of(atom), getattr(atom.aval, "dtype", None)
        first, self.dimensions = self.dimensions, self.dimensions + len(shape)
        itemsize = 0 if dtype is None else layouts.itemsize(dtype)
        return Node(range(first, self.dimensions), shape, itemsize, is_data, is_late, is_view)

    def _body(
        self, jaxpr: Jaxpr, operands: Sequence[Node], scope: _Scope
    ) -> tuple[list[Node], list[Node]]:
        """Its results, and the temporaries at its peak."""
        nodes = scope.nodes = dict(zip(jaxpr.invars, operands))

        def read(atom: Var) -> Node:
            return jaxprs.is_variable(atom) and nodes.get(atom) or self._node(atom)

        spans: dict[Node, list[int]] = {}
        inside: list[list[Node]] = []
        for time, equation in enumerate(jaxpr.eqns):
            given = list(map(read, equation.invars))
            site = self._site_of.get(id(equation))
            results, peak = self._equation(equation, given, site or scope.parent, scope)
            nodes.update(zip(equation.outvars, results))
            self.made.update(((site, v), x) for v, x in zip(equation.outvars, results) if site)
            inside.append(peak)
            for node in filter(spans.__contains__, given):
                spans[node][1] = time
            spans.update((node, [time, time]) for node in results if node not in given)
        results = list(map(read, jaxpr.outvars))
        for node in results:
            spans.pop(node, None)
        return results, [] if scope.is_manual else _at_the_peak(spans, inside)

    def _same(self, source: Node, target: Node, site: Site | None, count: float) -> None:
        """Of the two, one may have a first dimension more, which a loop steps along."""
        rank = min(len(source.shape), len(target.shape))
        ends = [
            (node, (*[None] * (len(node.shape) - rank), *range(rank))) for node in (source, target)
        ]
        self.all.append(Step("copy", ends[:1], ends[1:], count, site))

    def _equation(
        self, equation: Equation, given: list[Node], site: Site | None, scope: _Scope
    ) -> tuple[list[Node], list[Node]]:
        name, bodies = equation.primitive.name, jaxprs.bodies(equation)
        if name in ("scan", "while"):
            return self._loop(equation, given, site, scope)
        if name == "cond":
            return self._branches(equation, given, site, scope)
        if name == "shard_map":
            return self._mapped(equation, given, site, scope), []
        if name in internals.REF_ENDS:
            return given, []
        if (
            name in internals.REF_ACCESSES
            and (dims := internals.ref_dimensions(equation)) is not None
        ):
            return self._access(equation, dims, given, site, scope), []
        if len(bodies) == 1 and len(bodies[0].invars) == len(given):
            return self._body(bodies[0], given, _Scope(site, scope.count, scope.is_manual))
        return self._primitive(equation, given, site, scope) if equation.outvars else [], []

    def _access(
        self,
        equation: Equation,
        dims: list[int | None],
        given: list[Node],
        site: Site | None,
        scope: _Scope,
    ) -> list[Node]:
        """A ``Ref`` is one array throughout, and what goes in or out is split as it is."""
        ref, count = given[0], scope.count
        indices = tuple(dims.index(dim) if dim in dims else None for dim in range(len(ref.shape)))
        if equation.primitive.name != "get":
            self.all.append(Step("copy", [_in_order(given[1])], [(ref, indices)], count, site))
        if dims == list(range(len(ref.shape))):
            return [ref] * len(equation.outvars)
        results = [self._node(atom, is_data=True, is_view=True) for atom in equation.outvars]
        if equation.primitive.name == "get":
            self.all.append(Step("copy", [(ref, indices)], [_in_order(*results)], count, site))
        return results

    def _loop(
        self, equation: Equation, given: list[Node], site: Site | None, scope: _Scope
    ) -> tuple[list[Node], list[Node]]:
        params, body = equation.params, jaxprs.bodies(equation)[-1]
        if equation.primitive.name == "scan":
            (first, carried), count = internals.scan_arity(equation), scope.count * params["length"]
        else:
            given, first = given[params["cond_nconsts"] :], params["body_nconsts"]
            carried, count = len(equation.outvars), scope.count
        inner = given[:first]
        for number, (atom, outer) in enumerate(zip(body.invars[first:], given[first:])):
            is_carry = number < carried
            inner.append(self._node(atom, is_data=True, is_late=is_carry or outer.is_late))
            self._same(outer, inner[-1], site, scope.count if is_carry else count)
        ends, peak = self._body(body, inner, _Scope(site, count, scope.is_manual))
        results = inner[first:][:carried]
        for end, start in zip(ends, results):
            self._same(end, start, site, count)
        for atom, end in zip(equation.outvars[carried:], ends[carried:]):
            results.append(self._node(atom, is_data=True, is_late=True))
            self._same(end, results[-1], site, count)
        return results, peak

    def _branches(
        self, equation: Equation, given: list[Node], site: Site | None, scope: _Scope
    ) -> tuple[list[Node], list[Node]]:
        results = [self._node(atom, is_data=True, is_late=True) for atom in equation.outvars]
        peaks = []
        for body in jaxprs.bodies(equation):
            ends, peak = self._body(body, given[1:], _Scope(site, scope.count, scope.is_manual))
            peaks.append(peak)
            for end, result in zip(ends, results):
                self._same(end, result, site, scope.count)
        return results, max(peaks, key=_bytes_of)

    def _mapped(
        self, equation: Equation, given: list[Node], site: Site | None, scope: _Scope
    ) -> list[Node]:
        """The body's dimensions are followed, but its cost is the same for any layout."""
        (body,), params = jaxprs.bodies(equation), equation.params
        blocks = [self._node(atom) for atom in body.invars]
        ends, _ = self._body(body, blocks, _Scope(site, 0, is_manual=True))
        results = [self._node(atom, is_data=True, is_late=True) for atom in equation.outvars]
        for source, target in (*zip(given, blocks), *zip(ends, results)):
            self._same(source, target, site, 0)
        specs = zip((*params["in_specs"], *params["out_specs"]), (*given, *results))
        needs = [layouts.plain_spec(spec, len(node.shape)) for spec, node in specs]
        ends_of = list(map(_whole, given)), list(map(_whole, results))
        self.all.append(Step("shard_map", *ends_of, scope.count, site, needs=needs))
        return results

    def _primitive(
        self, equation: Equation, given: list[Node], site: Site | None, scope: _Scope
    ) -> list[Node]:
        name = equation.primitive.name
        flags = {
            "is_data": any(node.is_data for node in given),
            "is_late": name in _DECISIVE or any(node.is_late for node in given),
            "is_view": name in _VIEWS,
        }
        results = [self._node(atom, **flags) for atom in equation.outvars]
        largest = max(given, key=lambda node: math.prod(node.shape), default=None)
        for node in results:
            node.maker = site if name in _DECISIVE else largest.maker if largest else None
        step = Step(name, [], [], scope.count, site, own_flops(equation))
        self.all.append(step)
        if not can_follow(equation):
            if not scope.is_manual and any(node.shape for node in given):
                self.unfollowed[f"{name} on {site.source.label}" if site else name] = None
            step.operands, step.results = list(map(_whole, given)), list(map(_whole, results))
            return results
        found, rank = indexing(equation), len(results[0].shape)
        step.operands = [(node, tuple(x)) for node, x in zip(given, found.operands)]
        step.results = [
            _in_order(node) if len(node.shape) == rank else _whole(node) for node in results
        ]
        step.whole = frozenset(found.whole)
        step.shifts = tuple((index, by) for index, by in found.shifts.items() if by)
        if site and site.equation is equation and (asked := site.asked) is not None:
            step.needs = asked, asked
        return results

    def consumers(self) -> Counter[tuple[Node, str, Indices, bool]]:
        """How many operations of one kind take each array in the same way."""
        return Counter(
            (node, step.name, indices, bool(step.site and step.site.backward))
            for step in self.all
            if step.is_decisive
            for node, indices in step.operands
        )


def _bytes_of(nodes: Sequence[Node]) -> float:
    return sum(node.nbytes for node in nodes)


def _at_the_peak(spans: dict[Node, list[int]], inside: list[list[Node]]) -> list[Node]:
    kept = {node: x for node, x in spans.items() if not node.is_view or x[1] - x[0] > _BRIEF}
    changes = [0.0] * (len(inside) + 1)
    for node, (start, end) in kept.items():
        changes[start] += node.nbytes
        changes[end + 1] -= node.nbytes
    totals = [live + _bytes_of(x) for live, x in zip(itertools.accumulate(changes), inside)]
    if not totals:
        return []
    time = totals.index(max(totals))
    return [*(node for node, (start, end) in kept.items() if start <= time <= end), *inside[time]]
