"""Weights that have the same Explicit axis as the rows of a ``vmap``, as under FSDP."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.operands import leaves_of_operands
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.interop.layouts import partition_spec, typed_spec
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.vmaps import mapped_arguments
from shardbook.model.layout import axes_in, with_axes
from shardbook.model.notation import resharding
from shardbook.model.units import format_axes

Leaves = dict[ast.expr, list[tuple[str, Aval]]]
"""Those of some operands, each with its path."""


def split_over(scene: Scene, axes: Sequence[str]) -> Leaves:
    found: Leaves = {}
    for node, path, aval in leaves_of_operands(scene):
        if set(axes) & set(axes_in(typed_spec(aval))):
            found.setdefault(node, []).append((path, aval))
    return found


def _without(leaves: Sequence[tuple[str, Aval]], axes: Sequence[str]) -> str:
    """Code for an array or a pytree, whose leaves keep their other splits."""
    specs = [typed_spec(aval) for _, aval in leaves]
    if not leaves[0][0]:
        return resharding(with_axes(specs[0], None, axes))
    old = tuple(sorted({entry for spec in specs for entry in spec if set(entry) & set(axes)}))
    ends = map(partition_spec, (old, with_axes(old, None, axes)))
    spec = f"jax.P(*({dict(zip(*ends))}.get(x, x) for x in jax.typeof(leaf).sharding.spec))"
    return f"jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, {spec}), …)"


def gathering(scene: Scene, operands: Leaves, axes: Sequence[str]) -> Fix:
    names = ", ".join(map(scene.code, operands))
    edits = (syntax.around(node, _without(leaves, axes)) for node, leaves in operands.items())
    sentence = f"Gather {names} over {format_axes(axes)}, as the vmap's rows have that split."
    kinds = (kind for node in operands for kind in type(scene.stored(node)).__mro__)
    if any(kind.__module__.startswith("flax.nnx") for kind in kinds):
        sentence += " That copies the module, so updates to its state are lost."
    return Fix(sentence, list(itertools.chain(*edits)))


def _unmapped(scene: Scene, dims: str, axes: Sequence[str]) -> Leaves:
    """JAX gives the type of only one leaf, which comes first."""
    known = dict(zip(getattr(scene.node, "args", ()), mapped_arguments(scene.at)))
    return {
        node: sorted(leaves, key=lambda leaf: not leaf[1].str_short().endswith(dims))
        for node, leaves in split_over(scene, axes).items()
        if not known.get(node, not any(x.str_short().endswith(dims) for _, x in leaves))
    }


def split_like_the_rows(text: str, scenes: Sequence[Scene]) -> str | None:
    if not (found := re.search(r"Got type: \w+(\[.*\]).*vmapped mesh axis: (\(.*\))", text)):
        return None
    dims, axes = found[1], ast.literal_eval(found[2])
    each = ((scene, _unmapped(scene, dims, axes)) for scene in scenes if scene.node)
    scene, culprits = next((pair for pair in each if pair[1]), (None, {}))
    if not scene:
        return None
    along, (node, ((path, aval), *_)) = format_axes(axes), next(iter(culprits.items()))
    fix = gathering(scene, culprits, axes)
    solved = solve([scene], lambda _: iter([fix]))
    # The function may be refused for a reason of its own, once it is called.
    code = syntax.statement_with(scene.at, fix.edits)
    untraced = with_code(f"{fix.sentence} Write {scene.source.where} so:", code)
    return (
        f"vmap maps rows that are split over {along}, and so takes no other argument with that "
        f"split. But {scene.code(node)}{path} is {aval.str_short()}.\n"
        f"{solved.text if solved else untraced}\n"
        "If that takes too much memory, let the function close over it, and gather layer by layer."
    )
