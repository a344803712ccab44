"""Where a split could be made, for work that nothing splits."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.operations import is_product
from shardbook.engine.read.causes.origins import Origin, Origins
from shardbook.engine.read.causes.own_calls import spelled
from shardbook.engine.read.causes.repetition import Repetition
from shardbook.engine.read.causes.starts import Starts
from shardbook.engine.read.causes.unsplit_batch import constraints_for_a_batch, is_named_for_a_batch
from shardbook.engine.read.causes.whole_draws import drawn_in_blocks, is_a_draw
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import OutSharding, Remedy, StandIn
from shardbook.model.layout import Spec, axes_in, with_axes
from shardbook.model.observations import MissingSplit
from shardbook.model.source import Expression

Axes = tuple[str, ...]
_LEAST_SHARE_OF_THE_WORST = 0.1
"""A router or an adapter is less."""


def _resharded(at: Expression, spec: Spec) -> StandIn:
    node = syntax.node_of(at)
    assert node
    given = f"{ast.unparse(node)}, {spelled(spec)}"
    return StandIn(syntax.whole(at), "jax.sharding.reshard", "", given)


def _typed(
    origins: Origins, maker: Site, length: int, axes: Axes
) -> Iterator[StandIn | OutSharding]:
    """Its expression, with Explicit axes on the first dimension of this length."""
    program = origins.program
    # One inside auto_axes has no type to give.
    typed = (x for x in program.expressions.giving(maker) if {*axes} <= origins.typed_axes(x[2]))
    for at, _, value in itertools.islice(typed, 1):
        node, shape = syntax.node_of(at), shape_of(value)
        if not node or length not in shape or program.vmaps.mapped(at) != ():
            return
        spec = with_axes(origins.inherited(value), shape.index(length), axes)
        if given_at := constraints.out_sharding_of(program, maker, value):
            yield OutSharding(given_at, spec)
        elif isinstance(node, ast.Call) and is_a_draw(maker):
            yield drawn_in_blocks(at, node, spec)
        else:
            yield _resharded(at, spec)


def _inside(origins: Origins, starts: Starts, site: Site, spec: Spec, dim: int) -> Iterator[Remedy]:
    """Where the dimension starts, and else at the work itself."""
    program, result = origins.program, site.equation.outvars[0]
    own = starts.of(result, dim)
    if set(axes_in(spec)).isdisjoint(origins.typed_axes(result)):
        early = (starts.constraint(start, spec[dim]) for start in own)
        yield from zip(itertools.islice(filter(None, early), 1))
        if at := constraints.own_place(program, result):
            yield (constraints.constrain(program, at, spec),)
        return
    # A type is not carried backward, so the split must be made before the work.
    if leaves := own and starts.for_leaves(own[0], spec[dim]):
        yield (_resharded(leaves.at, leaves.specs[0]),)
        return
    length = shape_of(result)[dim]
    operands = (x for x in site.equation.invars if shape_of(x)[dim:][:1] == (length,))
    sites = [start.site for start in own] or filter(None, map(program.sites.maker, operands))
    if changes := [x for maker in sites for x in _typed(origins, maker, length, spec[dim])]:
        yield tuple(dict.fromkeys(changes))


def _by_rank(origins: Origins, starts: Starts, result: Var) -> list[int]:
    """A ``vmap`` may put a dimension anywhere. One that is made inside may be the batch."""
    if not (ranked := origins.by_rank(origins.of(result))):
        return []
    reach = {dim: starts.reach(result, dim) for dim in ranked}
    ahead = [x for x in ranked[1:] if starts.of(result, x) and reach[x] >= reach[ranked[0]]]
    ahead = sorted([ranked[0], *ahead], key=lambda dim: -reach[dim])
    return [*ahead, *(dim for dim in ranked if dim not in ahead)]


def _has_the_weights_axes(origins: Origins, own: Origin, idle: Axes) -> bool:
    """The batch is split over those for tensor parallelism, and not over the ones named for it."""
    others = {axis for x in origins.all if x.name != own.name and x.spec[1:] for axis in x.axes}
    is_taken = bool(own.axes) and others.issuperset(own.axes)
    is_meant = all(map(is_named_for_a_batch, idle)) and not any(map(is_named_for_a_batch, own.axes))
    return is_taken and is_meant


def never_made(
    origins: Origins, site: Site, spec: Spec, axes: Axes, lost_at: Site | None = None
) -> MissingSplit:
    """``spec`` is the one that the site's result has."""
    result, starts = site.equation.outvars[0], Starts(origins, lost_at)
    marks, shape = origins.of(result), shape_of(result)
    ranked = _by_rank(origins, starts, result)
    # The compiler may have split another dimension unevenly.
    dims = [d for d in ranked if shape[d] % origins.mesh.size(with_axes(spec, d, axes)[d]) == 0]
    remedies: list[Remedy] = []
    for dim in dims[:2]:
        number = origins.best(marks[dim])
        own = None if number is None else origins.all[number]
        is_free = own and not origins.is_made(own) and set(axes).isdisjoint(axes_in(own.spec))
        is_the_batch = number is not None and origins.of_activations >> number & 1
        later = constraints_for_a_batch(origins, axes) if is_the_batch else ()
        given: list[Remedy] = [(origins.widened(own, axes), *later)] if own and is_free else []
        if own and given and is_the_batch and _has_the_weights_axes(origins, own, axes):
            bare = own._replace(spec=with_axes(own.spec, None, own.axes))
            given.insert(0, (bare.given(axes), *later))
        # Between all pairs, an input's split would be on both sides.
        if not given or sum(1 for mask in marks if mask & marks[dim]) > 1:
            inside = _inside(origins, starts, site, with_axes(spec, dim, axes), dim)
            remedies += (x + later if own and origins.is_made(own) else x for x in inside)
        remedies += given
    first = length = None
    if likeliest := dims or ranked:
        first, length = origins.best(marks[likeliest[0]]), shape[likeliest[0]]
    origin = None if first is None else origins.all[first]
    # An input may have the axes on a dimension that an earlier step has summed over.
    is_whole = origin and not origins.is_made(origin) and not set(axes) & set(axes_in(origin.spec))
    operands = (x for x in site.equation.invars[::-1] if length in shape_of(x))
    seen = MissingSplit(
        origin.name if origin and is_whole else origins.name_of(site, *operands, result),
        site.source,
        axes=axes,
        cause="never made",
        dim=origin.dim if origin else 0,
        origin=origin.name if origin else "",
        spec=origin.spec if origin else None,
        undivided=() if dims else shape,
        remedies=tuple(remedies),
    )
    if not (made := starts.of(result, dims[0]) if dims and not is_whole else []):
        return seen
    name, source = starts.name_of(made[0]), made[0].site.source
    return replace(seen, name=name, source=source, dim=made[0].dim, is_made_inside=True)


def weights_of(origins: Origins, repeated: Mapping[Site, Repetition]) -> tuple[str, ...]:
    """The inputs that are an operand of these products."""
    surplus = Counter[str]()
    for site, each in repeated.items():
        for marks in map(origins.of, site.equation.invars if is_product(site.equation) else ()):
            for name in sorted(origins.inputs_in_all(filter(None, marks))):
                surplus[name] += round(each.surplus_flops)
    least = _LEAST_SHARE_OF_THE_WORST * max(surplus.values(), default=0)
    return tuple(name for name, flops in surplus.items() if flops >= least)
