"""The user's own gathers, where they send more than the program needs."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from shardbook.analysis.findings.draft import LEAST_BYTES, grouped, sent_by
from shardbook.analysis.findings.splits import dominates
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bytes_of, follow_equations, marked
from shardbook.engine.read.causes.asked import is_only_reduced
from shardbook.engine.read.causes.blockwise import consumes_marks
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import StandIn
from shardbook.model.observations import CostlyGather
from shardbook.model.record import Record

_JOINABLE = {"argmax", "argmin", "reduce_max", "reduce_min", "reduce_sum", "top_k"}


def _narrowed(program: Program, site: Site) -> Var | None:
    """Its result's one use, if that is a cast to a smaller type."""
    result = site.equation.outvars[0]
    user = program.expressions.only_user(site, result)
    if not (user and user.primitive == "convert_element_type"):
        return None
    return next((x for x in user.equation.outvars if bytes_of(x) < bytes_of(result)), None)


def _cast_first(site: Site, dtype: str) -> StandIn | None:
    call = syntax.node_of(site.calls[0])
    if not (isinstance(call, ast.Call) and call.args):
        return None
    if not ast.unparse(call.func).endswith("lax.all_gather"):
        return None
    array, *rest = map(ast.unparse, [*call.args, *call.keywords])
    arguments = ", ".join([f"{syntax.as_operand(call.args[0], array)}.astype({dtype!r})", *rest])
    return StandIn(syntax.whole(site.calls[0]), "jax.lax.all_gather", "", arguments)


def _gathered_bytes(gathers: list[Site], itemsize: int) -> int:
    results = (site.equation.outvars[0] for site in gathers)
    return sum(bytes_of(x) for x in results if x.aval.dtype.itemsize == itemsize)


def _wide(program: Program, record: Record, gathers: list[Site]) -> Iterator[CostlyGather]:
    """One call may serve many arrays, and then all of them must be cast alike."""
    for sites in grouped(gathers, lambda site: site.calls[0]):
        casts = [_narrowed(program, site) for site in sites]
        first, types = sites[0], {str(x.aval.dtype) if x else "" for x in casts}
        if len(types) > 1 or not (dtype := types.pop()):
            continue
        # An accelerator's compiler may have moved the cast itself.
        itemsize = first.equation.outvars[0].aval.dtype.itemsize
        own = (c for c in record.collectives if c.kind == "all-gather" and c.source == first.source)
        sent = sum(c.total_bytes for c in own if c.written and c.itemsize == itemsize)
        # The compiled gathers are known only by their line, which may have others.
        beside = [x for x in gathers if x.source == first.source]
        sent = sent * _gathered_bytes(sites, itemsize) // max(_gathered_bytes(beside, itemsize), 1)
        if sent >= LEAST_BYTES:
            yield CostlyGather(
                program.name_of(first, *first.equation.invars),
                first.source,
                cause="wide",
                nbytes=sent,
                dtypes=(str(first.equation.outvars[0].aval.dtype), dtype),
                remedies=tuple((x,) for x in [_cast_first(first, dtype)] if x),
            )


def _is_reduced_along(program: Program, site: Site) -> bool:
    """By steps that can join their blocks' results. A sort or a median cannot."""
    later = [x.equation for x in program.sites.all[site.number + 1 :] if x.parent is site.parent]
    (whole,), found = site.equation.outvars, set[str]()

    def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        if consumes_marks(equation, operands, results):
            found.add(equation.primitive.name)

    marks = marked(whole, site.equation.params["all_gather_dimension"])
    follow_equations(later, {whole: marks}, visit)
    return bool(found & _JOINABLE) and "sort" not in found and is_only_reduced(program, site)


def _reduced(program: Program, record: Record, gathers: list[Site]) -> Iterator[CostlyGather]:
    """The compiled gathers are known only by their line, so it must be alone there."""
    for site, *others in grouped(gathers, lambda site: site.source):
        own = [c for c in record.collectives if c.kind == "all-gather" and c.source == site.source]
        if not others and dominates(own, record) and _is_reduced_along(program, site):
            given = program.name_of(site, *site.equation.invars)
            name = syntax.assigned_name(site.calls[0]) or given
            yield CostlyGather(name, site.source, cause="reduced", nbytes=sent_by(own))


def own_gathers(program: Program, record: Record) -> Iterator[CostlyGather]:
    if gathers := [site for site in program.sites.all if site.is_all_gather and site.calls]:
        yield from _wide(program, record, [x for x in gathers if x.recomputed or not x.backward])
        yield from _reduced(program, record, [x for x in gathers if not x.backward])
