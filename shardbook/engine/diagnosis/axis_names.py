"""A collective or a spec that names an axis which is not there, or not manual."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax

from shardbook.engine.diagnosis.scene import Scene, scene_at
from shardbook.engine.reflect import code_files, syntax
from shardbook.model.errors import no_such_axis

_COLLECTIVE = re.compile(
    r"p(?:sum|mean|max|min|permute|shuffle)\w*|all_gather\w*|\w*all_to_all|axis_(?:index|size)"
)


class _Call(NamedTuple):
    function: str = "a collective such as psum"
    axes: Sequence[str] = ()
    is_a_layers: bool = False
    """Made in a library, with the ``axis_name`` that the user gave it."""


def _axes_given(scene: Scene, call: ast.Call) -> list[str]:
    """Evaluated only if that calls nothing."""
    first = 0 if scene.called.startswith("axis_") else 1
    given = [*call.args[first:][:1], *(x.value for x in call.keywords if x.arg == "axis_name")]
    plain = (x for x in given if not any(isinstance(part, ast.Call) for part in ast.walk(x)))
    values = [eval(ast.unparse(node), scene.names_in(node)) for node in plain]
    return [axis for axis in jax.tree.leaves(values) if isinstance(axis, str)]


def _failed_call(error: Exception) -> _Call:
    """The innermost collective that is called from outside JAX."""
    step, found = error.__traceback__, _Call()
    while step:
        frame = step.tb_frame
        if frame.f_globals.get("__name__", "").partition(".")[0] != "jax":
            scene = scene_at(step)
            if isinstance(scene.node, ast.Call) and _COLLECTIVE.fullmatch(scene.called):
                is_a_layers = code_files.is_framework(frame.f_code.co_filename)
                is_a_layers &= "shardbook" not in frame.f_globals["__name__"]
                found = _Call(scene.called, _axes_given(scene, scene.node), is_a_layers)
        step = step.tb_next
    return found


def _in_words(
    call: _Call, axis: str, axes: Sequence[str], kind: str | None, manual: Collection[str]
) -> str:
    function = f"A layer's {call.function}" if call.is_a_layers else call.function
    if axes and axis not in axes:
        return f"{function} names axis {no_such_axis(axis, axes)}"
    if kind == "shard_map":
        return f"{function} needs {axis} to be manual.\nAdd {axis} to --manual."
    if manual and axis not in manual:
        return (
            f"{function} needs {axis} to be manual, but this shard_map has made only "
            f"{', '.join(sorted(manual))} so.\nAdd {axis} to its axis_names."
        )
    advice = "Drop it and use plain jax.numpy (x.sum() already sums over all devices)"
    if call.is_a_layers:
        advice = "Give the layer no axis_name, as its sums already cover all devices"
    return (
        f"{function} works on the blocks along {axis}, but under jit an array is whole, and the "
        f"compiler adds the collectives.\n{advice}, or use "
        f"{'%%shard_map' if kind else 'jax.shard_map'}."
    )


def _of_a_vmap(call: _Call, scenes: Sequence[Scene], kind: str | None) -> str | None:
    code = "\n".join({syntax.text_of(scene.at.filename) for scene in scenes})
    mapped = set(re.findall(r"""vmap\b.*axis_name=['"](\w+)""", code)) - scenes[0].manual_axes
    if not (call.function in ("psum", "pmean") and (named := mapped.intersection(call.axes))):
        return None
    return (
        f"{min(named)} is a vmap's axis, and while shard_map checks which values vary, "
        f"{call.function} takes only the mesh's.\n{without_checks(kind)}."
    )


def without_checks(kind: str | None) -> str:
    return "Add --no-check-vma" if kind == "shard_map" else "Give shard_map check_vma=False"


def unbound_axis(
    error: Exception, scenes: Sequence[Scene], axes: Sequence[str], kind: str | None
) -> str | None:
    text, manual = str(error), scenes[0].manual_axes if scenes else set()
    axes = axes or (scenes[0].mesh_axes if scenes else ())
    # Some versions trip over a bad axis name before they check it.
    if named := re.search(r"(?:unbound axis name:?|type `Manual`. Got axis:) ([^\s.]+)", text):
        return _in_words(_failed_call(error), named[1], axes, kind, manual)
    # Others fail an assertion that does not say which name it was.
    is_mute = isinstance(error, KeyError | AssertionError)
    if not (is_mute or re.search("can only accept axis_name|device-varying type", text)):
        return None
    call = _failed_call(error)
    if manual and (mapped := _of_a_vmap(call, scenes, kind)):
        return mapped
    for axis in call.axes if is_mute else ():
        if axes and axis not in axes and error.args in ((), (axis,)):
            return _in_words(call, axis, axes, kind, manual)
    return None


def unknown_in_a_spec(text: str) -> str | None:
    found = re.search(r"Resource axis: (\S+) of \w+(\(.*\)) is not found in mesh: \((.+)\)", text)
    if not found:
        return None
    if found[1] == "None":
        return (
            f"The spec P{found[2]} has None among the axes of one dimension.\nGive each dimension "
            "as an argument of its own, as in P('x', None) or P(*entries)."
        )
    axes = re.findall(r"'([^']*)'", found[3])
    answer = f"The spec P{found[2]} names axis {no_such_axis(found[1], axes)}"
    if "flax" in sys.modules and not any(map(found[2].__contains__, map(repr, axes))):
        answer += (
            " If these are Flax's logical names, give them with nn.with_logical_partitioning, and "
            "turn them into shardings with nn.logical_to_mesh_sharding."
        )
    return answer


def mapped_twice(text: str) -> str:
    inner, specs = ("constraint", "spec") if "constraint" in text else ("shard_map", "specs")
    return (
        f"A vmap's spmd_axis_name splits the mapped dimension over an axis that a {inner} in it "
        "also uses, and an axis can split only one dimension.\nDrop spmd_axis_name, or take that "
        f"axis out of the {inner}'s {specs}."
    )
