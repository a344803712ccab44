"""A place in the user's code."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    line: int | None = None
    """In a cell, the cell's own line, with the magic as line 1."""
    text: str = ""
    file: str = ""
    """Empty for the cell itself."""
    via: str = ""
    """The line of a helper function, when the cell's line only calls it."""
    function: str = field(default="", compare=False)
    """Empty at the top of a cell."""
    is_mapped: bool = field(default=False, compare=False)
    """It runs under a ``vmap``."""

    @property
    def where(self) -> str:
        """For a sentence. A whole model may lie behind one line of a cell."""
        inner = self.via.partition(": ")[0]
        return f"{inner} (from {self.label})" if inner else self.label

    @property
    def label(self) -> str:
        if self.line is None:
            return "no line"
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else str(self.line or "?")


Stack = tuple[Source, ...]
"""The user's frames, outermost first."""

Span = tuple[int, int, int, int]
"""The first line and its byte offset, then the last line and its byte offset."""


@dataclass(frozen=True)
class Expression:
    """One operation or call, exactly."""

    filename: str
    span: Span
    source: Source = field(default=Source(), compare=False)
