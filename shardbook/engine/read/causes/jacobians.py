"""A Jacobian of a batch's results, for which ``jacrev`` takes every row through all the others."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardbook.analysis.findings.draft import grouped
from shardbook.engine.interop import jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, follow_equations, marked, shape_of, union
from shardbook.engine.read.causes.blockwise import works_across
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.communication import Cause
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.expressions import Run, is_transposed
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import StandIn
from shardbook.model.notation import variable_of
from shardbook.model.observations import Crossing
from shardbook.model.record import Collective
from shardbook.model.source import Expression

_ROWS, _SUMMED = 1, 2
"""Marks: the dimension of a cotangent that goes with the batch, and what is left without it."""
_PROVISO = "each row's result is what the function gives for that row alone"
_ROW_BY_ROW = """\
def row_by_row(jacobian, *batches):
    each = jax.vmap(jacobian)(*jax.tree.map(lambda leaf: leaf[:, None], batches))
    return jax.tree.map(lambda leaf: leaf.squeeze(1), each)"""
"""If a batch gets in under another name, ``squeeze`` fails, and with it the trial."""


def _call_around(site: Site) -> Expression | None:
    """As in ``jacrev(f)(…)``."""
    calls = (at for outer in site.lineage() for at in outer.calls)
    made = ((at, getattr(syntax.node_of(at), "func", None)) for at in calls)
    return next((at for at, x in made if syntax.name_called(x) in ("jacrev", "jacobian")), None)


def _go_back_apart(origins: Origins, backward: Run, batch: Var) -> bool:
    """Whether each row's cotangent meets only that row. The last forward steps show only here."""
    own, rows, is_mixed = origins.of(batch)[0], shape_of(batch)[:1], False

    def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        nonlocal is_mixed
        given = union(map(union, operands))
        has_rows = given & _ROWS or any(union(origins.of(x)) & own for x in equation.invars)
        is_mixed |= bool(given & _SUMMED and has_rows)
        is_used_up = given & _ROWS and not any(union(marks) & _ROWS for marks in results)
        if is_used_up and not jaxprs.bodies(equation):
            results[:] = [tuple(mask | _SUMMED for mask in marks) for marks in results]

    expressions = origins.program.expressions
    basis = (v for v in expressions.operands(backward) if not any(origins.of(v)))
    known = {v: marked(v, 1) for v in basis if shape_of(v)[1:2] == rows}
    follow_equations([site.equation for site in backward], known, visit)
    ends = {union(known[variable]) for _, variable in expressions.results(backward)}
    return not is_mixed and ends == {_SUMMED}


def _of_rows(origins: Origins, at: Expression, axes: tuple[str, ...]) -> Crossing | None:
    expressions, node = origins.program.expressions, syntax.node_of(at)
    runs, backward = expressions.runs(at), expressions.runs(at, transposed=True)
    if not (node and runs and backward):
        return None
    first, equations = runs[0][0], [site.equation for site in runs[0]]
    operands = expressions.operands(runs[0])
    batches = [v for v in operands if set(axes) <= set(next(iter(origins.inherited(v)), ()))]
    if not batches or any(works_across(equations, batch, 0) for batch in batches):
        return None
    if not _go_back_apart(origins, backward[0], batches[0]):
        return None
    names = [origins.name_of(first, batch) for batch in batches]
    variables = dict.fromkeys(map(variable_of, names))
    given, code = ", ".join(variables), syntax.code_of(at.filename, node)
    is_written = variables.keys() <= syntax.names_in(node) and "has_aux" not in ast.unparse(node)
    arguments = f"lambda {given}: {code}, {given}"
    change = StandIn(syntax.whole(at), "row_by_row", _ROW_BY_ROW, arguments, _PROVISO)
    return Crossing(
        names[0],
        at.source if not first.attribution.only_in else first.source,
        cause="jacobian",
        axes=axes,
        dim=0,
        shape=shape_of(batches[0]),
        remedies=((change,),) if is_written else (),
    )


def jacobians(
    origins: Origins, collectives: Sequence[Collective], causes: Mapping[int, Cause]
) -> Iterator[Crossing]:
    sums = [
        (number, at)
        for number, (site, _) in causes.items()
        if site and is_transposed(site) and collectives[number].kind == "all-reduce"
        if site.source.is_mapped and (at := _call_around(site))
    ]
    for group in grouped(sums, lambda each: (each[1], collectives[each[0]].axes)):
        if seen := _of_rows(origins, group[0][1], collectives[group[0][0]].axes):
            yield replace(seen, collectives=tuple(number for number, _ in group))
