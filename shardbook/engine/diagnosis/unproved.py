"""A result that differs between devices, where its spec calls it the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from shardbook.engine.interop import unfinished, versions
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.trace.blocks import spec_with
from shardbook.engine.trace.dataflow import Facts, spec_axes
from shardbook.engine.trace.differing import BodySoFar, unsplit
from shardbook.model.layout import Spec
from shardbook.model.notation import axes_as_python, spec_as_python
from shardbook.model.units import format_axes, some_of


def typed_as_differing(aval: Aval) -> frozenset[str]:
    return versions.typed_varying(aval) | versions.typed_unreduced(aval)


def ways_out(
    body: BodySoFar,
    facts: Facts,
    rank: int,
    axes: Sequence[str],
    given: Spec,
    spell: Callable[[Spec], str],
) -> str:
    """``axes`` are those that the ``given`` spec lacks."""
    along, others = format_axes(axes), unsplit(facts, axes)
    literal = axes_as_python(others or axes)
    if not others:
        return (
            f"It is still a block, which {along} splits. Give it the spec "
            f"{spell(spec_with(axes, facts, rank, given))}.\nOr, to add the blocks up element by "
            f"element, use jax.lax.psum(…, {literal})."
        )
    if why := body.why(facts, others):
        return f"{why}\nOr, to keep each device's own value, name {along} in its spec."
    gather = versions.spell_invariant_gather(literal)
    return (
        f"Name {along} in its spec; or combine the devices' values with jax.lax.psum(…, {literal}) "
        f"or pmean; or, if it comes from all_gather, use {gather}."
    )


def unproved_out_specs(error: Exception, cell_file: str | None) -> str | None:
    if not (refused := unfinished.refused_body(error)):
        return None
    results = zip(refused.levels[0].jaxpr.outvars, refused.out_specs)
    each = ((x, spec, typed_as_differing(x.aval) - spec_axes(spec)) for x, spec in results)
    if not (first := next((x for x in each if x[2]), None)):
        return None
    result, spec, missing = first
    axes, body = [x for x in refused.sizes if x in missing], BodySoFar(refused, cell_file)
    which = some_of(re.findall(r"(out_specs\S+) is", str(error)))
    rank, given = unfinished.as_written(refused, result, spec)
    return (
        f"A shard_map's out_specs call a result replicated{which and ', at '}{which}, but it can "
        f"differ along {format_axes(axes)}.\n"
        + ways_out(body, body.of(result), rank, axes, given, spec_as_python)
    )
