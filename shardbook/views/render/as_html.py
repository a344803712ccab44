"""A document as HTML: for a live widget, or as a page that stands alone."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache
from pathlib import Path

from shardbook.views.render.document import (
    Document,
    Fold,
    Notice,
    Paragraph,
    Part,
    Row,
    Table,
    rendered,
    uncut,
)
from shardbook.views.render.svg import HOVER_STYLE, escape, to_svg

_LONGEST_UNBROKEN_CELL = 16
_LONGEST_UNBROKEN_WORD = 22
_WIDEST_COLUMN = 44


def _cell(table: Table, row: int, at: int) -> str:
    text, (column, shares) = uncut(table.rows[row][at]), table.bars
    is_code = table.code is None or at in table.code
    kinds = ["sb-mono"] if is_code and text else []
    kinds += [f"sb-is-{table.tones[row, at]}"] if (row, at) in table.tones else []
    style = ""
    if at == column and shares:
        kinds, style = [*kinds, "sb-bar"], f' style="--share:{shares[row]:.0%}"'
    elif len(text) > (_LONGEST_UNBROKEN_CELL if " " in text else _LONGEST_UNBROKEN_WORD):
        kinds.append("sb-wraps")
    classes = f' class="{" ".join(kinds)}"' if kinds else ""
    return f"<td{classes}{style}>{escape(text)}</td>"


def _rows_html(table: Table) -> Iterator[str]:
    for row, cells in enumerate(table.rows):
        html = "".join(_cell(table, row, at) for at in range(len(cells)))
        yield f"<tr>{html}</tr>" if any(cells) else ""


def _tree_html(table: Table) -> str:
    """Rows that open cannot share a table, so each is a grid of the same columns."""

    def line(cells: Sequence[str], code: Container[int] = ()) -> str:
        kinds = (' class="sb-mono"' if at in code else "" for at in range(len(cells)))
        return "".join(f"<span{kind}>{escape(cell)}</span>" for kind, cell in zip(kinds, cells))

    rows, anchors = table.whole.rows, table.anchors or [""] * len(table.rows)
    widths = (min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(table.header, *rows))
    # Only a long column gives way in a narrow window.
    columns = " ".join(
        f"minmax(10ch,{n + 1}ch)" if n > _LONGEST_UNBROKEN_CELL else f"{n + 1}ch" for n in widths
    )
    each = []
    for cells, drawing, anchor in zip(rows, table.opens, anchors):
        text, target = line(cells, table.code or ()), f' id="sb-{anchor}"' if anchor else ""
        each.append(
            f"<details><summary>{text}</summary><div{target}>{_html(drawing)}</div></details>"
            if drawing
            else f"<div{target}>{text}</div>"
        )
    header = f'<div class="sb-muted">{line(table.header)}</div>'
    return f'<div class="sb-tree" style="--columns:{columns}">{header}{"".join(each)}</div>'


def _table_html(table: Table) -> str:
    if table.opens:
        return _tree_html(table)
    shown = table.stacked or table
    head = "".join(f"<th>{escape(cell)}</th>" for cell in shown.header)
    body = list(_rows_html(shown))
    for at, caption in enumerate(table.captions if table.stacked else ()):
        cell = f'<td class="sb-caption sb-mono sb-wraps" colspan="{len(shown.header)}">'
        if caption:
            body[at] = f"<tr>{cell}{escape(uncut(caption))}</td></tr>{body[at]}"
    kind = ' class="sb-stacked"' if table.stacked else ""
    return f'<div class="sb-scroll"><table{kind}><tr>{head}</tr>{"".join(body)}</table></div>'


def _html(part: Part) -> str:
    if isinstance(part, Paragraph):
        lead = f"<b>{escape(part.lead)}</b> " if part.lead else ""
        return f'<div class="sb-text sb-{part.tone}">{lead}{escape(part.text)}</div>'
    if isinstance(part, Fold):
        inside = "".join(rendered(part.parts, _html))
        return f'<details class="sb-fold"><summary>{escape(part.title)}</summary>{inside}</details>'
    if isinstance(part, Notice):
        inside = "".join([*map(_html, part.parts), *map(_html, part.folds)])
        return f'<div class="sb-notice sb-{part.tone}">{inside}</div>'
    if isinstance(part, Table):
        rest = _html(Fold(part.rest, [part.tail])) if part.is_long else ""
        return _table_html(part.head) + rest
    if isinstance(part, Row):
        return f'<div class="sb-row">{"".join(map(_html, part.parts))}</div>'
    return f'<div class="sb-scroll">{to_svg(part.scene, "page")}</div>'


def to_html(document: Document) -> str:
    return f'<div class="sb-page mathjax_ignore">{"".join(rendered(document, _html))}</div>'


@cache
def stylesheet() -> str:
    return Path(__file__).with_name("page.css").read_text(encoding="utf-8") + HOVER_STYLE


def to_page(document: Document, title: str) -> str:
    """It has no script, and fetches nothing."""
    body = "body{max-width:1100px;margin:16px auto;padding:0 16px}"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><title>{escape(title)}</title><style>{body}{stylesheet()}</style>'
        f"</head><body>{to_html(document)}</body></html>\n"
    )
