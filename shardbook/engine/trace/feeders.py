"""From which ragged exchanges each one's operand is computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from shardbook.analysis.journeys import Feeder
from shardbook.engine.interop import jaxprs
from shardbook.engine.interop.aliases import Equation
from shardbook.engine.trace.dataflow import NOTHING, Dataflow, Facts, Scope
from shardbook.engine.trace.sites import Sites

_MOVING_ROWS = ("gather", "scatter", "concatenate", "dynamic_", "sort", "rev", "pad", "conv_")


class Feeders(Dataflow):
    """A value's facts are a ``Feeder`` for the last exchange on each of its ways here."""

    follows_solvers = False

    def __init__(self, sites: Sites) -> None:
        self.by_site: dict[int | None, Facts] = defaultdict(frozenset)
        super().__init__(sites)

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        name, facts = equation.primitive.name, NOTHING.union(*operands)
        if name.startswith(_MOVING_ROWS):
            return frozenset(Feeder(x.site, keeps_rows=False) for x in facts)
        if name != "ragged_all_to_all" or not scope.site:
            return facts
        self.by_site[scope.site.number] |= operands[0]
        return frozenset([Feeder(scope.site.number, keeps_rows=True)])

    def _shard_map(self, equation: Equation, operands: list[Facts], scope: Scope) -> list[Facts]:
        return self._jaxpr(jaxprs.bodies(equation)[0], operands, scope)
