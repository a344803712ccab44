"""Sites for a program that was lowered elsewhere. They know only what its instructions say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardbook.engine.interop import internals, kernels
from shardbook.engine.interop.aliases import Jaxpr
from shardbook.engine.reflect import code_files
from shardbook.engine.trace.sites import Attribution, Site, Sites, scope_of
from shardbook.hlo.metadata import Frame, name_stack, stack_of
from shardbook.hlo.parse import Instruction
from shardbook.model.source import Stack

_NEED_THEIR_EQUATION = ("scan", kernels.KERNEL, "ragged_all_to_all", internals.RAGGED_DOT)


@dataclass(eq=False)
class _TextSite(Site):
    """Its equation is a blank."""

    op_name: str
    written_stack: Stack

    def __post_init__(self) -> None:
        self.stack = self.written_stack
        self.scope = scope_of(name_stack(self.op_name)[0], self.stack)
        self.backward = "transpose(" in self.op_name
        self.recomputed = "rematted_computation" in self.op_name

    @property
    def primitive(self) -> str:
        name = name_stack(self.op_name)[1]
        return "" if name in _NEED_THEIR_EQUATION else name

    @property
    def in_loop(self) -> bool:
        return "/while/" in self.op_name


class TextSites(Sites):
    def __init__(self, jaxpr: Jaxpr, function: str, arguments: Sequence[str]) -> None:
        """``jaxpr`` has only the program's inputs and outputs."""
        super().__init__(jaxpr, Attribution())
        self._function = function
        self._arguments = {name: number for number, name in enumerate(arguments)}
        self._known: dict[tuple[str, tuple[Frame, ...]], Site] = {}
        (negation,) = jax.make_jaxpr(jax.lax.neg)(1.0).eqns
        self._blank = negation.replace(invars=[], outvars=[])

    def _stack(self, frames: Sequence[Frame]) -> Stack:
        """Without the callers of ``lower``."""
        names = [frame.function.rpartition(".")[2] for frame in frames]
        starts = [n + 1 for n, name in enumerate(names) if name == "<module>"]
        start = names.index(self._function) if self._function in names else max(starts, default=0)
        own = (frame for frame in frames[start:] if not code_files.is_framework(frame.filename))
        # XLA repeats a frame for each transformation around it.
        return tuple(code_files.source_in(*frame) for frame in dict.fromkeys(own))

    def behind(self, instruction: Instruction) -> Site | None:
        op_name = instruction.op_name.split(";")[0]
        if "/" not in op_name or self.argument_named(op_name) is not None:
            return None
        key = op_name, stack_of(instruction)
        if key not in self._known:
            facts: Any = self.attribution, self._blank, {}, op_name, self._stack(key[1])
            self._known[key] = _TextSite(len(self._known), None, *facts)
        return self._known[key]

    def argument_named(self, op_name: str) -> int | None:
        return self._arguments.get(op_name)
