"""Lays a mesh on a TPU's torus by JAX's own rules, with no TPU and no libtpu."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jax.experimental import mesh_utils

from shardbook.model.chips import TPUS, Chip
from shardbook.model.hardware import Place, Placement, Target
from shardbook.model.mesh import MeshInfo

LAYOUT_ERRORS = (RuntimeError, ValueError, NotImplementedError, AssertionError)
# jax.make_mesh splits a side between mesh axes only on these.
_SPLITS_SIDES = frozenset({"TPU v5 lite"})


@dataclass(frozen=True)
class _Device:
    """All that JAX asks of a device in order to place it."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"
    process_index: int = 0


def _devices(target: Target) -> list[_Device]:
    """In the order of a TPU's ids, in which the first side varies fastest."""
    sides = (*target.topology, 1, 1)[: max(3, len(target.topology))]
    cores = itertools.product(*map(range, reversed(sides)), range(target.cores))
    kind = Chip.of(target.hardware).device_kind
    return [_Device(n, tuple(at[-2::-1]), at[-1], kind) for n, at in enumerate(cores)]


def _one_slice(sizes: tuple[int, ...], target: Target) -> tuple[np.ndarray, str]:
    """The devices in the mesh's shape, and what it took if ``jax.make_mesh`` would refuse."""
    devices = _devices(target)
    attempts = {False: "", True: "create_device_mesh(…, allow_split_physical_axes=True)"}
    for splits, means in attempts.items():
        try:
            allowed = splits or devices[0].device_kind in _SPLITS_SIDES
            laid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=allowed)
        except LAYOUT_ERRORS:
            continue
        return laid, means
    return np.array(devices).reshape(sizes), "the chips in their own order"


def _shares(sizes: tuple[int, ...], slices: int) -> tuple[int, ...]:
    """How many slices each axis spans. The first axes take them."""
    shares = []
    for size in sizes:
        shares.append(int(np.gcd(size, slices)))
        slices //= shares[-1]
    return tuple(shares)


@lru_cache(maxsize=16)
def _placement(axes: tuple[str, ...], sizes: tuple[int, ...], target: Target) -> Placement:
    shares = _shares(sizes, target.slices)
    inner = tuple(size // share for size, share in zip(sizes, shares))
    laid, means = _one_slice(inner, target)
    places = []
    for index in np.ndindex(sizes):
        outer, within = zip(*map(divmod, index, inner))
        number = int(np.ravel_multi_index(outer, shares))
        places.append(Place(number, laid[within].coords[: len(target.topology)]))
    remarks = []
    if means and target.hardware.name in TPUS:
        shape = " ".join(f"{axis}={size}" for axis, size in zip(axes, sizes))
        remarks.append(f"jax.make_mesh cannot lay {shape} on {target}. The times are for {means}.")
    if across := [axis for axis, share in zip(axes, shares) if share > 1]:
        remarks.append(f"The slices lie along {' and '.join(across)}.")
    return Placement(tuple(places), " ".join(remarks))


def can_lay(sizes: tuple[int, ...], target: Target) -> bool:
    """Whether ``jax.make_mesh`` takes the shape."""
    inner = tuple(size // share for size, share in zip(sizes, _shares(sizes, target.slices)))
    return target.hardware.name not in TPUS or not _one_slice(inner, target)[1]


def placement(mesh: MeshInfo, target: Target) -> Placement:
    """Where each of the mesh's devices would be. Chips of that very shape stay where they are."""
    if target.hardware.node_size:
        return Placement()
    spans = tuple(max(along) + 1 for along in zip(*mesh.chips))
    rank = len(target.topology)
    if spans[:rank] == target.topology and len(set(mesh.chips)) == target.chips:
        return Placement(tuple(Place(0, chip[:rank]) for chip in mesh.chips))
    return _placement(mesh.axes or ("devices",), mesh.sizes or (len(mesh.devices),), target)
