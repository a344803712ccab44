"""A ragged all-to-all as the user wrote it."""

from __future__ import annotations

import ast

from shardbook.engine.interop import internals
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.sites import Site, Sites
from shardbook.model.exchange import ARRAY_NAMES, GAP, Call


def is_derived(site: Site, sites: Sites) -> bool:
    """JAX's transpose exchanges the offsets first, and has the forward call's line for that too."""
    maker = sites.maker_past(site.equation.invars[2], internals.RELABELLING)
    is_alike = maker and maker.primitive == "all_to_all" and maker.calls == site.calls
    return bool(is_alike and site.calls and site.backward)


def call_of(site: Site) -> Call | None:
    """None unless its four arrays can be told apart. A ``vmap`` changes their numbers."""
    call = site.call
    if not call or syntax.name_called(call) != "ragged_all_to_all" or site.source.is_mapped:
        return None
    file = site.calls[0].filename
    given = [syntax.argument(call, place, name) for place, name in enumerate(ARRAY_NAMES, 2)]
    gaps = [f"{GAP}{place}" for place in range(4)]
    match call.args:
        case [_, _, ast.Starred(value) as starred] if not any(given):
            four = syntax.as_operand(value, syntax.code_of(file, value))
            arrays = [f"{four}[{place}]" for place in range(4)]
            edits = [Edit(syntax.span_of(starred), ", ".join(gaps))]
        case _ if len(nodes := list(filter(None, given))) == 4:
            arrays = [syntax.code_of(file, node) for node in nodes]
            edits = list(map(Edit, map(syntax.span_of, nodes), gaps))
        case _:
            return None
    where, statement = site.statement_with(edits)
    groups = next((x.value for x in call.keywords if x.arg == "axis_index_groups"), None)
    return Call(where, statement, tuple(arrays), ast.unparse(groups) if groups else "")
