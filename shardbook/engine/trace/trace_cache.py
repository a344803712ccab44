"""Keeps JAX's trace caches from serving what a function did under its old globals.

JAX caches the trace of a function given to ``jit``, ``scan`` or ``remat`` by the function's
identity. A user context is part of every such key, so a new one forces a new trace, and leaves the
user's compiled functions alone. Every trace gets a new one, unless all that it can read is
compared by value.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax

from shardbook.engine.interop import internals
from shardbook.engine.interop.aliases import Array
from shardbook.engine.reflect.reachable import Reachable

# Each context leaves about 0.3 MB in JAX's caches, and its constants. Nothing else evicts them.
_MOST_BYTES_LEFT_BEHIND = 48 * 2**20
_BYTES_PER_CONTEXT = _MOST_BYTES_LEFT_BEHIND // 128


class _Contexts:
    def __init__(self) -> None:
        self._context = jax.make_user_context(None)
        self._numbers = itertools.count(1)
        self._known: dict[Hashable, int] = {}
        self._bytes, self._was_new = 0, False
        self.shares = True

    def enter(self, fingerprint: Hashable | None) -> AbstractContextManager[Any]:
        fingerprint = fingerprint if self.shares else None
        self._was_new = fingerprint not in self._known
        if not self._was_new:
            return self._context(self._known[fingerprint])
        number = next(self._numbers)
        self._bytes += _BYTES_PER_CONTEXT
        if fingerprint is not None:
            self._known[fingerprint] = number
        return self._context(number)

    def count(self, nbytes: int) -> None:
        self._bytes += nbytes if self._was_new else 0
        if self._bytes > _MOST_BYTES_LEFT_BEHIND:
            self._known, self._bytes = {}, 0
            jax.clear_caches()


_contexts = _Contexts()


def traced_under(fingerprint: Hashable | None) -> AbstractContextManager[Any]:
    """Traces made under one fingerprint are shared. With None, nothing is."""
    return _contexts.enter(fingerprint)


@contextmanager
def apart() -> Iterator[None]:
    """For traces that differ from what the code says: they neither use others, nor serve them."""
    _contexts.shares = False
    try:
        yield
    finally:
        _contexts.shares = True


def tidy_after(constants: Iterable[Array]) -> None:
    """Call it after each trace, with the constants that JAX's caches may now hold."""
    _contexts.count(sum(getattr(constant, "nbytes", 0) for constant in constants))


def see_changes_in_place(reached: Reachable) -> None:
    for array in reached.arrays():
        if array.itemsize >= 8 and array.dtype.kind in "fiuc":
            internals.refresh_narrowed_copy(array)
