"""Where a split could be made, for work that nothing splits."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.operations import is_flat, is_product
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.causes.own_calls import spelled
from shardbook.engine.read.causes.repetition import Repetition
from shardbook.engine.read.causes.unsplit_batch import constraints_for_a_batch
from shardbook.engine.read.causes.whole_draws import drawn_in_blocks, is_a_draw
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Remedy, StandIn
from shardbook.model.layout import Spec, axes_in, with_axes
from shardbook.model.observations import MissingSplit

_LEAST_SHARE_OF_THE_WORST = 0.1
"""A router or an adapter is less."""


def _typed(origins: Origins, maker: Site, length: int, axes: tuple[str, ...]) -> Iterator[StandIn]:
    """Its expression, with Explicit axes on the first dimension of this length."""
    program = origins.program
    for at, last, value in itertools.islice(program.expressions.giving(maker), 1):
        node, shape = syntax.node_of(at), shape_of(value)
        if not node or last is not maker or length not in shape or program.vmaps.mapped(at) != ():
            return
        spec = with_axes(origins.inherited(value), shape.index(length), axes)
        if isinstance(node, ast.Call) and is_a_draw(maker):
            yield drawn_in_blocks(at, node, spec)
        else:
            given = f"{ast.unparse(node)}, {spelled(spec)}"
            yield StandIn(syntax.whole(at), "jax.sharding.reshard", "", given)


def _starts(origins: Origins, length: int) -> Iterator[Site]:
    """Where a dimension of this length appears from nothing."""
    for site in origins.program.sites.all:
        is_new = not any(length in shape_of(x) for x in site.equation.invars)
        if is_new and is_flat(site.equation) and not (site.parent or site.backward):
            yield site


def _inside(origins: Origins, site: Site, spec: Spec, dim: int) -> Iterator[Remedy]:
    program, result = origins.program, site.equation.outvars[0]
    if set(axes_in(spec)).isdisjoint(origins.typed_axes(result)):
        if at := constraints.own_place(program, result):
            yield (constraints.constrain(program, at, spec),)
        return
    # A type is not carried backward, so the split must be made before the work.
    length = shape_of(result)[dim]
    operands = (x for x in site.equation.invars if shape_of(x)[dim:][:1] == (length,))
    makers = filter(None, map(program.sites.maker, operands))
    sites = list(makers if origins.of(result)[dim] else _starts(origins, length))
    if changes := [x for maker in sites for x in _typed(origins, maker, length, spec[dim])]:
        yield tuple(dict.fromkeys(changes))


def never_made(origins: Origins, site: Site, spec: Spec, axes: tuple[str, ...]) -> MissingSplit:
    """``spec`` is the one that the site's result has."""
    result = site.equation.outvars[0]
    marks, shape = origins.of(result), shape_of(result)
    ranked = origins.by_rank(marks)
    # The compiler may have split another dimension unevenly.
    dims = [d for d in ranked if shape[d] % origins.mesh.size(with_axes(spec, d, axes)[d]) == 0]
    remedies: list[Remedy] = []
    for dim in dims[:2]:
        number = origins.best(marks[dim])
        own = None if number is None else origins.all[number]
        is_free = own and set(axes).isdisjoint(axes_in(own.spec))
        is_the_batch = number is not None and origins.of_activations >> number & 1
        later = constraints_for_a_batch(origins, axes) if is_the_batch else ()
        given: list[Remedy] = [(origins.widened(own, axes), *later)] if own and is_free else []
        # Between all pairs, an input's split would be on both sides.
        if not given or sum(1 for mask in marks if mask & marks[dim]) > 1:
            remedies += _inside(origins, site, with_axes(spec, dim, axes), dim)
        remedies += given
    first = length = None
    if likeliest := dims or ranked:
        first, length = origins.best(marks[likeliest[0]]), shape[likeliest[0]]
    origin = None if first is None else origins.all[first]
    # An input may have the axes on a dimension that an earlier step has summed over.
    is_whole = origin and not set(axes) & set(axes_in(origin.spec))
    operands = (x for x in site.equation.invars[::-1] if length in shape_of(x))
    return MissingSplit(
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


def weights_of(origins: Origins, repeated: Mapping[Site, Repetition]) -> tuple[str, ...]:
    """The inputs that are an operand of these products."""
    surplus = Counter[str]()
    for site, each in repeated.items():
        for marks in map(origins.of, site.equation.invars if is_product(site.equation) else ()):
            for name in sorted(origins.inputs_in_all(filter(None, marks))):
                surplus[name] += round(each.surplus_flops)
    least = _LEAST_SHARE_OF_THE_WORST * max(surplus.values(), default=0)
    return tuple(name for name, flops in surplus.items() if flops >= least)
