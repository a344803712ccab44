"""JAX's meshes, shardings and arrays as the model's plain data. Reads no array data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.experimental.layout import Layout as MemoryOrder
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from shardbook.engine.interop import internals, versions
from shardbook.engine.interop.aliases import AnyMesh, Array, Aval, Device, DType, Equation
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import Layout, Spec, Tiling
from shardbook.model.mesh import MeshInfo


def devices_info(devices: Sequence[Device]) -> MeshInfo:
    processes = tuple(device.process_index for device in devices)
    return MeshInfo(
        axes=(),
        sizes=(),
        devices=tuple(device.id for device in devices),
        platform=devices[0].platform,
        processes=processes if any(processes) else (),
        chips=tuple(tuple(device.coords) for device in devices if device.platform == "tpu"),
    )


@lru_cache(maxsize=16)
def mesh_info(mesh: AnyMesh) -> MeshInfo:
    """An abstract mesh has no devices, so its positions stand in for them."""
    if isinstance(mesh, Mesh):
        info = devices_info(list(mesh.devices.flat))
    else:
        info = MeshInfo((), (), tuple(range(mesh.size)), platform="")
    axes = tuple(map(str, mesh.axis_names))
    explicit = tuple(a for a, kind in zip(axes, mesh.axis_types) if kind == AxisType.Explicit)
    return replace(info, axes=axes, sizes=tuple(mesh.axis_sizes), explicit=explicit)


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The axes in one entry of a ``PartitionSpec``."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def open_dims(equation: Equation) -> list[int]:
    """Those that a constraint leaves to the compiler."""
    spec = getattr(equation.params.get("sharding"), "spec", PartitionSpec())
    entries = enumerate(versions.spec_entries(spec))
    return [dim for dim, entry in entries if entry is PartitionSpec.UNCONSTRAINED]


def plain_spec(spec: PartitionSpec, rank: int = 0) -> Spec:
    entries = [tuple(map(str, axes_of(entry))) for entry in versions.spec_entries(spec)]
    return (*entries, *[()] * (rank - len(entries)))


def typed_axes(aval: Aval, explicit: Iterable[str]) -> set[str]:
    """Those of a mesh's Explicit axes that are so for this array. ``auto_axes`` makes them Auto."""
    return set(explicit).difference(aval.sharding.mesh.auto_axes)


def typed_spec(aval: Aval) -> Spec:
    """What its type says, and so only of Explicit axes."""
    return plain_spec(aval.sharding.spec, len(aval.shape))


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in spec))


