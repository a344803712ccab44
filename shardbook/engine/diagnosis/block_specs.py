"""A ``shard_map`` whose ``in_specs`` or ``out_specs`` do not fit its arrays, or its mesh."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.explicit import TYPE
from shardbook.engine.diagnosis.misfits import SPEC, refusal_of, spec_from
from shardbook.engine.diagnosis.operands import quoted
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import internals, layouts, trees, unfinished, versions
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.model.errors import no_such_axis
from shardbook.model.layout import Spec, axes_in
from shardbook.model.notation import axes_as_python, spec_as_python
from shardbook.model.units import plural


def _shape(type_text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[\[,](\d+)", type_text.partition("]")[0])))


def _argument(text: str, scenes: Sequence[Scene]) -> tuple[str, str]:
    """The parameter's name, and the path to the leaf."""
    place = re.search(r"\bargs\[(\d+)\](\S*?),? ", text)
    assert place
    parameter = re.search(rf"args\[{place[1]}\] is bound to \S+ parameter '(\w+)'", text)
    match parameter, scenes[0].node if scenes else None:
        case None, ast.Call(ast.Call(made), given) if ast.unparse(made).endswith("shard_map"):
            if not any(isinstance(node, ast.Starred) for node in given):
                return scenes[0].code(given[int(place[1])]), place[2]
    return parameter[1] if parameter else f"args[{place[1]}]", place[2]


def indivisible(text: str, scenes: Sequence[Scene]) -> str | None:
    mesh = re.search(r"has shape (\(.*?\)) with corresponding axis names (\(.*?\))", text)
    found = re.search(rf"of shape ({TYPE}).*? of value {SPEC}", text)
    if not (mesh and found):
        return None
    sizes = dict(zip(ast.literal_eval(mesh[2]), ast.literal_eval(mesh[1])))
    name = f"shard_map's argument {''.join(_argument(text, scenes))}"
    return refusal_of(name, _shape(found[1]), spec_from(found[2]), sizes)


def _longer_than(name: str, rank: int, side: str, spec: Spec) -> str:
    return (
        f"{name} has {plural(rank, 'dimension')}, but shard_map's {side} gives it "
        f"{spec_as_python(spec)}, with {plural(len(spec), 'entry', 'entries')}."
        + f"\nGive it a spec of at most {plural(rank, 'entry', 'entries')}."
        * bool(rank)
    )


def too_long(text: str, scenes: Sequence[Scene]) -> str | None:
    if not (found := re.search(rf"in_specs\S* is {SPEC} which has length.*? shape ({TYPE})", text)):
        return None
    (name, path), rank = _argument(text, scenes), len(_shape(found[2]))
    facts = _longer_than(name + path, rank, "in_specs", layouts.plain_spec(spec_from(found[1])))
    if path and not rank:
        code = f"jax.tree.map(lambda leaf: jax.P{found[1]} if jax.numpy.ndim(leaf) else jax.P(), …)"
        return with_code(f"{facts}\nGive each leaf of {name} its own spec:", code)
    return facts if rank else f"{facts}\nGive it P(), with a spec for each of the others beside it."


def too_long_for_a_result(error: Exception) -> str | None:
    if not (body := unfinished.refused_body(error, for_a_rank=True)):
        return None
    pairs = zip(body.levels[0].jaxpr.outvars, body.out_specs)
    each = ((x, *unfinished.as_written(body, x, spec)) for x, spec in pairs)
    result, rank, spec = next(x for x in each if len(x[2]) > x[1])
    leaf = re.search(r"\(\*args\)(\S+)", str(error))
    name = f"The result's leaf {leaf[1]}" if leaf else "The result"
    facts = _longer_than(name, rank, "out_specs", spec)
    differing = [axis for axis in body.sizes if axis in versions.typed_varying(result.aval)]
    if rank or not (axes := differing or axes_in(spec)):
        return facts if rank else f"{facts}\nGive it P()."
    return (
        f"{facts}\nTo keep each device's, return it as …[None]. To combine them, return "
        f"jax.lax.pmean(…, {axes_as_python(axes)}) or psum, and give it P()."
    )


