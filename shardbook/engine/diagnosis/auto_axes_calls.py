"""Writes an expression as a call of ``auto_axes``, which takes arrays only as arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from types import ModuleType

import jax

from shardbook.engine.diagnosis.scene import Scene
from shardbook.engine.interop import layouts
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit


def _equinox_in(scene: Scene) -> str:
    """The user's name for it. It can part a model's arrays from its functions."""
    modules = ((name, x) for name, x in scene.variables.items() if isinstance(x, ModuleType))
    return next((name for name, module in modules if module.__name__ == "equinox"), "")


def _arrays_named(scene: Scene, node: ast.expr) -> list[ast.expr]:
    """The variables that hold only arrays, and such parts of any other, as ``self.w``."""
    # A model that is used as a whole may have functions among its leaves.
    has_equinox = bool(_equinox_in(scene))
    opened = {getattr(part, "value", None) for part, _ in scene.parts_stored()}

    def holds_arrays(part: ast.AST | None) -> bool:
        is_a_model = has_equinox and isinstance(part, ast.Name) and part not in opened
        leaves = jax.tree.leaves(scene.stored(part))
        return bool(leaves) and (any if is_a_model else all)(map(layouts.is_jax_array, leaves))

    # What a lambda or a comprehension in it binds is not the frame's variable of that name.
    bound = syntax.names_bound_in(node)
    named = (x for x, _ in scene.parts_stored())
    parts = (x for x in named if isinstance(x, ast.Name) or bound.isdisjoint(syntax.names_in(x)))
    return [x for x in parts if holds_arrays(x) and not holds_arrays(getattr(x, "value", None))]


def under_auto_axes(scene: Scene, spec: str, outside: Sequence[ast.expr] = ()) -> str:
    """The parts in ``outside`` are evaluated first, and passed in."""
    node = scene.node
    assert node
    covered = {x for part in outside for x in ast.walk(part)}
    named = [*outside, *(x for x in _arrays_named(scene, node) if x not in covered)]
    leaves = {part: jax.tree.leaves(scene.stored(part)) for part in named}
    models = [part for part in named if not all(map(layouts.is_jax_array, leaves[part]))]
    match node:
        case ast.Call(ast.Name(name), [_, *_] as args, []) if not (node.func in named or models):
            if all(x in named or scene.type_of(x) for x in args):
                arguments = ", ".join(map(scene.code, args))
                return f"jax.sharding.auto_axes({name})({arguments}, out_sharding={spec})"

    parameters: dict[str, str] = {}
    edits = []
    for part in named:
        code, form = scene.code(part), "…"
        name = code if isinstance(part, ast.Name) else re.sub(r"\W+", "_", code).strip("_")
        name = "operand" if part in outside else name
        if part in models:
            eqx, name = _equinox_in(scene), "arrays"
            code, form = f"{eqx}.filter({code}, {eqx}.is_array)", f"{eqx}.combine(…, {code})"
        if code not in parameters:
            taken = *syntax.names_in(node), *parameters.values()
            parameters[code] = name if name == code else syntax.unlike(name, taken)
        edits.append(Edit(syntax.span_of(part), form.replace("…", parameters[code], 1)))
    function = f"lambda {', '.join(parameters.values())}: {scene.code(node, edits)}"
    return f"jax.sharding.auto_axes({function})({', '.join(parameters)}, out_sharding={spec})"
