"""How a program is to be compiled, run and judged."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from shardbook.model.hardware import Target


@dataclass(frozen=True)
class Options:
    plan: bool = False
    target: Target | None = None
    previews: bool = True
    activations: bool = True
    allow_divergent: bool = False
    ignore: frozenset[str] = frozenset()
    trials: bool = True
    progress: Callable[[str], AbstractContextManager[Any]] = lambda _: nullcontext()
    """Wraps slow work, which the text describes."""
    how_to_plan: str = "Pass ShapeDtypeStructs"
    how_to_insist: str = "pass allow_divergent=True"
    """A refusal quotes these two, in the words of the interface that was used."""

    @property
    def runs(self) -> bool:
        return not self.plan and self.target is None

    @property
    def tries_fixes(self) -> bool:
        """A target's compiler can take minutes, so its trials wait until they are asked for."""
        return self.trials and self.target is None