def not_a_spec(text: str) -> str | None:
    if not (found := re.search(r"shard_map (\w+) argument must be.*NamedSharding", text, re.S)):
        return None
    return with_code(
        f"shard_map's {found[1]} holds a NamedSharding, where it takes a bare spec.\nTake the "
        "specs out of the shardings:",
        "jax.tree.map(lambda sharding: sharding.spec, …)",
    )


def _functions_among_leaves(text: str, scene: Scene) -> str | None:
    """As an Equinox model has its activations."""
    if not (isinstance(call := scene.node, ast.Call) and "as an abstract array" in text):
        return None
    is_mapped = internals.is_shard_mapped(scene.variables.get(scene.called))
    if not (is_mapped or "sharding_constraint" in scene.called):
        return None
    for name, tree in scene.names_in(ast.Tuple(call.args[: None if is_mapped else 1])).items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            if path and callable(leaf):
                advice = f"Give {name} None in in_specs, or close over it." * is_mapped
                return (
                    f"{name}{jax.tree_util.keystr(path)} is a function, but "
                    f"{'shard_map' if is_mapped else 'a constraint'} takes every leaf for an array."
                    f"\n{advice or 'Constrain only the arrays, as equinox.filter_shard does.'}"
                )
    return None


def _python_value(text: str, scene: Scene) -> str | None:
    """Given to a ``shard_map`` that was made elsewhere, so that no fix can be traced here."""
    mapped: Any = scene.variables.get(scene.called)
    if not (isinstance(call := scene.node, ast.Call) and internals.is_shard_mapped(mapped)):
        return None
    for parameter, node in zip(inspect.signature(mapped).parameters, call.args):
        value = scene.stored(node)
        is_refused = isinstance(value, str) and f"Argument {value!r} of type" in text
        is_wanted = isinstance(value, int | float) and re.search(rf"argument {parameter}\b", text)
        if is_refused or is_wanted:
            return (
                f"shard_map makes a traced array of every leaf that has a spec, but {parameter} is "
                f"given {value!r}.\n{quoted(text)}\nGive in_specs a spec for each argument, and "
                f"None for {parameter}, which is then passed on as it is."
            )
    return None


def static_argument(text: str, scenes: Sequence[Scene]) -> str | None:
    """``shard_map`` makes an array of every leaf that has a spec."""
    culprits: list[str] = []

    def is_python(scene: Scene, node: ast.expr) -> bool:
        return not all(map(trees.holds_numbers, jax.tree.leaves(scene.stored(node))))

    def fixes(scene: Scene) -> Iterator[Fix]:
        match scene.node:
            case ast.Call(ast.Call(made, _, options), given) if "shard_map" in ast.unparse(made):
                specs = (getattr(x.value, "elts", ()) for x in options if x.arg == "in_specs")
                pairs = [x for x in zip(given, next(specs, ())) if is_python(scene, x[0])]
                for chosen in [*([pair] for pair in pairs), pairs]:
                    culprits[:] = (scene.code(node) for node, _ in chosen)
                    edits = [Edit(syntax.span_of(spec), "None") for _, spec in chosen]
                    yield Fix("With None for a spec, it passes that on as it is.", edits)

    if not (solved := solve(scenes, fixes)):
        answers = (f(text, x) for x in scenes for f in (_functions_among_leaves, _python_value))
        return next(filter(None, answers), None)
    return (
        "shard_map makes a traced array of every leaf that has a spec, but there are Python "
        f"values in {' and '.join(culprits)}.\n{quoted(text)}\n{solved.text}"
    )


def not_manual(text: str, axes: Sequence[str]) -> str | None:
    found = re.search(r"\(\{(.*?)\}\)\), but:\s+(\w+_specs)\S* refers to '(.*?)'", text)
    if not found:
        return None
    manual, side, axis = sorted(re.findall(r"'([^']*)'", found[1])), found[2], found[3]
    if axes and axis not in axes:
        return f"shard_map's {side} names axis {no_such_axis(axis, axes)}"
    return (
        f"shard_map's {side} names {axis}, but its manual axes are {', '.join(manual)}.\nIf {axis} "
        "is an axis of the mesh, leave it out of the spec, as the compiler looks after it, or add "
        "it to axis_names."
    )
