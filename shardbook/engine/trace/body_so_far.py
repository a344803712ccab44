"""What is known of a ``shard_map``'s values while its body is traced, or once that has failed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardbook.engine.interop import internals, unfinished
from shardbook.engine.interop.aliases import Array, Equation, Jaxpr, Var
from shardbook.engine.trace.dataflow import NOTHING, Facts, Scope
from shardbook.engine.trace.differing import Differing
from shardbook.engine.trace.dropped import unused_calls
from shardbook.engine.trace.misaligned import CUTTING, Misalignments
from shardbook.engine.trace.sites import Attribution, Sites


class BodySoFar(Differing, Misalignments):
    """Blocks that a collective has joined in the wrong place keep that as a fact."""

    is_typed = True

    def __init__(self, body: unfinished.Body, cell_file: str | None) -> None:
        self._sizes, self._attribution = body.sizes, Attribution(cell_file)
        self._scope = Scope(manual=frozenset(body.sizes))
        (first, _), *inner = body.levels
        empty = Sites(first.replace(eqns=[], outvars=[]), self._attribution)
        super().__init__(empty, unused_calls(first, self._attribution))
        specs = [None] * (len(first.invars) - len(body.in_specs)) + list(body.in_specs)
        self._follow(first, [self.placed(*x, self._scope.manual) for x in zip(specs, first.invars)])
        for jaxpr, outer in inner:
            self._follow(jaxpr, [self._known(outer.get(v)) for v in jaxpr.invars])

    def _follow(self, jaxpr: Jaxpr, operands: Sequence[Facts]) -> list[Facts]:
        self.sites = Sites(jaxpr, self._attribution)
        return self._jaxpr(self.sites.jaxpr, operands, self._scope)

    def _known(self, variable: Var | None) -> Facts:
        return NOTHING if variable is None else self.of(variable)

    def of_value(self, value: Array) -> Facts:
        return self._known(unfinished.variable_of(value))

    def of_result(self, closed: Jaxpr, arguments: Sequence[Array]) -> Facts:
        """Of an expression that was traced again, on stand-ins for these values."""
        return self._follow(closed.jaxpr, list(map(self.of_value, arguments)))[0]

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        facts, name = super().step(equation, operands, scope), equation.primitive.name
        if name in CUTTING and (maker := self.sites.maker(equation.invars[0])):
            return facts - {self._found.get((maker, None))}
        is_a_collective = scope.site and name in internals.COLLECTIVE_KINDS
        seen = self._found.get((scope.site, None)) if scope.site and is_a_collective else None
        return (
            facts | {seen}
            if seen and math.prod(map(self._sizes.__getitem__, seen.axes)) > 1
            else facts
        )
