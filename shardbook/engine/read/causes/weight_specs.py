"""Constraints on weights, gradients and updates that disagree with how those are stored."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from shardbook.engine.interop import dimensions, internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bits, bytes_of, shape_of, union
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain
from shardbook.model.layout import Spec, axes_in, dim_with, divides, splitting, with_axes
from shardbook.model.observations import WeightConflict, WrittenSpec
from shardbook.model.source import Source


class _Stored(NamedTuple):
    """What a constraint's array belongs to."""

    leaf: WrittenSpec
    better: Spec
    is_an_update: bool


def _array(site: Site) -> Var:
    return site.equation.outvars[0]


class WeightSpecs:
    def __init__(self, origins: Origins, of_the_batch: int, batch_axes: Collection[str]) -> None:
        self._origins, self._program, self._mesh = origins, origins.program, origins.mesh
        self._batch_axes, self._specs = batch_axes, {x.name: x.spec for x in origins.all}
        self._sites = [
            site
            for site in self._program.sites.all
            if site.primitive == origins.asking and site.asked and site.asked[1:]
            if not (site.backward or site.is_manual or layouts.open_dims(site.equation))
            if not union(origins.of(_array(site))) & of_the_batch
        ]
        gradients = (site.number for site in self._program.sites.all if site.backward)
        self._first_gradient = next(gradients, len(self._program.sites.all))

    @cached_property
    def _updated(self) -> dict[Site, list[str]]:
        """The state of its shape that each goes on to. Here the marks are the constraints."""
        masks, ends = {x: 1 << n for n, x in enumerate(self._sites)}, dict[Var, Marks]()

        def visit(equation: Equation, _: list[Marks], results: list[Marks]) -> None:
            site = self._origins.site_of.get(id(equation))
            if equation.primitive.name in internals.PRODUCTS:
                results[0] = (0,) * len(results[0])
            elif site in masks:
                results[0] = tuple(mask | masks[site] for mask in results[0])
            ends.update(zip(equation.outvars, results))

        jaxpr, found = self._program.jaxpr, {site: list[str]() for site in self._sites}
        dimensions.follow(jaxpr, [(0,) * len(shape_of(v)) for v in jaxpr.invars], visit)
        for result, output in zip(jaxpr.outvars, self._program.outputs):
            if jaxprs.is_variable(result) and output.state_of in self._specs:
                for site in map(self._sites.__getitem__, bits(union(ends.get(result, ())))):
                    if shape_of(_array(site)) == shape_of(result):
                        found[site].append(output.state_of or "")
        return found

    def _for_its_products(self, asked: Spec, own: Spec) -> Spec:
        """The batch's axes may go, as under FSDP. An axis that is stored with one may move."""

        def is_loose(axis: str, dim: int) -> bool:
            if axis in self._batch_axes:
                return axis not in axes_in(asked)
            is_moved = dim_with(asked, [axis]) not in (None, dim)
            return is_moved and any(x in self._batch_axes for x in own[dim])

        loose = [axis for dim, entry in enumerate(own) for axis in entry if is_loose(axis, dim)]
        kept = with_axes(own, None, loose)
        added = with_axes(asked, None, axes_in(kept))
        return tuple((*ours, *theirs) for ours, theirs in zip(kept, added))

    def _stored(self, site: Site) -> _Stored | None:
        origins, asked, marks = self._origins, site.asked or (), self._origins.of(_array(site))
        sources = {origins.all[number].name for number in bits(union(marks))}
        if site.number > self._first_gradient and len(sources) > 1:
            leaves = [WrittenSpec(x, Source(), self._specs[x]) for x in self._updated[site]]
            # Under ZeRO, a weight and its state differ, and either may be followed.
            leaves.sort(key=lambda leaf: not self._agree(leaf.spec, asked))
            return next((_Stored(leaf, leaf.spec, True) for leaf in leaves), None)
        for name in sorted(origins.inputs_in_all(marks)):
            better = self._for_its_products(asked, origins.inherited(_array(site)))
            return _Stored(WrittenSpec(name, Source(), self._specs[name]), better, False)
        return None

    def _agree(self, one: Spec, other: Spec) -> bool:
        return splitting(one, self._mesh) == splitting(other, self._mesh)

    def _change(self, site: Site, wanted: dict[Site, Spec]) -> Constrain | None:
        """None for a call whose arrays need different specs."""
        program, is_typed = self._program, site.primitive == internals.RESHARD
        change = constraints.rewritten(program, site, _array(site), wanted[site], is_typed=is_typed)
        if not isinstance(change, Constrain):
            return None
        specs = set(map(wanted.get, constraints.served_by(program, change)))
        return change if specs == {wanted[site]} else None

    def read(self) -> Iterator[WeightConflict]:
        known = {site: stored for site in self._sites if (stored := self._stored(site))}
        wanted = {site: stored.better for site, stored in known.items()}
        strays = [
            site
            for site, spec in wanted.items()
            if not self._agree(spec, site.asked or ())
            if divides(spec, shape_of(_array(site)), self._mesh)
        ]
        if not strays:
            return
        strays.sort(key=lambda site: -bytes_of(_array(site)))
        lines = [constraints.as_written(self._program, x, x.asked or ()) for x in strays]
        (leaf, better, is_an_update), asked = known[strays[0]], lines[0].spec
        moved = (x for x in self._mesh.axes if dim_with(asked, [x]) != dim_with(better, [x]))
        swapped = (axis for old, new in zip(asked, better) if old != new for axis in old)
        removals = [constraints.removed(self._program, site) for site in strays]
        ways = [self._change(site, wanted) or x for site, x in zip(strays, removals)], removals
        remedies = (tuple(dict.fromkeys(filter(None, changes))) for changes in ways)
        yield WeightConflict(
            lines[0].name,
            lines[0].source,
            axes=tuple(moved) or tuple(swapped),
            stray=tuple({x.source: x for x in lines[::-1]}.values())[::-1],
            leaf=leaf,
            is_an_update=is_an_update,
            nbytes=sum(bytes_of(_array(site)) for site in strays),
            remedies=tuple(filter(None, dict.fromkeys(remedies))),
        )
