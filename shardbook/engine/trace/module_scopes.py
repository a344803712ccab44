"""Gives the modules of equinox and flax nnx the named scopes that linen gives its own.

Their transformations rebuild a module from its leaves, so no instance can be marked beforehand.
For the length of a trace, each class's ``__call__`` looks itself up in the module that called it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import jax

from shardbook.engine.reflect import code_files

_LIBRARIES = {"equinox": "equinox.nn.", "flax.nnx": "flax.nnx.nn."}
"""And where their layers are. Their other modules are transformations."""
_SEQUENTIAL = "flax.nnx.helpers"
_DEEPEST = 8


def _subclasses(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _subclasses(child)


def _is_layer(cls: type) -> bool:
    home = cls.__module__
    is_wrapper = any(
        home.startswith(f"{x}.") and not home.startswith(y) for x, y in _LIBRARIES.items()
    )
    return isinstance(vars(cls).get("__call__"), FunctionType) and (
        home == _SEQUENTIAL or not is_wrapper
    )


class _Calls:
    def __init__(self, bases: tuple[type, ...]) -> None:
        self.thread: int | None = threading.get_ident()
        self._bases = bases
        self._active: list[Any] = []
        self._parts: dict[int, tuple[Any, dict[int, str]]] = {}
        """By identity: a module, kept so that its identity stays its own, and its parts' paths."""

    def _inside(self, holder: Any, path: tuple[str, ...]) -> Iterator[tuple[int, str]]:
        if isinstance(holder, self._bases):
            yield id(holder), "/".join(path)
            items: Any = vars(holder).items()
        elif isinstance(holder, dict | list | tuple):
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        else:
            return
        for key, part in list(items) if len(path) < _DEEPEST else ():
            yield from self._inside(part, (*path, str(key)))

    def _path(self, holder: Any, module: Any) -> str:
        if id(holder) not in self._parts:
            self._parts[id(holder)] = holder, dict(reversed(list(self._inside(holder, ()))))
        return self._parts[id(holder)][1].get(id(module), "")

    def _name(self, module: Any, caller: FrameType | None) -> str:
        if self._active and (path := self._path(self._active[-1], module)):
            return path
        while caller and code_files.is_framework(caller.f_code.co_filename):
            caller = caller.f_back
        # A function, or a method other than __call__, may call the parts of a model.
        for holder in list(caller.f_locals.values()) if caller and not self._active else ():
            if isinstance(holder, self._bases) and (path := self._path(holder, module)):
                return f"{type(holder).__name__}/{path}"
        return type(module).__name__

    def scoped(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def in_its_scope(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            is_super = bool(self._active) and self._active[-1] is module
            if is_super or threading.get_ident() != self.thread:
                return call(module, *args, **kwargs)
            name = self._name(module, sys._getframe(1))
            self._active.append(module)
            try:
                with jax.named_scope(name):
                    return call(module, *args, **kwargs)
            finally:
                self._active.pop()

        return in_its_scope

    def close(self) -> None:
        self.thread = None
        self._parts.clear()


@contextmanager
def naming_modules() -> Iterator[None]:
    loaded = (getattr(sys.modules.get(name), "Module", None) for name in _LIBRARIES)
    bases = tuple(filter(None, loaded))
    calls = _Calls(bases)
    layers = (cls for base in bases for cls in _subclasses(base) if _is_layer(cls))
    originals = {cls: vars(cls)["__call__"] for cls in layers}
    try:
        for cls, call in originals.items():
            type.__setattr__(cls, "__call__", calls.scoped(call))
        yield
    finally:
        calls.close()
        for cls, call in originals.items():
            type.__setattr__(cls, "__call__", call)
