"""What a picture says, apart from the medium. It becomes text, HTML or one scene."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardbook.views import scene as shapes
from shardbook.views.scene import Box, Label, Rects, Scene
from shardbook.views.svg import escape, to_svg

_PAGE_WIDTH = 1040
_WRAP = 140
_WIDEST_TABLE = 110
_LONGEST_UNBROKEN_CELL = 20
_TONE_COLOURS = {"error": shapes.FAULT, "warning": "#E69F00", "note": shapes.ACCENT}


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: str = "plain"
    """``plain``, ``heading``, ``muted``, ``busy``, ``code``, or a finding's severity."""
    lead: str = ""
    """Bold words before the text."""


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
        widths = [max(map(shapes.columns, column)) for column in zip(*rows)]
        return [
            "  ".join(
                cell + " " * (w - shapes.columns(cell)) for cell, w in zip(row, widths)
            ).rstrip()
            for row in rows
        ]


@dataclass(frozen=True)
class Row:
    """Parts side by side, wrapping."""

    parts: Sequence[Drawing | Table]


Part = Paragraph | Drawing | Table | Row
Document = Sequence[Part]


def _full_text(paragraph: Paragraph) -> str:
    return f"{paragraph.lead} {paragraph.text}" if paragraph.lead else paragraph.text


def to_text(document: Document) -> str:
    def pieces(part: Part) -> Iterator[str]:
        if isinstance(part, Paragraph):
            yield "\n" * (part.tone == "heading") + _full_text(part)
        elif isinstance(part, Table):
            yield from part.lines()
        elif isinstance(part, Row):
            for inner in part.parts:
                yield from pieces(inner)
        elif text := part.describe():
            yield text

    return "\n".join(piece for part in document for piece in pieces(part)).strip("\n")


def _rows_html(table: Table, *, wraps: bool) -> Iterator[str]:
    column, shares = table.bars

    def cell(row: int, at: int, text: str) -> str:
        if at == column and shares:
            return f'<td class="sb-bar" style="--share:{shares[row]:.0%}">{escape(text)}</td>'
        long = wraps and len(text) > _LONGEST_UNBROKEN_CELL
        return f"""<td{' class="sb-wraps"' * long}>{escape(text)}</td>"""

    for row, cells in enumerate(table.rows):
        html = "".join(cell(row, at, text) for at, text in enumerate(cells))
        yield f"<tr>{html}</tr>" * any(cells)


def _table_html(table: Table) -> str:
    if table.opens:
        header, *lines = map(escape, table.lines())
        rows = (
            f"<details><summary>{line}</summary>{_html(drawing)}</details>"
            if drawing
            else f"<div>{line}</div>"
            for line, drawing in zip(lines, table.opens)
        )
        return f'<div class="sb-tree"><div class="sb-muted">{header}</div>{"".join(rows)}</div>'
    shown = table.stacked or table
    head = "".join(f"<th>{escape(cell)}</th>" for cell in shown.header)
    body = list(_rows_html(shown, wraps=not table.captions))
    for at, caption in enumerate(table.captions if table.stacked else ()):
        above = (
            f'<tr><td class="sb-caption" colspan="{len(shown.header)}">{escape(caption)}</td></tr>'
        )
        body[at] = above * bool(caption) + body[at]
    kind = ' class="sb-stacked"' * bool(table.stacked)
    return f'<div class="sb-scroll"><table{kind}><tr>{head}</tr>{"".join(body)}</table></div>'


def _html(part: Part) -> str:
    if isinstance(part, Paragraph):
        lead = f"<b>{escape(part.lead)}</b> " if part.lead else ""
        return f'<div class="sb-text sb-{part.tone}">{lead}{escape(part.text)}</div>'
    if isinstance(part, Table):
        return _table_html(part)
    if isinstance(part, Row):
        return f'<div class="sb-row">{"".join(map(_html, part.parts))}</div>'
    return f'<div class="sb-scroll">{to_svg(part.scene, themed=True)}</div>'


def to_html(document: Document) -> str:
    return f'<div class="sb-page mathjax_ignore">{"".join(map(_html, document))}</div>'


def _lines_scene(lines: Sequence[str], *, bold_first: bool = False, opacity: float = 1.0) -> Scene:
    scene = Scene()
    for number, line in enumerate(lines):
        scene.write(
            Label(0, 8 + 15 * number, line, opacity=opacity, bold=bold_first and not number)
        )
    return scene


def _drawn_lines(table: Table) -> list[str]:
    if not table.stacked:
        return table.lines()
    header, *rows = (f"    {line}".rstrip() for line in table.stacked.lines())
    return [header, *(line for pair in zip(table.captions, rows) for line in pair if line)]


def _scene(part: Part) -> Scene:
    if isinstance(part, Drawing):
        return part.scene
    if isinstance(part, Table):
        return _lines_scene(_drawn_lines(part), bold_first=bool(part.header))
    scene = Scene()
    if isinstance(part, Row):
        x = y = 0.0
        for inner in map(_scene, part.parts):
            if x and x + inner.width > _PAGE_WIDTH:
                x, y = 0, scene.height + 12
            scene.place(inner, x, y)
            x += inner.width + 28
        return scene
    lines = _full_text(part).split("\n")
    if part.tone != "code":
        lines = [wrapped for line in lines for wrapped in textwrap.wrap(line, _WRAP)]
    opacity = shapes.MUTED if part.tone == "muted" else 1.0
    words = _lines_scene(lines, bold_first=part.tone == "heading", opacity=opacity)
    if part.tone not in _TONE_COLOURS:
        return words
    scene.items.append(Rects([Box(0, 0, 4, words.height)], _TONE_COLOURS[part.tone]))
    scene.place(words, 10, 0)
    return scene


def to_scene(document: Document) -> Scene:
    page = Scene()
    for part in document:
        page.place(_scene(part), 0, page.height + 8 * bool(page.parts))
    return page
