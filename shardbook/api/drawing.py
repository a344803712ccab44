"""``draw``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from shardbook.api import session
from shardbook.api.picture import Picture
from shardbook.engine.interop import layouts, previews, specs, trees
from shardbook.engine.interop.trees import Leaf
from shardbook.engine.read import differences
from shardbook.model.errors import ShardbookError
from shardbook.model.record import Value
from shardbook.views.drawings.mesh_panel import mesh_document
from shardbook.views.pages import arrays
from shardbook.views.render.document import Paragraph, Part

_MOST_RESHARDS = 8


def array_leaves(name: str, tree: Any, caller: str) -> list[Leaf]:
    leaves = trees.leaves_of(name, tree)
    found = [
        x for x in leaves if layouts.is_array(x.value) or isinstance(x.value, int | float | complex)
    ]
    if leaves and not found:
        raise ShardbookError(
            f"{caller} got a {type(tree).__name__}, which holds no array.\n"
            "Pass an array, a ShapeDtypeStruct, or a pytree of them."
        )
    return found


def arrays_picture(
    values: Sequence[Value], data: Sequence[Any], notes: Sequence[Part] = ()
) -> Picture:
    unequal = dict(differences.unequal_in_samples(data))
    values = [replace(x, copies_differ=True) if n in unequal else x for n, x in enumerate(values)]
    document = [*arrays.arrays_document(values), *notes]

    def live() -> Any:
        from shardbook.views.widgets.arrays import arrays_widget

        readers = {
            (v.role, v.name): previews.reader(a, v.layout, v.copies_differ)
            for v, a in zip(values, data)
            if v.layout
        }
        return arrays_widget(values, previews.keep(readers), document)

    return Picture(document, live, keep=data)


def described(leaf: Leaf) -> Value:
    sharding = getattr(leaf.value, "sharding", None)
    unnamed = (
        sharding is not None
        and not isinstance(sharding, NamedSharding)
        and sharding.num_devices > 1
    )
    known = session.known_mesh() if unnamed else None
    layout = layouts.layout_of(leaf.value, layouts.mesh_info(known) if known else None)
    return Value(leaf.name, "input", None, layout.dtype, layout.shape, layout)


def draw(x: Any, to: Any = None) -> Picture:
    """A picture of where the blocks of ``x`` live. It reads only samples of the data.

    >>> shardbook.draw(params)
    >>> shardbook.draw(x, to=P(None, "x"))

    Args:
        x: An array, a ``ShapeDtypeStruct``, a pytree of them, or a mesh.
        to: A spec or ``NamedSharding``. The picture then shows the least that must move to
            reach it, beside what XLA does.

    Returns:
        The ``Picture``.
    """
    if isinstance(x, Mesh | jax.sharding.AbstractMesh):
        return Picture(mesh_document(layouts.mesh_info(x)))
    leaves = array_leaves("", x, "draw")
    if any(isinstance(leaf.value, jax.core.Tracer) for leaf in leaves):
        raise ShardbookError(
            "draw cannot see a traced value.\nInside jit or shard_map, use shardbook.show(x)."
        )
    if to is None:
        return arrays_picture(list(map(described, leaves)), [leaf.value for leaf in leaves])
    leaves = [leaf._replace(variable="x") for leaf in leaves]
    pairs = list(zip(leaves, specs.specs_for("x", leaves, to)))
    parts = [part for leaf, spec in pairs[:_MOST_RESHARDS] for part in _reshard(leaf, spec, to)]
    if rest := len(pairs[_MOST_RESHARDS:]):
        parts.append(Paragraph(f"and {rest} more arrays: draw them one by one", "muted"))
    return Picture(parts)


def _reshard(leaf: Leaf, spec: Any, written: Any) -> list[Part]:
    from shardbook.analysis.moves import Reshard
    from shardbook.engine import demos
    from shardbook.views.pages.movement import reshard_document

    source, before = getattr(leaf.value, "sharding", None), described(leaf).layout
    meshes = (s.mesh for s in (*specs.spec_nodes(written), source) if isinstance(s, NamedSharding))
    mesh = next(meshes, None) or session.known_mesh()
    if not (before and before.mesh and mesh) or before.unreduced or spec.unreduced:
        problem = (
            "is unreduced, and must be summed, not moved"
            if before and before.mesh and mesh
            else "is on no mesh"
        )
        raise ShardbookError(
            f"{leaf.name} {problem}.\nPlace it first: jax.device_put(x, NamedSharding(mesh, spec))."
        )
    specs.check(leaf.name, before.shape, spec, mesh)
    destination = NamedSharding(mesh, spec)
    after = layouts.layout_under(leaf.value, destination)
    compiled: Any = "no collective: between device lists, JAX copies the blocks itself."
    if not isinstance(mesh, Mesh):
        compiled = "unknown: an abstract mesh has no devices to compile for."
    elif after.mesh and before.mesh.devices == after.mesh.devices:
        compiled = demos.plan_reshard(leaf.value, source, destination).collectives
    return reshard_document(leaf.name, Reshard(before, after), compiled)
