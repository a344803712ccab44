"""Python that wants a number inside ``shard_map``, where each device has its own."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import versions
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.model.units import format_axes

_SAMPLES = 3
_A_VARYING_TYPE = r"\]\{\w"
_HAS_A_KEYWORD = "size argument|`length` argument|total_repeat_length"
"""These of JAX's errors give their own fix."""
_ONE_PROGRAM = "All devices run one program, which is traced once"


def _is_traced_number(scene: Scene, node: ast.AST) -> bool:
    value = scene.stored(node)
    if not isinstance(value, jax.core.Tracer):
        return False
    aval = jax.typeof(value)
    return not aval.shape and not jnp.issubdtype(aval.dtype, jnp.inexact)


def _is_axis_index(scene: Scene, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and scene.name_of(node.func) == "axis_index"


def _inlined(scene: Scene, node: ast.expr) -> ast.expr:
    """With the definitions of its traced numbers in their places."""
    return syntax.inlined(
        node, scene.at, lambda x: isinstance(x, ast.Name) and not _is_traced_number(scene, x)
    )


def _is_traced(scene: Scene, *nodes: ast.expr | None) -> bool:
    parts = (part for node in nodes if node for part in ast.walk(node))
    return any(_is_axis_index(scene, x) or _is_traced_number(scene, x) for x in parts)


def _length(scene: Scene, start: ast.expr | None, stop: ast.expr | None) -> int | None:
    """None unless it is the same whatever the traced numbers are."""
    if not (start and stop):
        return None
    difference = _inlined(scene, ast.BinOp(stop, ast.Sub(), start))

    def sampled(seed: int) -> int | None:
        values: dict[str, int] = {}
        fresh = itertools.count(seed, seed + 1)

        class Sampler(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                if _is_axis_index(scene, node) or _is_traced_number(scene, node):
                    return ast.Constant(values.setdefault(ast.dump(node), next(fresh)))
                return self.generic_visit(node)

        code = ast.unparse(Sampler().visit(syntax.copy_of(difference)))
        traced = scene.traced(f"jax.numpy.empty({code})")
        return traced.types.size if traced else None

    lengths = set(map(sampled, range(_SAMPLES)))
    return lengths.pop() if len(lengths) == 1 else None


def _counted_from(scene: Scene, start: ast.expr | None, stop: ast.expr | None) -> str | None:
    if not (start and (length := _length(scene, start, stop))):
        return None
    total = ast.BinOp(start, ast.Add(), ast.Name(f"jax.numpy.arange({length})"))
    return ast.unparse(total)


def _sliced(scene: Scene, node: ast.Subscript, entries: list[ast.expr]) -> str | None:
    code, rest = ast.unparse(node.value), list(entries)
    dims = [x for x in entries if getattr(x, "value", 0) is not None]
    ellipsis = next((n for n, x in enumerate(dims) if getattr(x, "value", 0) is ...), len(dims))
    for dim, entry in enumerate(dims):
        if isinstance(entry, ast.Slice) and _is_traced(scene, entry):
            if entry.step or not (length := _length(scene, entry.lower, entry.upper)):
                return None
            assert entry.lower
            axis = dim if dim < ellipsis else dim - len(dims)
            start = ast.unparse(entry.lower)
            code = f"jax.lax.dynamic_slice_in_dim({code}, {start}, {length}, axis={axis})"
            rest[rest.index(entry)] = ast.Slice()
    words = list(map(ast.unparse, rest))
    return code if set(words) <= {":", "..."} else f"{code}[{', '.join(words)}]"


def _edits(scene: Scene, node: ast.AST) -> Iterator[Edit]:
    code = None
    if isinstance(node, ast.Subscript) and _is_traced(scene, node.slice):
        entries = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        slices = [x for x in entries if isinstance(x, ast.Slice) and _is_traced(scene, x)]
        is_update = getattr(node.value, "attr", "") == "at"
        if slices and not is_update:
            code = _sliced(scene, node, entries)
        # Beside another index, an array of positions would be paired with it.
        elif slices and all(isinstance(x, ast.Slice) for x in entries) and not slices[1:]:
            positions = _counted_from(scene, slices[0].lower, slices[0].upper)
            if positions and not slices[0].step:
                yield Edit(syntax.span_of(slices[0]), positions)
        elif isinstance(scene.stored(node.value), list | tuple | np.ndarray):
            yield from syntax.around(node.value, "jax.numpy.asarray(…)")
    elif isinstance(node, ast.Call) and _is_traced(scene, *node.args) and not node.keywords:
        match scene.name_of(node.func), node.args:
            case "arange", [start, stop]:
                code = (positions := _counted_from(scene, start, stop)) and f"({positions})"
            case "int", [number]:
                code = scene.as_operand(number)
    if code:
        yield Edit(syntax.span_of(node), code)  # type: ignore[arg-type]
        return
    for child in ast.iter_child_nodes(node):
        yield from _edits(scene, child)


def _of_each_device(scene: Scene, node: ast.AST) -> str | None:
    """The number in it that is each device's own, in words."""
    for part in ast.walk(node):
        if _is_axis_index(scene, part):
            return "axis_index"
        if isinstance(part, ast.expr) and _is_traced_number(scene, part):
            if any(_is_axis_index(scene, x) for x in ast.walk(_inlined(scene, part))):
                return f"{ast.unparse(part)}, which comes from axis_index"
            if axes := versions.typed_varying(jax.typeof(scene.stored(part))):
                return f"{ast.unparse(part)}, which differs along {format_axes(sorted(axes))}"
    return None


def sized_by_values(text: str, scenes: Sequence[Scene]) -> str | None:
    """As the rows that a device is sent are. JAX's own advice is to make the count static."""
    if not (scenes and re.search(_A_VARYING_TYPE, text)):
        return None
    stored = scenes[0].parts_stored()
    traced = ((x, jax.typeof(value)) for x, value in stored if isinstance(value, jax.core.Tracer))
    if not (varying := [(part, aval) for part, aval in traced if versions.typed_varying(aval)]):
        return None
    # A count or a mask is likelier than the data that it cuts.
    part, aval = min(
        varying[::-1], key=lambda x: (jnp.issubdtype(x[1].dtype, jnp.inexact), not x[1].shape)
    )
    name, axes = ast.unparse(part), sorted(versions.typed_varying(aval))
    return (
        f"{_ONE_PROGRAM}, so an array's size cannot come from the values of {name}, which differ "
        f"along {format_axes(axes)}.\nGive it a fixed size that is enough for any data, and mask "
        "the rows that are not used. To send each device its own rows, sort them by device, and "
        "pass their counts to jax.lax.ragged_all_to_all."
    )


def wanted_as_a_number(text: str, scenes: Sequence[Scene]) -> str | None:
    if not scenes or re.search(_HAS_A_KEYWORD, text):
        return None
    scene = scenes[0]
    statements = syntax.statements_around(scene.at)[-1:]
    tests = [x.test for x in statements if isinstance(x, ast.If | ast.While) and "boolean" in text]
    node = next(filter(None, [*tests, scene.node, *statements]), None)
    if not (what := node and _of_each_device(scene, node)):
        return None
    if "boolean" in text:
        return (
            f"{_ONE_PROGRAM}, so Python cannot branch on {what}.\nChoose between values with "
            "jax.numpy.where, or between computations with jax.lax.cond. Keep collectives out of "
            "its branches."
        )

    def fixes(scene: Scene) -> Iterator[Fix]:
        yield Fix("Let the device work it out.", [*_edits(scene, scene.node)] if scene.node else [])

    solved = solve([scene.formula() or scene, scene], fixes)
    advice = (
        "Every device's arrays must have the same shape: slice a fixed length with "
        "jax.lax.dynamic_slice_in_dim, or mask with jax.numpy.where. Loop with jax.lax.fori_loop, "
        "and choose among functions with jax.lax.switch."
    )
    return (
        f"{_ONE_PROGRAM}, so Python has no number for {what}.\n{solved.text if solved else advice}"
    )
