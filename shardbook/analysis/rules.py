"""A choice for each leaf of a pytree, as a few rules on how their paths end."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
_Reversed = Sequence[tuple[list[str], T]]


def _below(ending: str, leaves: _Reversed[T], inherited: list[T]) -> Iterator[tuple[str, T]]:
    counts = Counter(choice for _, choice in leaves)
    usual = max(counts, key=lambda choice: (counts[choice], [choice] == inherited))
    longer = defaultdict(list)
    for keys, choice in leaves if len(counts) > 1 else ():
        # Only the whole of a path starts without a dot.
        longer[("." if keys[1:] else "") + keys[0] if keys else ""].append((keys[1:], choice))
    for key, each in longer.items():
        yield from _below(key + ending, each, [usual]) if key else ()
    if [usual] != inherited:
        yield ending, usual


def rules_for(choices: Mapping[str, T]) -> dict[str, T]:
    """From dotted paths to endings. The first ending that a path has gives its choice."""
    return dict(
        _below("", [(path.split(".")[::-1], choice) for path, choice in choices.items()], [])
    )
