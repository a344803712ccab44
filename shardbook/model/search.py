"""What a search proposes, and what it found."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardbook.model.changes import Change, Constrain, Pin
from shardbook.model.hardware import Target
from shardbook.model.record import Record


@dataclass(frozen=True)
class Proposal:
    """A mesh's shape, a spec for every input and output, and constraints."""

    mesh: tuple[tuple[str, int], ...]
    changes: tuple[Change, ...]
    words: str

    @property
    def constraints(self) -> list[Constrain | Pin]:
        return [change for change in self.changes if isinstance(change, Constrain | Pin)]


def seconds_of(record: Record) -> float:
    seconds = record.estimate.expected_seconds if record.estimate else None
    return math.inf if seconds is None else seconds


def rank(record: Record) -> tuple[int, float, float]:
    """Lower is better. Of those that do not fit, the nearest to fitting comes first."""
    fits, memory = (record.memory.fits, record.memory.total) if record.memory else (None, math.inf)
    if fits is False:
        return 2, memory, seconds_of(record)
    return 0 if fits else 1, seconds_of(record), memory


@dataclass(frozen=True)
class Planned:
    proposal: Proposal
    record: Record


@dataclass(frozen=True)
class Outcome:
    target: Target
    candidates: tuple[Planned, ...] = ()
    """The best first."""
    yours: Record | None = None
    ranked: int = 0
    """How many layouts were given a rough price."""
    remarks: tuple[str, ...] = ()
