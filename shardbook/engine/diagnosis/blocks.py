"""Code inside ``shard_map`` that takes a block for the whole array."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Sequence

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.operands import (
    blocks_in_words,
    operands_of,
    quoted,
    reads_a_block,
    types_read,
)
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import versions
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.reflect import syntax


def half_a_key(text: str, scenes: Sequence[Scene]) -> str | None:
    if not (scenes and scenes[0].manual_axes and "got shape=(1,)" in text):
        return None
    return (
        "A PRNGKey is two numbers, and a spec has given each device one of them.\nLeave it whole "
        "and fold_in the axis_index, or first split it into one key for each device."
    )


def one_key_each(scenes: Sequence[Scene]) -> str | None:
    def fixes(scene: Scene) -> Iterator[Fix]:
        for node in (node for node, aval in operands_of(scene).items() if aval.shape[0] == 1):
            yield Fix("Take the key out of its block.", syntax.around(node, "…[0]"))

    if not (solved := solve(filter(reads_a_block, scenes), fixes)):
        return None
    return f"{blocks_in_words(solved.scene)} Unlike pmap, it keeps the dimension.\n{solved.text}"


def as_under_pmap(text: str, scenes: Sequence[Scene]) -> str | None:
    """The code wants a block without its first dimension, of 1."""

    def is_single(aval: Aval) -> bool:
        return bool(aval.shape[:1] == (1,) and versions.typed_varying(aval))

    def fixes(scene: Scene) -> Iterator[Fix]:
        nodes = [x for x, aval in operands_of(scene).items() if is_single(aval)]
        edits = [e for x in nodes if scene.stored(x) is not None for e in syntax.around(x, "…[0]")]
        yield Fix("If that dimension only counts the devices, take it away.", edits)

    kept = "Unlike pmap, shard_map keeps the dimension that it splits, here with a length of 1."
    back = "Give a result its first dimension back with [None]."
    if not (solved := solve(filter(reads_a_block, scenes), fixes)):
        return None
    return f"{blocks_in_words(solved.scene)} {kept}\n{quoted(text)}\n{solved.text}\n{back}"


def block_of_a_parameter(text: str, scenes: Sequence[Scene]) -> str | None:
    """Flax checks a parameter against the sizes that its layer was made with."""
    found = re.search(r'parameter "(\w+)"', text)
    shapes = [ast.literal_eval(x) for x in re.findall(r"shape (\([\d, ]*\))", text)]
    if not (found and len(shapes) == 2 and scenes):
        return None
    block, whole = sorted(shapes, key=math.prod)
    counts = {n // size for n, size in zip(whole, block) if n != size and size and not n % size}
    meshes = (aval.sharding.mesh for aval in types_read(scenes[0]))
    sizes = {axis: mesh.shape[axis] for mesh in meshes for axis in mesh.manual_axes}
    axes = [axis for axis, size in sizes.items() if size in counts]
    if not axes or len(block) != len(whole):
        return None
    return (
        f"Under shard_map, an array that in_specs splits is one device's block. This layer's "
        f"{found[1]} has the shape {whole} on one side and {block} on the other, and {axes[0]} has "
        f"{sizes[axes[0]]} devices.\nInside the shard_map, make the layer with a block's sizes, "
        "and split its input as its parameters are. Or leave the layer to jit, with the same specs."
    )


def changed_from_outside(scenes: Sequence[Scene]) -> str | None:
    if not (scenes and scenes[0].manual_axes):
        return None
    return (
        "This changes the state of an NNX module that the shard_map's function closes over, and "
        "each device would have its own change.\nPass the module as an argument, with "
        "flax.nnx.shard_map, which hands its state back."
    )


def gradient_of_an_extreme(text: str, scenes: Sequence[Scene]) -> str:
    ways = (
        "Where the gradient matters, all_gather the values and reduce those. Where it cancels, as "
        "for the shift in a softmax,"
    )
    scene = scenes[0] if scenes else None
    call = scene.node if scene and scene.called in ("pmax", "pmin") else None
    if not (scene and isinstance(call, ast.Call) and call.args):
        # A jit, a loop or a checkpoint is differentiated after its frames have ended.
        name = "pmin" if "pmin" in text else "pmax"
        return f"JAX has no gradient for {name}.\n{ways} give it jax.lax.stop_gradient(…) of them."
    edits = syntax.around(call.args[0], "jax.lax.stop_gradient(…)")
    code = syntax.edited(scene.at.filename, edits, *syntax.lines_around(scene.at)).strip()
    facts = f"JAX has no gradient for {scene.code(call.func)}."
    return with_code(f"{facts}\n{ways} write {scene.source.where} so:", code)
