"""Which argument of a call is the array that is handed on to a constraint or a collective."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from shardbook.engine.reflect import syntax
from shardbook.model.source import Expression

_TREE_MAP = re.compile(r"(.*\.)?tree[._]map(_with_path)?")
_IN_JAX = ("x", "xs")


def of_each_leaf(call: ast.AST | None) -> ast.Call | None:
    """For a ``tree.map``, the call that it makes."""
    if not (isinstance(call, ast.Call) and call.args):
        return None
    found = _TREE_MAP.fullmatch(ast.unparse(call.func))
    path = [ast.Constant(None)] if found and found[2] else []
    return found and ast.Call(call.args[0], [*path, *call.args[1:]], [])


def maps(at: Expression, function: ast.AST) -> bool:
    """Whether it is a ``tree.map`` that has this lambda."""
    return getattr(of_each_leaf(syntax.node_of(at)), "func", None) is function


def _is_made_anew(name: str, function: ast.AST, inside: Expression) -> bool:
    """On an earlier line, and not by the same call in another branch."""
    called, assignments = syntax.name_called(syntax.node_of(inside)), ast.walk(function)
    return any(
        name in syntax.names_in(*x.targets) and syntax.name_called(x.value) != called
        for x in assignments
        if isinstance(x, ast.Assign) and x.lineno < inside.span[0]
    )


def _given_for(name: str, inside: Expression, call: ast.Call) -> ast.expr | None:
    function = syntax.function_around(inside)
    if not function or _is_made_anew(name, function, inside):
        return None
    signature = function.args
    places = [x.arg for x in (*signature.posonlyargs, *signature.args)]
    places = places[1:] if places[:1] in (["self"], ["cls"]) else places
    if name not in places:
        is_a_keyword = name in (x.arg for x in signature.kwonlyargs)
        return syntax.argument(call, len(call.args), name) if is_a_keyword else None
    place = places.index(name)
    is_direct = call.func is function or syntax.name_called(call) == getattr(function, "name", None)
    # Under another name, a partial may have taken the arguments ahead of it.
    if place and not is_direct:
        place = 0 if len(call.args) == 1 and not call.keywords else len(call.args)
    return syntax.argument(call, place, name)


def array_in(calls: Sequence[Expression]) -> ast.expr | None:
    """In the last of these calls, which lead outwards from JAX's. It may be a pytree."""
    array: ast.expr | None = None
    for number, at in enumerate(calls):
        if not isinstance(node := syntax.node_of(at), ast.Call):
            return None
        call = of_each_leaf(node) or node
        if not number:
            array = next(filter(None, (syntax.argument(call, 0, x) for x in _IN_JAX)), None)
        elif isinstance(array, ast.Name):
            array = _given_for(array.id, calls[number - 1], call)
        else:
            return None
    # Python's own map calls the helper only once its result is read.
    return None if isinstance(array, ast.Call) and ast.unparse(array.func) == "map" else array
