"""A ``vmap`` over rows that Explicit axes split takes no other argument that those axes split."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis.explicit_fixes import Leaves, gathering, split_over
from shardbook.engine.diagnosis.scene import Scene, solve
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.vmaps import mapped_arguments
from shardbook.model.units import format_axes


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
    untraced = with_code(
        f"{fix.sentence[:-1]}, on {scene.source.where}:", syntax.statement_with(scene.at, fix.edits)
    )
    return (
        f"vmap maps rows that are split over {along}, and so takes no other argument with that "
        f"split. But {scene.code(node)}{path} is {aval.str_short()}.\n"
        f"{solved.text if solved else untraced}\n"
        "If that takes too much memory, let the function close over it, and gather layer by layer."
    )
