"""What an answer tells of the refused expression: its arrays, and JAX's own words."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import jax

from shardbook.engine.diagnosis.scene import Scene
from shardbook.engine.interop import layouts, versions
from shardbook.engine.interop.aliases import Aval

BLOCKS = "Under shard_map, an array that in_specs splits is one device's block"
_MOST_OPERANDS = 4


def _parts(node: ast.AST | None) -> Iterator[ast.expr]:
    if isinstance(node, ast.AugAssign):
        yield from (node.target, node.value)
    for child in ast.iter_child_nodes(node) if isinstance(node, ast.expr) else ():
        if isinstance(node, ast.Call) and child is node.func:
            # The array whose method it is, as in x.reshape(…) and x.at[i].set(…).
            while isinstance(child, ast.Attribute | ast.Subscript):
                child = child.value
                yield child
        elif isinstance(child, ast.keyword):
            yield child.value
        elif isinstance(child, ast.Tuple | ast.List | ast.Dict):
            yield from _parts(child)
        elif isinstance(child, ast.expr) and not isinstance(child, ast.Constant | ast.Slice):
            yield child


def operands_of(scene: Scene) -> dict[ast.expr, Aval]:
    each = ((node, scene.type_of(node)) for node in _parts(scene.node or scene.statement))
    return dict([pair for pair in each if pair[1] is not None and pair[1].ndim][:_MOST_OPERANDS])


def leaves_of_operands(scene: Scene) -> Iterator[tuple[ast.expr, str, Aval]]:
    """Each with its operand, and its path in that."""
    for node in _parts(scene.node or scene.statement):
        traced = scene.traced(scene.code(node))
        for path, aval in jax.tree.leaves_with_path(traced.types) if traced else ():
            yield node, jax.tree_util.keystr(path), aval


def leaves_typed(scene: Scene, type_text: str) -> dict[ast.expr, str]:
    """The operands that are or hold an array of this type, each with the path to the first."""
    found: dict[ast.expr, str] = {}
    for node, path, aval in leaves_of_operands(scene):
        if aval.str_short() == type_text:
            found.setdefault(node, path)
    return found


def types_read(scene: Scene) -> list[Aval]:
    """Of the arrays that it names. Nothing is traced."""
    return list(map(jax.typeof, filter(layouts.is_jax_array, scene.leaves_read())))


def quoted(text: str) -> str:
    return "JAX says: " + " ".join(text.split("\n\n")[0].split())[:400]


def reads_a_block(scene: Scene) -> bool:
    return any(aval.sharding.mesh.manual_axes for aval in types_read(scene))


def blocks_in_words(scene: Scene) -> str:
    operands = operands_of(scene)
    is_checked = any(map(versions.typed_varying, operands.values()))

    def kind(aval: Aval) -> str:
        mesh, varying = aval.sharding.mesh, versions.typed_varying(aval)
        sizes = " and ".join(f"{a} = {mesh.shape[a]}" for a in mesh.manual_axes if a in varying)
        how = f" and differs along {sizes}" if sizes else ", the same on every device" * is_checked
        return f"{aval.dtype}[{','.join(map(str, aval.shape))}]{how}"

    each = "; ".join(f"{scene.code(node)} is {kind(aval)}" for node, aval in operands.items())
    return f"{BLOCKS}: {each}."
