"""The constraints that hold a layout: on the user's expressions, wherever one will do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import cache

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Var
from shardbook.engine.search.outlining import Outlining
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain, Pin, spmd_axes
from shardbook.model.layout import Spec
from shardbook.model.outline import Form
from shardbook.model.source import Expression

SpecOf = Callable[[Form], Spec]
_MOST_SHRINKAGE = 8
"""An expression stands for an operation in it, unless its value is this many times smaller."""


def _calls(site: Site) -> Iterator[Expression]:
    return (call for outer in site.lineage() for call in outer.calls)


class Constraints:
    def __init__(self, outlining: Outlining) -> None:
        self._outlining, self._program = outlining, outlining.program
        self._made, sites = outlining.steps.made, outlining.program.sites.all
        placing = [site for site in sites if site.primitive in internals.PLACING]
        self._has_own = bool(placing) or any(site.primitive == "shard_map" for site in sites)
        atoms = (v for site in placing for v in (*site.equation.invars, *site.equation.outvars))
        self._placed = set(filter(jaxprs.is_variable, (*atoms, *self._program.jaxpr.outvars)))
        steps = (x for x in outlining.steps.all if x.is_decisive and x.results[0][0].is_data)
        self._sites = [
            site
            for site in dict.fromkeys(step.site for step in steps)
            if site and not site.is_manual and self._is_open(site, site.equation.outvars[0])
        ]
        crossing = [x for x in outlining.steps.all if x.is_decisive and outlining.crosses(x)]
        self._arriving = {step.site for step in crossing}
        self._leaving = {node.maker for step in crossing for node, _ in step.operands}
        self._values = cache(self._forms_of)

    def _is_open(self, site: Site, variable: Var) -> bool:
        node = self._made.get((site, variable))
        return bool(node and node.shape) and variable not in self._placed

    def _form(self, site: Site, variable: Var) -> Form:
        return self._outlining.form(self._made[site, variable])

    def _forms_of(self, expression: Expression) -> set[Form] | None:
        """Those of all its values. Empty if they are placed already, and None if it won't do."""
        expressions = self._program.expressions
        each = [(run, expressions.value(run)) for run in expressions.runs(expression)]
        values = [value for _, value in each if value]
        # Under checkpoint, a value that the backward pass does not need is not made again.
        if not values or any(not value and not run[0].backward for run, value in each):
            return None
        if all(variable in self._placed for _, variable in values):
            return set()
        mapped = self._program.vmaps.mapped(expression)
        if mapped is None or (mapped and self._has_own) or any(s.is_manual for s, _ in values):
            return None
        return {self._form(*value) for value in values}

    def _in_turn(self, site: Site, form: Form, spec_of: SpecOf) -> tuple[Spec, ...]:
        """With both ends of the way to the experts stated, the compiler takes an all-to-all."""
        outside = spec_of(self._outlining.outside(form))
        first, last = ([outside] if site in x else [] for x in (self._arriving, self._leaving))
        return tuple(spec for spec, _ in itertools.groupby([*first, spec_of(form), *last]))

    def _around(self, site: Site, spec_of: SpecOf) -> tuple[Expression, tuple[Spec, ...]] | None:
        size = site.equation.outvars[0].aval.size
        for expression in site.calls:
            forms = self._values(expression)
            each = {self._in_turn(site, form, spec_of) for form in forms or ()}
            if forms is not None and len(each) <= 1:
                specs = next(iter(each), ())
                run = self._program.expressions.run_with(expression, site)
                value = self._program.expressions.value(run) if run else None
                is_like = value and value[1].aval.size * _MOST_SHRINKAGE >= size
                return (expression, specs) if is_like and () not in specs else None
        return None

    def written(self, spec_of: SpecOf) -> tuple[list[Constrain], set[Expression]]:
        """And the expressions that are then placed, by these or by the user."""
        around = (self._around(site, spec_of) for site in self._sites if not site.backward)
        found = dict(filter(None, around))
        changes = [
            Constrain(at, specs, mapped=self._program.vmaps.mapped(at) or ())
            for at, specs in found.items()
            if specs
        ]
        try:
            spmd_axes(changes)
        except ValueError:
            dropped = {change.at for change in changes if change.mapped}
            return [change for change in changes if not change.mapped], found.keys() - dropped
        return changes, set(found)

    def pinned(self, spec_of: SpecOf, placed: set[Expression]) -> list[Pin]:
        """For each operation that none of ``placed`` holds."""
        return [
            Pin(
                site.number,
                spec_of(self._form(site, site.equation.outvars[0])),
                site.source,
                site.backward,
            )
            for site in self._sites
            if placed.isdisjoint(_calls(site))
        ]
