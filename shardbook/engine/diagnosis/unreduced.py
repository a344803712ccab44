"""Errors of arrays that are ``unreduced``, and of parameters that are marked as ``reduced``."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from shardbook.engine.diagnosis.operands import leaves_of_operands, operands_of, quoted, types_read
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import versions
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.interop.layouts import typed_spec
from shardbook.engine.reflect import syntax
from shardbook.model.layout import with_axes
from shardbook.model.notation import resharding
from shardbook.model.units import format_axes

_OF_TWO_TERMS = (
    "To put the sum off instead, both terms must be unreduced. A gradient is so if its parameter "
    "was resharded to P(reduced=…), and a total if it starts as P(unreduced=…)."
)
_ENTRIES = versions.spell_entries("jax.typeof(x).sharding.spec")
_EACH_LEAF = f"jax.tree.map(lambda x: jax.sharding.reshard(x, jax.P(*{_ENTRIES})), …)"


def _marks(aval: Aval) -> frozenset[str]:
    return aval.sharding.spec.unreduced | aval.sharding.spec.reduced


def _what_it_is(code: str, aval: Aval) -> str:
    axes = format_axes(sorted(_marks(aval)))
    if aval.sharding.spec.unreduced:
        return f"{code} is {aval.str_short()}: each device along {axes} holds one term of a sum."
    return f"{code} is {aval.str_short()}: it is marked as reduced over {axes}."


def _marked(scene: Scene) -> dict[ast.expr, tuple[str, Aval]]:
    """The operands that are or hold such an array, each with the path to the first."""
    found: dict[ast.expr, tuple[str, Aval]] = {}
    for node, path, aval in leaves_of_operands(scene):
        if hasattr(aval, "sharding") and _marks(aval):
            found.setdefault(node, (path, aval))
    return found


def _without_marks(scene: Scene) -> Iterator[Fix]:
    marked = _marked(scene)
    for nodes in [*([node] for node in marked), list(marked)]:
        names, each = " and ".join(map(scene.code, nodes)), [marked[node] for node in nodes]
        sentence = f"Reshard {names} first, which takes the sum with an all-reduce."
        if not any(aval.sharding.spec.unreduced for _, aval in each):
            sentence = f"Reshard {names} here. Its gradient from this use is then summed at once."
        templates = (_EACH_LEAF if path else resharding(typed_spec(aval)) for path, aval in each)
        yield Fix(
            sentence, [edit for pair in zip(nodes, templates) for edit in syntax.around(*pair)]
        )


def refused_operand(text: str, scenes: Sequence[Scene]) -> str | None:
    is_named = "reduced" in text
    scenes = [x for x in scenes if is_named or any(map(_marks, types_read(x)))]
    if not (solved := solve(scenes, _without_marks)):
        return None
    scene = solved.scene
    each = (_what_it_is(scene.code(node) + path, x) for node, (path, x) in _marked(scene).items())
    more = f"\n{_OF_TWO_TERMS}" if "is unreduced while" in text else ""
    return f"{' '.join(each)} Few operations take that.\n{quoted(text)}\n{solved.text}{more}"


def unlike_contraction(text: str, scenes: Sequence[Scene]) -> str | None:
    """A product is unreduced only where both operands are split along what it sums."""
    found = re.search(r"lhs_contracting_spec=(\(.*?\)), rhs_contracting_spec=(\(.*\))", text)
    if not found:
        return None
    entries = (x for side in found.groups() for x in ast.literal_eval(side) if x)
    axes = next((x if isinstance(x, tuple) else (x,) for x in entries), ())

    def fixes(scene: Scene) -> Iterator[Fix]:
        for node, aval in operands_of(scene).items():
            for dim in range(aval.ndim):
                sentence = f"Split dimension {dim} of {scene.code(node)} over {format_axes(axes)}."
                yield Fix(
                    sentence,
                    syntax.around(node, resharding(with_axes(typed_spec(aval), dim, axes))),
                )

    solved = solve(scenes, fixes)
    return (
        "A product is unreduced over the axes that split the dimension which it sums, and both "
        f"operands must have that split.\n{quoted(text)}\n"
        + (solved.text if solved else "Reshard them alike, or drop unreduced from out_sharding.")
    )


def on_auto_axes(text: str) -> str:
    return (
        "unreduced and reduced are parts of an array's type, so they need Explicit axes.\n"
        f"{quoted(text)}\nMake the mesh with axis_types of jax.sharding.AxisType.Explicit. On Auto "
        "axes, each device can keep its own term under shard_map, with a psum later."
    )
