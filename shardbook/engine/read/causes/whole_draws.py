"""Random numbers that are typed whole on Explicit axes, and of which each device keeps a block."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from shardbook.analysis.findings.respecs import LARGE_BYTES
from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import BY_ELEMENT, bytes_of, shape_of
from shardbook.engine.read.causes.operations import among, is_flat
from shardbook.engine.read.causes.own_calls import spelled
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import StandIn
from shardbook.model.layout import Spec, axes_in
from shardbook.model.observations import WholeDraw
from shardbook.model.source import Expression

_MOST_SITES = 64
_BYTES_OF_A_WORD = 4
"""A mask too is drawn from words."""


def is_a_draw(site: Site) -> bool:
    return is_flat(site.equation) and bool(among(site.equation, [internals.RANDOM_BITS]))


def drawn_in_blocks(at: Expression, call: ast.Call, spec: Spec) -> StandIn:
    """Resharded afterwards, a draw would still be made whole."""
    others = (x for x in call.keywords if x.arg != "out_sharding")
    given = [*map(ast.unparse, [*call.args, *others]), f"out_sharding={spelled(spec)}"]
    name = syntax.name_called(call)
    return StandIn(syntax.whole(at), f"jax.random.{name}", "", ", ".join(given), instead_of=name)


def _keeps_elements_apart(equation: Equation) -> bool:
    inside = {x.primitive.name for x in jaxprs.inside(equation)}
    return inside <= {*BY_ELEMENT, *internals.PLACING, "jit", "broadcast_in_dim"}


def _as_used(program: Program, site: Site, drawn: Var) -> Spec | None:
    """The first split of an array that is made of it, element by element."""
    reached = {drawn}
    for later in program.sites.all[site.number + 1 :][:_MOST_SITES]:
        takes_it = any(atom is variable for atom in later.equation.invars for variable in reached)
        if takes_it and _keeps_elements_apart(later.equation):
            alike = [x for x in later.equation.outvars if shape_of(x) == shape_of(drawn)]
            if spec := next(filter(axes_in, (layouts.typed_spec(x.aval) for x in alike)), None):
                return spec
            reached.update(alike)
    return None


def _of_site(program: Program, site: Site, call: ast.Call) -> Iterator[WholeDraw]:
    for at, last, value in itertools.islice(program.expressions.giving(site), 1):
        nbytes = max(bytes_of(value), _BYTES_OF_A_WORD * value.aval.size)
        is_whole = nbytes >= LARGE_BYTES and not axes_in(layouts.typed_spec(value.aval))
        is_plain = at == site.calls[0] and program.vmaps.mapped(at) == ()
        if is_whole and is_plain and (spec := _as_used(program, last, value)):
            name, change = program.expressions.called(value), drawn_in_blocks(at, call, spec)
            yield WholeDraw(name, site.source, spec=spec, nbytes=nbytes, change=change)


def whole_draws(program: Program) -> Iterator[WholeDraw]:
    """Only the user's own calls of ``jax.random`` can be given an ``out_sharding``."""
    is_typed = program.mesh and program.mesh.explicit_axes
    for site in (x for x in program.sites.all if is_typed and not (x.backward or x.is_manual)):
        if is_a_draw(site) and site.call and internals.calls_jax_directly(site.equation):
            yield from _of_site(program, site, site.call)
