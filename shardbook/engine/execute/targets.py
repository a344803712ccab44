"""Which compiler serves a target, and meshes of a target's own devices."""

from __future__ import annotations

import math
from collections.abc import Mapping

from jax.sharding import Mesh

from shardbook.engine.execute.absent import Absent
from shardbook.engine.execute.gpu import Gpu
from shardbook.engine.execute.tpu import Tpu
from shardbook.engine.interop import devices
from shardbook.engine.interop.accelerators import libtpu
from shardbook.engine.interop.aliases import Device
from shardbook.model.errors import ShardbookError
from shardbook.model.hardware import Target

COMPILERS: tuple[type[Absent], ...] = (Tpu, Gpu)
"""A target that none of them serves is compiled by this machine's."""

_lent: dict[Device, Target] = {}


def compiler_for(target: Target) -> type[Absent] | None:
    return next((kind for kind in COMPILERS if kind.serves(target)), None)


def can_plan(target: Target) -> bool:
    """False if planning for it needs an extra that is not installed."""
    return (
        compiler_for(target) is not Tpu or bool(Tpu.obstacle(target, None)) or libtpu.is_installed()
    )


def mesh_on(target: Target, sizes: Mapping[str, int], *, explicit: bool) -> Mesh:
    devices.checked_sizes(sizes)
    shape = devices.shape_over(sizes, target.chips * target.cores)
    target, kind = target.for_devices(math.prod(shape)), compiler_for(target)
    obstacle = kind.obstacle(target, None) if kind else "It has no compiler of its own."
    if obstacle or not kind:
        raise ShardbookError(
            f"There can be no mesh of {target}'s devices. {obstacle}\n"
            "Make the mesh with no target, and give the target to explain or --target."
        )
    types = devices.axis_types(len(shape), explicit=explicit)
    mesh = kind.mesh_on(target, shape, tuple(sizes), types)
    _lent.update(dict.fromkeys(mesh.devices.flat, target))
    return mesh


def implied_by(mesh: Mesh | None) -> Target | None:
    return _lent.get(mesh.devices.flat[0]) if mesh else None
