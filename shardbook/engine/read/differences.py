"""Checks that need arrays' values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardbook.engine.interop import layouts, versions
from shardbook.engine.interop.aliases import Array
from shardbook.model.observations import Difference, DifferingCopies
from shardbook.model.record import Value
from shardbook.model.source import Source

_SAMPLE = 1024
_MOST_SAMPLED = 2048
"""Blocks, counting each copy."""


def _plain(array: Array) -> Array:
    return jax.random.key_data(array) if layouts.is_key(array.dtype) else array


def _equal(a: jax.Shard, b: jax.Shard) -> bool:
    if a.device.platform == "cpu":
        # These are views of memory that is on the host already.
        return np.asarray(a.data).tobytes() == np.asarray(b.data).tobytes()
    with versions.on_device(a.device):
        return bool(jnp.array_equal(a.data, jax.device_put(b.data, a.device), equal_nan=True))


def _equal_in_a_sample(*shards: jax.Shard) -> bool:
    # An odd step does not keep to one column of a matrix whose width is a power of two.
    a, b = (np.asarray(x.data).flat[:: x.data.size // _SAMPLE | 1].tobytes() for x in shards)
    return a == b


def _unequal_pair(
    array: Array, is_equal: Callable[[jax.Shard, jax.Shard], bool]
) -> tuple[int, int] | None:
    first: dict[str, jax.Shard] = {}
    for shard in _plain(array).addressable_shards:
        twin = first.setdefault(str(shard.index), shard)
        if twin is not shard and not is_equal(twin, shard):
            return twin.device.id, shard.device.id
    return None


def differing_copies(array: Array, value: Value, axes: frozenset[str]) -> Iterator[DifferingCopies]:
    if devices := _unequal_pair(array, _equal):
        yield DifferingCopies(
            value.name,
            Source(value.line),
            axes=tuple(sorted(axes)),
            devices=devices,
            nbytes=value.layout.bytes_per_device if value.layout else None,
        )


def _has_copies_on_the_host(array: Array) -> bool:
    if not isinstance(array, jax.Array) or array.is_deleted():
        return False
    sharding = array.sharding
    if isinstance(sharding, jax.NamedSharding) and sharding.spec.unreduced:
        return False
    held = math.prod(sharding.shard_shape(array.shape)) * sharding.num_devices
    return held > array.size and array.addressable_shards[0].device.platform == "cpu"


def unequal_in_samples(arrays: Sequence[Array]) -> Iterator[tuple[int, tuple[int, int]]]:
    """An array's number, and two devices whose copies differ. It costs little and moves nothing."""
    left = _MOST_SAMPLED
    for number, array in enumerate(arrays):
        if left > 0 and _has_copies_on_the_host(array):
            left -= array.sharding.num_devices
            if devices := _unequal_pair(array, _equal_in_a_sample):
                yield number, devices


def magnitude(array: Array) -> float:
    """The largest finite absolute value of a floating-point array."""
    if not jnp.issubdtype(array.dtype, jnp.inexact) or not array.size:
        return 0.0
    host = np.abs(np.asarray(array).astype(complex if array.dtype.kind == "c" else float))
    return float(np.max(host, where=np.isfinite(host), initial=0.0))


def difference(
    array: Array, reference: Array, name: str, source: Source, input_scale: float
) -> Iterator[Difference]:
    got, expected = np.asarray(_plain(array)), np.asarray(_plain(reference))
    close = got == expected
    if jnp.issubdtype(got.dtype, jnp.inexact):
        # Sums in another order differ in proportion to their terms, not to their result.
        eps = float(jnp.finfo(got.dtype).eps)
        tolerance = eps**0.5 / 4 * magnitude(expected) + min(16 * eps, 1e-5) * input_scale
        wide = [x.astype(complex if x.dtype.kind == "c" else float) for x in (got, expected)]
        close = np.isclose(wide[0], wide[1], rtol=0, atol=tolerance, equal_nan=True)
    if not np.all(close):
        index = tuple(map(int, np.argwhere(~np.atleast_1d(close))[0]))[: got.ndim]
        yield Difference(
            name,
            source,
            count=int(np.size(close) - np.sum(close)),
            size=int(np.size(close)),
            index=index,
            got=f"{got[index]}",
            expected=f"{expected[index]}",
        )
