"""A layer under ``shard_map`` that holds blocks of its weights, or is given a block of features."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence

import jax

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.operands import BLOCKS, operands_of, quoted, reads_a_block
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.misaligned import known_splits
from shardbook.model.layout import Spec
from shardbook.model.notation import axes_as_python, spec_as_python
from shardbook.model.units import format_axes

_EACH_LEAF = (
    "(lambda leaves, tree: tree.unflatten([jax.numpy.tile(x, n) if n else x "
    "for x, n in zip(leaves, {})]))(*jax.tree.flatten(…))"
)


def _gather(spec: Spec, dim: int) -> str:
    return f"jax.lax.all_gather(…, {axes_as_python(spec[dim])}, axis={dim}, tiled=True)"


def _layers(scene: Scene) -> list[tuple[ast.expr, object]]:
    """The objects that it calls, or hands to a transformation, and that hold arrays."""
    called = ((node, x) for node, x in scene.parts_stored() if callable(x))
    found = [(node, x) for node, x in called if any(map(_is_traced, jax.tree.leaves(x)))]
    holders = {getattr(node, "value", None) for node, _ in found}
    return [(node, layer) for node, layer in found if node not in holders]


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _of_its_weights(scene: Scene, node: ast.expr, layer: object) -> str | None:
    """If the call would fit with them whole."""
    body, sizes, name = scene.body_so_far(), scene.manual_sizes, scene.code(node)
    specs = {
        name + jax.tree_util.keystr(path): known_splits(body.of_value(x), x.ndim)
        if _is_traced(x)
        else ()
        for path, x in jax.tree.leaves_with_path(layer)
    }
    counts = [[math.prod(sizes[x] for x in axes) for axes in spec] for spec in specs.values()]
    split = [(leaf, spec) for leaf, spec in specs.items() if any(spec)]
    if not (split and scene.after(Fix("", syntax.around(node, _EACH_LEAF.format(counts))))):
        return None
    leaf, spec = max(split, key=lambda each: len(each[1]))
    gathers = (_gather(spec, dim) for dim, axes in enumerate(spec) if axes)
    return with_code(
        f"{leaf} is split as {spec_as_python(spec)}, but this call needs {name} whole. Give its "
        f"arrays the spec P(), or gather each before the call. For that one:",
        *gathers,
    )


def _gathered_inputs(scene: Scene) -> Iterator[Fix]:
    body = scene.body_so_far()
    for node, aval in operands_of(scene).items():
        if traced := scene.traced(node):
            spec = known_splits(body.of_result(traced.closed, traced.arguments), aval.ndim)
            for dim in reversed([dim for dim, axes in enumerate(spec) if axes]):
                yield Fix(
                    f"{format_axes(spec[dim])} splits dimension {dim} of {scene.code(node)}, but "
                    "the layer takes all of it. Leave that whole in the specs, or gather it.",
                    syntax.around(node, _gather(spec, dim)),
                )


def in_a_layer(text: str, scenes: Sequence[Scene]) -> str | None:
    """Its weights are no operands of the user's line."""
    if not (scenes and reads_a_block(scene := scenes[0]) and (layers := _layers(scene))):
        return None
    answer = next(filter(None, (_of_its_weights(scene, *layer) for layer in layers)), None)
    if not answer and (solved := solve([scene], _gathered_inputs)):
        answer = solved.text
    return answer and f"{BLOCKS}.\n{quoted(text)}\n{answer}"
