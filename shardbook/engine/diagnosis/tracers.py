"""The tracers in a user's variables, which outlive the trace that failed."""

from __future__ import annotations

from collections.abc import Callable, Set
from types import CellType, FunctionType
from typing import Any

import jax

from shardbook.engine.interop.aliases import Array
from shardbook.engine.reflect import code_files
from shardbook.engine.reflect.contents import closure_of

_DEEPEST = 4


def replaced(
    change: Callable[[Array], Array], value: Any, attributes: Set[str], depth: int = 0
) -> Any:
    """In pytrees, in what functions close over, and in these attributes of any other object."""

    def inside(part: Any) -> Any:
        return replaced(change, part, attributes, depth + 1)

    def leaf(part: Any) -> Any:
        if isinstance(part, jax.core.Tracer):
            return change(part)
        if depth == _DEEPEST:
            return part
        if isinstance(part, FunctionType):
            if not (part.__closure__ and code_files.is_users(part.__code__.co_filename)):
                return part
            cells = tuple(CellType(inside(x)) for x in closure_of(part).values())
            twin = FunctionType(part.__code__, part.__globals__, None, part.__defaults__, cells)
            twin.__kwdefaults__ = part.__kwdefaults__
            return twin
        own = getattr(part, "__dict__", {})
        read = {name: own[name] for name in sorted(attributes) if name in own}
        if not (read and found_in(read, attributes, depth + 1)):
            return part
        twin = part.__new__(type(part))
        vars(twin).update(own | inside(read))
        return twin

    return jax.tree.map(leaf, value)


def found_in(value: Any, attributes: Set[str], depth: int = 0) -> list[Array]:
    """Each once."""
    found: dict[int, Array] = {}
    replaced(lambda x: found.setdefault(id(x), x), value, attributes, depth)
    return list(found.values())
