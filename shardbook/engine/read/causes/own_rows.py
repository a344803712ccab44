"""Indexing by ``arange`` along a split, which hides that each row keeps to itself."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbook.analysis.findings.draft import grouped
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.communication import Cause
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.expressions import Run
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import StandIn
from shardbook.model.observations import Crossing
from shardbook.model.source import Expression

_INDEXING = "gather|scatter"
_NUMBER = r"-?(\d[\d.e+-]*|True|False|j?np\.inf)"


def _counts_rows(origins: Origins, run: Run, index: ast.expr) -> bool:
    code, program = ast.unparse(index).removesuffix("[:, None]"), origins.program
    match index.value if isinstance(index, ast.Subscript) and code != ast.unparse(index) else index:
        case ast.Call(ast.Attribute(attr="arange"), [length], keywords):
            return not isinstance(length, ast.Starred) and all(x.arg == "dtype" for x in keywords)
    if not code.isidentifier():
        return False
    for variable in program.expressions.operands(run):
        maker, name = program.sites.producer.get(variable), origins.name_of(run[0], variable)
        if maker and maker.primitive == "broadcast_in_dim":
            variable = maker.equation.invars[0]
            maker = program.sites.producer.get(variable) if shape_of(variable) else None
        if (
            maker
            and maker.primitive == "iota"
            and code in (name, origins.name_of(run[0], variable))
        ):
            return True
    return False


def _has_a_row_each(origins: Origins, run: Run, site: Site, rank: int, *, is_given: bool) -> bool:
    """Nothing but the arange is broadcast, so that a ``vmap`` can take the rest apart by rows."""
    array, index, *values = site.equation.invars
    picked, operands = shape_of(index)[:-1], origins.program.expressions.operands(run)
    indices = [shape_of(v) for v in operands if "int" in str(v.aval.dtype) and v is not array]
    if is_given and not any(v is value for v in operands for value in values):
        return False
    return len(picked) == rank and picked[0] == shape_of(array)[0] and picked in indices


def _by_vmap(origins: Origins, at: Expression, runs: list[Run], site: Site) -> StandIn | None:
    """For ``a[arange(n), i]`` and ``a.at[arange(n), i].set(v)``, with any slices among them."""
    match syntax.node_of(at):
        case ast.Subscript(array, ast.Tuple([rows, *rest])):
            values, form = list[ast.expr](), "row, at: row[{}]"
        case ast.Call(
            ast.Attribute(ast.Subscript(ast.Attribute(array, "at"), ast.Tuple([rows, *rest])), how),
            [_] as values,
            [],
        ):
            form = f"row, at, new: row.at[{{}}].{how}(new)"
            if re.fullmatch(_NUMBER, number := ast.unparse(values[0])):
                values, form = [], f"row, at: row.at[{{}}].{how}({number})"
        case _:
            return None
    indices = [index for index in rest if not isinstance(index, ast.Slice | ast.Constant)]
    has_names = any(syntax.names_in(index) for index in rest if index not in indices)
    rank = 1 + ast.unparse(rows).endswith("[:, None]")
    if len(indices) != 1 or has_names or (rank > 1 and rest[0] not in indices):
        return None
    # A helper may be given other numbers on another call.
    forward = [run for run in runs if not run[0].backward] or runs[:1]
    if not all(_counts_rows(origins, run, rows) for run in forward):
        return None
    if not _has_a_row_each(origins, runs[0], site, rank, is_given=bool(values)):
        return None
    inner = ", ".join("at" if index in indices else ast.unparse(index) for index in rest)
    given = ", ".join(syntax.code_of(at.filename, node) for node in (array, *indices, *values))
    return StandIn(syntax.whole(at), f"jax.vmap(lambda {form.format(inner)})", "", given)


def by_row_numbers(origins: Origins, at: Expression) -> Crossing | None:
    """Of a lookup under ``grad``, only the backward pass's scatter may be left."""
    # Every layer's gathers ask, so the code is looked at before all its runs are.
    node = syntax.node_of(at)
    if not isinstance(getattr(getattr(node, "func", None), "value", node), ast.Subscript):
        return None
    expressions = origins.program.expressions
    runs = [*expressions.runs(at), *expressions.runs(at, transposed=True)]
    own = (site for run in runs for site in run if site.calls[0] == at)
    if not (site := next((x for x in own if re.match(_INDEXING, x.primitive)), None)):
        return None
    array, index = site.equation.invars[:2]
    axes = origins.inherited(array)[0] or origins.inherited(index)[0]
    if not (axes and (change := _by_vmap(origins, at, runs, site))):
        return None
    name, shape = origins.name_of(site, array), shape_of(array)
    return Crossing(
        name, site.source, cause="rows", axes=axes, dim=0, shape=shape, remedies=((change,),)
    )


def own_rows(origins: Origins, causes: Mapping[int, Cause]) -> Iterator[Crossing]:
    """One for each such expression, with the collectives of its backward pass."""
    calls = [(number, site.calls[0]) for number, (site, _) in causes.items() if site and site.calls]
    for group in grouped(calls, lambda pair: pair[1]):
        if seen := by_row_numbers(origins, group[0][1]):
            yield replace(seen, collectives=tuple(number for number, _ in group))
