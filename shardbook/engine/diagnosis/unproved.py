"""A result that differs between devices, where its spec calls it the same."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardbook.engine.interop import unfinished, versions
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.trace.body_so_far import BodySoFar
from shardbook.engine.trace.dataflow import spec_axes
from shardbook.engine.trace.differing import Result
from shardbook.model.notation import axes_as_python, spec_as_python
from shardbook.model.observations import Reason
from shardbook.model.units import format_axes, some_of


def typed_as_differing(aval: Aval) -> frozenset[str]:
    return versions.typed_varying(aval) | versions.typed_unreduced(aval)


def ways_out(axes: Sequence[str], reason: Reason | None) -> str:
    along, literal = format_axes(axes), axes_as_python(axes)
    if reason:
        own = f"\nOr, to keep each device's own value, name {along} in its spec."
        return f"{reason.cause}\n{reason.fix}{own if reason.sources else ''}"
    gather = versions.spell_invariant_gather(literal)
    return (
        f"Name {along} in its spec; or combine the devices' values with jax.lax.psum(…, {literal}) "
        f"or pmean; or, if it comes from all_gather, use {gather}."
    )


def unproved_out_specs(error: Exception, cell_file: str | None) -> str | None:
    if not (refused := unfinished.refused_body(error)):
        return None
    blocks = zip(refused.levels[0].jaxpr.outvars, refused.out_specs)
    each = ((x, spec, typed_as_differing(x.aval) - spec_axes(spec)) for x, spec in blocks)
    if not (first := next((x for x in each if x[2]), None)):
        return None
    (block, spec, missing), body = first, BodySoFar(refused, cell_file)
    axes = tuple(axis for axis in refused.sizes if axis in missing)
    rank, given = unfinished.as_written(refused, block, spec)
    ways = ways_out(axes, body.reason(Result(body.of(block), rank, axes, given, spec_as_python)))
    which = some_of(re.findall(r"(out_specs\S+) is", str(error)))
    return (
        f"A shard_map's out_specs call a result replicated{which and ', at '}{which}, but it can "
        f"differ along {format_axes(axes)}.\n{ways}"
    )
