"""The accelerators that a target can name: their figures, and the shapes that they come in."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.hardware import Hardware, Target

_GIB, _MIB = 2**30, 2**20
_BOOK = '"How to Scale Your Model" (github.com/jax-ml/scaling-book)'
_CLOUD = "Google Cloud's TPU7x page (docs.cloud.google.com/tpu/docs/tpu7x)"


class Efficiency(NamedTuple):
    """The shares of the peak rates that tuned programs reach."""

    arithmetic: float
    memory: float
    link: float
    latency: float = 1.0
    """A factor on the hops' time."""
    launch_seconds: float = 0.0
    """For each collective."""


# Fitted to the runs on v5e and v5p in benchmarks/measured_runs.json.
_TPU = Efficiency(arithmetic=0.85, memory=0.95, link=0.7, latency=0.5)
# The arithmetic is fitted to its one run on H100s. The rest are assumed.
_GPU = Efficiency(arithmetic=0.62, memory=0.9, link=0.8, launch_seconds=5e-6)
FITTED = frozenset({"v5e", "v5p", "h100"})

Speeds = tuple[tuple[str, float], ...]
# A TPU multiplies float32 in one pass of bfloat16 by default, and in three or six if asked to.
_PASSES: Speeds = (("float32 high", 1 / 3), ("float32 highest", 1 / 6), ("float64", 0))
_INTEGERS: Speeds = (("int8", 2), ("int4", 4))


@dataclass(frozen=True, kw_only=True)
class Chip(Hardware):
    """Hardware of which more is known than a user is asked for."""

    efficiency: Efficiency = _TPU
    speeds: Speeds = ()
    """Arithmetic that is not at the bfloat16 rate, as a multiple of it. Zero is unknown."""
    device_kind: str = ""
    """JAX's name for a TPU."""
    pod: tuple[int, ...] = ()
    """The largest slice of a TPU."""
    cores: int = 1
    slice_bandwidth: float | None = None
    """One way for each chip, over the data centre's network."""

    @classmethod
    def of(cls, hardware: Hardware) -> Chip:
        if isinstance(hardware, Chip):
            return hardware
        given = {field.name: getattr(hardware, field.name) for field in fields(Hardware)}
        return cls(**given, efficiency=_GPU if hardware.node_size else _TPU)


def _tpu(name: str, kind: str, gib: float, pod: tuple[int, ...], **figures: Any) -> Chip:
    """``gib`` is what the compiler says that it has, when it refuses a program."""
    cubes = len(pod) == 3
    return Chip(
        name=name,
        device_kind=kind,
        memory_bytes=int(gib * _GIB),
        pod=pod,
        wrap_multiple=4 if cubes else 16,
        wrap_all_axes=cubes,
        **{"source": _BOOK, **figures},
    )


def _gpu(name: str, mib: int, *speeds: tuple[str, float], **figures: Any) -> Chip:
    """``mib`` is what nvidia-smi shows."""
    tensor_float = ("float32", 0.5), ("float32 high", 0.5)
    return Chip(
        name=name,
        memory_bytes=mib * _MIB,
        node_size=8,
        efficiency=_GPU,
        speeds=(*tensor_float, ("int8", 2), *speeds),
        source=_BOOK,
        **figures,
    )


_HOPPER = ("float8", 2), ("float32 highest", 67 / 990), ("float64", 67 / 990)
# fmt: off
_CHIPS = (
    _tpu("v4", "TPU v4", 30.75, (16, 16, 16), flops=2.75e14, memory_bandwidth=1.2e12,
         link_bandwidth=90e9, slice_bandwidth=6.25e9, speeds=_PASSES),
    _tpu("v5e", "TPU v5 lite", 15.75, (16, 16), flops=1.97e14, memory_bandwidth=8.1e11,
         link_bandwidth=90e9, slice_bandwidth=3.125e9, speeds=_PASSES + _INTEGERS,
         efficiency=_TPU._replace(arithmetic=0.8)),
    _tpu("v5p", "TPU v5", 95.74, (16, 20, 28), flops=4.59e14, memory_bandwidth=2.8e12,
         link_bandwidth=180e9, slice_bandwidth=6.25e9, speeds=_PASSES + _INTEGERS),
    _tpu("v6e", "TPU v6 lite", 31.25, (16, 16), flops=9.2e14, memory_bandwidth=1.6e12,
         link_bandwidth=180e9, slice_bandwidth=12.5e9, speeds=_PASSES + _INTEGERS),
    _tpu("tpu7x", "TPU7x", 2 * 94.75, (16, 24, 24), flops=2.307e15, memory_bandwidth=7.38e12,
         link_bandwidth=200e9, slice_bandwidth=12.5e9, speeds=(*_PASSES, ("float8", 2)),
         cores=2, source=_CLOUD),
    _gpu("a100", 81920, ("float32 highest", 19.5 / 312), ("float64", 19.5 / 312),
         flops=3.12e14, memory_bandwidth=2.0e12, link_bandwidth=300e9, node_bandwidth=200e9),
    _gpu("h100", 81559, *_HOPPER,
         flops=9.9e14, memory_bandwidth=3.35e12, link_bandwidth=450e9, node_bandwidth=400e9),
    _gpu("h200", 143771, *_HOPPER,
         flops=9.9e14, memory_bandwidth=4.8e12, link_bandwidth=450e9, node_bandwidth=400e9),
    _gpu("b200", 183359, ("float8", 2), ("float4", 4), ("float32 highest", 75 / 2250),
         ("float64", 37 / 2250),
         flops=2.25e15, memory_bandwidth=8e12, link_bandwidth=900e9, node_bandwidth=400e9),
)
# fmt: on
TPUS = frozenset(chip.name for chip in _CHIPS if chip.device_kind)
_known: dict[str, Hardware] = {chip.name: chip for chip in _CHIPS}