def is_key(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def dtype_name(dtype: DType) -> str:
    return "float0" if dtype == jax.dtypes.float0 else str(dtype)


def itemsize(dtype: DType) -> float:
    try:
        return jax.numpy.iinfo(dtype).bits / 8 if "int" in str(dtype) else dtype.itemsize
    except ValueError:
        return dtype.itemsize


def unplaced(typed: Aval, whereabouts: str = "no sharding given") -> Layout:
    dtype = typed.dtype
    return Layout(tuple(typed.shape), dtype_name(dtype), itemsize(dtype), whereabouts=whereabouts)


def with_partition_spec(layout: Layout, spec: PartitionSpec, mesh: MeshInfo) -> Layout:
    named = layout.with_spec(plain_spec(spec)[: len(layout.shape)], mesh)
    return replace(named, unreduced=tuple(sorted(map(str, spec.unreduced))))


def layout_under(typed: Aval, sharding: Sharding | None, mesh: MeshInfo | None = None) -> Layout:
    """``typed`` under ``sharding``. One without axis names is matched to ``mesh`` if it fits."""
    layout = unplaced(typed)
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        named = with_partition_spec(layout, sharding.spec, mesh_info(sharding.mesh))
        if mesh and any(internals.is_invented_axis(str(a)) for a in sharding.mesh.axis_names):
            return layout.with_tiling(named.tiling, mesh)
        return named
    if sharding is None or (isinstance(sharding, NamedSharding) and sharding.mesh.empty):
        return layout
    tiling = _tiling(sharding, layout.shape)
    if mesh is None or set(mesh.devices) != set(tiling.devices):
        mesh = devices_info(sorted(sharding.device_set, key=attrgetter("id")))
    return layout.with_tiling(tiling, mesh)


def _tiling(sharding: Any, shape: tuple[int, ...]) -> Tiling:
    # A size that every tile count divides, so that empty and uneven arrays work too.
    stand_in = (len(sharding.device_set),) * len(shape)
    try:
        indices = sharding.devices_indices_map(stand_in)
    except (ValueError, AssertionError):
        indices = sharding.devices_indices_map(shape)
    starts = {d.id: tuple(getattr(i, "start", i) or 0 for i in ix) for d, ix in indices.items()}
    counts = tuple(len(set(along)) for along in zip(*starts.values()))
    return Tiling(counts, tuple(sorted(starts, key=lambda device: (starts[device], device))))


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_float0(value: Array) -> bool:
    """The gradient of an integer. JAX keeps it as a NumPy array of no bytes."""
    return getattr(value, "dtype", None) == jax.dtypes.float0


def is_ref(value: object) -> bool:
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.is_ref
    return isinstance(value, jax.Ref | jax.core.Tracer) and isinstance(
        jax.typeof(value), jax.ref.AbstractRef
    )


def is_jax_array(value: object) -> bool:
    """On 0.7.2, a traced ``Ref`` or token passes for one."""
    return isinstance(value, jax.Array) and hasattr(value, "dtype") and not is_ref(value)


def own_order(value: Array) -> MemoryOrder | None:
    """How its dimensions lie in a device's memory, unless that is row-major."""
    is_placed = isinstance(value, jax.Array) and value.committed and not value.is_deleted()
    is_known = is_placed or isinstance(value, jax.ShapeDtypeStruct)
    order = value.format.layout if is_known and not is_key(value.dtype) else None
    is_own = isinstance(order, MemoryOrder) and order.major_to_minor != tuple(range(value.ndim))
    return order if is_own else None


def in_order(sharding: Sharding | None, order: MemoryOrder | None) -> Any:
    return Format(order, sharding) if isinstance(order, MemoryOrder) and sharding else sharding


def is_on_host(sharding: Sharding | None) -> bool:
    return "host" in (getattr(sharding, "memory_kind", None) or "")


def uncached(value: Array) -> Array:
    """JAX remembers a 64-bit array's narrowed copy by identity, and misses changes in place."""
    return value.view() if type(value) is np.ndarray else value


def require_untraced(arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if isinstance(array, jax.core.Tracer):
            raise ShardbookError(
                f"{name} is a traced value, which has no sharding or data of its own yet.\n"
                "Do this outside jit, grad and vmap. Inside them, use shardbook.show."
            )


def layout_of(leaf: Array, mesh: MeshInfo | None = None) -> Layout:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return layout_under(leaf, leaf.sharding, mesh)
    return unplaced(np.asarray(leaf), "in host memory, on no device")


def whereabouts(value: Array) -> Layout:
    """Of an argument, which may be a Python scalar, before JAX has placed it."""
    typed = unplaced(jax.typeof(value), layout_of(value).whereabouts)
    return layout_of(value) if isinstance(value, jax.Array) else typed


def abstract(value: Array, sharding: Sharding | None = None) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type, is_ref=is_ref(value)
    )


def mesh_behind(shardings: Iterable[Sharding | None]) -> Mesh | None:
    """The first that has devices. Shardings without names get a mesh of one axis."""
    unnamed = None
    for sharding in filter(None, shardings):
        if not isinstance(sharding, NamedSharding):
            unnamed = unnamed or (sharding if sharding.num_devices > 1 else None)
        elif isinstance(sharding.mesh, Mesh) and not sharding.mesh.empty:
            return sharding.mesh
    devices = sorted(unnamed.device_set, key=attrgetter("id")) if unnamed else []
    return Mesh(np.array(devices), ("devices",)) if devices else None


def manual_axes(aval: Aval) -> frozenset[str]:
    """Those of the ``shard_map``s that it is a block in."""
    return frozenset(aval.sharding.mesh.manual_axes if hasattr(aval, "sharding") else ())


def is_unreduced(aval: Aval) -> bool:
    """Along Explicit axes."""
    return hasattr(aval, "sharding") and bool(aval.sharding.spec.unreduced)
