"""Errors inside ``shard_map``, most about the manual axes along which a value varies."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.explicit import TYPE
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import versions
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.model.notation import axes_as_python
from shardbook.model.units import format_axes

IN_A_LIBRARY = (
    "That is in a library. To leave it as it is, give shard_map check_vma=False. But a solver sees "
    "only one block, so if the blocks are parts of one problem, call it outside the shard_map."
)


def axes_of(type_text: str) -> list[str]:
    """Of a type as JAX prints it, such as ``float32[8]{V:(x,y)}``."""
    found = re.search(r"\{(?:V:)?(\([^)]*\)|[^:}]+)[,}]", type_text)
    return [axis.strip() for axis in found[1].strip("()").split(",")] if found else []


def unsummed_cotangent(text: str) -> str | None:
    types = re.search(rf"at output\[(\d+)\](\S*) the bwd.*?({TYPE}) corresponding.*?({TYPE})", text)
    if not types:
        return None
    number, got, wanted = int(types[1]), axes_of(types[3]), axes_of(types[4])
    function, name = "a custom_vjp", f"argument {number}"
    if place := re.search(r"attached to (\S+) at (.*?):(\d+) must", text):
        function, definition = place[1], syntax.definition_at(place[2], int(place[3]))
        names = [argument.arg for argument in definition.args.args] if definition else []
        is_shifted = definition and "nondiff" in ast.dump(definition)
        name = names[number] if number < len(names) and not is_shifted else name
    name += types[2]
    facts = f"The backward rule of {function} gives {types[3]} for {name}, which is {types[4]}."
    if extra := [axis for axis in got if axis not in wanted]:
        return with_code(
            f"{facts} That is the same along {format_axes(extra)}, so each device has only its "
            "own part of the gradient. JAX's own rules add a psum there, and yours must too.\n"
            f"In the backward rule, return this as result {number}:",
            f"jax.lax.psum(…, {axes_as_python(extra)})",
        )
    if missing := [axis for axis in wanted if axis not in got]:
        return with_code(
            f"{facts} It must vary along {format_axes(missing)}, as {name} does.\nIf it has no "
            f"psum too many, return this as result {number} of the backward rule:",
            versions.spell_vary("…", axes_as_python(missing)),
        )
    return None


def varying_already(scenes: Sequence[Scene]) -> str:
    if scenes and re.search(r"\b(pcast|pvary)\b", scenes[0].source.text):
        return "A value is marked as varying along an axis on which it varies already.\nDrop that."
    return (
        "A function was traced for a value that is the same on every device, such as zeros, and is "
        f"then given one that varies.\n{IN_A_LIBRARY}"
    )


def mixed_axes(text: str, scenes: Sequence[Scene]) -> str | None:
    found = re.search(rf"input type: ({TYPE}), axes: (\(.*?\)) and input state: (.*)", text)
    if not found or "reduced" in found[3]:
        return None
    axes = ast.literal_eval(found[2])
    own = [axis for axis in axes if axis in axes_of(found[1])]
    others = [axis for axis in axes if axis not in own]
    same, called = format_axes(others), scenes[0].called if scenes else ""
    if scenes and scenes[0].manual_axes and not scenes[0].manual_axes.issuperset(axes):
        return None

    def fixes(scene: Scene) -> Iterator[Fix]:
        if not (isinstance(call := scene.node, ast.Call) and call.args):
            return
        keyword = (x.value for x in call.keywords if x.arg == "axis_name")
        for given in map(syntax.span_of, [*call.args[1:2], *keyword]):
            # This also suits other arrays that the line may take.
            if scene.called in ("pmean", "pmax", "pmin"):
                opening = f"{scene.code(call.func)}(" * len(axes[1:])
                closing = "".join(f", {axis!r})" for axis in axes[1:])
                edits = [*syntax.around(call, f"{opening}…{closing}"), Edit(given, repr(axes[0]))]
                yield Fix("Take one axis at a time.", edits)
            elif scene.called == "psum" and scene.type_of(call.args[0]):
                sentence = f"Leave out {same}, if all that this line sums is the same along it."
                yield Fix(sentence, [Edit(given, axes_as_python(own))])
            elif scene.called == "pcast":
                yield Fix(f"Name only {same}.", [Edit(given, axes_as_python(others))])

    solved = solve(scenes, fixes)
    is_a_sum = called not in ("pmax", "pmin", "pcast")
    advice = f"Leave out {same}, for each leaf that is the same along it."
    if called == "psum_scatter":
        advice = f"Leave out {same}, here and in the result's spec."
    return (
        f"The operand of this {'sum' if is_a_sum else called} over {format_axes(axes)} is "
        f"{found[1]}. It differs along {format_axes(own)} but not along {same}, and JAX takes "
        "only axes of one kind at once."
        + f" Over {same}, a pmean changes nothing, and a psum adds copies." * is_a_sum
        + f"\n{solved.text if solved else advice}"
    )


def unlike_tangents(scenes: Sequence[Scene]) -> str | None:
    """JAX casts an operand by itself, but not a tangent."""
    facts: list[str] = []

    def fixes(scene: Scene) -> Iterator[Fix]:
        match scene.node:
            case ast.Call(_, [_, ast.Tuple(primals), ast.Tuple(tangents)]) if scene.called == "jvp":
                edits = []
                for primal, tangent in zip(primals, tangents):
                    has, its = (versions.typed_varying(scene.type_of(x)) for x in (primal, tangent))
                    if more := sorted(has - its):
                        facts[:] = scene.code(primal), format_axes(more), scene.code(tangent)
                        edits += syntax.around(
                            tangent, versions.spell_vary("…", axes_as_python(more))
                        )
                yield Fix("Mark it as varying.", edits)

    if not (solved := solve((scene for scene in scenes if scene.called == "jvp"), fixes)):
        return None
    return (
        f"{facts[0]} differs along {facts[1]}, but its tangent {facts[2]} does not, and the two "
        f"must have one type.\n{solved.text}"
    )


def unlike_rule_tangent(text: str) -> str | None:
    types = re.search(rf"Expected ({TYPE}) .* but got ({TYPE})", text)
    if not types or types[1].partition("{")[0] != types[2].partition("{")[0]:
        return None
    if not (more := [axis for axis in axes_of(types[1]) if axis not in axes_of(types[2])]):
        return None
    return with_code(
        f"A custom_jvp rule gives {types[2]} as the tangent of a result that is {types[1]}. It "
        f"must vary along {format_axes(more)} too, which zeros made from a shape do not.\nIn the "
        "rule, return the tangent as:",
        versions.spell_vary("…", axes_as_python(more)),
    )


def written_into_a_ref(text: str) -> str | None:
    found = re.search(r"got frozenset\((.*?)\) for the value.*frozenset\((.*?)\) for the Ref", text)
    if not found:
        return None
    value, held = (set(ast.literal_eval(x or "()")) for x in found.groups())
    if not (axes := sorted(value - held)):
        return None
    return with_code(
        f"This writes a value that differs along {format_axes(axes)} into a Ref that was made "
        "from one that does not, and a Ref keeps its type.\nMake the Ref inside the shard_map, "
        "from:",
        versions.spell_vary("…", axes_as_python(axes)),
    )


def shared_key(text: str, scenes: Sequence[Scene]) -> str | None:
    types = re.search(rf"key type: ({TYPE}) vs arg type: ({TYPE})", text)
    more = sorted({*axes_of(types[2])} - {*axes_of(types[1])}) if types else []
    own = f"jax.random.fold_in(…, jax.lax.axis_index({axes_as_python(more)}))"
    facts: list[str] = []

    def fixes(scene: Scene) -> Iterator[Fix]:
        call = scene.node
        if not isinstance(call, ast.Call):
            return
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        avals = {x: aval for x in given if (aval := scene.type_of(x))}
        data = (scene.code(x) for x in avals if versions.typed_varying(avals[x]).issuperset(more))
        name = next(data, "The data")
        for key in (x for x in avals if re.match("key|uint32", str(avals[x].dtype))):
            facts[:] = name, format_axes(more), scene.code(key)
            yield Fix("Give each device its own key.", syntax.around(key, own))

    if not (solved := solve(scenes, fixes)):
        return None
    return (
        f"{facts[0]} differs along {facts[1]}, but {facts[2]} is the same on every device, so all "
        f"would draw the same noise for different data.\n{solved.text}"
    )


def untyped_kernel(scenes: Sequence[Scene]) -> str:
    def fixes(scene: Scene) -> Iterator[Fix]:
        call = scene.node
        if not isinstance(call, ast.Call):
            return
        types = filter(None, map(scene.type_of, call.args))
        axes = sorted({axis for aval in types for axis in versions.typed_varying(aval)})
        shapes = [
            node
            for node in ast.walk(call)
            if isinstance(node, ast.Call) and scene.code(node.func).endswith("ShapeDtypeStruct")
        ]
        keyword = versions.spell_varying_keyword(axes)
        edits = [syntax.one_more_argument(shape, keyword) for shape in shapes]
        yield Fix("Say that it varies as the kernel's operands do.", edits)

    solved = solve(scenes, fixes)
    advice = f"Give its jax.ShapeDtypeStruct {versions.spell_varying_keyword(['…'])}."
    return (
        "JAX cannot see into a kernel, so under shard_map its out_shape must say along which axes "
        f"the result varies.\n{solved.text if solved else advice}"
    )


def untiled(scenes: Sequence[Scene]) -> str | None:
    def fixes(scene: Scene) -> Iterator[Fix]:
        if isinstance(call := scene.node, ast.Call) and call.args:
            yield Fix("Cut it into equal parts.", [syntax.one_more_argument(call, "tiled=True")])

    solved = solve(scenes, fixes)
    if not (solved and isinstance(call := solved.scene.node, ast.Call)):
        return None
    aval = solved.scene.type_of(call.args[0])
    block = f", and {solved.scene.code(call.args[0])}'s block is {aval.str_short()}" if aval else ""
    return (
        f"Without tiled=True, {solved.scene.code(call.func)} wants a dimension with one element "
        f"for each device{block}.\n{solved.text}"
    )
