"""One ragged all-to-all, as it ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardbook.model.source import Source

ARRAY_NAMES = ("input_offsets", "send_sizes", "output_offsets", "recv_sizes")
GAP = "\0"


class Call(NamedTuple):
    """The statement that makes an exchange."""

    where: str
    statement: str
    """With ``GAP`` and its place instead of each of the four arrays."""
    arrays: tuple[str, ...]
    groups: str


class Transfer(NamedTuple):
    src: int
    dst: int
    src_offset: int
    dst_offset: int
    size: int
    slot: int
    """Its index in the sender's three arrays."""
    recv_slot: int
    """Its index in the receiver's ``recv_sizes``."""
    expected: int


@dataclass(frozen=True, eq=False)
class Exchange:
    source: Source
    axes: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...]
    arguments: np.ndarray
    """``[device, ARRAY_NAMES, slot]``, with devices in the order of ``devices``."""
    operand_rows: int
    output_rows: int
    row_bytes: int
    site: int | None = None
    backward: bool = False
    iteration: int | None = None
    name: str = ""
    sent: Sequence[np.ndarray] | None = None
    """The first element of each operand row, ``[device][row]``, if that was recorded."""
    received: Sequence[np.ndarray] | None = None
    recomputed: bool = False
    answers: int | None = None
    """Of a combine: the number of the exchange whose rows it returns."""
    follows: int | None = None
    """The number of an unanswered exchange whose result became its operand."""
    keeps_rows: bool = False
    """Whether each row kept its place in between."""
    row_size: int = 0
    call: Call | None = None
    is_derived: bool = False
    """JAX made it from another, for a gradient."""

    @cached_property
    def devices(self) -> tuple[int, ...]:
        return tuple(device for group in self.groups for device in group)

    def sent_by(self, device: int) -> np.ndarray | None:
        return None if self.sent is None else self.sent[self.devices.index(device)]

    def received_by(self, device: int) -> np.ndarray | None:
        return None if self.received is None else self.received[self.devices.index(device)]

    def within(self, group: tuple[int, ...]) -> Exchange:
        """One of its groups alone."""
        first = self.devices.index(group[0])
        rows = slice(first, first + len(group))
        sent, received = (None if v is None else v[rows] for v in (self.sent, self.received))
        arguments = self.arguments[rows]
        return replace(self, groups=(group,), arguments=arguments, sent=sent, received=received)

    @property
    def slices_per_peer(self) -> int:
        return self.arguments.shape[2] // len(self.groups[0])

    @cached_property
    def slots(self) -> tuple[Transfer, ...]:
        """Every slot of every device, empty ones too."""
        rows = dict(zip(self.devices, self.arguments.tolist()))
        per_peer, found = self.slices_per_peer, []
        for group in self.groups:
            for rank, src in enumerate(group):
                for slot, (start, size, landing) in enumerate(zip(*rows[src][:3])):
                    dst, recv_slot = group[slot // per_peer], rank * per_peer + slot % per_peer
                    expected = rows[dst][3][recv_slot]
                    found.append(
                        Transfer(src, dst, start, landing, size, slot, recv_slot, expected)
                    )
        return tuple(found)

    @cached_property
    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(transfer for transfer in self.slots if transfer.size)

    @cached_property
    def traffic(self) -> np.ndarray:
        """Rows sent, as ``[sender, receiver]`` over ``devices``."""
        count, peers = len(self.devices), len(self.groups[0])
        sizes = self.arguments[:, 1].clip(0).reshape(count, peers, -1).sum(axis=2)
        matrix = np.zeros((count, count), np.int64)
        for start in range(0, count, peers):
            matrix[start : start + peers, start : start + peers] = sizes[start : start + peers]
        return matrix

    @property
    def most_load(self) -> int:
        """The rows that the busiest receiver is sent."""
        return int(self.traffic.sum(axis=0).max())

    @property
    def imbalance(self) -> float:
        """The busiest receiver's load over the mean load."""
        load = self.traffic.sum(axis=0)
        return float(load.max() / load.mean()) if load.any() else 1.0

    @property
    def bytes_moved(self) -> int:
        return int(self.traffic.sum()) * self.row_bytes

    @property
    def bytes_if_padded(self) -> int:
        sizes = self.arguments[:, 1]
        return max(int(sizes.max()), 0) * sizes.size * self.row_bytes

    @property
    def most_bytes_sent(self) -> int:
        """By the device that sends most to others."""
        return int((self.traffic.sum(axis=1) - self.traffic.diagonal()).max()) * self.row_bytes

    @property
    def stage(self) -> str:
        return "recomputed" if self.recomputed else "backward" if self.backward else "forward"

    @property
    def label(self) -> str:
        parts = [self.name, self.source.label, self.stage if self.backward else ""]
        if self.iteration is not None:
            parts.append(f"iteration {self.iteration}")
        return ", ".join(filter(None, parts))
