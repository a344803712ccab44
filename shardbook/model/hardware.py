"""Accelerator figures, targets made of them, and time estimates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardbook.model.errors import ShardbookError


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of accelerator, for time estimates. Rates are per second and per chip.

    >>> add_hardware(Hardware(name="a100-40", memory_bytes=40 * 2**30, memory_bandwidth=1.55e12,
    ...     flops=312e12, link_bandwidth=300e9, node_size=8, node_bandwidth=200e9,
    ...     source="data sheet"))

    With ``node_size``, chips are switched within a node: ``link_bandwidth`` is one way per chip,
    and ``node_bandwidth`` one way per node. Without it they form a torus, and
    ``link_bandwidth`` is one link's, both ways together.
    """

    name: str
    memory_bytes: int
    flops: float
    link_bandwidth: float
    source: str
    node_size: int | None = None
    node_bandwidth: float | None = None
    wrap_multiple: int = 1
    """A torus axis wraps around if its length is a multiple of this."""
    wrap_all_axes: bool = False
    """No axis wraps unless all do."""
    hop_seconds: float = 1e-6
    memory_bandwidth: float | None = None
    """Without it, estimates leave out the time to read and write memory."""

    def __post_init__(self) -> None:
        figures = ["memory_bytes", "flops", "link_bandwidth", "wrap_multiple"]
        figures += ["node_size", "node_bandwidth"] if self.node_size is not None else []
        figures += ["memory_bandwidth"] if self.memory_bandwidth is not None else []
        for figure in figures:
            value = getattr(self, figure)
            if not isinstance(value, int | float) or not value > 0:
                raise ShardbookError(f"{self.name}: {figure} must be positive, not {value!r}.")


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    topology: tuple[int, ...]
    slices: int = 1
    cores: int = 1
    """How many of JAX's devices one chip is."""

    @property
    def chips(self) -> int:
        return self.slices * math.prod(self.topology)

    @property
    def capacity(self) -> int:
        """Bytes for each device."""
        return self.hardware.memory_bytes // self.cores

    def __str__(self) -> str:
        one = f"{self.hardware.name}:{'x'.join(map(str, self.topology))}"
        return f"{self.slices}*{one}" if self.slices > 1 else one

    def for_devices(self, devices: int) -> Target:
        """A chip of two devices may also stand for one, so that it compares with other chips."""
        if devices == self.chips * self.cores:
            return self
        if devices == self.chips:
            return replace(self, cores=1)
        wanted = self.chips * self.cores
        each = f", each {self.cores} devices" if self.cores > 1 else ""
        raise ShardbookError(
            f"The mesh has {devices} devices, but {self} has {self.chips} chips{each}.\n"
            f"Use a mesh of {wanted} devices, or a target of {devices} chips."
        )


class Place(NamedTuple):
    """Where a device is in a TPU target."""

    slice: int
    chip: tuple[int, ...]


class Placement(NamedTuple):
    places: tuple[Place, ...] = ()
    """For each position in the mesh. Empty for switched hardware."""
    remark: str = ""


class Breakdown(NamedTuple):
    """Seconds that add up to a step."""

    compute: float
    """In operations that arithmetic bounds."""
    memory: float
    """In operations that memory traffic bounds."""
    exposed: tuple[tuple[tuple[str, ...], float], ...]
    """Waiting for collectives, by their mesh axes."""

    @property
    def waiting(self) -> float:
        return sum(seconds for _, seconds in self.exposed)

    @property
    def total(self) -> float:
        return self.compute + self.memory + self.waiting


@dataclass(frozen=True)
class Estimate:
    """Seconds from a model of the hardware. Nothing here was timed."""

    target: Target
    each: tuple[float | None, ...]
    """One execution of each of the record's collectives."""
    communication: float
    compute: float | None
    complete: bool
    """False if something is unknown, which makes the times lower bounds."""
    memory: float | None = None
    at_peak: Breakdown | None = None
    expected: Breakdown | None = None
    """At the rates that real runs reach."""
    utilization: float | None = None
    unknown: tuple[str, ...] = ()
    may_grow: frozenset[str] = frozenset()
    """The bounds that what is unknown could add to."""
    remarks: tuple[str, ...] = ()

    @property
    def _busy(self) -> tuple[float, float]:
        return (
            (self.at_peak.compute, self.at_peak.memory) if self.at_peak else (self.compute or 0, 0)
        )

    @property
    def step(self) -> float:
        """At peak rates, with all communication hidden that could be."""
        return max(self.communication, sum(self._busy))

    @property
    def expected_seconds(self) -> float | None:
        return max(self.expected.total, self.step) if self.expected else None

    @property
    def bound(self) -> str | None:
        compute, memory = self._busy
        if self.communication > compute + memory:
            bound = "communication"
        else:
            bound = "memory" if memory > compute else "compute"
        in_doubt = self.may_grow - {bound} or (self.compute is None and not self.at_peak)
        return None if in_doubt else bound


@dataclass(frozen=True)
class SavedEstimate(Estimate):
    """A loaded report has the conclusions, and not all that they were drawn from."""

    step: float = 0.0
    expected_seconds: float | None = None
    bound: str | None = None
