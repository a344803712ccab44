"""The valid specs and mesh shapes that a control may offer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from shardbook.model.layout import Spec


def entries_for(
    dim: int, spec: Spec, lengths: Sequence[int], sizes: Mapping[str, int]
) -> list[tuple[str, ...]]:
    """What dimension ``dim`` may be split over, given the other dimensions and all its lengths."""
    taken = {axis for other, axes in enumerate(spec) if other != dim for axis in axes}
    free = [axis for axis in sizes if axis not in taken]
    orders = (
        p for count in range(min(len(free), 3) + 1) for p in itertools.permutations(free, count)
    )
    found = [axes for axes in orders if fits(axes, lengths, sizes)]
    return (
        found if spec[dim] in found or not fits(spec[dim], lengths, sizes) else [*found, spec[dim]]
    )


def fits(axes: Sequence[str], lengths: Sequence[int], sizes: Mapping[str, int]) -> bool:
    return all(length % prod(sizes[axis] for axis in axes) == 0 for length in lengths)


def factorisations(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes == 1:
        yield (devices,)
        return
    for size in range(devices, 0, -1):
        if devices % size == 0:
            yield from ((size, *rest) for rest in factorisations(devices // size, axes - 1))
