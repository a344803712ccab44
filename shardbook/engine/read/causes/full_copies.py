"""XLA's warnings of an involuntary full rematerialization, with the array and both shardings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from jax.sharding import NamedSharding

from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bits, shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.causes.rivals import Rivals
from shardbook.engine.read.causes.tables import table_without, tables_by_columns, tables_of
from shardbook.engine.read.communication import Cause
from shardbook.engine.trace.expressions import is_transposed
from shardbook.engine.trace.sites import Site
from shardbook.hlo.devices import parse_sharding
from shardbook.hlo.parse import shapes_in
from shardbook.model.changes import Change, Remedy, Respec
from shardbook.model.layout import Layout, Spec, Tiling, axes_in, divides, with_axes
from shardbook.model.mesh import MeshInfo
from shardbook.model.observations import FullCopyWarning
from shardbook.model.record import Collective
from shardbook.model.source import Source

_WARNING = re.compile(r"from sharding (\{.*?\}) to (\{.*?\}) (?:efficiently|without).*? = (\S+)")


def _layouts(text: str, mesh: MeshInfo) -> tuple[Layout, Layout] | None:
    """XLA gives the block's shape."""
    found = _WARNING.search(text)
    if not found or not (shapes := shapes_in(found[3])):
        return None
    block, devices = shapes[0], mesh.devices
    before, after = (parse_sharding(found[n], len(block.dims), len(devices)) for n in (1, 2))
    if not (before and after):
        return None
    shape = tuple(size * count for size, count in zip(block.dims, before.counts))

    def placed(tiling: Tiling) -> Layout:
        on_devices = Tiling(tiling.counts, tuple(devices[n] for n in tiling.devices))
        return Layout(shape, block.dtype, block.itemsize).with_tiling(on_devices, mesh)

    return placed(before), placed(after)


def _steps(before: Spec, after: Spec) -> Iterator[Spec]:
    """One axis moved to its place, or given up, and the others left."""
    places = {axis: dim for dim, axes in enumerate(after) for axis in axes}
    for axis in dict.fromkeys([*axes_in(after), *axes_in(before)]):
        if (step := with_axes(before, places.get(axis), [axis])) not in (before, after):
            yield step


def _of_an_input(origins: Origins, array: Var, after: Spec) -> Iterator[Respec]:
    """The one input whose split is in the way: as it is wanted, or else without those axes."""
    moved = [x for x in origins.claims(array) if x[0] not in after[x[1]]]
    if len({origins.all[number].name for *_, number in moved}) != 1:
        return
    name, _, spec = origins.all[moved[0][2]]
    own = (
        [x.dim for n in bits(mask) if (x := origins.all[n]).name == name]
        for mask in origins.of(array)
    )
    places = {dims[0]: axes for dims, axes in zip(own, after) if len(dims) == 1}
    wanted = with_axes(spec, None, [x[0] for x in moved])
    if len(places) == len(after) == len(spec):
        wanted = tuple(places[dim] for dim in range(len(spec)))
    if divides(wanted, origins.shapes[name], origins.mesh):
        yield Respec("input", name, wanted)


def _halfway(origins: Origins, array: Var, before: Spec, after: Spec) -> list[Spec]:
    return [x for x in _steps(before, after) if divides(x, shape_of(array), origins.mesh)][:2]


def _at_a_constraint(
    origins: Origins, site: Site, gathers: Sequence[Cause], before: Spec, after: Spec
) -> Iterator[Change]:
    (operand,) = site.equation.invars
    for step in _halfway(origins, operand, before, after) or [before]:
        yield from filter(None, [constraints.respecified(origins.program, site, step, after)])
    # The copy may be made where the array is looked up, some steps before, or for its gradient.
    for lookup in filter(None, [origins.program.sites.maker(operand), *(x.site for x in gathers)]):
        yield from table_without(origins, lookup, axes_in(after))
    yield from _of_an_input(origins, operand, after)


def _of_an_operand(origins: Origins, array: Var, before: Spec, after: Spec) -> Iterator[Change]:
    yield from _of_an_input(origins, array, after)
    if at := not origins.typed_axes(array) and constraints.own_place(origins.program, array):
        for step in _halfway(origins, array, before, after) or [after]:
            yield constraints.constrain(origins.program, at, step)


