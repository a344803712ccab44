"""Simulated CPU devices, and meshes over whatever devices there are."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from shardbook.engine.interop import internals, versions
from shardbook.engine.interop.accelerators import cuda, libtpu
from shardbook.engine.interop.aliases import Device
from shardbook.model.errors import ShardbookError, did_you_mean

MOST_SIMULATED = 1024
DEFAULT_SIMULATED = 8
_MOST_WITH_SPARE = 64
_PLATFORMS = ("cpu", "gpu", "cuda", "rocm", "tpu")

_our_count: int | None = None
_spares: list[list[Device]] = []


def count_set_by_user() -> tuple[int, str] | None:
    configured = jax.config.values["jax_num_cpu_devices"]
    if configured > 0:
        return None if configured == _our_count else (configured, "jax_num_cpu_devices")
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    # XLA reads its flags once, so one that was set too late chose nothing.
    if flag and int(flag[1]) == len(cpus()):
        return int(flag[1]), "--xla_force_host_platform_device_count in XLA_FLAGS"
    return None


def _devices(platform: str | None = None) -> list[Device]:
    cuda.keep_quiet()
    with libtpu.loading():
        try:
            return jax.devices(platform)
        except RuntimeError as error:
            raise ShardbookError(
                f"JAX has no {platform or 'default'} devices here: {str(error).splitlines()[0]}\n"
                "Choose another platform, or add this one to JAX_PLATFORMS and restart."
            ) from error


def cpus() -> list[Device]:
    """None under ``JAX_PLATFORMS=cuda``."""
    try:
        return _devices("cpu")
    except ShardbookError:
        return []


def _try_to_set_count(count: int) -> bool:
    """Fails once a backend is up."""
    global _our_count
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return False
    _our_count = count
    if (
        versions.CALLBACKS_NEED_A_SPARE_THREAD
        and (os.cpu_count() or 1) <= count <= _MOST_WITH_SPARE
    ):
        os.environ["PJRT_NPROC"] = str(max(count + 1, int(os.environ.get("PJRT_NPROC") or 0)))
    return True


def simulate(count: int, *, required: bool) -> None:
    """Have at least ``count`` CPU devices. If that cannot be, refuse only when ``required``."""
    if not _is_whole(count) or not 1 <= count <= MOST_SIMULATED:
        raise ShardbookError(
            f"Cannot simulate {count!r} devices. Ask for 1 to {MOST_SIMULATED:,} of them."
        )
    if jax.distributed.is_initialized():
        obstacle = "jax.distributed is running, and a reset would break it"
    elif chosen := count_set_by_user():
        obstacle = f"you set {chosen[0]} with {chosen[1]}"
    elif count <= (_our_count or 0) or _try_to_set_count(int(count)):
        return
    elif (platform := _devices()[0].platform) != "cpu":
        obstacle = f"the {platform.upper()} backend is live, and a reset would lose its arrays"
    else:
        if 0 < len(cpus()) < count:
            from jax.extend.backend import clear_backends

            # Earlier arrays keep their old client, and device_put moves them to the new one.
            clear_backends()
            _try_to_set_count(int(count))
        return
    if required and (have := len(_devices("cpu"))) < count:
        raise ShardbookError(
            f"This needs {count} CPU devices, but there are {have}: {obstacle}.\n"
            f"Use a mesh of at most {have}, or restart and first run "
            f"jax.config.update('jax_num_cpu_devices', {count})."
        )


def start_backend() -> None:
    _devices()


def _is_whole(size: object) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool)


def require_compilable(axis: str) -> None:
    """XLA mishandles these names, mostly by aborting."""
    foreign = versions.AXIS_NAMES_MUST_BE_ASCII and not axis.isascii()
    if foreign or not axis.isprintable() or re.search(r"['\"\\]", axis):
        raise ShardbookError(
            f"JAX {jax.__version__} cannot compile for an axis called {axis!r}.\n"
            "Name it with ASCII letters, and without quotes or backslashes."
        )


def checked_sizes(sizes: Mapping[str, int]) -> str:
    """Gives them as text."""
    text = " ".join(f"{axis}={size}" for axis, size in sizes.items())
    if not sizes:
        raise ShardbookError("A mesh needs at least one axis, as in x=4 y=2.")
    for axis, size in sizes.items():
        if not isinstance(axis, str) or not axis:
            raise ShardbookError(f"Axis names are strings, as in x=4; got {axis!r}.")
        require_compilable(axis)
        if not _is_whole(size) or (size < 1 and size != -1):
            raise ShardbookError(
                f"Axis {axis} has size {size!r}. Give a whole number from 1, or -1 for the rest."
            )
    if (unknown := sum(size == -1 for size in sizes.values())) > 1:
        raise ShardbookError(f"Only one size may be -1, but {text} has {unknown}. Give the others.")
    return text


def shape_over(sizes: Mapping[str, int], count: int) -> tuple[int, ...]:
    """The sizes, with any -1 taking the rest of ``count`` devices."""
    known = _known_size(sizes)
    if -1 in sizes.values() and count % known:
        raise ShardbookError(
            f"{count} devices do not divide by {known}, so the -1 in {checked_sizes(sizes)} has "
            "no size.\nGive every size."
        )
    return tuple(count // known if size == -1 else int(size) for size in sizes.values())


def _known_size(sizes: Mapping[str, int]) -> int:
    return math.prod(int(size) for size in sizes.values() if size != -1)


def axis_types(count: int, *, explicit: bool) -> tuple[AxisType, ...]:
    return (AxisType.Explicit if explicit else AxisType.Auto,) * count


def make_mesh(
    sizes: Mapping[str, int], *, explicit: bool, platform: str | None, for_a_plan: bool = False
) -> Mesh:
    text = checked_sizes(sizes)
    if platform not in (None, *_PLATFORMS):
        raise ShardbookError(
            f"Unknown platform {platform!r}.{did_you_mean(str(platform), _PLATFORMS)} "
            f"The platforms are {', '.join(_PLATFORMS)}."
        )
    pool = _pool(_known_size(sizes), platform, text, for_a_plan)
    shape = shape_over(sizes, len(pool))
    types = axis_types(len(shape), explicit=explicit)
    return lay_out(pool[: math.prod(shape)], shape, tuple(sizes), types)


def with_devices(mesh: AbstractMesh) -> Mesh:
    """To plan on."""
    made = make_mesh(mesh.shape, explicit=False, platform=None, for_a_plan=True)
    return Mesh(made.devices, mesh.axis_names, axis_types=mesh.axis_types)


def lay_out(
    devices: list[Device],
    shape: tuple[int, ...],
    axes: tuple[str, ...],
    types: tuple[AxisType, ...],
) -> Mesh:
    """On a TPU, JAX picks an order that follows the links; elsewhere it is the order of ids."""
    if devices[0].platform == "tpu":
        return jax.make_mesh(shape, axes, types, devices=devices)
    return Mesh(np.reshape(devices, shape), axes, axis_types=types)


def _pool(needed: int, platform: str | None, text: str, for_a_plan: bool = False) -> list[Device]:
    if platform not in (None, "cpu"):
        pool = _devices(platform)
        if len(pool) < needed:
            raise ShardbookError(
                f"The mesh {text} needs {needed} devices, but {platform} has {len(pool)}.\n"
                "Use a smaller mesh, or the platform cpu to simulate it."
            )
        return pool
    if needed <= MOST_SIMULATED and jax.config.values["jax_num_cpu_devices"] <= 0:
        # Before the first look at the devices, which fixes how many CPUs there are.
        if not for_a_plan:
            simulate(max(needed, DEFAULT_SIMULATED), required=False)
        elif "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
            _try_to_set_count(max(needed, DEFAULT_SIMULATED))
    elif needed <= MOST_SIMULATED and _our_count and needed > _our_count and not for_a_plan:
        simulate(needed, required=False)
    pool = _devices(platform)
    if len(pool) >= needed:
        return pool
    if needed > MOST_SIMULATED:
        raise ShardbookError(
            f"The mesh {text} needs {needed:,} devices, and at most {MOST_SIMULATED:,} can be "
            "simulated.\nMake an axis smaller."
        )
    # Restarting a live accelerator's backend would lose its arrays.
    if for_a_plan or _devices()[0].platform != "cpu":
        return cpus() if len(cpus()) >= needed else _spare_cpus(needed)
    simulate(needed, required=True)
    return _devices("cpu")


def _spare_cpus(count: int) -> list[Device]:
    """More devices than JAX has, without the restart that would strand the user's arrays."""
    if not _spares or len(_spares[-1]) < count:
        _spares.append(internals.separate_cpus(count))
    return _spares[-1]


def refreshed(mesh: Mesh) -> Mesh:
    """The same mesh on today's devices, if it was made before more were simulated."""
    first = mesh.devices.flat[0]
    if first.platform != "cpu" or not cpus():
        return mesh
    if any(first.client is pool[0].client for pool in (cpus(), *_spares)):
        return mesh
    by_id = {device.id: device for device in jax.devices("cpu")}
    devices = np.reshape([by_id[device.id] for device in mesh.devices.flat], mesh.devices.shape)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def made_explicit(mesh: Mesh) -> Mesh:
    types = (AxisType.Explicit,) * len(mesh.axis_names)
    return Mesh(mesh.devices, mesh.axis_names, axis_types=types)


def reshaped(mesh: Mesh, sizes: tuple[int, ...]) -> Mesh:
    """The same axes with other sizes, on the first of the same devices."""
    devices = np.reshape(mesh.devices.ravel()[: math.prod(sizes)], sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
