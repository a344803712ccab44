"""What a picture says, apart from the medium. It becomes text here, or HTML or one scene."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.views.render.scene import Scene, columns, shortened

T = TypeVar("T")
_WIDEST_TABLE = 110


class Brief(str):
    """A cell cut short for plain text and stills. HTML wraps the whole of it."""

    whole: str

    @classmethod
    def of(cls, whole: str, most: int, cut: Callable[[str, int], str] = shortened) -> Brief:
        brief = cls(cut(whole, most))
        brief.whole = whole
        return brief

    def between(self, before: str, after: str) -> Brief:
        brief = Brief(before + self + after)
        brief.whole = before + self.whole + after
        return brief


def uncut(cell: str) -> str:
    return cell.whole if isinstance(cell, Brief) else cell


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
class Lazily(Sequence[Any]):
    """A long table's rows, written only when they are looked at."""

    write: Callable[[Any], Any]
    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, at: Any) -> Any:
        return (
            list(map(self.write, self.items[at]))
            if isinstance(at, slice)
            else self.write(self.items[at])
        )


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
    code: Collection[int] | None = None
    """The columns that hold code, if not all do."""
    tones: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """By row and column: ``best`` or ``error``."""
    anchors: Sequence[str] = ()
    """For each row that opens, the ``pick`` of the hotspot that leads to it."""
    shown: int | None = None
    rest: str = ""
    """What stands for the rows past those ``shown``, until they are opened."""
    is_sparse: bool = False
    """Whether columns with nothing in them are left out."""

    def _only(self, rows: slice) -> Table:
        part = replace(
            self,
            rows=self.rows[rows],
            opens=self.opens[rows],
            captions=self.captions[rows],
            anchors=self.anchors[rows],
            bars=(self.bars[0], self.bars[1][rows]),
            shown=None,
        )
        return part._without_empty_columns() if self.is_sparse else part

    @property
    def is_long(self) -> bool:
        return self.shown is not None and len(self.rows) > self.shown

    @cached_property
    def head(self) -> Table:
        return self._only(slice(self.shown))

    @property
    def tail(self) -> Table:
        return self._only(slice(self.shown, None))

    @property
    def whole(self) -> Table:
        table = self._only(slice(None))
        return replace(table, rows=[list(map(uncut, row)) for row in table.rows])

    def _without_empty_columns(self) -> Table:
        used = [n for n in range(len(self.header)) if any(row[n] for row in self.rows)]
        used = sorted({0, 1, *used}) if self.captions else used
        column, shares = self.bars
        return replace(
            self,
            header=[self.header[n] for n in used],
            rows=[[row[n] for n in used] for row in self.rows],
            bars=(used.index(column), shares) if column in used else (0, ()),
            code=self.code and [at for at, n in enumerate(used) if n in self.code],
        )

    @cached_property
    def stacked(self) -> Table | None:
        """Without the columns that the captions replace, if it is too wide with them."""
        if not self.captions or max(map(len, self.lines())) <= _WIDEST_TABLE:
            return None
        column, shares = self.bars
        code = self.code and [n - 2 for n in self.code]
        rows = [row[2:] for row in self.rows]
        return Table(self.header[2:], rows, bars=(column - 2, shares), code=code)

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
    """Detail that opens on a click. Stills leave it out, and so does text unless it is full."""

    title: str
    parts: Sequence[Part]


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


Part = Paragraph | Drawing | Table | Row | Notice | Fold
Document = Sequence[Part]


def contained(what: str, make: Callable[[], T], instead: Callable[[Paragraph], T]) -> T:
    """What ``make`` gives or, if it fails, a paragraph that says so."""
    missing: list[Observation] = []
    with attempting(what, missing):
        return make()
    return instead(Paragraph(str(missing[0]), "warning"))


def rendered(document: Document, render: Callable[[Part], T]) -> list[T]:
    return [contained("a picture", partial(render, part), render) for part in document]


def to_text(document: Document, *, full: bool = False) -> str:
    def pieces(part: Part) -> Iterator[str]:
        if isinstance(part, Paragraph):
            yield f"\n{part.full_text}" if part.tone == "heading" else part.full_text
        elif isinstance(part, Notice):
            yield part.flat.text
            for fold in part.folds if full else ():
                yield f"{fold.title}:\n{textwrap.indent(to_text(fold.parts), '  ')}"
        elif isinstance(part, Fold):
            yield from [f"\n{part.title}", to_text(part.parts, full=True)] if full else ()
        elif isinstance(part, Table):
            yield from (part.whole if full else part.head).lines()
            yield from [part.rest] if part.is_long and not full else ()
        elif isinstance(part, Row):
            for inner in part.parts:
                yield from pieces(inner)
        elif text := part.describe():
            yield text

    each = rendered(document, lambda part: list(pieces(part)))
    return "\n".join(piece for part in each for piece in part).strip("\n")
