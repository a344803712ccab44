"""What a picture says, apart from the medium. It becomes text here, or HTML or one scene."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.views.render.scene import Scene, columns

T = TypeVar("T")
_WIDEST_TABLE = 110


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: str = "plain"
    """``plain``, ``heading``, ``muted``, ``busy``, ``code``, or a finding's severity."""
    lead: str = ""
    """Bold words before the text."""

    @property
    def full_text(self) -> str:
        return f"{self.lead} {self.text}" if self.lead else self.text


@dataclass(frozen=True)
class Drawing:
    draw: Callable[[], Scene]
    describe: Callable[[], str]

    @cached_property
    def scene(self) -> Scene:
        return self.draw()


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    opens: Sequence[Drawing | None] = ()
    """What each row unfolds into, where it can be clicked."""
    captions: Sequence[str] = ()
    """For each row, its first two cells in full. A wide table shows these above their rows."""
    bars: tuple[int, Sequence[float]] = (0, ())
    """A column, and for each row the share of it to shade."""

    @cached_property
    def stacked(self) -> Table | None:
        """Without the columns that the captions replace, if it is too wide with them."""
        if not self.captions or max(map(len, self.lines())) <= _WIDEST_TABLE:
            return None
        column, shares = self.bars
        return Table(self.header[2:], [row[2:] for row in self.rows], bars=(column - 2, shares))

    def lines(self) -> list[str]:
        rows = [self.header, *self.rows] if self.header else self.rows
        widths = [max(map(columns, column)) for column in zip(*rows)]
        return [
            "  ".join(cell + " " * (w - columns(cell)) for cell, w in zip(row, widths)).rstrip()
            for row in rows
        ]


@dataclass(frozen=True)
class Row:
    """Parts side by side, wrapping."""

    parts: Sequence[Drawing | Table]


@dataclass(frozen=True)
class Fold:
    """Detail that opens on a click. Text and stills leave it out."""

    title: str
    parts: Sequence[Paragraph]


@dataclass(frozen=True)
class Notice:
    """Paragraphs in one box, with the colour of a severity."""

    tone: str
    parts: Sequence[Paragraph]
    folds: Sequence[Fold] = ()

    @property
    def flat(self) -> Paragraph:
        each = (
            textwrap.indent(p.full_text, "    " if p.tone == "code" else "") for p in self.parts
        )
        return Paragraph("\n".join(each), self.tone)


Part = Paragraph | Drawing | Table | Row | Notice
Document = Sequence[Part]


def contained(what: str, make: Callable[[], T], instead: Callable[[Paragraph], T]) -> T:
    """What ``make`` gives or, if it fails, a paragraph that says so."""
    missing: list[Observation] = []
    with attempting(what, missing):
        return make()
    return instead(Paragraph(str(missing[0]), "warning"))


def rendered(document: Document, render: Callable[[Part], T]) -> list[T]:
    return [contained("a picture", partial(render, part), render) for part in document]


def to_text(document: Document) -> str:
    def pieces(part: Part) -> Iterator[str]:
        if isinstance(part, Paragraph):
            yield f"\n{part.full_text}" if part.tone == "heading" else part.full_text
        elif isinstance(part, Notice):
            yield part.flat.text
        elif isinstance(part, Table):
            yield from part.lines()
        elif isinstance(part, Row):
            for inner in part.parts:
                yield from pieces(inner)
        elif text := part.describe():
            yield text

    each = rendered(document, lambda part: list(pieces(part)))
    return "\n".join(piece for part in each for piece in part).strip("\n")
