"""Gradients of a mean that are combined to a multiple, or a fraction, of the whole batch's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.trace.blocks import Along, Axes, Blocks, splits_in
from shardbook.engine.trace.dataflow import Facts, Scope
from shardbook.engine.trace.partial_sums import RESHAPING
from shardbook.engine.trace.sites import Site, Sites

Cause = Literal["summed gradients", "averaged shares"]


class _OfAMean(NamedTuple):
    """The gradient of a mean along the axis, on one block."""

    axis: str
    is_a_share: bool
    """Whether it is already divided by the number of blocks."""


class GradientScales(Blocks):
    def __init__(self, sites: Sites, sizes: Mapping[str, int]) -> None:
        self.found: dict[Site, tuple[Cause, Axes]] = {}
        """By the user's sum, with its axes."""
        self._sizes = sizes
        self._weights: dict[Site, float] = {}
        """For each transposed mean, the sum of the cotangents that it gives a block."""
        super().__init__(sites)

    def _factors(self, atom: Var) -> list[tuple[Site, float]] | None:
        """Of a cotangent that is made from ``grad``'s 1 and numbers alone, each with its step."""
        if not (maker := self.sites.maker(atom)):
            return [] if self.magnitude_of(atom) == 1 else None
        operands = maker.equation.invars
        factor: float | None = None
        if maker.is_psum:
            factor = math.prod(self._sizes[x] for x in jaxprs.collective_axes(maker.equation))
        elif maker.primitive in RESHAPING:
            factor = 1
        elif maker.primitive == "div" and (divisor := self.magnitude_of(operands[1])):
            factor = 1 / divisor
        elif maker.primitive == "mul":
            operands = sorted(operands, key=lambda x: (bool(n := self.magnitude_of(x)), n != 1))
            factor = self.magnitude_of(operands[1])
        earlier = self._factors(operands[0]) if factor else None
        return [*earlier, (maker, factor)] if factor and earlier is not None else None

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        facts, site = super().step(equation, operands, scope), scope.site
        if not (site and scope.manual):
            return facts
        name, means = equation.primitive.name, {x for x in facts if isinstance(x, _OfAMean)}
        if name in internals.COLLECTIVE_KINDS:
            ended = {x for x in means if x.axis in jaxprs.collective_axes(equation)}
            if site.is_psum and not site.backward and len({x.is_a_share for x in ended}) == 1:
                self._combined(site, sorted(ended))
            return facts - ended
        if not site.backward:  # Any step of the user's may scale it.
            return facts if name in (*internals.RELABELLING, "add") else facts - means
        if name == "broadcast_in_dim" and not shape_of(equation.invars[0]):
            return facts | self._spread(site, equation)
        return facts.union(self._met(facts)) if name in dimensions.BY_ELEMENT else facts

    def _spread(self, site: Site, broadcast: Equation) -> set[Along]:
        shape, factors = shape_of(broadcast.outvars[0]), self._factors(broadcast.invars[0])
        # Half a mean, on two devices, must not pass for a share.
        own = (x for step, x in factors or () if not (step.is_psum or step.collective == "pmean"))
        if not factors or not math.isclose(math.prod(own) * math.prod(shape), 1, rel_tol=1e-3):
            return set()
        self._weights[site] = math.prod(x for _, x in factors) * math.prod(shape)
        return {Along(site, -dim - 1) for dim in range(len(shape))}

    def _met(self, facts: Facts) -> Iterator[_OfAMean]:
        """Where a mean's dimension meets a split."""
        splits = splits_in(facts)
        for fact in facts:
            if isinstance(fact, Along) and isinstance(fact.what, Site):
                axes, blocks = splits.get(fact.dim, ()), round(1 / self._weights[fact.what], 2)
                if blocks in (1, math.prod(self._sizes[axis] for axis in axes)):
                    yield from (_OfAMean(axis, is_a_share=blocks > 1) for axis in axes)

    def _combined(self, total: Site, means: Sequence[_OfAMean]) -> None:
        axes, are_shares = tuple(x.axis for x in means), means[0].is_a_share
        if are_shares and total.collective == "pmean":
            self.found[total] = "averaged shares", axes
        elif not (are_shares or self.is_averaged(total, total.equation.outvars[0])):
            self.found[total] = "summed gradients", axes
