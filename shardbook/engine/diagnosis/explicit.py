"""Errors on Explicit axes, where a spec is part of an array's type."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType

import jax

from shardbook.engine.diagnosis import meetings
from shardbook.engine.diagnosis.explicit_fixes import (
    along_the_first_dimension,
    left_to_the_compiler,
    operation_fixes,
    reads_a_split,
    solution,
    traces_on_auto_axes,
    with_its_axes_swapped,
)
from shardbook.engine.diagnosis.operands import (
    leaves_of_operands,
    leaves_typed,
    operands_of,
    quoted,
)
from shardbook.engine.diagnosis.scene import Fix, Scene, Solved, solve
from shardbook.engine.diagnosis.shared_layers import has_other_calls
from shardbook.engine.interop import layouts
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.interop.layouts import typed_spec
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.model.layout import Spec, axes_in, trimmed, with_axes
from shardbook.model.notation import resharding, spec_as_python, variable_of
from shardbook.model.units import format_axes

TYPE = r"\w+(?:<\w+>)?\[[^\]]*\](?:\{[^}]*\})?"
AROUND_A_LIBRARY = (
    "If that is inside a library, wrap its call in jax.sharding.auto_axes. Every array that it "
    "reads must be an argument, also one that a helper closes over. Or use a mesh of Auto axes."
)


def spec_in(type_text: str) -> Spec:
    """Of a type as JAX prints it, such as ``float32[8@(x,y),4]``."""
    dims = re.findall(r"\d+(?:@(\([^)]*\)|[^,\]]+))?", type_text.partition("[")[2].split("]")[0])
    return tuple(tuple(filter(None, axes.strip("()").split(","))) for axes in dims)


def _named_leaves(scene: Scene) -> Iterator[tuple[str, Aval]]:
    """First those of a layer that it calls."""
    if isinstance(call := scene.node, ast.Call):
        for path, leaf in jax.tree.leaves_with_path(scene.stored(call.func)):
            if layouts.is_jax_array(leaf):
                yield scene.code(call.func) + jax.tree_util.keystr(path), jax.typeof(leaf)
    yield from ((scene.code(node) + path, x) for node, path, x in leaves_of_operands(scene))


def _in_words(scene: Scene) -> str:
    types = {scene.code(node): aval.str_short() for node, aval in operands_of(scene).items()}
    if not any("@" in text for text in types.values()):  # The split is then in a pytree.
        split = [(name, x) for name, x in _named_leaves(scene) if axes_in(typed_spec(x))]
        split.sort(key=lambda pair: set(scene.mapped_axes).isdisjoint(axes_in(typed_spec(pair[1]))))
        types |= [(name, x.str_short()) for name, x in split[:1]]
    return ", and ".join(f"{code} is {text}" for code, text in types.items())


def _of_idle_axes(solved: Solved | None) -> str:
    """A line of its own, if the operands and the result differ only in axes of size 1."""
    if not (solved and hasattr(result := solved.traced.types, "sharding")):
        return ""
    types = [*operands_of(solved.scene).values(), result]
    specs = {typed_spec(x) for x in types if x.shape == result.shape}
    named = (axis for spec in specs for axis in axes_in(spec))
    idle = sorted({axis for axis in named if result.sharding.mesh.shape.get(axis) == 1})
    if len(specs) < 2 or len({with_axes(spec, None, idle) for spec in specs}) > 1:
        return ""
    return (
        f"The specs differ only in {format_axes(idle)}, of size 1. So no data needs to move, but "
        "the types must still be equal.\n"
    )


def _of_other_calls(solved: Solved | None) -> str:
    """A helper that is given a layer's weights may be given another's, split the other way."""
    is_for_all = solved and "out_sharding=" in solved.text and not solved.fix.is_for_some_calls
    if not (solved and is_for_all and has_other_calls(solved.scene)):
        return ""
    caller = solved.scene.caller
    assert caller and isinstance(caller.node, ast.Call)
    return (
        f"\nThat spec suits the call of {caller.code(caller.node.func)} on {caller.source.where}. "
        "If another call needs its own, pass the spec in."
    )


def _further_out(solved: Solved, scenes: Sequence[Scene]) -> Solved:
    """Inside ``auto_axes``, the compiler can split a length that does not divide."""

    def fixes(scene: Scene) -> Iterator[Fix]:
        return (fix for fix in left_to_the_compiler(scene) if not fix.drawback)

    if outer := solve(scenes, fixes):
        solved, remark = outer, f"{solved.fix.drawback} Inside auto_axes, it can stay split."
    else:
        remark = (
            f"{solved.fix.drawback} To avoid that, put auto_axes around all the steps until the "
            "length divides again, or shift with jnp.roll and mask the ends."
        )
    return solved._replace(text=f"{remark}\n{solved.text}")


def worded(solved: Solved | None, advice: str, scenes: Sequence[Scene] = ()) -> str:
    """With ``scenes``, a fix may go around a call of the function that holds the line."""
    outer = scenes[scenes.index(solved.scene) + 1 :] if solved and solved.scene in scenes else ()
    formula = solved and not solved.fix.is_for_some_calls and solved.scene.formula()
    # The rest of the formula may be refused too, as a stencil's other slices are.
    if solved and formula and not formula.after(solved.fix):
        solved = solve([formula], left_to_the_compiler) or solved
    if solved and solved.fix.drawback:
        solved = _further_out(solved, outer)
    is_set = not jax.sharding.get_abstract_mesh().empty
    if solved and not is_set and "jax.P(" in solved.text:
        return f"{solved.text}\nCall the function under jax.set_mesh(mesh), for the spec's sake."
    return solved.text if solved else advice


def refused_operation(text: str, scenes: Sequence[Scene]) -> str:
    solved = solution(traced := [scene.under_grad() for scene in scenes])
    operands = next(filter(None, map(_in_words, scenes)), "")
    advice = (
        "Pass out_sharding=P(…) where the operation takes it, or first call "
        f"jax.sharding.reshard(x, P(…)).\n{AROUND_A_LIBRARY}"
    )
    swapped = map(with_its_axes_swapped, scenes if "dot_general operation" in text else ())
    idle = _of_idle_axes(solved)
    guess = "" if idle else next(filter(None, swapped), "")
    cause = (
        f"On an Explicit mesh JAX will not guess this result's sharding{operands and ': '}"
        f"{operands}.\n{quoted(text)}\n{idle}"
    ).rstrip()
    remedy = worded(solved, advice, traced) + _of_other_calls(solved)
    if not scenes:
        return f"{cause}\n{remedy}"
    answer = meetings.of_operands(cause, remedy, solved.scene if solved else scenes[0], guess)
    answer.change = solved.fix.change if solved and not solved.scene.is_installed else None
    return answer


def refused_splits(text: str, scenes: Sequence[Scene]) -> str | None:
    """For any other error, if it goes once the operands are split in another way."""

    def fixes(scene: Scene) -> Iterator[Fix]:
        yield from along_the_first_dimension(scene, is_a_loop=bool(re.search(r"\bxs\b", text)))
        yield from operation_fixes(scene)

    split = [scene.under_grad() for scene in scenes if reads_a_split(scene)]
    # Most errors have nothing to do with splits, and one trace tells that.
    if not re.search(r"\b(un)?shard(ed|ing)|replicated|PartitionSpec", text):
        split = list(filter(traces_on_auto_axes, split))
    if not (solved := solution(split, fixes)):
        return None
    operands = _in_words(solved.scene)
    cause = (
        f"On an Explicit mesh JAX will not move an operand by itself{operands and ': '}{operands}."
        f"\n{quoted(text)}"
    )
    return meetings.of_operands(cause, worded(solved, "", split), solved.scene)


def broadcast_without_its_split(text: str, scenes: Sequence[Scene]) -> str | None:
    found = re.search(rf"input type=({TYPE}) and requested type=({TYPE})", text)
    if not (found and axes_in(own := spec_in(found[1]))):
        return None
    wanted = spec_in(found[2])
    for dim, axes in enumerate(own, len(wanted) - len(own)):
        wanted = with_axes(wanted, dim, axes) if axes and dim >= 0 else wanted

    def fixes(scene: Scene) -> Iterator[Fix]:
        for given in (x for x in getattr(scene.node, "keywords", ()) if x.arg == "out_sharding"):
            edit = Edit(syntax.span_of(given.value), f"jax.{spec_as_python(wanted)}")
            yield Fix("Keep that split in out_sharding.", [edit])

    if not (solved := solve(scenes, fixes)):
        return None
    return (
        f"A broadcast does not move its operand, which is {found[1]}. Its result is asked to be "
        f"{found[2]}, without that split.\n{worded(solved, '')}"
    )


def without_its_mesh(text: str, scenes: Sequence[Scene]) -> str | None:
    """A scene is traced under the mesh of its arrays, so this is its case if that is enough."""
    scene = scenes[0] if scenes and jax.sharding.get_abstract_mesh().empty else None
    if not (scene and reads_a_split(scene) and scene.after(Fix("", ()))):
        return None
    return (
        f"No mesh is set, so an array that is made here cannot be split to match: "
        f"{_in_words(scene)}.\n{quoted(text)}\n"
        "Call the function under jax.set_mesh(mesh). Then JAX traces it."
    )


def closed_over(text: str, scenes: Sequence[Scene]) -> str | None:
    if not (scenes and (found := re.search(rf"with shape ({TYPE})", text))):
        return None
    scene, spec = scenes[0], spec_in(found[1])
    read = scene.names_in(scene.node) if scene.node else {}
    for function in map(inspect.unwrap, filter(callable, list(read.values()))):
        if isinstance(function, FunctionType):
            used = inspect.getclosurevars(function)
            read = {**used.globals, **used.nonlocals, **read}
    passed = syntax.names_in(*getattr(scene.node, "args", ()))
    dims = found[1][found[1].index("[") :]
    names = [
        name
        for name, value in read.items()
        if layouts.is_jax_array(value) and jax.typeof(value).str_short().endswith(dims)
    ]
    if not (name := min(names, key=passed.__contains__, default="")):
        return None
    whole = f"; or for all of it, as {resharding(()).replace('…', name)} with P()"
    return (
        f"A shard_map's function closes over {name}, which is {found[1]}. On Explicit axes, JAX "
        f"takes arrays only as its arguments.\nPass {name} as one, with {spec_as_python(spec)} in "
        f"in_specs{whole if axes_in(spec) else ''}."
    )


def refused_constraint(scenes: Sequence[Scene]) -> str:
    def fixes(scene: Scene) -> Iterator[Fix]:
        nodes = ast.walk(scene.node) if scene.node else ()
        named = (x for x in nodes if isinstance(x, ast.Name | ast.Attribute))
        if uses := [x for x in named if "sharding_constraint" in scene.name_of(x)]:
            edits = [Edit(syntax.span_of(x), "jax.sharding.reshard") for x in uses]
            yield Fix("To move it, use reshard.", edits)
        else:
            yield from operation_fixes(scene)

    operands = next(filter(None, map(_in_words, scenes)), "")
    solved, advice = solution(scenes, fixes), "Use jax.sharding.reshard in its place."
    why = _of_idle_axes(solved) or (
        "It is meant for a mesh made with axis_types of jax.sharding.AxisType.Auto.\n"
    )
    return (
        "The mesh's axes are Explicit, which is jax.make_mesh's default from JAX 0.9. On those, "
        f"with_sharding_constraint cannot move an array{operands and ', and '}{operands}. {why}"
        + worded(solved, advice)
    )


def unlike_in_specs(text: str, scenes: Sequence[Scene], given: Mapping[str, Aval]) -> str | None:
    found = re.search(rf"shard_map: \w+(\(.*?\)) does not match the specs.*?arg: ({TYPE})", text)
    if not found:
        return None
    entries = ast.literal_eval(found[1])
    wanted = layouts.plain_spec(jax.P(*entries if isinstance(entries, tuple) else [entries]))
    of_any_rank = trimmed(wanted)
    culprits: list[str] = []

    def fixes(scene: Scene) -> Iterator[Fix]:
        paths = leaves_typed(scene, found[2])
        specs = {node: of_any_rank if path else wanted for node, path in paths.items()}
        for chosen in [*([node] for node in paths), list(paths)]:
            culprits[:] = (scene.code(node) + paths[node] for node in chosen)
            edits = [
                edit for node in chosen for edit in syntax.around(node, resharding(specs[node]))
            ]
            yield Fix("Reshard it first, if in_specs is what you mean.", edits)

    if not (solved := solve(scenes, fixes)):
        alike = [name for name, x in given.items() if jax.typeof(x).str_short() == found[2]]
        is_certain = not scenes and len(set(map(variable_of, alike))) == 1
        culprits[:] = alike[:1] if is_certain else []
    advice = (
        f"Pass it as {resharding(wanted)}, or make in_specs say how it is split. For a pytree "
        f"under one spec, {resharding(of_any_rank)} moves all of it."
    )
    cause = (
        f"{' and '.join(culprits) or 'An argument'} is {found[2]}, but in_specs asks for "
        f"{spec_as_python(wanted)}. On an Explicit mesh, shard_map does not move its arguments."
    )
    remedy = worded(solved, advice)
    return meetings.with_a_spec(cause, remedy, solved, wanted) if solved else f"{cause}\n{remedy}"
