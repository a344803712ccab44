"""A loop's carry, two branches, or a result and its cotangent, whose types should be equal."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import NamedTuple

import jax

from shardbook.engine.diagnosis import meetings
from shardbook.engine.diagnosis.explicit import AROUND_A_LIBRARY, TYPE, spec_in, worded
from shardbook.engine.diagnosis.explicit_fixes import left_to_the_compiler, reads_a_split
from shardbook.engine.diagnosis.operands import quoted
from shardbook.engine.diagnosis.scene import Fix, Scene, Solved, Traced, solve
from shardbook.engine.diagnosis.varying import IN_A_LIBRARY, axes_of
from shardbook.engine.interop import internals, jaxprs, layouts, versions
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.differing import MissingSum
from shardbook.model.layout import axes_in
from shardbook.model.notation import axes_as_python, resharding
from shardbook.model.units import format_axes

_PARAMETERS = {
    "scan": ("f", "init"),
    "while_loop": ("cond_fun", "body_fun", "init_val"),
    "fori_loop": ("lower", "upper", "body_fun", "init_val"),
    "cond": ("pred", "true_fun", "false_fun"),
    "switch": ("index", "branches"),
}
_CARRY = re.compile(
    rf"input carry (?:component )?(\S+) has type ({TYPE}) but .*? has type ({TYPE})"
)
_BRANCH = re.compile(
    rf"output of (\w+ ?\d*?)(?: at path (\S+))? has type ({TYPE}) but the corresponding output of "
    rf"(\w+) has type ({TYPE})"
)
_FOR_ALL = "But if all devices are to have the same {}, a collective is missing."
_ON_THE_MESH = (
    "jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, jax.typeof(leaf).sharding.spec), …)"
)


class _Side(NamedTuple):
    role: str
    """``start`` or ``body`` of a loop, or a branch as JAX names it."""
    path: str
    type: str

    @property
    def unreduced(self) -> list[str]:
        found = re.search(r"U:(\([^)]*\)|[^,}]+)", self.type)
        return found[1].strip("()").split(",") if found else []


def _change(side: _Side, other: _Side) -> str | None:
    """What would make one side like the other. Nothing gives up a split."""
    if missing := [axis for axis in axes_of(other.type) if axis not in axes_of(side.type)]:
        return versions.spell_vary("…", repr(tuple(missing)))
    own, wanted = spec_in(side.type), spec_in(other.type)
    if side.unreduced != other.unreduced:
        is_summed = side.role != "body" and side.unreduced
        return resharding(wanted, other.unreduced) if side.role == "start" or is_summed else None
    gives_way = len(axes_in(own)) < len(axes_in(wanted)) or (
        len(axes_in(own)) == len(axes_in(wanted)) and side.role not in ("start", "true_fun")
    )
    return resharding(wanted) if own != wanted and gives_way else None


def _part(node: ast.expr, keys: Sequence[object]) -> ast.expr:
    """As far along a path as the code spells the pytree out."""
    for key in keys:
        parts: dict[object, ast.expr] = {}
        if isinstance(node, ast.Tuple | ast.List):
            parts = dict(enumerate(node.elts))
        elif isinstance(node, ast.Dict):
            parts = {getattr(k, "value", None): v for k, v in zip(node.keys, node.values)}
        if key not in parts:
            break
        node = parts[key]
    return node


def _returned(scene: Scene, node: ast.expr) -> tuple[list[ast.expr], ast.FunctionDef | None]:
    if isinstance(node, ast.Lambda):
        return [node.body], None
    function = scene.names_in(node).get(getattr(node, "id", ""))
    if not isinstance(function, FunctionType) or function.__code__.co_filename != scene.at.filename:
        return [], None
    definition = syntax.definition_at(scene.at.filename, function.__code__.co_firstlineno)
    last = definition.body[-1] if definition else None
    return [last.value] if isinstance(last, ast.Return) and last.value else [], definition


def _arguments(scene: Scene) -> dict[str, ast.expr]:
    """Of a loop or a branch, by name and by role."""
    call = scene.node
    if not isinstance(call, ast.Call) or (kind := scene.called) not in _PARAMETERS:
        return {}
    given = dict(zip(_PARAMETERS[kind], call.args)) | {k.arg or "": k.value for k in call.keywords}
    for number, branch in enumerate(getattr(given.get("branches"), "elts", ())):
        given[f"branch{number}"] = branch
    given["body"], given["start"] = (given.get(name, call) for name in _PARAMETERS[kind][-2:])
    return given


def _missing_in_a_loop(scene: Scene, axes: Sequence[str]) -> MissingSum | None:
    """The loop is traced with a carry that varies, to see why it does."""
    start = _arguments(scene).get("start")
    if not (scene.node and start) or start is scene.node:
        return None
    marked = versions.spell_vary_leaves(ast.unparse(start), axes)
    if not (traced := scene.traced(syntax.with_argument_as(scene.node, start, marked))):
        return None
    body = scene.body_so_far()
    body.of_result(traced.closed, traced.arguments)
    return body.carried(axes)


def _traced_branch(scene: Scene, role: str) -> Traced | None:
    given, call = _arguments(scene), scene.node
    if role not in given or not isinstance(call, ast.Call):
        return None
    operands = call.args[len(_PARAMETERS[scene.called]) :]
    alone = ast.Call(given[role], operands or [*filter(None, [given.get("operand")])], [])
    return scene.traced(ast.copy_location(alone, call))


def _is_constant(traced: Traced) -> bool:
    jaxpr = traced.closed.jaxpr
    needed = jaxprs.needed_for(jaxpr, jaxpr.outvars, lambda _: False)
    return needed.isdisjoint([*jaxpr.invars, *jaxpr.constvars])


def _missing_in_a_branch(
    scene: Scene, axes: Sequence[str], varying: _Side, other: _Side
) -> MissingSum | None:
    """Beside a branch of zeros, the sum may follow the ``cond``."""
    if not (traced := _traced_branch(scene, varying.role)):
        return None
    body, beside = scene.body_so_far(), _traced_branch(scene, other.role)
    missing = body.missing_sum(body.of_result(traced.closed, traced.arguments), axes)
    is_sure = missing and missing.is_a_layer and beside and not _is_constant(beside)
    return missing and missing._replace(is_a_layer=bool(is_sure))


def _without_marks(scene: Scene, side: _Side) -> Iterator[Fix]:
    """One may be left from before the other branch had its ``psum``."""
    nodes, function = _returned(scene, _arguments(scene).get(side.role, ast.Constant(None)))
    calls = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Call))
    marks = (x for x in calls if scene.name_of(x.func) in ("pcast", "pvary") and x.args)
    for mark in marks:
        edit = Edit(syntax.span_of(mark), scene.as_operand(mark.args[0]))
        yield Fix(f"Stop marking what {side.role} returns as varying.", [edit], function)


def _fixes(scene: Scene, changes: Sequence[tuple[_Side, str]], sentence: str) -> Iterator[Fix]:
    call, kind = scene.node, scene.called
    if not (call and (given := _arguments(scene))):
        return
    edits: dict[ast.expr, list[Edit]] = {}
    changed = None
    for side, template in changes:
        keys = list(map(ast.literal_eval, re.findall(r"\[(\d+|'[^']*')\]", side.path)))
        # fori_loop carries its counter beside the user's value, and scan's body returns a pair.
        keys = [0] * (kind == "scan" and side.role == "body") + keys[kind == "fori_loop" :]
        nodes = [given.get(side.role, call)]
        if side.role != "start":
            nodes, function = _returned(scene, nodes[0])
            changed = changed or function
        edits |= {part: syntax.around(part, template) for part in (_part(n, keys) for n in nodes)}
    yield Fix(sentence, [edit for pair in edits.values() for edit in pair], changed)


def _forgetful_call(traced: Traced) -> str:
    """One whose result is typed as the same on every device, though its operand is not."""
    for equation in jaxprs.walk(traced.closed.jaxpr):
        operands, results = (
            any(versions.typed_varying(atom.aval) for atom in atoms)
            for atoms in (equation.invars, equation.outvars)
        )
        is_opaque = equation.primitive.name in internals.OPAQUE_CALLS and equation.outvars
        if is_opaque and operands and not results:
            return equation.primitive.name
    return ""


def _differ_in_sharding_alone(first: _Side, second: _Side) -> bool:
    bare = (re.sub(r"@(\([^)]*\)|[^,\]]+)|\{.*", "", side.type) for side in (first, second))
    return len(set(bare)) == 1


def _by_its_blocks(start: _Side, end: _Side, scene: Scene) -> str | None:
    """A carry that comes as a block and goes as a whole array, or the other way round."""
    before, after = ([*map(int, re.findall(r"[\[,](\d+)", x.type))] for x in (start, end))
    changed = [(dim, *pair) for dim, pair in enumerate(zip(before, after)) if pair[0] != pair[1]]
    if start.role != "start" or len(before) != len(after) or len(changed) != 1:
        return None
    (dim, old, new), sizes = changed[0], scene.manual_sizes
    axes = [axis for axis, size in sizes.items() if max(old, new) == size * min(old, new)]
    if not axes:
        return None
    axis = axes_as_python(axes) if len(axes) == 1 else "axis_name"
    way = (
        f"is a block, end the body with jax.lax.all_gather(…, {axis}, axis={dim}, tiled=True)"
        if new < old
        else "is a partial sum, end the body with jax.lax.psum_scatter(…, "
        f"{axis}, scatter_dimension={dim}, tiled=True), or else take this device's part of it"
    )
    return (
        f"A loop's carry changes its shape: {start.path} starts as {start.type} and becomes "
        f"{end.type}.\nDimension {dim} differs by the number of blocks along {' or '.join(axes)}. "
        f"If what the body returns {way}."
    )


def _is_in_a_library(scene: Scene) -> bool:
    """A framework's frames are left out, so the scene may be the user's call of one."""
    called = scene.called if isinstance(scene.node, ast.Call) else "scan"
    return scene.is_installed or called not in _PARAMETERS


def _is_at_hand(solved: Solved | None) -> bool:
    return bool(solved and not solved.scene.is_installed)


def unequal_types(text: str, scenes: Sequence[Scene]) -> str | None:
    pairs = [
        (_Side("start", name, before), _Side("body", name, after))
        for name, before, after in _CARRY.findall(text)
    ] or [
        (_Side(first.replace(" ", ""), path, one), _Side(second, path, two))
        for first, path, one, second, two in _BRANCH.findall(text)
    ]
    each = ((a, _change(a, b)) for pair in pairs for a, b in (pair, pair[::-1]))
    changes = [(side, template) for side, template in each if template]
    if not all(_differ_in_sharding_alone(*pair) for pair in pairs):
        each_pair = (_by_its_blocks(*pair, scene) for pair in pairs for scene in scenes[:1])
        return next(filter(None, each_pair), None)
    if not changes:
        return None
    (first, second), (side, template) = pairs[0], changes[0]
    along = sorted({*axes_of(first.type)} ^ {*axes_of(second.type)})
    what = f"whether it varies along {format_axes(along)}" if along else "its split"
    what = "whether it is unreduced" if first.unreduced != second.unreduced else what
    if first.role == "start":
        name = re.sub(r"^loop_carry\[\d\]", "value", first.path)
        cause = (
            f"A loop's carry changes {what}: {name} starts as {first.type} and becomes "
            f"{second.type}."
        )
    else:
        cause = (
            f"The result of two branches differs in {what}: {first.role} gives {first.type}, and "
            f"{second.role} gives {second.type}."
        )
    whose = {"start": "the carry's first value", "body": "the carry that the body returns"}.get(
        side.role, f"what {side.role} returns"
    )
    sentence = f"Mark {whose} as varying." if along else f"Reshard {whose}."
    # One leaf that is marked can make others vary, and a pytree may have some that do already.
    axes = sorted({axis for pair in pairs for x in pair for axis in axes_of(x.type)})
    leaves = versions.spell_vary_leaves("…", axes)
    ways = [changes, [(x, leaves) for x, _ in changes], [(side._replace(path=""), leaves)]]
    other, is_a_loop = second if side is first else first, first.role == "start"

    def fixes(scene: Scene) -> Iterator[Fix]:
        if along and not is_a_loop:
            yield from _without_marks(scene, other)
        for way in ways if along else ways[:1]:
            yield from _fixes(scene, way, sentence)
        branches = (x for x in _arguments(scene) if re.fullmatch(r"branch\d+", x) and along)
        every = [(side._replace(role=x, path=""), leaves) for x in branches if x != other.role]
        yield from _fixes(scene, every, "Mark what the other branches return as varying.")

    missing, goes_on = None, " The loop's next step takes that." if is_a_loop else ""
    if along and scenes and side.role == "start":
        missing = _missing_in_a_loop(scenes[0], along)
    elif along and scenes and not is_a_loop:
        missing = _missing_in_a_branch(scenes[0], along, other, side)
    with_its_sum = f"{missing.reason.cause}{goes_on}\n{missing.reason.fix}" if missing else ""
    if missing and missing.is_a_layer:
        return f"{cause}\n{with_its_sum}"
    solved = solve(scenes, fixes)
    if solved and along and side.role != "start" and (call := _forgetful_call(solved.traced)):
        cause += (
            f" JAX cannot see into {call}, so it types its result as the same on every device "
            f"along {format_axes(along)}."
        )
    advice = solved.text if solved else f"{sentence[:-1]}, with {template}."
    if not (along or _is_at_hand(solved)):
        solved = solve(scenes, left_to_the_compiler) or solved
        advice = worded(solved, advice)
    if scenes and _is_in_a_library(scenes[0]) and (along or not _is_at_hand(solved)):
        advice += f"\n{IN_A_LIBRARY if along else AROUND_A_LIBRARY}"
    if missing:
        advice += f"\n{_FOR_ALL.format('carry' if is_a_loop else 'result')} {with_its_sum}"
    if along or not solved:
        return f"{cause}\n{advice}"
    return meetings.with_a_spec(cause, advice, solved, spec_in(other.type))


def loop_under_vmap(text: str, scenes: Sequence[Scene]) -> str | None:
    """A carry that starts as a constant has no mesh, and so lacks the axis of the mapped rows."""
    spec = re.search(r"of \w+(\(.*\)) is not found", text)
    rows = layouts.plain_spec(jax.P(*ast.literal_eval(spec[1])))[:1] if spec else ()

    def fixes(scene: Scene) -> Iterator[Fix]:
        template = _ON_THE_MESH if reads_a_split(scene) else resharding(())
        start = _Side("start", "", "")
        yield from _fixes(scene, [(start, template)], "Put the carry's first value on the mesh.")

    loops = (x.under_vmap(*rows) for x in scenes if x.called in _PARAMETERS and axes_in(rows))
    own = solve((x for x in loops if not x.is_installed), fixes)
    solved = own or solve(scenes, left_to_the_compiler)
    if not (solved or jax.sharding.get_abstract_mesh().explicit_axes):
        return None
    advice = f"Put the carry's first value on the mesh, with {resharding(())}.\n{AROUND_A_LIBRARY}"
    return (
        "JAX cannot give an Explicit split to an array that has no mesh, as when a loop under vmap "
        f"has a carry that starts as a constant.\n{quoted(text)}\n{worded(solved, advice)}"
    )


def unlike_cotangent(text: str, scenes: Sequence[Scene]) -> str | None:
    types = re.search(rf"got ({TYPE}), but expected ({TYPE})", text)
    if not types:
        return None
    given, wanted = _Side("start", "", types[1]), _Side("body", "", types[2])
    if not _differ_in_sharding_alone(given, wanted):
        return None
    if spec_in(given.type) != spec_in(wanted.type):
        template = resharding(spec_in(wanted.type))
    elif not (template := _change(given, wanted) or ""):
        return None

    def fixes(scene: Scene) -> Iterator[Fix]:
        for argument in getattr(scene.node, "args", ()):
            for node in getattr(argument, "elts", [argument]):
                yield Fix("Give it the result's type.", syntax.around(node, template))

    solved = solve(scenes, fixes)
    return (
        f"The cotangent passed to the function from vjp is {given.type}, but the result that it "
        f"belongs to is {wanted.type}.\n{solved.text if solved else f'Pass it as {template}.'}"
    )
