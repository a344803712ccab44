"""Gradients of a mean that are combined to a multiple, or a fraction, of the whole batch's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.trace.block_counts import may_count_the_block
from shardbook.engine.trace.blocks import Along, Axes, Blocks, splits_in
from shardbook.engine.trace.dataflow import Facts, Scope
from shardbook.engine.trace.partial_sums import RESHAPING
from shardbook.engine.trace.sites import Site, Sites

Cause = Literal["summed gradients", "averaged shares", "scattered gradients", "scattered copies"]


class _OfAMean(NamedTuple):
    """The gradient of a mean along the axis, on one block."""

    axis: str
    is_a_share: bool
    """Whether it is already divided by the number of blocks."""


class _Divided(NamedTuple):
    """The gradient of a mean, which is also divided by this many devices."""

    by: float


class _Scattered(NamedTuple):
    """Undivided gradients, which the transpose of an ``all_gather`` has added up."""

    site: Site
    cause: Cause
    axes: Axes


class GradientScales(Blocks):
    def __init__(self, sites: Sites, sizes: Mapping[str, int]) -> None:
        self.found: dict[Site, tuple[Cause, Axes]] = {}
        """By the sum, with its axes."""
        self._sizes = sizes
        self._blocks: dict[Site, float] = {}
        """For each transposed mean, the number of devices that it is also divided by."""
        self._averaged: dict[Site, set[str]] = {}
        """And the axes of the loss's ``pmean``."""
        super().__init__(sites)

    def _factors(self, atom: Var) -> list[tuple[Site, float]] | None:
        """Of a cotangent that is made from ``grad``'s 1 and numbers alone, each with its step."""
        if not (maker := self.sites.maker(atom)):
            return [] if self.magnitude_of(atom) == 1 else None
        operands = maker.equation.invars
        factor: float | None = None
        if maker.is_psum:
            factor = self._size(jaxprs.collective_axes(maker.equation))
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
            if site.backward and name == "reduce_scatter":
                facts = facts.union(self._scattered(site, operands[0], means))
            return facts - ended
        if name in ("div", "mul"):
            totals = (x for x in facts if isinstance(x, _Scattered))
            facts -= {x for x in totals if self._may_undo(site, equation, x.axes)}
        if not site.backward:  # Any step of the user's may scale it.
            return facts if name in (*internals.RELABELLING, "add") else facts - means
        if name == "broadcast_in_dim" and not shape_of(equation.invars[0]):
            return facts | self._spread(site, equation)
        return facts.union(self._met(facts)) if name in dimensions.BY_ELEMENT else facts

    def _size(self, axes: Iterable[str]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)

    def _scattered(self, site: Site, operand: Facts, means: set[_OfAMean]) -> Iterator[_Scattered]:
        over = [axis for axis in jaxprs.collective_axes(site.equation) if self._sizes[axis] > 1]
        if own := tuple(axis for axis in over if _OfAMean(axis, is_a_share=False) in means):
            yield _Scattered(site, "scattered gradients", own)
        is_undivided = _Divided(self._size(x.axis for x in means if x.is_a_share)) in operand
        if is_undivided and (same := tuple(axis for axis in over if axis not in operand)):
            yield _Scattered(site, "scattered copies", same)

    def _may_undo(self, site: Site, step: Equation, axes: Axes) -> bool:
        """Afterwards, a divisor or a factor that is computed may, as Adam's does."""
        if step.primitive.name == "mul":
            numbers = [self.magnitude_of(x) for x in step.invars if not shape_of(x)]
            is_a_share = any(x and math.isclose(x * self._size(axes), 1) for x in numbers)
            return is_a_share or (None in numbers and not site.backward)
        divisor = self.magnitude_of(step.invars[1])
        if site.backward:
            return divisor == self._size(axes)
        return not divisor or divisor % self._size(axes) == 0

    def leave(self, equation: Equation, results: Sequence[Facts], scope: Scope) -> None:
        for total in (x for facts in results for x in facts if isinstance(x, _Scattered)):
            self.found[total.site] = total.cause, total.axes

    def _spread(self, site: Site, broadcast: Equation) -> set[Along | _Divided]:
        shape, factors = shape_of(broadcast.outvars[0]), self._factors(broadcast.invars[0])
        # Half a mean, on two devices, must not pass for a share.
        own = {
            step: factor
            for step, factor in factors or ()
            if not (step.is_psum or step.collective == "pmean" or factor == 1)
        }
        is_by_its_size = math.isclose(math.prod(own.values()) * math.prod(shape), 1, rel_tol=1e-3)
        if not (factors and is_by_its_size and all(map(may_count_the_block, own))):
            return set()
        self._blocks[site] = round(1 / math.prod(x for _, x in factors) / math.prod(shape), 2)
        casts = (x for x, _ in factors if x.primitive == internals.VARY and x.collective == "pmean")
        self._averaged[site] = {axis for x in casts for axis in x.equation.params["axes"]}
        return {_Divided(self._blocks[site]), *(Along(site, -n - 1) for n in range(len(shape)))}

    def _met(self, facts: Facts) -> Iterator[_OfAMean]:
        """Where a mean's dimension meets a split."""
        splits = splits_in(facts)
        for fact in facts:
            if isinstance(fact, Along) and isinstance(fact.what, Site):
                axes, blocks = splits.get(fact.dim, ()), self._blocks[fact.what]
                if blocks == self._size(averaged := self._averaged[fact.what]):
                    yield from (_OfAMean(axis, is_a_share=axis in averaged) for axis in axes)
                elif blocks == self._size(axes):
                    yield from (_OfAMean(axis, is_a_share=True) for axis in axes)

    def _combined(self, total: Site, means: Sequence[_OfAMean]) -> None:
        axes, are_shares = tuple(x.axis for x in means), means[0].is_a_share
        if are_shares and total.collective == "pmean":
            self.found[total] = "averaged shares", axes
        elif not (are_shares or self.is_averaged(total, total.equation.outvars[0])):
            self.found[total] = "summed gradients", axes
