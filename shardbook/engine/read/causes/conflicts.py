"""Specs that split one batch in different ways, and the changes that would make them agree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from shardbook.engine.interop import jaxprs
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bits, union
from shardbook.engine.read.causes.batch_specs import BatchSpec, BatchSpecs, Rows
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.causes.unsplit_batch import is_named_for_a_batch
from shardbook.engine.read.causes.weight_specs import WeightSpecs
from shardbook.engine.read.communication import SWAPS, Cause
from shardbook.model.changes import Remedy
from shardbook.model.layout import Spec, axes_in, dim_with, splitting, with_axes
from shardbook.model.observations import Conflict, UsualRows, WeightConflict, WrittenSpec
from shardbook.model.record import Collective
from shardbook.model.source import Source

_LEAST_SPECS = 3
"""Outside training, a spec that follows one other is likely there to show a reshard."""


class _Stray(NamedTuple):
    own: BatchSpec
    spec: Spec
    """What it would be."""
    old: Spec
    new: Spec
    """Both, without axes of size 1."""

    @property
    def only_gathers(self) -> bool:
        return with_axes(self.new, None, [*{*axes_in(self.new)} - {*axes_in(self.old)}]) == self.old


class _Way(NamedTuple):
    """To make all specs agree."""

    rows: Rows
    strays: list[_Stray]
    """Known designs are left out, unless all are such."""
    is_a_design: bool
    remedy: Remedy


def _completed(rows: Rows, fuller: Rows) -> Rows:
    """An array inside may lack a dimension of the input, such as that of its microbatches."""
    own, taken = dict(rows), {axis for _, axes in rows for axis in axes}
    return tuple((n, own.get(n, tuple(x for x in axes if x not in taken))) for n, axes in fuller)


class Conflicts:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._mesh, self._specs = origins, origins.mesh, BatchSpecs(origins)
        # One shard_map has a spec for each operand, and often rows of its own.
        self._voting = [own for own in self._specs.all if not own.is_of_blocks]
        self._inputs = {own.array for own in self._specs.all if not own.site}

    @cached_property
    def _only_returned(self) -> set[Var]:
        jaxpr = self._origins.program.jaxpr
        read = (atom for equation in jaxpr.eqns for atom in equation.invars)
        return {*filter(jaxprs.is_variable, jaxpr.outvars)} - {*filter(jaxprs.is_variable, read)}

    def _is_harmless(self, stray: _Stray) -> bool:
        """A result's spec, or an input's that only gives each device more than it needs."""
        own = stray.own
        if not own.is_of_blocks:
            return own.array in self._only_returned or (stray.only_gathers and not own.site)
        # A body may well need all of a sequence, and no trial would tell.
        cuts = any(set(stray.new[dim]) - set(stray.old[dim]) for dim in self._specs.sequences(own))
        return stray.only_gathers or cuts

    def _is_a_design(self, stray: _Stray, in_usual: int) -> bool:
        """An axis goes to a second batch, or to or from a sequence, or is given up for good."""
        origins, (own, _, old, new) = self._origins, stray
        marks, rows = origins.of(own.array), own.dims.values()
        heads = origins.kept_apart & ~self._specs.of_its_input
        sequences = self._specs.sequences(own)
        later = (
            x for x in self._specs.all if x.site and own.site and x.site.number > own.site.number
        )
        again = {axis for x in later for _, axes in x.rows for axis in axes}

        def is_meant(axis: str, here: int | None, there: int | None) -> bool:
            if here is None:
                return there in sequences or there not in rows or axis not in again
            given = marks[here] & origins.split_over[axis]
            is_a_layers_own = given and not marks[here] & in_usual
            if there in sequences and (is_a_layers_own or marks[here] & heads or here in sequences):
                return True
            is_a_second_batch = given & ~origins.contracted & ~in_usual
            return bool(is_a_second_batch) or (there is None and here in sequences)

        places = ((x, dim_with(old, [x]), dim_with(new, [x])) for x in origins.split_over)
        moved = [x for x in places if x[1] != x[2]]
        return bool(moved) and all(is_meant(*x) for x in moved)

    def _way(self, rows: Rows) -> _Way:
        strays, in_usual = list[_Stray](), self._specs.of_its_input
        for own in self._specs.all:
            if (spec := self._specs.following(own, rows)) == own.spec:
                in_usual |= union(self._origins.of(own.array))
            else:
                ends = (splitting(x, self._mesh) for x in (own.spec, spec))
                strays.append(_Stray(own, spec, *ends))
        strays = [stray for stray in strays if not self._is_harmless(stray)]
        odd = [stray for stray in strays if not self._is_a_design(stray, in_usual)]
        changes = (self._specs.change(stray.own, stray.spec) for stray in odd or strays)
        return _Way(rows, odd or strays, not odd, tuple(dict.fromkeys(filter(None, changes))))

    def _lines(self, each: Iterable[BatchSpec]) -> tuple[WrittenSpec, ...]:
        return tuple(dict.fromkeys(map(self._specs.named, each)))

    def _agreeing(self, rows: Rows) -> tuple[WrittenSpec, ...]:
        def splits(rows: Rows) -> set[tuple[int, Spec]]:
            return {(origin, splitting((axes,), self._mesh)) for origin, axes in rows}

        return self._lines(x for x in self._voting if splits(x.rows) <= splits(rows))

    def _support(self, rows: Rows) -> tuple[int, bool]:
        """Between equals, the one that splits the rows over an axis named for that."""
        own = (entry for origin, entry in rows if self._specs.of_the_batch >> origin & 1)
        axes = (axis for entry in own for axis in entry)
        return len(self._agreeing(rows)), any(map(is_named_for_a_batch, axes))

    def _described(self, ways: Sequence[_Way]) -> Conflict:
        """By the first stray spec. If its rows are as usual, it disagrees with a weight."""
        way, origins = ways[0], self._origins
        (first, _, old, new), lines = way.strays[0], self._lines(x.own for x in way.strays)
        rows = [dim for dim in first.dims.values() if old[dim] != new[dim]]
        pairs = ((old[dim], new[dim]) for dim in rows or range(len(old)))
        axes = self._mesh.ordered({x for a, b in pairs if a != b for x in {*a} ^ {*b} or a})
        claims = (x for x in origins.claims(first.array) if x[0] in axes and not rows)
        usual, dim = self._agreeing(way.rows), None
        if claim := next(claims, None):
            weight, dim = origins.all[claim[2]], claim[1]
            usual = (WrittenSpec(weight.name, Source(), weight.spec),)
        return Conflict(
            lines[0].name,
            lines[0].source,
            axes=tuple(axes),
            stray=lines,
            usual=usual,
            dim=dim,
            is_a_design=way.is_a_design,
            only_gathers=any(all(x.only_gathers for x in each.strays) for each in ways),
            in_specs=way.strays[0].spec if first.is_of_blocks else None,
            remedies=tuple(each.remedy for each in ways if each.remedy),
        )

    def _is_surplus(self, over: set[str], collective: Collective, moved: Sequence[Var]) -> bool:
        """Weights alone need go over the batch's axes, and activations alone over the others."""
        if collective.kind in SWAPS or not self._inputs.isdisjoint(
            filter(jaxprs.is_variable, moved)
        ):
            return True
        if any(union(self._origins.of(x)) & self._specs.of_the_batch for x in moved):
            return not over.isdisjoint(collective.axes)
        return bool(moved) and not over.issuperset(collective.axes)

    def read(
        self, collectives: Sequence[Collective], causes: Mapping[int, Cause]
    ) -> Iterator[UsualRows | Conflict | WeightConflict]:
        """The rows that most specs have are tried first, and then the inputs'."""
        origins, each = self._origins, self._voting
        fullest = max((len(own.rows) for own in each), default=0)
        written = [x.rows for x in each if not x.is_merged]
        whole = dict.fromkeys(rows for rows in written if len(rows) == fullest)
        if first := next(iter(whole), None):
            whole |= dict.fromkeys(_completed(rows, first) for rows in written)
        split = [rows for rows in whole if any(self._mesh.size(axes) > 1 for _, axes in rows)]
        if not (split and origins.in_results & origins.of_activations):
            return
        usual = max(split, key=self._support) if split[1:] else split[0]
        over = {axis for _, axes in usual for axis in axes}
        surplus = (n for n, x in causes.items() if self._is_surplus(over, collectives[n], x.moved))
        yield UsualRows(
            axes=tuple(self._mesh.ordered(over)),
            inputs=frozenset(origins.all[n].name for n in bits(self._specs.of_the_batch)),
            surplus=tuple(surplus),
        )
        yield from WeightSpecs(origins, self._specs.of_the_batch, over).read()
        if len(self._specs.all) >= (2 if origins.has_gradients else _LEAST_SPECS):
            given = (x.rows for x in each if not x.site and x.rows in split)
            ways = list(map(self._way, dict.fromkeys([usual, *given])))
            if ways := [x for x in ways if x.remedy or any(y.own.is_of_blocks for y in x.strays)]:
                yield self._described(ways)
