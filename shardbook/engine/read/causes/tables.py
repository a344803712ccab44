"""Other splits for the table that a lookup reads."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardbook.engine.interop import internals
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bits
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import ConstrainOperand, Remedy
from shardbook.model.layout import divides, with_axes


def tables_of(origins: Origins, site: Site) -> list[Var]:
    """Those that the site's expression looks up, each time that it is evaluated."""
    program, at = origins.program, next(iter(site.calls), None)
    if not at or program.vmaps.mapped(at) != ():
        return []
    own = (x for run in program.expressions.runs(at) for x in run if x.calls[0] == at)
    lookups = (x for x in own if internals.operation_name(x.equation) in ("gather", "take"))
    return [lookup.equation.invars[0] for lookup in lookups]


def table_without(origins: Origins, site: Site, axes: Sequence[str]) -> Iterator[ConstrainOperand]:
    """A lookup and its gradient follow the table's split, which it could give up first."""
    for spec in map(origins.inherited, tables_of(origins, site)[:1]):
        match syntax.node_of(at := site.calls[0]):
            case ast.Subscript(node) | ast.Call(ast.Attribute(attr="take"), [node, _, *_]):
                if (whole := with_axes(spec, None, axes)) != spec:
                    yield ConstrainOperand(replace(at, span=syntax.span_of(node)), whole)


def tables_by_columns(origins: Origins, site: Site) -> list[Remedy]:
    """Each device then has its part of every row, and sends only the parts that are asked for."""
    changes = {}
    for rows, *_, columns in (x for x in map(origins.of, tables_of(origins, site)) if x[1:]):
        for own in (origins.all[number] for number in bits(columns)):
            ends = (origins.all[number] for number in bits(rows))
            axes = next((x.axes for x in ends if x.name == own.name), ())
            change = origins.widened(own, axes)
            if axes and divides(change.spec, origins.shapes[own.name], origins.mesh):
                changes[own.name] = change
    return [tuple(changes.values())] if changes else []
