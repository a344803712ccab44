"""What is known of a ``shard_map``'s values while its body is traced, or once that has failed."""

from __future__ import annotations

from collections.abc import Sequence

from shardbook.engine.interop import unfinished
from shardbook.engine.interop.aliases import Array, Jaxpr, Var
from shardbook.engine.trace.dataflow import NOTHING, Facts, Scope
from shardbook.engine.trace.differing import Differing
from shardbook.engine.trace.dropped import unused_calls
from shardbook.engine.trace.sites import Attribution, Sites


class BodySoFar(Differing):
    is_typed = True
    shapes_fit = False

    def __init__(self, body: unfinished.Body, cell_file: str | None) -> None:
        self._attribution = Attribution(cell_file)
        self._scope = Scope(manual=frozenset(body.sizes))
        (first, _), *inner = body.levels
        empty = Sites(first.replace(eqns=[], outvars=[]), self._attribution)
        super().__init__(empty, unused_calls(first, self._attribution))
        self._excused |= {axis for axis, size in body.sizes.items() if size == 1}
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
        # A cell's functions read its blocks as globals, which then are constants.
        self.facts.update(zip(closed.jaxpr.constvars, map(self.of_value, closed.consts)))
        return NOTHING.union(*self._follow(closed.jaxpr, list(map(self.of_value, arguments))))
