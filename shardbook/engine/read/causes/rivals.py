"""Which constraint made the split for which an operand of a product or a lookup is gathered."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bits, shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.operations import LOOKUPS, among
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain, Remedy
from shardbook.model.layout import Spec, with_axes
from shardbook.model.observations import Rival


class Rivals:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._program = origins, origins.program
        forward = (site for site in self._program.sites.all if not site.backward)
        self._asked = [
            (site, dim)
            for site in forward
            if site.primitive == internals.CONSTRAINT
            for dim, axes in enumerate(site.asked or ())
            if axes
        ]

    @cached_property
    def _marks(self) -> dict[Var, Marks]:
        """Here the marks are the dimensions that constraints split, each until the next one."""
        found: dict[Var, Marks] = {}
        masks = {pair: 1 << number for number, pair in enumerate(self._asked)}

        def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
            site = self._origins.site_of.get(id(equation))
            if site and site.primitive == internals.CONSTRAINT:
                results[0] = tuple(masks.get((site, dim), 0) for dim in range(len(results[0])))
            found.update(x for x in zip(equation.invars, operands) if jaxprs.is_variable(x[0]))

        jaxpr = self._program.jaxpr
        dimensions.follow(jaxpr, [(0,) * len(shape_of(v)) for v in jaxpr.invars], visit)
        return found

    def _change(self, constraint: Site, axes: Sequence[str]) -> Constrain | None:
        """Without the axes, or with them back on the batch if they came from there."""
        origins, spec = self._origins, with_axes(constraint.asked or (), None, axes)
        for axis, dim, number in origins.claims(constraint.equation.invars[0]):
            if axis in axes and origins.of_activations >> number & 1:
                spec = with_axes(spec, dim, [axis])
        return constraints.respecified(self._program, constraint, spec)

    def _along(self, array: Var, dim: int) -> list[tuple[Site, int]]:
        """The constraints that split what comes from the same dimension of an input."""
        of = self._origins.of
        return [(x, at) for x, at in self._asked if of(array)[dim] & of(x.equation.invars[0])[at]]

    def _splitting(self, site: Site, operand: Var, dim: int) -> Iterator[tuple[Site, int]]:
        """The constraints, and their dimensions. A later one reaches back to a lookup's indices."""
        yield from map(self._asked.__getitem__, bits(self._marks[operand][dim]))
        if among(site.equation, LOOKUPS):
            yield from (x for x in self._along(operand, dim) if x[0].number > site.number)

    def undone(self, array: Var, spec: Spec) -> Remedy:
        """Each constraint that splits a dimension of the array as the spec does, without that."""
        changes = (
            self._change(constraint, shared)
            for dim, axes in enumerate(spec)
            for constraint, at in self._along(array, dim)
            if (shared := [x for x in (constraint.asked or ())[at] if x in axes])
        )
        return tuple({change.at: change for change in changes if change}.values())

    def of(self, site: Site, moved: Sequence[Var], axes: Sequence[str]) -> Rival | None:
        """A split that an input gave it is none, though a constraint may repeat that."""
        origins = self._origins
        placed = origins.splits_at(site, axes) if self._asked else ()
        for operand, dim in (pair for pair in placed if pair[0] not in moved):
            added = set(axes) - set(origins.inherited(operand)[dim])
            for constraint, at in self._splitting(site, operand, dim):
                if shared := tuple(x for x in (constraint.asked or ())[at] if x in added):
                    is_index = (
                        among(site.equation, LOOKUPS) and operand is not site.equation.invars[0]
                    )
                    return Rival(
                        origins.name_of(site, operand) or ("the indices" if is_index else ""),
                        origins.named_dim(site, operand, dim),
                        shared,
                        constraint.source,
                        self._change(constraint, shared),
                    )
        return None
