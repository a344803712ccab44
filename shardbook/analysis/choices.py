"""The valid specs and mesh shapes that a control may offer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from shardbook.model.layout import Spec

Axes = tuple[str, ...]
_MOST_AXES_A_DIMENSION = 3


@dataclass(frozen=True)
class SpecRules:
    """What makes a spec valid for one array."""

    shape: Sequence[int]
    sizes: Mapping[str, int]
    required: Axes = ()
    """The axes along which a ``shard_map`` output differs. Its spec must name them."""

    def _divides(self, axes: Axes, length: int) -> bool:
        known = set(axes) <= set(self.sizes)
        return known and length % prod(self.sizes[axis] for axis in axes) == 0

    def fits(self, spec: Spec) -> bool:
        return all(map(self._divides, spec, self.shape))

    def kept(self, spec: Spec) -> Spec:
        """``spec`` at this rank, without the entries that do not fit."""
        padded = (*spec, *[()] * len(self.shape))
        return tuple(axes if self._divides(axes, n) else () for axes, n in zip(padded, self.shape))

    def with_entry(self, spec: Spec, dim: int, axes: Axes) -> Spec:
        """An axis leaves the dimension that had it, which gets any required ones in exchange."""
        changed = [tuple(axis for axis in old if axis not in axes) for old in spec]
        donors = [n for n, old in enumerate(spec) if n != dim and changed[n] != old]
        if donors:
            changed[donors[0]] += tuple(axis for axis in changed[dim] if axis in self.required)
        changed[dim] = axes
        return tuple(changed)

    def entries(self, spec: Spec, dim: int) -> list[Axes]:
        """What ``dim`` may be split over. Its present entry is always among them."""

        def is_valid(axes: Axes) -> bool:
            changed = self.with_entry(spec, dim, axes)
            return self.fits(changed) and set(self.required) <= set().union(*changed)

        counts = range(_MOST_AXES_A_DIMENSION + 1)
        orders = (order for n in counts for order in itertools.permutations(self.sizes, n))
        found = [axes for axes in orders if axes == spec[dim] or is_valid(axes)]
        return found if spec[dim] in found else [*found, spec[dim]]


def factorisations(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes == 1:
        yield (devices,)
        return
    for size in range(devices, 0, -1):
        if devices % size == 0:
            yield from ((size, *rest) for rest in factorisations(devices // size, axes - 1))
