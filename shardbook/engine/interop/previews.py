"""Bounded looks at values. Only a corner of a block ever comes to the host."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable

import jax
import numpy as np

from shardbook.engine.interop import versions
from shardbook.engine.interop.aliases import Array
from shardbook.engine.interop.layouts import is_key, itemsize
from shardbook.model.layout import Block, Layout

_WHOLE_BLOCK = 64
_CORNER = (4, 8)
_MOST_KEPT = 4096
_MOST_FETCHED = 2**14

Reader = Callable[[int], "np.ndarray | str"]
"""A device's corner, or the reason that there is none."""
Readers = dict[tuple[str, str], Reader]
"""By role and name."""
_ELSEWHERE = "Its block is in another process."


def corner_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) <= _WHOLE_BLOCK:
        return shape
    limits = (*[1] * len(shape), *_CORNER)[-len(shape) :]
    return tuple(map(min, shape, limits))


def corner(
    value: Array, starts: tuple[int, ...] = (), shape: tuple[int, ...] | None = None
) -> Array:
    """A small window of a JAX array or tracer, with keys as their integers."""
    shape = corner_shape(value.shape) if shape is None else shape
    starts = starts or (0,) * len(shape)
    if shape != value.shape:
        value = jax.lax.slice(value, starts, [a + b for a, b in zip(starts, shape)])
    return jax.random.key_data(value) if is_key(value.dtype) else value


class Preview:
    """An array's corners as ``layout`` splits it. It does not keep the array alive."""

    def __init__(self, array: Array, layout: Layout, copies_differ: bool) -> None:
        self._layout, self._kept = layout, dict[int, np.ndarray | str]()
        self._array: Callable[[], Array] = lambda: None
        self._by_device: dict[int, np.ndarray] = {}
        if isinstance(array, jax.Array) and (layout.unreduced or copies_differ):
            # Each device has values of its own, and JAX allows no weak reference to partial sums.
            shape = corner_shape(layout.shard_shape)
            self._by_device = {
                x.device.id: _window(x, (0,) * len(shape), shape) for x in array.addressable_shards
            }
        elif isinstance(array, jax.Array):
            self._array = weakref.ref(array)
        else:
            # NumPy arrays can change later.
            host = np.asarray(array)
            windows = (
                tuple(slice(a, a + n) for a, n in zip(*self._bounds(x))) for x in layout.blocks
            )
            self._kept = {n: np.array(host[window]) for n, window in enumerate(windows)}

    def _bounds(self, block: Block) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its corner's start and shape."""
        return tuple(a for a, _ in block.ranges), corner_shape(
            tuple(b - a for a, b in block.ranges)
        )

    def keep(self, most: int) -> int:
        """Copies this many corners now, and says how many it took."""
        array = self._array()
        if array is None or array.is_deleted():
            return 0
        blocks = self._layout.blocks[:most]
        own = {shard.device.id: shard for shard in array.addressable_shards}
        self._kept |= {n: self._read(own, block) for n, block in enumerate(blocks)}
        return len(blocks)

    def __call__(self, device: int) -> np.ndarray | str:
        if self._by_device:
            return self._by_device.get(device, _ELSEWHERE)
        number, array = self._layout.block_number[device], self._array()
        if number in self._kept:
            return self._kept[number]
        if array is None or array.is_deleted():
            return f"The array is gone, and a picture keeps only its first {_MOST_KEPT:,} blocks."
        return self._read(
            {x.device.id: x for x in array.addressable_shards}, self._layout.blocks[number]
        )

    def _read(self, shards: dict[int, jax.Shard], block: Block) -> np.ndarray | str:
        """The array may have come in another sharding, so a corner can span several shards."""
        starts, shape = self._bounds(block)
        likely = (shards[device] for device in block.devices[:1] if device in shards)
        found, filled = None, np.zeros(shape, bool)
        for shard in itertools.chain(likely, shards.values()):
            origin = [index.start or 0 for index in shard.index[: len(shape)]]
            low = np.maximum(starts, origin).astype(int)
            high = np.minimum(np.add(starts, shape), np.add(origin, shard.data.shape)).astype(int)
            window = tuple(map(slice, (low - starts).astype(int), (high - starts).astype(int)))
            if not filled.size:
                return np.zeros(shape)
            if (high > low).all() and not filled[window].all():
                part = _window(
                    shard, tuple((low - origin).astype(int).tolist()), tuple((high - low).tolist())
                )
                found = (
                    np.zeros(shape + part.shape[len(shape) :], part.dtype)
                    if found is None
                    else found
                )
                found[window], filled[window] = part, True
            if found is not None and filled.all():
                return found
        return _ELSEWHERE


def reader(array: Array, layout: Layout, copies_differ: bool = False) -> Reader:
    if isinstance(array, jax.ShapeDtypeStruct) or not layout.mesh:
        return lambda _: "Only its shape is known."
    return Preview(array, layout, copies_differ)


def keep(readers: Readers) -> Readers:
    """Copies corners while their arrays exist, so that a picture keeps its own values."""
    left = _MOST_KEPT
    for each in readers.values():
        left -= each.keep(left) if left and isinstance(each, Preview) else 0
    return readers


def _window(shard: jax.Shard, starts: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    data = shard.data
    # Slicing on the device would compile. NumPy sees a CPU's buffer without a copy.
    is_cheap = shard.device.platform == "cpu" and itemsize(data.dtype) >= 1
    if not is_key(data.dtype) and (is_cheap or data.size <= _MOST_FETCHED):
        return np.array(np.asarray(data)[tuple(slice(a, a + n) for a, n in zip(starts, shape))])
    with versions.on_device(shard.device):
        return np.asarray(corner(data, starts, shape))
