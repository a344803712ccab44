"""Which leaf stands for which, as a weight's optimizer state or gradient does for the weight."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from shardbook.model.notation import path_of, variable_of
from shardbook.model.observations import Trained
from shardbook.model.record import Record, Value


@lru_cache(maxsize=2**14)
def _path(name: str) -> str:
    """The end of its name that a weight shares with its optimizer state."""
    keys = re.search(r"(\['[^']*'\](\[\d+\])*)+(\.value)?$", name)
    return keys[0] if keys else name.removeprefix(variable_of(name))


def stem_of(value: Value) -> str:
    """What its name has in common with its like in another layer."""
    return re.sub(r"\d+", "", value.name)


def mirrors(first: Value, second: Value) -> bool:
    if first.name.endswith(_path(second.name)) or second.name.endswith(_path(first.name)):
        return True
    if not first.name.endswith(".value"):
        return False
    # The optimizer of flax nnx has a module's attributes as keys.
    short, long = sorted((path_of(value.name)[1:] for value in (first, second)), key=len)
    return long[-len(short) :] == short


def _endings(value: Value) -> list[object]:
    """The longest first."""
    keys = tuple(path_of(value.name))
    return [(keys[start:], value.shape) for start in range(len(keys))]


def counterparts(values: Iterable[Value], among: Iterable[Value]) -> dict[str, Value]:
    """For each, the one of its shape that it mirrors with the longest ending."""
    known: dict[object, Value] = {}
    for other in among:
        for ending in _endings(other):
            known.setdefault(ending, other)
    each = ((value, filter(None, map(known.get, _endings(value)))) for value in values)
    found = ((x.name, next((y for y in alike if mirrors(x, y)), None)) for x, alike in each)
    return {name: other for name, other in found if other}


def trained_leaves(record: Record) -> set[str]:
    return {name for seen in record.observed(Trained) for name in seen.leaves}


def weights_by_state(record: Record) -> dict[str, Value]:
    """For each leaf of an optimizer's state, its weight."""
    inputs, trained = record.with_role("input"), trained_leaves(record)
    kept = {value.state_of for value in record.with_role("output")} - trained
    weights = [x for x in inputs if x.name in trained]
    state = [x for x in inputs if x.name in kept]
    # A weight in no pytree has only its shape to go by.
    bare = {x.shape: x for x in weights[::-1] if x.name == x.variable}
    return {x.name: bare[x.shape] for x in state if x.shape in bare} | counterparts(state, weights)
