"""Functions that take their arguments from wherever they are, to shardings of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from jax.sharding import Mesh, Sharding

from shardbook.engine.interop import versions
from shardbook.engine.interop.aliases import Array, Jitted, PyTree


def moved(sharding: Sharding | None, value: Array) -> Array:
    """``jit`` refuses a value that is committed elsewhere, and types any other as unsplit."""
    if isinstance(value, jax.core.Tracer) or getattr(value, "sharding", None) == sharding:
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=sharding)
    return jax.device_put(value, sharding)


def read_ref(ref: Array) -> Array:
    with versions.on_devices_of(ref):
        return ref[...]


def write_ref(ref: Array, array: Array) -> None:
    with versions.on_devices_of(ref):
        ref[...] = jax.device_put(array, ref.sharding)


@contextmanager
def placed(sharding: Sharding | None, value: Array, *, is_traced: bool) -> Iterator[Array]:
    """A ``Ref`` cannot move. If it is elsewhere, a copy stands in, and is written back."""
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Ref):
        yield moved(sharding, value)
    elif is_traced or value.sharding.is_equivalent_to(sharding, len(value.shape)):
        yield value
    else:
        copy = jax.new_ref(jax.device_put(read_ref(value), sharding))
        yield copy
        write_ref(value, jax.ref.freeze(copy))


class Placing:
    """A function that moves its own arguments. ``explain`` starts from where they arrive."""

    def __init__(
        self, function: Callable[..., Any], mesh: Mesh, shardings: Mapping[str, Sharding]
    ) -> None:
        """``shardings`` are by a leaf's name."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._mesh, self._shardings = function, mesh, shardings

    def _in_mesh(self) -> AbstractContextManager[object]:
        """JAX refuses to run on other devices than those of ``jax.set_mesh``."""
        return jax.set_mesh(self._mesh) if versions.ambient_mesh() else nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._in_mesh():
            return self._function(*args, **kwargs)


class PlacingJit(Placing):
    """The same around a ``jit``, with its methods."""

    _function: Jitted

    def __init__(
        self,
        jitted: Jitted,
        mesh: Mesh,
        shardings: Mapping[str, Sharding],
        arguments: Mapping[str, PyTree],
    ) -> None:
        """``arguments`` has the same shardings as pytrees, and None for a static argument."""
        super().__init__(jitted, mesh, shardings)
        self._arguments = dict([*enumerate(arguments.values()), *arguments.items()])

    def _placed(self, key: int | str, tree: PyTree) -> PyTree:
        shardings = self._arguments.get(key)
        return tree if shardings is None else jax.tree.map(moved, shardings, tree)

    def _through(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._in_mesh():
            return method(
                *(self._placed(*pair) for pair in enumerate(args)),
                **{key: self._placed(key, tree) for key, tree in kwargs.items()},
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._function, args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._function.trace, args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._function.lower, args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._function.eval_shape, args, kwargs)

    def clear_cache(self) -> None:
        self._function.clear_cache()


def opened(placing: Placing) -> tuple[Callable[..., Any], Mesh, Mapping[str, Sharding]]:
    """Not methods, since users hold these objects."""
    return placing._function, placing._mesh, placing._shardings
