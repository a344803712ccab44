"""A magic cell, as its line and body describe it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from shardbook.engine.cell.body import Body


class _Unspecified:
    """No spec was written. None would not do: it is a spec, meaning replicated."""


UNSPECIFIED: Any = _Unspecified()


@dataclass(frozen=True)
class Cell:
    kind: str
    """``shard_jit`` or ``shard_map``."""
    body: Body
    inputs: dict[str, Any]
    """Each listed name with its written spec."""
    outputs: dict[str, Any] | None
    """None without ``->``."""
    manual: tuple[str, ...] | None = None
    check_vma: bool = True
    typed: dict[tuple[str, str], str] = field(default_factory=dict)
    """The text of each ``input``, ``output`` and ``option`` on the magic line, by its name."""

    def manual_axes(self, mesh: Mesh) -> frozenset[str]:
        return frozenset((self.manual or mesh.axis_names) if self.kind == "shard_map" else ())
