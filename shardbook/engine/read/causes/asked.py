"""A gather that a spec asks for, but that the compiler makes some steps ahead of that spec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jax.sharding import NamedSharding

from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Var
from shardbook.engine.read.causes.blockwise import works_across
from shardbook.engine.read.causes.constraints import taken_by
from shardbook.engine.read.causes.operations import among, has_product, largest
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.trace.expressions import is_transposed
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.layout import Spec, axes_in

_MOST_SITES = 64


def _operands(site: Site) -> list[Var]:
    return list(filter(jaxprs.is_variable, site.equation.invars))


def _keeps_blocks_apart(origins: Origins, site: Site, axes: Sequence[str]) -> bool:
    equation = site.equation
    splits = {(v, dim) for v in _operands(site) for x, dim, _ in origins.claims(v) if x in axes}
    splits.update(origins.splits_at(site, axes))
    return not (has_product(equation) or any(works_across([equation], *pair) for pair in splits))


def _specs_asked(
    origins: Origins, site: Site, axes: Sequence[str], *, past_gathers: bool = False
) -> Iterator[Spec]:
    program, reached = origins.program, set[Var]()
    for later in program.sites.all[site.number :][:_MOST_SITES]:
        if later is not site and reached.isdisjoint(_operands(later)):
            continue
        spec = later.asked
        if past_gathers and spec is not None and set(axes).isdisjoint(axes_in(spec)):
            reached.update(later.equation.outvars)
        elif spec is not None:
            yield spec
        elif later.primitive == "shard_map" and later.leaves_open(axes):
            continue  # Its specs say nothing of these.
        elif later.primitive == "shard_map":
            yield from (spec for v, spec in taken_by(later) if _is_among(v, reached))
        elif _keeps_blocks_apart(origins, later, axes):
            reached.update(later.equation.outvars)
    for variable, output in zip(program.jaxpr.outvars, program.outputs):
        if (
            output.asked
            and isinstance(output.sharding, NamedSharding)
            and _is_among(variable, reached)
        ):
            yield layouts.plain_spec(output.sharding.spec)


def _is_among(atom: Var, variables: set[Var]) -> bool:
    return jaxprs.is_variable(atom) and atom in variables


def is_asked_whole(origins: Origins, site: Site, axes: Sequence[str]) -> bool:
    """Whether only steps on blocks lie between the site and a spec without these axes."""
    return any(set(axes).isdisjoint(axes_in(spec)) for spec in _specs_asked(origins, site, axes))


def is_split_again(origins: Origins, site: Site, axes: Sequence[str]) -> bool:
    """Whether only steps on blocks lie between such a spec and others that have these axes."""
    if is_transposed(site) and site.calls:
        # A constraint is also one on the cotangent.
        runs = origins.program.expressions.runs(site.calls[0])
        return any(is_split_again(origins, run[0], axes) for run in runs[:1])
    specs = list(_specs_asked(origins, site, axes, past_gathers=True))
    return bool(specs) and all(set(axes) <= set(axes_in(spec)) for spec in specs)


def is_only_reduced(program: Program, site: Site) -> bool:
    """Whether no product, spec or result takes its array, but only steps that make it small."""
    (whole,) = site.equation.outvars
    reached = {whole}
    for later in program.sites.all[site.number + 1 :]:
        if later.parent is site.parent and not reached.isdisjoint(_operands(later)):
            equation = later.equation
            if has_product(equation) or among(equation, {*internals.PLACING, "shard_map"}):
                return False
            reached.update(v for v in equation.outvars if 8 * largest([v]) > whole.aval.size)
    bodies = jaxprs.bodies(site.parent.equation) if site.parent else [program.jaxpr]
    return not any(_is_among(result, reached) for body in bodies for result in body.outvars)
