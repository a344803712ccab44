"""Program → execution → record → findings."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import jax

from shardbook.analysis import findings
from shardbook.engine.execute.execution import Execution, execute
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import previews
from shardbook.engine.read import description
from shardbook.engine.trace.program import Program
from shardbook.model.hardware import Target
from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.model.record import Record

_lock = threading.RLock()
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Our work makes many small objects, and each full collection walks the heap."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        if young and gc.isenabled():
            gc.collect(1)  # What was put off would otherwise slow the user's next line.


@contextmanager
def engaged() -> Iterator[None]:
    """Surrounds all tracing, compiling and running, so that threads take turns.

    A cell lends tracers to the notebook's variables, compiling redirects file descriptor 2, and
    two programs that run at once can each hold devices that the other's collectives wait for.
    """
    # With jit disabled there would be no compiled program to tell of.
    with _lock, jax.disable_jit(False), collecting_rarely():
        yield


class Account(NamedTuple):
    record: Record
    readers: previews.Readers


def account(execution: Execution) -> Account:
    record, options = description.describe(execution), execution.options
    readers: previews.Readers = {}
    failures: list[Observation] = []
    with attempting("the previews", failures):
        readers = description.preview_readers(execution, record) if options.previews else {}
    record = replace(record, observations=(*record.observations, *failures), ignored=options.ignore)
    return Account(findings.judged(record), readers)


def run(program: Program, options: Options) -> Account:
    return account(execute(program, options))


def on_other_hardware(record: Record, target: Target) -> Record:
    """Nothing is compiled. Only the times and whether it fits can change."""
    return findings.judged(description.priced(record, target), ["does-not-fit"])
