"""A choice for each leaf of a pytree, as a few rules on how their paths end."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
Steps = tuple[str, ...]
"""A path below its variable. Each step has its own punctuation, as ``.kernel`` or ``[0]``."""


def _below(ending: str, leaves: Mapping[Steps, T], inherited: list[T]) -> Iterator[tuple[str, T]]:
    counts = Counter(leaves.values())
    # No longer ending could single out a path that is this ending.
    usual = leaves.get((), max(counts, key=lambda choice: (counts[choice], [choice] == inherited)))
    longer: dict[str, dict[Steps, T]] = defaultdict(dict)
    for steps, choice in leaves.items() if len(counts) > 1 else ():
        if steps:
            longer[steps[-1]][steps[:-1]] = choice
    for step, each in longer.items():
        yield from _below(step + ending, each, [usual])
    if [usual] != inherited:
        yield ending, usual


def rules_for(choices: Mapping[Steps, T]) -> dict[str, T]:
    """The first ending that a path has gives its choice."""
    return dict(_below("", choices, []))
