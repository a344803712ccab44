"""One layout in each of the notations that people meet."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from shardbook.model.layout import Layout, Spec
from shardbook.model.units import format_shape, plural

CONSTRAIN = "jax.lax.with_sharding_constraint"
SPECS_OF = "jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, {})"
_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))
_KEY = re.compile(r"""\['(.*?)'\]|\["(.*?)"\]|\[([^\]]*)\]|([^.\[]+)""")


def short_dtype(dtype: str) -> str:
    for long, short in _SHORT_DTYPES:
        if dtype.startswith(long):
            return short + dtype[len(long) :]
    return dtype


def itemsize_of(dtype: str) -> float:
    """By its name."""
    if dtype.startswith("key"):
        return 16 if "rbg" in dtype else 8
    bits = re.match(r"[a-z]+(\d{1,3})", dtype)
    return int(bits[1]) / 8 if bits else 1


def array_type(dtype: str, shape: Sequence[int]) -> str:
    return short_dtype(dtype) + format_shape(shape)


def spec_as_python(spec: Spec, unreduced: Sequence[str] = ()) -> str:
    items = [repr(axes[0] if len(axes) == 1 else axes or None) for axes in spec]
    if unreduced:
        items.append("unreduced={" + ", ".join(map(repr, unreduced)) + "}")
    return f"P({', '.join(items)})"


def axis_token(axis: str) -> str:
    """An axis name as a magic line spells it."""
    return axis if axis.isidentifier() and axis not in ("_", "None") else repr(axis)


def spec_as_signature(spec: Spec) -> str:
    items = [", ".join(map(axis_token, axes)) or "_" for axes in spec]
    return "[" + ", ".join(f"({i})" if len(a) > 1 else i for i, a in zip(items, spec)) + "]"


def placement(layout: Layout) -> str:
    """The spec, or the best that can be said without one."""
    if not layout.mesh:
        return layout.whereabouts
    if layout.spec is not None:
        return spec_as_python(layout.spec, layout.unreduced)
    if len(layout.mesh.devices) == 1:
        return f"on {layout.mesh.platform.upper()} device {layout.mesh.devices[0]} alone"
    return "×".join(map(str, layout.counts or (1,))) + " tiles, no axis names"


def jax_type(layout: Layout) -> str:
    """As ``jax.typeof`` prints it on an Explicit mesh."""

    def joined(axes: Sequence[str]) -> str:
        return axes[0] if len(axes) == 1 else "(" + ",".join(axes) + ")"

    spec = layout.spec or ((),) * len(layout.shape)
    dims = [
        f"{size}@{joined(axes)}" if axes else str(size) for size, axes in zip(layout.shape, spec)
    ]
    suffix = f"{{U:{joined(layout.unreduced)}}}" if layout.unreduced else ""
    return f"{short_dtype(layout.dtype)}[{','.join(dims)}]{suffix}"


def xla_annotation(layout: Layout) -> str:
    """As XLA prints it. Its numbers are positions in the mesh, not device ids."""
    mesh = layout.mesh
    if not mesh or not (layout.is_split or layout.partials > 1):
        return "{replicated}"
    dims, suffix = list(layout.counts), ""
    devices: Sequence[int] = layout.tiling.devices
    if layout.partials > 1 and layout.spec is not None:
        split = [axis for axes in layout.spec for axis in axes]
        if layout.partials == len(mesh.devices):
            return "{unreduced}"
        devices = mesh.arranged([*split, *layout.unreduced]).ravel().tolist()
        dims.append(layout.partials)
        suffix = " last_tile_dims={unreduced" + (", replicated}" if layout.copies > 1 else "}")
    elif layout.copies > 1:
        suffix = " last_tile_dim_replicate"
    if layout.copies > 1:
        dims.append(layout.copies)
    order = [mesh.position[device] for device in devices]
    return f"{{devices={format_shape(dims)}{_as_iota(order)}{suffix}}}"


def _as_iota(order: list[int]) -> str:
    """XLA's short form for an order that is a transposed ``arange``, else the plain list."""
    runs: list[tuple[int, int]] = []  # (stride, length), minor first
    covered = 1
    while covered < len(order):
        stride, length = order[covered], 1
        while covered * length < len(order) and order[covered * length] == stride * length:
            length += 1
        runs.append((stride, length))
        covered *= max(length, 2)
    major_first = sorted(runs, reverse=True)
    dims = [length for _, length in major_first]
    permutation = [major_first.index(run) for run in reversed(runs)]
    if math.prod(dims) == len(order) and len(set(permutation)) == len(dims):
        iota = np.arange(len(order)).reshape(dims).transpose(permutation)
        if iota.ravel().tolist() == order:
            transpose = f"T({','.join(map(str, permutation))})" if len(dims) > 1 else ""
            return f"<={format_shape(dims)}{transpose}"
    return ",".join(map(str, order))


def axis_roles(layout: Layout) -> list[tuple[str, str]]:
    """What each mesh axis does to the array."""
    if not layout.mesh or layout.spec is None:
        return []
    roles = {axis: f"holds {plural(n, 'copy', 'copies')}" for axis, n in layout.mesh.shape.items()}
    for axis in layout.unreduced:
        roles[axis] = f"holds {plural(layout.mesh.shape[axis], 'partial sum')}"
    for dim, axes in enumerate(layout.spec):
        for rank, axis in enumerate(axes):
            within = f", within {axes[rank - 1]}" if rank else ""
            roles[axis] = f"splits dimension {dim} in {layout.mesh.shape[axis]}{within}"
    idle = {axis: "has one device" for axis, size in layout.mesh.shape.items() if size == 1}
    return list((roles | idle).items())


def short_name(leaf_name: str, most: int) -> str:
    """A long path as ``params…attention.key.kernel``: its variable and the most of its end."""
    if len(leaf_name) <= most:
        return leaf_name
    name = re.sub(r"\['([\w*]+)'\]", r".\1", leaf_name).removeprefix(".")
    if len(name) <= most:
        return name
    # In an optimizer's state, the attribute after the variable tells one moment from another.
    start = re.match(r"\w+(\[\d+\])+\.\w{1,3}\b|[^.]*", name)
    head = (start[0] if start else "")[: most // 2]
    tail = name[len(head) + 1 - most :]
    return f"{head}…{tail.partition('.')[2] or tail}"


def short_scope(scope: str, most: int) -> str:
    """The most of its end, from a slash if there is one."""
    if len(scope) <= most:
        return scope
    tail = scope[1 - most :]
    return "…" + tail[max(tail.find("/"), 0) :]


def variable_of(leaf_name: str) -> str:
    """``params`` for ``params['w']``."""
    return re.split(r"[.\[]", leaf_name, maxsplit=1)[0]


def holder_of(constant_name: str) -> str:
    """The variable of a constant. One that has none goes by a number, and is its own."""
    return constant_name if constant_name.startswith("constant[") else variable_of(constant_name)


def axes_as_python(axes: Sequence[str]) -> str:
    """As a collective's ``axis_name`` argument."""
    return repr(axes[0] if len(axes) == 1 else tuple(axes))


def is_code(leaf_name: str) -> bool:
    """Not so for the leaf of a pytree that has no keys."""
    return "<flat index" not in leaf_name


def is_assignable(leaf_name: str) -> bool:
    """A variable, or a dict's item. A tuple's, or an attribute, may not be."""
    return leaf_name.isidentifier() or (leaf_name.endswith("']") and is_code(leaf_name))


def endings_of(path: str) -> list[str]:
    """``[0]`` and then ``.up[0]``, for ``.up[0]``."""
    return [path[key.start() :] for key in re.finditer(r"[.\[]", path)][::-1]


def path_of(leaf_name: str) -> list[str]:
    """``params``, ``up`` and ``0`` for ``params['up'][0]``."""
    keys = ["".join(key) for key in _KEY.findall(leaf_name)]
    # A variable of flax nnx is a box around its value.
    return keys[:-1] if leaf_name.endswith(".value") and keys[2:] else keys


def resharding(spec: Spec, unreduced: Sequence[str] = ()) -> str:
    return f"jax.sharding.reshard(…, jax.{spec_as_python(spec, unreduced)})"
