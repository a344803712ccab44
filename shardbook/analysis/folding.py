"""Repeated layers as one: things that differ only in the numbers in their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardbook.model.layout import Layout
from shardbook.model.notation import path_of
from shardbook.model.record import Value
from shardbook.model.units import some_of

T = TypeVar("T")
MOST_NAMED = 6
_NUMBER = re.compile(r"(\d+)")


@dataclass(frozen=True)
class Folded(Generic[T]):
    name: str
    """With a star for each number that varies, as in ``Block_*/Dense_0``."""
    items: list[T]

    @property
    def first(self) -> T:
        return self.items[0]


def folded(
    items: Iterable[T], name: Callable[[T], str], likeness: Callable[[T], Hashable]
) -> list[Folded[T]]:
    groups: dict[Hashable, list[tuple[list[str], T]]] = defaultdict(list)
    for item in items:
        parts = _NUMBER.split(name(item))
        groups[*parts[::2], likeness(item)].append((parts, item))
    found = []
    for group in groups.values():
        parts = group[0][0]
        if len(group) > 1:
            columns = zip(*(parts for parts, _ in group))
            parts = [each[0] if len(set(each)) == 1 else "*" for each in columns]
        found.append(Folded("".join(parts), [item for _, item in group]))
    return found


def layout_key(layout: Layout | None) -> Hashable:
    """Leaves out the mesh's devices, which are slow to hash."""
    if not layout:
        return None
    return layout.spec, layout.unnamed, layout.unreduced, layout.whereabouts


def like_leaves(values: Iterable[Value]) -> list[Folded[Value]]:
    return folded(
        values,
        lambda v: v.name,
        lambda v: (v.role, v.dtype, v.shape, layout_key(v.layout), v.copies_differ),
    )


def bytes_per_device(values: Iterable[Value]) -> int:
    return sum(value.layout.bytes_per_device for value in values if value.layout)


def chosen_together(values: Sequence[Value]) -> list[Folded[Value]]:
    """Like leaves, with their optimizer state and the outputs that must come back as they are."""
    following = [v for v in values if v.role == "output" and v.state_of and v.requested is not None]
    inputs = {value.name for value in values if value.role == "input"}
    following = [value for value in following if value.state_of in inputs]
    taken = set(map(id, following))
    leaders: dict[Hashable, Folded[Value]] = {}
    groups = like_leaves(value for value in values if id(value) not in taken)
    for group in sorted(groups, key=lambda group: len(path_of(group.name))):
        value, (variable, *path) = group.first, path_of(group.name) or [""]
        kind = value.role, value.shape, layout_key(value.layout)
        endings = ((kind, *path[start:]) for start in range(len(path)))
        leader = next(filter(None, map(leaders.get, endings)), None)
        if leader and leader.first.variable != variable:
            leader.items.extend(group.items)
            group.items.clear()
        elif path:
            leaders.setdefault((kind, *path), group)
    group_of = {v.name: group for group in groups for v in group.items if v.role == "input"}
    for value in following:
        group_of[value.state_of or ""].items.append(value)
    return [group for group in groups if group.items]


def leaves_in_words(names: Sequence[str]) -> str:
    """A star stands for the numbers of repeated layers."""
    patterns = (group.name for group in folded(names, str, lambda _: None))
    return some_of(patterns if len(names) > MOST_NAMED else names, MOST_NAMED)
