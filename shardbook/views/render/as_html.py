"""A document as HTML, for a live widget."""

from __future__ import annotations

from collections.abc import Iterator

from shardbook.views.render.document import Document, Notice, Paragraph, Part, Row, Table, rendered
from shardbook.views.render.svg import escape, to_svg

_LONGEST_UNBROKEN_CELL = 20


def _rows_html(table: Table, *, wraps: bool) -> Iterator[str]:
    column, shares = table.bars

    def cell(row: int, at: int, text: str) -> str:
        if at == column and shares:
            return f'<td class="sb-bar" style="--share:{shares[row]:.0%}">{escape(text)}</td>'
        if wraps and len(text) > _LONGEST_UNBROKEN_CELL:
            return f'<td class="sb-wraps">{escape(text)}</td>'
        return f"<td>{escape(text)}</td>"

    for row, cells in enumerate(table.rows):
        html = "".join(cell(row, at, text) for at, text in enumerate(cells))
        yield f"<tr>{html}</tr>" if any(cells) else ""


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
        if caption:
            body[at] = above + body[at]
    kind = ' class="sb-stacked"' if table.stacked else ""
    return f'<div class="sb-scroll"><table{kind}><tr>{head}</tr>{"".join(body)}</table></div>'


def _html(part: Part) -> str:
    if isinstance(part, Paragraph):
        lead = f"<b>{escape(part.lead)}</b> " if part.lead else ""
        return f'<div class="sb-text sb-{part.tone}">{lead}{escape(part.text)}</div>'
    if isinstance(part, Notice):
        folds = (
            f"<details><summary>{escape(x.title)}</summary>{''.join(map(_html, x.parts))}</details>"
            for x in part.folds
        )
        inside = "".join([*map(_html, part.parts), *folds])
        return f'<div class="sb-notice sb-{part.tone}">{inside}</div>'
    if isinstance(part, Table):
        return _table_html(part)
    if isinstance(part, Row):
        return f'<div class="sb-row">{"".join(map(_html, part.parts))}</div>'
    return f'<div class="sb-scroll">{to_svg(part.scene, themed=True)}</div>'


def to_html(document: Document) -> str:
    return f'<div class="sb-page mathjax_ignore">{"".join(rendered(document, _html))}</div>'