def add_hardware(hardware: Hardware) -> None:
    """Make a kind of accelerator a target, as in ``--target mine:16``.

    Args:
        hardware: Its figures. It replaces any other of the same name.
    """
    if not isinstance(hardware, Hardware):
        raise ShardbookError(f"add_hardware takes a Hardware, not {type(hardware).__name__}.")
    _known[hardware.name.lower()] = hardware


def parse_target(text: str) -> Target:
    spelled = "".join(str(text).lower().replace("×", "x").split())
    slices, _, one = spelled.rpartition("*") if "*" in spelled else ("1", "", spelled)
    name, _, shape = one.partition(":")
    known = {"".join(key.split()): hardware for key, hardware in _known.items()}
    name = {"v4p": "v4", "v7x": "tpu7x"}.get(name, name)
    number = r"[1-9][0-9]{0,8}"
    is_spelled = re.fullmatch(rf"{number}\*{number}(x{number})*", f"{slices}*{shape}")
    if name not in known or not is_spelled:
        hint = "" if name in known else did_you_mean(name, _known)
        raise ShardbookError(
            f"Unknown target {text!r}.{hint}\nThe known ones are {', '.join(_known)}, each with "
            "a topology: v5e:16x16, v5p:2x2x2, h100:8, or 2*v5e:16x16 for two slices."
        )
    chip = Chip.of(known[name])
    target = Target(known[name], tuple(map(int, shape.split("x"))), int(slices), chip.cores)
    if target.slices > 1 and not chip.slice_bandwidth:
        raise ShardbookError(
            f"{chip.name} does not come in slices.\nWrite {chip.name}:{target.chips}."
        )
    if chip.pod and (rule := _broken_rule(chip, target.topology)):
        raise ShardbookError(f"There is no {target}: a {chip.name} slice {rule}")
    return target


def targets_of(chips: int) -> Iterator[str]:
    """One for each kind of hardware that comes in this number, as near a cube as it can be."""
    divisors = [n for n in range(1, chips + 1) if chips % n == 0]
    for name, hardware in _known.items():
        chip = Chip.of(hardware)
        shapes = itertools.combinations_with_replacement(divisors, len(chip.pod) or 1)
        fitting = (
            x for x in shapes if math.prod(x) == chips and not (chip.pod and _broken_rule(chip, x))
        )
        if chip.cores == 1 and (sides := min(fitting, key=sum, default=None)):
            yield f"{name}:{'x'.join(map(str, sides))}"


def _broken_rule(chip: Chip, sides: tuple[int, ...]) -> str:
    pod = chip.pod
    chips, most = math.prod(sides), math.prod(pod)
    largest = "x".join(map(str, pod))
    if chips > most:
        slices = math.ceil(chips / most)
        return f"is at most {largest}.\nTake several, as in {slices}*{chip.name}:{largest}."
    if len(pod) == 2:
        if len(sides) > 2 or any(side not in (1, 2, 4, 8, 16) for side in sides):
            return "has two sides, each 1, 2, 4, 8 or 16.\nChoose one such as 2x4 or 16x16."
    elif len(sides) > 3 or not (
        all(side in (1, 2, 4) for side in sides)
        or (len(sides) == 3 and all(side % 4 == 0 for side in sides))
    ):
        return (
            "has three sides: each 1, 2 or 4, or all multiples of 4.\n"
            "Choose one such as 2x2x2 or 4x4x8."
        )
    return ""
