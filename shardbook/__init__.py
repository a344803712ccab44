"""Shows what a sharded JAX program really does. In a notebook, start with ``%load_ext shardbook``.

Only the names listed here are public; the subpackages are not.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardbook.model.errors import ShardbookError

if TYPE_CHECKING:
    from shardbook import testing
    from shardbook.api.drawing import draw
    from shardbook.api.explaining import compare, explain
    from shardbook.api.exploring import explore
    from shardbook.api.loading import load
    from shardbook.api.meshes import mesh, setup
    from shardbook.api.picture import Picture
    from shardbook.api.report import Report
    from shardbook.api.searching import search
    from shardbook.api.session import last
    from shardbook.api.showing import show
    from shardbook.engine.ops.alike import shard_alike
    from shardbook.engine.ops.offsets import ragged_offsets
    from shardbook.model.chips import add_hardware
    from shardbook.model.hardware import Hardware

__version__ = "0.1.0"
__all__ = [
    "Hardware",
    "Picture",
    "Report",
    "ShardbookError",
    "add_hardware",
    "compare",
    "draw",
    "explain",
    "explore",
    "last",
    "load",
    "mesh",
    "ragged_offsets",
    "search",
    "setup",
    "shard_alike",
    "show",
    "testing",
]

# Imported on first use, so that importing shardbook is quick and changes nothing in JAX.
_HOMES = {
    "api.drawing": ("draw",),
    "api.explaining": ("compare", "explain"),
    "api.exploring": ("explore",),
    "api.loading": ("load",),
    "api.meshes": ("mesh", "setup"),
    "api.picture": ("Picture",),
    "api.report": ("Report",),
    "api.searching": ("search",),
    "api.session": ("last",),
    "api.showing": ("show",),
    "engine.ops.alike": ("shard_alike",),
    "engine.ops.offsets": ("ragged_offsets",),
    "model.chips": ("add_hardware",),
    "model.hardware": ("Hardware",),
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("shardbook.testing")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"shardbook.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'shardbook' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from shardbook.magics.extension import load

    load(shell)
