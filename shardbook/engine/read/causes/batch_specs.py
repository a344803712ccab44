"""The specs that the user wrote for the batch's arrays, and what each would be with other rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import NamedTuple

from shardbook.engine.interop import internals, layouts
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bits, shape_of, union
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.trace.program import committed
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Change, Respec
from shardbook.model.layout import Spec, axes_in, divides, splitting, with_axes
from shardbook.model.observations import WrittenSpec
from shardbook.model.source import Source

Rows = tuple[tuple[int, tuple[str, ...]], ...]
"""Dimensions of the batch's input, by their origin, and the axes of each."""


class BatchSpec(NamedTuple):
    """An input's, a constraint's, or one of a ``shard_map``'s ``in_specs``."""

    site: Site | None
    array: Var
    spec: Spec
    dims: dict[int, int]
    """Where it has the dimensions of the batch's input, if just once."""
    free: Collection[int]
    """Those that it leaves to the compiler, as a ``vmap`` does its own."""
    is_merged: bool

    @property
    def is_of_blocks(self) -> bool:
        return bool(self.site and self.site.primitive == "shard_map")

    @property
    def rows(self) -> Rows:
        return tuple((x, self.spec[dim]) for x, dim in self.dims.items() if dim not in self.free)


class BatchSpecs:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._program, self._mesh = origins, origins.program, origins.mesh
        self._first = next(bits(origins.of_activations))
        self._batch = origins.all[self._first].name
        own = (n for n, origin in enumerate(origins.all) if origin.name == self._batch)
        self._alike = {number: origins.meeting(1 << number) for number in own}
        self.of_the_batch, self.of_its_input = self._alike[self._first], union(self._alike.values())
        """The origins that meet its rows, or any of its input's dimensions."""
        self._experts = self._stacks()
        self._inputs = dict(zip(self._program.input_variables, self._program.inputs))
        self._of_a_constraint = cache(partial(constraints.as_written, self._program))
        self.all = list(filter(None, self._written()))

    def _stacks(self) -> dict[tuple[str, ...], int]:
        """By their axes, the origins that meet a stack of weights along its split."""
        found: dict[tuple[str, ...], int] = defaultdict(int)
        for number in bits(self._origins.kept_apart & ~self.of_its_input):
            if (origin := self._origins.all[number]).axes and origin.spec[origin.dim + 2 :]:
                found[origin.axes] |= 1 << number
        return {axes: self._origins.meeting(mask) for axes, mask in found.items()}

    def _with_rows(self, site: Site | None, array: Var, spec: Spec) -> BatchSpec | None:
        origins, dims = self._origins, dict[int, int]()
        for number, alike in self._alike.items():
            found = [dim for dim, mask in enumerate(origins.of(array)) if mask & alike]
            if len(found) == 1:
                dims[number] = found[0]
        if self._first not in dims or len(set(dims.values())) < len(dims):
            return None
        given = origins.shapes[self._batch]
        is_merged = any(shape_of(array)[dim] > given[origins.all[x].dim] for x, dim in dims.items())
        free = layouts.open_dims(site.equation) if site else ()
        return BatchSpec(site, array, spec, dims, free, is_merged)

    def _written(self) -> Iterator[BatchSpec | None]:
        program, specs = self._program, {origin.name: origin.spec for origin in self._origins.all}
        placed = committed(program.inputs).keys() - {x.state_of for x in program.outputs}
        for array, item in self._inputs.items():
            if item.name in placed and item.name in specs:
                yield self._with_rows(None, array, specs[item.name])
        for site in program.sites.all:
            if site.backward or (site.parent and site.parent.is_manual):
                continue
            if site.primitive == "shard_map" and not internals.is_partly_manual(site.equation):
                yield from (self._with_rows(site, *pair) for pair in constraints.taken_by(site))
            elif (
                spec := constraints.written_spec(program, site, is_typed=self._origins.is_typed)
            ) is not None:
                yield self._with_rows(site, site.equation.outvars[0], spec)

    def sequences(self, own: BatchSpec) -> set[int]:
        """Any dimension of the input but the rows may be one: a kernel hides what it sums over."""
        return {dim for origin, dim in own.dims.items() if origin != self._first}

    def _wanted(self, own: BatchSpec, rows: Rows) -> dict[int, tuple[str, ...]]:
        """Once tokens are routed, and have no sequence, the experts come before the rows."""
        wanted = {own.dims[origin]: axes for origin, axes in rows if origin in own.dims}
        marks = () if self._first + 1 in own.dims else self._origins.of(own.array)
        for axes, experts in self._experts.items():
            for dim in (n for n, mask in enumerate(marks) if mask & experts and n not in wanted):
                wanted = {
                    n: tuple(x for x in entry if x not in axes) for n, entry in wanted.items()
                }
                wanted[dim] = axes
        return wanted

    def _is_left_out_elsewhere(self, own: BatchSpec, axis: str, dim: int) -> bool:
        mask = self._origins.of(own.array)[dim]
        return any(
            marks & mask and axis not in entry
            for other in self.all
            if other.site and self.named(other) != self.named(own)
            for marks, entry in zip(self._origins.of(other.array), other.spec)
        )

    def following(self, own: BatchSpec, rows: Rows) -> Spec:
        """Its spec with those rows, and other axes where the weights have them.

        If that is another spec, it takes the weights' remaining splits too.
        """
        if own.is_merged and any(axes for origin, axes in rows if origin not in own.dims):
            return own.spec
        wanted = self._wanted(own, rows)
        taken = axes_in(tuple(wanted.values()))
        spec = tuple(wanted.get(n, x) for n, x in enumerate(with_axes(own.spec, None, taken)))
        claims = self._origins.claims(own.array) if own.site else ()
        places = {axis: dim for axis, dim, _ in claims if dim not in wanted and axis not in taken}
        for axis, dim in places.items():
            if axis in axes_in(spec) and axis not in spec[dim]:
                spec = with_axes(spec, dim, [axis])
        pairs = enumerate(zip(splitting(spec, self._mesh), splitting(own.spec, self._mesh)))
        if all(new == old for dim, (new, old) in pairs if dim not in own.free):
            return own.spec
        for axis, dim in places.items():
            if not (axis in axes_in(spec) or self._is_left_out_elsewhere(own, axis, dim)):
                spec = with_axes(spec, dim, [axis])
        return spec

    def change(self, own: BatchSpec, spec: Spec) -> Change | None:
        """None for a ``shard_map``, whose body may mean something else on other blocks."""
        if own.is_of_blocks or not divides(spec, shape_of(own.array), self._mesh):
            return None
        if not (site := own.site):
            return Respec("input", self._inputs[own.array].name, spec)
        return constraints.rewritten(
            self._program, site, own.array, spec, is_typed=self._origins.is_typed
        )

    def named(self, own: BatchSpec) -> WrittenSpec:
        """The same for every layer that runs its line."""
        if own.site and own.is_of_blocks:
            return WrittenSpec(
                self._program.name_of(own.site, own.array), own.site.source, own.spec
            )
        if own.site:
            return self._of_a_constraint(own.site, own.spec)
        return WrittenSpec(self._inputs[own.array].name, Source(), own.spec)
