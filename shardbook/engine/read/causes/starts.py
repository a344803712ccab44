"""Where a dimension is made that no input has, as the rows of a batch that is drawn or reshaped."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardbook.engine.interop import dimensions, internals
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bits, shape_of, union
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.reflect import handed_on, syntax
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain
from shardbook.model.layout import axes_in, with_axes


class Start(NamedTuple):
    site: Site
    variable: Var
    dim: int


class Starts:
    """Unlike an origin, a dimension starts anew wherever its length changes."""

    def __init__(self, origins: Origins, lost_at: Site | None = None) -> None:
        self._lost_at = lost_at
        self._origins, jaxpr = origins, origins.program.jaxpr
        self._all: list[Start | None] = []
        """By their bits in the marks. None for an input's."""
        self._bits: dict[Start, int] = {}
        self._of_length: dict[int, int] = defaultdict(int)
        self._marks = {v: tuple(self._new(None, n) for n in shape_of(v)) for v in jaxpr.invars}
        dimensions.follow(jaxpr, list(self._marks.values()), self._visit)

    def _new(self, start: Start | None, length: int) -> int:
        bit = 1 << len(self._all)
        self._all.append(start)
        self._of_length[length] |= bit
        return bit

    def _mark(self, here: Start, given: int) -> int:
        length = shape_of(here.variable)[here.dim]
        if kept := given & self._of_length[length]:
            return kept
        if here not in self._bits:  # A loop's body is visited more than once.
            self._bits[here] = self._new(here, length)
        return self._bits[here]

    def _drops_its_indices(self, site: Site) -> bool:
        """Their split would not go on from a lookup that lost its table's, nor in a type."""
        is_a_lookup = internals.operation_name(site.equation) in ("gather", "take")
        return is_a_lookup and (site is self._lost_at or self._origins.is_typed)

    def _visit(self, equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        site = self._origins.site_of.get(id(equation))
        for number, variable in enumerate(equation.outvars) if site else ():
            assert site
            given: Iterable[tuple[int, int]] = enumerate(results[number])
            if self._drops_its_indices(site):
                given = ((dim, mask & union(operands[0])) for dim, mask in given)
            marks = tuple(self._mark(Start(site, variable, dim), mask) for dim, mask in given)
            results[number] = self._marks[variable] = marks

    def of(self, variable: Var, dim: int) -> list[Start]:
        """Empty if an input has it. A broadcast only follows others, and so comes last."""
        found = [self._all[number] for number in bits(self._mask(variable, dim))]
        own = [start for start in found if start and not start.site.backward]
        own.sort(
            key=lambda x: (x.site is not self._lost_at, x.site.primitive == "broadcast_in_dim")
        )
        return own if all(found) else []

    def _mask(self, variable: Var, dim: int) -> int:
        return self._marks[variable][dim] if variable in self._marks else 0

    def dims_in(self, variable: Var, start: Start) -> Iterator[int]:
        marks = enumerate(self._marks.get(variable, ()))
        return (dim for dim, mask in marks if mask & self._bits[start])

    def name_of(self, start: Start) -> str:
        """Keys are made in one type, and handed on in another."""
        values = (value for *_, value in self._origins.program.expressions.giving(start.site))
        alike = (value for value in values if start.dim in self.dims_in(value, start))
        return self._origins.name_of(start.site, start.variable, *itertools.islice(alike, 1))

    def reach(self, variable: Var, dim: int) -> float:
        """The FLOP of the forward pass's products whose results have it."""
        own, work = self._mask(variable, dim), self._origins.work.items()
        return sum(flops for result, flops in work if union(self._marks.get(result, ())) & own)

    def for_leaves(self, start: Start, axes: tuple[str, ...]) -> Constrain | None:
        """Around a ``tree.map`` that gives each leaf this dimension, and none another split."""
        program, length = self._origins.program, shape_of(start.variable)[start.dim]
        at = next((x for x in start.site.calls if handed_on.of_each_leaf(syntax.node_of(x))), None)
        if not at or program.vmaps.mapped(at) != () or start.site.is_differentiated:
            return None
        expressions = program.expressions
        leaves = [leaf for run in expressions.runs(at) for _, leaf in expressions.ends(run)]
        dim = next((dim for leaf in leaves for dim in self.dims_in(leaf, start)), None)
        if dim is None or any(shape_of(leaf)[dim:][:1] != (length,) for leaf in leaves):
            return None
        if any(set(axes_in(self._origins.inherited(leaf))) - set(axes) for leaf in leaves):
            return None
        return Constrain(at, ((*[()] * dim, axes),), is_for_leaves=True)

    def constraint(self, start: Start, axes: tuple[str, ...]) -> Constrain | None:
        """On the nearest expression of the user's, with these axes on that dimension."""
        if change := self.for_leaves(start, axes):
            return change
        program = self._origins.program
        at, value = constraints.place_for(program, start.site, start.variable) or (None, None)
        if not at or (dim := next(self.dims_in(value, start), None)) is None:
            return None
        spec = with_axes(self._origins.inherited(value), dim, axes)
        return constraints.constrain(program, at, spec)
