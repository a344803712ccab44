"""Rows that are read or written by their numbers, as a batch is drawn from a data set."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardbook.analysis.findings.draft import LEAST_BYTES
from shardbook.engine.interop import internals
from shardbook.engine.interop.dimensions import bytes_of, shape_of, union, updated
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.blockwise import needs_all_of
from shardbook.engine.read.causes.elsewhere import split_elsewhere
from shardbook.engine.read.causes.operations import LOOKUPS, known_as, largest
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.communication import Cause
from shardbook.engine.trace.sites import Site
from shardbook.model.layout import divides, with_axes
from shardbook.model.observations import Crossing
from shardbook.model.record import Collective

_LEAST_DRAWN = 256
"""Elements. A schedule's value or a class's embedding is less."""


def draws_rows(origins: Origins, site: Site) -> bool:
    """One layer's part of a stack of weights is no batch."""
    equation = site.equation
    is_a_lookup = internals.operation_name(equation) in (*LOOKUPS, "take", "slice")
    if not (is_a_lookup and site.is_partitioned) or site.backward:
        return False
    table, result = union(origins.of(equation.invars[0])), equation.outvars[0]
    sized = (mask for mask, size in zip(origins.of(result), shape_of(result)) if size > 1)
    has_rows = any(mask & origins.of_activations or not mask & table for mask in sized)
    return has_rows and largest([result]) >= _LEAST_DRAWN


def _drawn(origins: Origins, site: Site, total: Collective) -> Crossing | None:
    """One that only shuffles its array is told as any other step along a split."""
    if not draws_rows(origins, site) or total.shape == shape_of(site.equation.invars[0]):
        return None
    splits = (pair for pair in origins.splits_at(site, total.axes) if needs_all_of(site, *pair))
    table, dim = next(splits, (None, 0))
    if table is not site.equation.invars[0] or origins.looks_up_a_weight(site, table, dim):
        return None
    return Crossing(
        origins.name_of(site, table),
        site.source,
        cause="drawn",
        operation=known_as(site),
        axes=total.axes,
        dim=origins.named_dim(site, table, dim),
        shape=shape_of(table),
        remedies=tuple(zip(split_elsewhere(origins, site, table, dim)))[:1],
    )


def _scattered(origins: Origins, site: Site, total: Collective) -> Crossing | None:
    """Into an array that is larger than all the updates, which could be sent instead."""
    equation, program = site.equation, origins.program
    if not site.primitive.startswith("scatter") or site.backward or not site.is_partitioned:
        return None
    (result,), dims = equation.outvars, updated(equation)
    if not dims or sum(map(bytes_of, equation.invars[1:])) >= bytes_of(result):
        return None
    spec = with_axes(origins.inherited(result), dims[0], total.axes)
    can_split = divides(spec, shape_of(result), origins.mesh) and not origins.typed_axes(result)
    at = constraints.own_place(program, result) if can_split else None
    return Crossing(
        origins.name_of(site, result),
        site.source,
        cause="scattered",
        axes=total.axes,
        dim=dims[0],
        shape=shape_of(result),
        remedies=((constraints.constrain(program, at, spec),),) if at else (),
    )


def summed_whole(
    origins: Origins, collectives: Sequence[Collective], causes: Mapping[int, Cause]
) -> Iterator[Crossing]:
    """Each device gives its part of such a read or write, and a sum joins them."""
    for number, (site, _) in causes.items():
        total = collectives[number]
        if site and total.kind == "all-reduce" and total.total_bytes >= LEAST_BYTES:
            seen = _drawn(origins, site, total) or _scattered(origins, site, total)
            yield from [replace(seen, collectives=(number,))] if seen else ()
