"""Traces repeated work and moving activations back to where a split was lost, or never made."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardbook.engine.interop import dimensions, internals, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bits, shape_of, union
from shardbook.engine.read.causes.asked import is_only_reduced, is_split_again
from shardbook.engine.read.causes.constraints import out_sharding_of
from shardbook.engine.read.causes.dead_ends import made_uneven, uneven_splits
from shardbook.engine.read.causes.gradients import gathered_for_gradients, weight_of
from shardbook.engine.read.causes.losses import Loss, Restoring
from shardbook.engine.read.causes.mismatches import Mismatches
from shardbook.engine.read.causes.never_made import never_made, weights_of
from shardbook.engine.read.causes.operations import among, is_flat, known_as
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.causes.repetition import Repetition
from shardbook.engine.read.causes.stand_ins import stand_ins_after
from shardbook.engine.read.causes.undoing import given_up_before, stepped_along, undone
from shardbook.engine.read.communication import Cause
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.expressions import is_transposed
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain, OutSharding
from shardbook.model.layout import Spec, axes_in
from shardbook.model.observations import MissingSplit
from shardbook.model.record import Collective


def moving_activations(
    origins: Origins, collectives: Sequence[Collective], causes: Mapping[int, Cause]
) -> dict[int, set[str]]:
    """The collectives that undo a split which an activation could have kept, with those axes."""
    found = {}
    for number, (site, moved) in causes.items():
        collective = collectives[number]
        if not (site and site.leaves_open(collective.axes)) or collective.consumer == "output":
            continue
        is_asked = collective.whole and collective.consumer in internals.PLACING
        if is_asked and not (
            is_split_again(origins, site, collective.axes) or is_only_reduced(origins.program, site)
        ):
            continue
        each = [
            {
                axis
                for axis, _, origin in origins.claims(variable)
                if origins.is_activation(variable, axis) and not origins.needed_whole >> origin & 1
            }
            for variable in moved
        ]
        if each and (axes := set(collective.axes).intersection(*each)):
            found[number] = axes
    return found


@dataclass
class _Bill:
    """What the lack of a split over one axis costs."""

    losses: dict[Loss, None] = field(default_factory=dict)
    sites: dict[Site, Repetition] = field(default_factory=dict)
    collectives: set[int] = field(default_factory=set)


class MissingSplits:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._propagation, self._mesh = origins, origins.propagation, origins.mesh
        self._losses: list[Loss] = []
        self._numbers: dict[tuple[Site, Var, str], int] = {}
        self._over: dict[str, int] = defaultdict(int)
        self._touched: dict[Site | None, int] = {}
        self._specs: dict[Var, Spec] = {}
        jaxpr = origins.program.jaxpr
        dimensions.follow(jaxpr, [(0,) * len(shape_of(v)) for v in jaxpr.invars], self._visit)

    def _visit(self, equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        """Here the marks are losses, each carried on until the split is back."""
        site = self._origins.site_of.get(id(equation))
        if not site:
            return
        if is_flat(equation):
            for number, variable in enumerate(equation.outvars):
                results[number] = self._marked(site, variable, list(results[number]))
        self._touched[site] = union(itertools.chain(*operands, *results))

    def _marked(self, site: Site, variable: Var, marks: list[int]) -> Marks:
        asked, program = site.asked, self._origins.program
        open_dims = layouts.open_dims(site.equation)
        spec = asked if asked is not None and not open_dims else None
        spec = self._propagation.spec_of(variable, site) if spec is None else spec
        if spec is None:
            return tuple(marks)
        self._specs[variable] = spec
        for axis, dim, origin in self._origins.claims(variable):
            is_closed = asked is not None and dim not in open_dims
            earlier = [self._losses[number] for number in bits(marks[dim] & self._over[axis])]
            if axis in spec[dim]:
                marks[dim] &= ~self._over[axis]
            elif not earlier or (is_closed and not any(loss.is_asked for loss in earlier)):
                if is_transposed(site) or self._is_only_a_vectors(variable, axis, dim):
                    continue
                number = self._numbers.setdefault((site, variable, axis), len(self._losses))
                if number == len(self._losses):
                    self._losses.append(Loss(site, variable, axis, dim, origin, spec, is_closed))
                for loss in earlier:
                    loss.behind = loss.behind or self._losses[number]
                self._over[axis] |= 1 << number
                marks[dim] |= 1 << number
            elif not (axis in axes_in(spec) or is_transposed(site)):
                is_typed = axis in self._origins.typed_axes(variable)
                if is_closed or (is_typed and out_sharding_of(program, site, variable)):
                    again = Loss(site, variable, axis, dim, origin, spec, is_closed)
                    for loss in earlier:
                        if (loss.is_asked or is_typed) and loss.site is not site:
                            loss.again[site] = again
        return tuple(marks)

    def _is_only_a_vectors(self, variable: Var, axis: str, dim: int) -> bool:
        """A scale's or a bias's split is not lost in an array that never had it."""
        sources = [self._origins.all[n] for n in bits(self._origins.of(variable)[dim])]
        has_it = [axis in x.axes for x in sources if x.spec[1:] or self._origins.is_made(x)]
        return bool(has_it) and not any(has_it)

    def _behind(self, site: Site | None, axis: str) -> list[Loss]:
        found = (self._losses[n] for n in bits(self._touched.get(site, 0) & self._over[axis]))
        return [loss.behind or loss for loss in found]

    def _asked_going_forward(self, site: Site, axis: str) -> list[Loss]:
        """A constraint also binds its cotangent, so only the gradient's product may repeat."""
        sites_of = self._origins.program.expressions.sites_of
        twins = sites_of(site.calls[0]) if is_transposed(site) and site.calls else ()
        each = (self._behind(twin, axis) for twin in twins if not twin.backward)
        return [loss for loss in itertools.chain(*each) if loss.is_asked]

    def _idle_axes(self, site: Site, factor: int) -> Sequence[str]:
        """Those along which a matmul is repeated."""
        equation = site.equation
        # A loop of fewer steps than there are devices takes only a part of an axis.
        for axis in self._origins.split_over:
            steps = (shape_of(v)[dim] for _, v, dim in stepped_along(self._origins, site, [axis]))
            if factor < self._mesh.shape[axis] and factor in steps:
                return [axis]
        for origin, length, lost in uneven_splits(self._origins, equation.invars):
            parts = self._mesh.size(self._origins.all[origin].axes)
            if factor * math.gcd(length, parts) == parts:
                return lost
        used = {*axes_in(self._specs.get(equation.outvars[0])), *site.manual_axes}
        free = [axis for axis in self._origins.split_over if axis not in used]
        summed = {axis for atom in equation.invars for axis, *_ in self._origins.claims(atom)}
        free.sort(key=lambda axis: (not self._behind(site, axis), axis in summed))
        subsets = (c for n in range(len(free)) for c in itertools.combinations(free, n + 1))
        moved = ((x,) for x in self._origins.split_over if self._asked_going_forward(site, x))
        each = itertools.chain(subsets, moved)
        return next((axes for axes in each if self._mesh.size(axes) == factor), ())

    def _is_deliberate(self, loss: Loss) -> bool:
        """A constraint that moves the axis to where weights have it, or that gives a result."""
        origins = self._origins
        others = origins.split_over[loss.axis] & ~origins.of(loss.variable)[loss.dim]
        is_moved = loss.axis in axes_in(loss.spec) and any(
            len(origins.all[number].spec) > 1 for number in bits(others)
        )
        is_result = any(loss.variable is variable for variable in origins.program.jaxpr.outvars)
        return loss.is_asked and (is_moved or is_result)

    def read(
        self,
        repeated: Mapping[Site, Repetition],
        moving: Mapping[int, set[str]],
        collectives: Sequence[Collective],
        causes: Mapping[int, Cause],
    ) -> Iterator[MissingSplit]:
        bills: dict[str, _Bill] = defaultdict(_Bill)
        gradients = gathered_for_gradients(self._origins, collectives, causes)
        for site, repetition in repeated.items():
            for axis in self._idle_axes(site, repetition.factor) or gradients.get(site, ()):
                bills[axis].sites[site] = repetition
                behind = self._behind(site, axis) or self._asked_going_forward(site, axis)
                bills[axis].losses.update(dict.fromkeys(behind))
        for number, axes in moving.items():
            for axis in sorted(axes):
                behind = self._behind(causes[number].site, axis)
                if losses := [loss for loss in behind if not self._is_deliberate(loss)]:
                    bills[axis].losses.update(dict.fromkeys(losses))
        alike: dict[Site | None, dict[str, _Bill]] = defaultdict(dict)
        for axis in filter(bills.__contains__, self._mesh.axes):
            bill = bills[axis]
            bill.losses = dict.fromkeys(sorted(bill.losses, key=lambda loss: loss.site.number))
            # A constraint gathers its cotangent too.
            asking = {tuple(loss.site.calls) for loss in bill.losses if loss.is_asked}
            bill.collectives = {
                number
                for number, (site, _) in causes.items()
                if axis in collectives[number].axes
                if not bill.losses.keys().isdisjoint(self._behind(site, axis))
                or (number in moving and site and site.asked and tuple(site.calls) in asking)
            }
            alike[next((loss.site for loss in bill.losses), None)][axis] = bill
        for group in alike.values():
            yield self._describe(group, gradients, causes)

    def _describe(
        self,
        bills: dict[str, _Bill],
        gradients: Mapping[Site, list[str]],
        causes: Mapping[int, Cause],
    ) -> MissingSplit:
        axes = tuple(bills)
        losses = [loss for bill in bills.values() for loss in bill.losses]
        sites = {site: each for bill in bills.values() for site, each in bill.sites.items()}

        def rank(site: Site) -> tuple[float, ...]:
            """Of two that cost alike, one that can be traced back to an input."""
            is_traced = all(self._origins.of(site.equation.outvars[0]))
            return not site.backward, sites[site].surplus_flops, is_traced, -site.number

        worst = max(sites, key=rank, default=None)
        seen = self._lost(losses, axes) if losses else self._never_made(worst, axes)
        numbers = {number for bill in bills.values() for number in bill.collectives}
        seen = replace(seen, collectives=tuple(sorted(numbers)))
        if not worst:
            return seen
        if not losses and (stepped := next(stepped_along(self._origins, worst, axes), None)):
            seen = undone(self._origins, replace(seen, cause="loop"), causes, *stepped)
        elif not losses and (uneven := self._uneven(seen, worst)):
            seen = uneven
        elif not losses and set(axes) & set(gradients.get(worst, ())):
            seen = replace(
                seen, name=weight_of(self._origins, worst), cause="gradient", remedies=()
            )
        elif not losses and (cut := next(given_up_before(self._origins, worst, axes, sites), None)):
            seen = self._never_made(worst, axes, lost_at=cut[0])
            seen = replace(seen, cause="operation", operation=known_as(cut[0]))
            seen = undone(self._origins, seen, causes, *cut)
        # Along a batch's axis, no split of a weight would spare any work.
        if not any(map(self._origins.splits_a_batch, axes)):
            seen = self._with_its_weights(seen, sites)
        factor = self._mesh.size(axis for axis in axes if worst in bills[axis].sites)
        return replace(
            seen,
            work=worst.source,
            factor=min(factor, sites[worst].factor),
            surplus_flops=sum(each.surplus_flops for each in sites.values()),
            surplus_bytes=sum(each.surplus_bytes for each in sites.values()),
        )

    def _with_its_weights(
        self, seen: MissingSplit, sites: Mapping[Site, Repetition]
    ) -> MissingSplit:
        if seen.cause == "gradient":
            return replace(seen, weights=(seen.name,))
        if seen.cause == "constraint":
            # It may rightly undo the split that a misplaced weight gives its product.
            blamed: tuple[str, ...] = (seen.origin,)
        elif seen.cause in ("never made", "compiler", "operation"):
            blamed = weights_of(self._origins, sites)
            seen = replace(seen, weights=blamed)
        else:
            return seen
        unmet = Mismatches(self._origins).of_weights(sites, blamed, seen.axes)
        return replace(seen, unmet=tuple(unmet))

    def _lost(self, losses: list[Loss], axes: tuple[str, ...]) -> MissingSplit:
        again = [x for loss in losses for x in loss.again.values() if not self._is_deliberate(x)]
        restoring = Restoring(self._origins, self._specs, axes)
        remedies = [restoring.remedy(losses + again), restoring.remedy(losses)]
        remedies.append(restoring._replace(replaces=True).remedy(losses + again))
        first, program = losses[0], self._origins.program
        at, origin = restoring.change(first), self._origins.all[first.origin]
        if isinstance(at, Constrain) and at.specs and first.is_asked:
            calls = tuple(stand_ins_after(self._origins, first.site, first.variable, at.specs[-1]))
            remedies = [remedy + calls for remedy in remedies]
            if not calls and is_only_reduced(program, first.site):
                rows = restoring._replace(moves_to_rows=True).remedy(losses)
                later = program.sites.all[first.site.number :]
                is_sorted = any(among(site.equation, {"sort"}) for site in later)
                remedies = [rows, *remedies] if is_sorted else [*remedies, rows]
        source, name = first.site.source, self._origins.name_of(first.site, first.variable)
        if at and not program.sites.attribution.only_in:
            source = replace(at.at.source, is_mapped=source.is_mapped)
        assigned = at and syntax.assigned_name(at.at)
        dim = self._origins.named_dim(first.site, first.variable, first.dim)
        is_a_constraint = first.is_asked and not isinstance(at, OutSharding)
        return MissingSplit(
            assigned or name,
            source,
            axes=axes,
            cause="constraint" if is_a_constraint else "compiler",
            dim=first.dim if assigned else dim,
            origin=origin.name,
            spec=first.spec,
            is_under_auto_axes=set(axes).isdisjoint(self._origins.typed_axes(first.variable)),
            origin_axes=tuple(filter(axes.__contains__, origin.axes)),
            remedies=tuple(filter(None, dict.fromkeys(remedies))),
        )

    def _never_made(
        self, site: Site | None, axes: tuple[str, ...], lost_at: Site | None = None
    ) -> MissingSplit:
        assert site
        result = site.equation.outvars[0]
        spec = self._specs.get(result, ((),) * len(shape_of(result)))
        return never_made(self._origins, site, spec, axes, lost_at)

    def _uneven(self, seen: MissingSplit, site: Site) -> MissingSplit | None:
        for split in uneven_splits(self._origins, site.equation.invars):
            if set(split.lost) & set(seen.axes) and (
                end := made_uneven(self._origins, site, split)
            ):
                return replace(
                    seen,
                    name=end.name,
                    source=end.source,
                    cause="uneven",
                    origin=end.name,
                    origin_axes=self._origins.all[split.origin].axes,
                    dim=end.dim or 0,
                    operation=end.operation,
                    length=end.length,
                    remedies=(*seen.remedies, *end.remedies),
                )
        return None
