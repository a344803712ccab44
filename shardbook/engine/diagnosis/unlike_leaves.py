"""Pytrees under ``shard_map`` whose leaves belong together, but came in under other specs."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.operands import BLOCKS, quoted, reads_a_block
from shardbook.engine.diagnosis.scene import Scene
from shardbook.engine.interop.dimensions import Shape
from shardbook.engine.trace.misaligned import known_splits
from shardbook.model.layout import Spec
from shardbook.model.notation import spec_as_python

_LIKE_THEIR_WEIGHTS = (
    "optax.tree_map_params(optimizer, lambda _, spec: spec, state, specs_of_the_weights, "
    "transform_non_params=lambda _: jax.P())"
)


class _Leaf(NamedTuple):
    name: str
    path: tuple[object, ...]
    block: Shape
    whole: Shape
    spec: Spec

    def __str__(self) -> str:
        how = f"split as {spec_as_python(self.spec)}" if any(self.spec) else "whole"
        return f"{self.name} is {how}, with the shape {self.block}"


def _leaves(scene: Scene) -> Iterator[_Leaf]:
    body, sizes = scene.body_so_far(), scene.manual_sizes
    for node, tree in scene.parts_stored():
        for path, value in jax.tree.leaves_with_path(tree):
            if path and isinstance(value, jax.core.Tracer):
                spec = known_splits(body.of_value(value), value.ndim)
                counts = (math.prod(sizes[axis] for axis in axes) for axes in spec)
                whole = tuple(size * count for size, count in zip(value.shape, counts))
                name = scene.code(node) + jax.tree_util.keystr(path)
                yield _Leaf(name, path, value.shape, whole, spec)


def _unlike_pairs(leaves: Sequence[_Leaf]) -> Iterator[tuple[_Leaf, _Leaf]]:
    """A weight's path ends that of its optimizer state."""
    by_path = defaultdict(list)
    for leaf in leaves:
        by_path[leaf.path, leaf.whole].append(leaf)
    for leaf in leaves:
        alike = (x for n in range(len(leaf.path)) for x in by_path[leaf.path[n:], leaf.whole])
        yield from ((leaf, other) for other in alike if other.block != leaf.block)


def under_other_specs(text: str, scenes: Sequence[Scene]) -> str | None:
    calls = (scene for scene in scenes if isinstance(scene.node, ast.Call) and reads_a_block(scene))
    each = (pair for scene in calls for pair in _unlike_pairs([*_leaves(scene)]))
    refused = (pair for pair in each if all(str(leaf.block) in text for leaf in pair))
    for one, other in refused:
        fix = "Give both pytrees the same specs."
        if len(one.path) > len(other.path):
            fix = with_code(
                "Split optimizer state as its weights are, in in_specs and out_specs. With optax, "
                "its specs are:",
                _LIKE_THEIR_WEIGHTS,
            )
        return f"{BLOCKS}: {one}, but {other}.\n{quoted(text)}\n{fix}"
    return None