def _asking(origins: Origins, before: Layout, after: Layout) -> Site | None:
    """A constraint that has one of the two, and if possible the second."""
    asking = (
        site
        for site in origins.program.sites.all
        if site.primitive == internals.CONSTRAINT and not is_transposed(site)
        if shape_of(site.equation.outvars[0]) == after.shape
        if site.asked in (after.spec, before.spec)
    )
    return max(asking, key=lambda site: site.asked == after.spec, default=None)


def _copied(origins: Origins, gathers: Sequence[Cause], before: Layout) -> tuple[Site, Var] | None:
    """An operand that is placed so, and for which the compiler gathers."""
    each = (
        (site, array)
        for site, moved in gathers
        if site and not site.is_manual
        for array in filter(jaxprs.is_variable, (*site.equation.invars, *moved))
        if shape_of(array) == before.shape and origins.placed(array) == before.spec
    )
    return next(each, None)


def _as_read(origins: Origins, site: Site, array: Var) -> str:
    """A transposed array goes by the other's name, but XLA's shardings are its own."""
    name, maker = origins.name_of(site, array), origins.program.sites.maker(array)
    is_turned = name and maker and maker.primitive == "transpose"
    return origins.program.expressions.called(array) or (
        f"{name}, transposed" if is_turned else name
    )


def _of_a_tables_gradient(origins: Origins, site: Site, before: Layout) -> list[Remedy]:
    """It is made with the split that constraints give the rows that were looked up."""
    tables = (x for x in tables_of(origins, site) if shape_of(x) == before.shape)
    table = next(tables, None) if site.backward else None
    if table is None or not (undone := Rivals(origins).undone(table, before.spec or ())):
        return []
    return [undone, *tables_by_columns(origins, site)]


def _returned_as_they_came(origins: Origins, before: Spec, after: Spec) -> Remedy:
    """The state that goes in with one spec, and is asked to come back with the other."""
    given = {origin.name for origin in origins.all if origin.spec == before}
    return tuple(
        Respec("output", item.name, before)
        for item in origins.program.outputs
        if item.asked and item.state_of in given
        if isinstance(item.sharding, NamedSharding)
        and layouts.plain_spec(item.sharding.spec, len(after)) == after
    )


def _explained(
    origins: Origins, seen: FullCopyWarning, is_an_input: bool, gathers: Sequence[Cause]
) -> FullCopyWarning:
    before, after = seen.before, seen.after
    if not (before and before.spec and after and after.spec):
        return seen
    ends, changes, first = [before.spec, after.spec], list[Change](), tuple[Change, ...]()
    if site := _asking(origins, before, after):
        if site.asked == before.spec:
            ends.reverse()  # It is the cotangent that is copied.
        changes += _at_a_constraint(origins, site, gathers, *ends)
        name = seen.name or origins.name_of(site, *site.equation.outvars)
        seen = replace(seen, name=name, source=site.source)
    elif is_an_input and origins.shapes[seen.name] == after.shape:
        first = _returned_as_they_came(origins, *ends)
        changes.append(Respec("input", seen.name, after.spec))
    elif copied := _copied(origins, gathers, before):
        site, array = copied
        changes += _of_an_operand(origins, array, *ends)
        seen = replace(seen, name=_as_read(origins, site, array) or seen.name, source=site.source)
    return replace(seen, remedies=tuple(filter(None, [first, *zip(dict.fromkeys(changes))])))


def full_copies(
    origins: Origins,
    warnings: tuple[str, ...],
    collectives: Sequence[Collective],
    causes: Mapping[int, Cause],
) -> Iterator[FullCopyWarning]:
    program = origins.program
    for text in warnings:
        if re.search("maximal|single_device", text):
            continue  # A callback runs on one device, which is the gather's to explain.
        site = program.sites.named_in(text)
        argument = re.search(r"shardbook_inputs\[(\d+)\]", text)
        before, after = _layouts(text, origins.mesh) or (None, None)
        ends = list(site.equation.outvars) if site else []
        if site and before:
            ends = [x for x in (*ends, *site.equation.invars) if shape_of(x) == before.shape]
        name = origins.name_of(site, *ends)
        name = program.inputs[int(argument[1])].name if argument else name
        source = site.source if site else Source()
        seen = FullCopyWarning(name, source, text=text, before=before, after=after)
        whole = (n for n in causes if before and collectives[n].shape == before.shape)
        gathers = [causes[number] for number in whole if collectives[number].kind == "all-gather"]
        seen = _explained(origins, seen, bool(argument), gathers)
        if site and before and not seen.remedies:
            seen = replace(seen, remedies=tuple(_of_a_tables_gradient(origins, site, before)))
        yield seen
