"""A refused line in a helper that other layers run too, with their weights split the other way."""

from __future__ import annotations

import ast
from collections import Counter

from shardbook.engine.diagnosis.operands import operands_of
from shardbook.engine.diagnosis.scene import Scene
from shardbook.engine.interop.layouts import typed_spec
from shardbook.engine.reflect import syntax
from shardbook.model.layout import Spec, trimmed
from shardbook.model.notation import axes_as_python, spec_as_python


def _times_called(function: ast.expr, scene: Scene) -> int:
    is_local = syntax.names_in(function) & syntax.locals_around(scene.at)
    around = syntax.function_around(scene.at) if is_local else None
    nodes = ast.walk(around or syntax.parsed(syntax.text_of(scene.at.filename)))
    return sum(ast.dump(x.func) == ast.dump(function) for x in nodes if isinstance(x, ast.Call))


def _times_made(layer: object, scene: Scene) -> int:
    nodes = ast.walk(syntax.parsed(syntax.text_of(scene.at.filename)))
    return sum(syntax.name_called(node) == type(layer).__name__ for node in nodes)


def has_other_calls(scene: Scene) -> bool:
    """By the caller's source, which calls the function or makes its object more than once."""
    caller, handed = scene.caller, syntax.parameters_around(scene.at)
    if not (caller and isinstance(call := caller.node, ast.Call)):
        return False
    if "self" in handed and _times_made(scene.variables.get("self"), caller) > 1:
        return True
    read = syntax.names_in(*operands_of(scene))
    return bool(read) and read <= handed and _times_called(call.func, caller) > 1


def _is_one_layer(function: ast.AST) -> bool:
    """It has one product, or a sum of them with nothing else between, as with an adapter."""
    products = [*filter(syntax.is_a_product, ast.walk(function))]
    operands = (part for x in products for part in getattr(x, "args", ast.iter_child_nodes(x)))
    inside = (node for operand in operands for node in ast.walk(operand))
    is_linear = all(syntax.is_a_product(node) for node in inside if isinstance(node, ast.Call))
    return len(products) == 1 or (is_linear and len({x.lineno for x in products}) == 1)


def only_where_summed(scene: Scene, spec: Spec) -> str:
    """An ``out_sharding`` that leaves the other calls alone, if the helper is one layer."""
    function = syntax.function_around(scene.at)
    if not (
        function and scene.node and syntax.is_a_product(scene.node) and _is_one_layer(function)
    ):
        return ""
    operands = operands_of(scene)
    uses = Counter(axes for aval in operands.values() for axes in typed_spec(aval) if axes)
    summed = next((axes for axes, count in uses.items() if count > 1 and axes not in spec), None)
    if not (summed and has_other_calls(scene)):
        return ""
    both = ", ".join(scene.code(x) for x, aval in operands.items() if summed in typed_spec(aval))
    has_it = f"{axes_as_python(summed)} in jax.typeof(a).sharding.spec"
    return f"jax.{spec_as_python(trimmed(spec))} if all({has_it} for a in ({both})) else None"
