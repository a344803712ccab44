"""Whether a program fits a target, and when that is in doubt."""

from __future__ import annotations

from dataclasses import replace

from shardbook.model.hardware import Target
from shardbook.model.observations import CompilerRefusal, UndoneCheckpoints
from shardbook.model.record import Memory, Record

# Another compiler may need this much more for temporaries, or less for what is saved.
# docs/benchmarks.md has the measurement.
_MOST_MORE, _MOST_LESS = 1.5, 2.5


def refusal(record: Record, target: Target | None) -> CompilerRefusal | None:
    """The target's own compiler saying that it ran out of memory."""
    refusals = (seen for seen in record.observed(CompilerRefusal) if seen.is_out_of_memory)
    return next((seen for seen in refusals if target in (None, seen.target)), None)


def likely_range(record: Record, memory: Memory) -> tuple[int, int]:
    """For a compiler other than the one that gave the figures, which may fuse far more."""
    fixed = memory.total - memory.temporaries
    saved = sum(buffer.nbytes for buffer in memory.peak if buffer.category == "saved")
    saved = 0 if record.observed(UndoneCheckpoints) else saved
    largest = record.work.largest_temporary if record.work else 0
    # A temporary can borrow an output's place, if it is no larger.
    room = max((b.nbytes for b in memory.peak if b.category == "output"), default=0)
    unavoidable = largest if largest > room else 0
    least = min(max(saved / _MOST_LESS, unavoidable), memory.temporaries)
    return fixed + round(least), fixed + round(max(memory.temporaries * _MOST_MORE, unavoidable))


def on_target(record: Record, target: Target) -> Memory | None:
    if record.memory is None:
        return None
    memory, capacity = record.memory.narrowed or record.memory, target.capacity
    is_own = memory.compiled_for == target.hardware.name
    least, most = (memory.total, memory.total) if is_own else likely_range(record, memory)
    fits = True if most <= capacity else None
    if least > capacity or refusal(record, target):
        fits = False
    return replace(memory, capacity=capacity, fits=fits)
