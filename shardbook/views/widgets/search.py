"""A search's result, in which picking a layout opens its code and its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ipywidgets as widgets

from shardbook.model.search import Outcome
from shardbook.views.pages import report
from shardbook.views.pages.search import YOURS, entries
from shardbook.views.render.as_html import to_html
from shardbook.views.render.document import Document, Fold, Paragraph
from shardbook.views.render.scene import shortened
from shardbook.views.widgets.controls import (
    Choice,
    Widget,
    column,
    failure,
    on_change,
    page,
    replace_children,
    row,
    show,
)
from shardbook.views.widgets.panels import report_widget

Tell = Callable[[str], None]


def search_widget(outcome: Outcome, document: Document, code: Callable[[int], str]) -> Widget:
    listed = entries(outcome)

    def opened(number: int) -> list[Widget]:
        label, _, record = listed[number]
        parts = [report_widget(record, report.answer(record), {}, None)]
        if label != YOURS:
            fold = Fold("Its code", [Paragraph(code(number), "code")])
            parts.insert(0, page([fold]).add_class("sb-copy"))
        return parts

    def picked() -> None:
        try:
            replace_children(holder, *([] if choice.value is None else opened(choice.value)))
        except Exception as error:
            replace_children(holder, page(failure(error)))

    options = [(f"{x.label}. {shortened(x.words, 90)}", n) for n, x in enumerate(listed)]
    choice: Choice[int | None] = Choice("Open", [("pick a layout", None), *options], picked)
    field, holder = widgets.Text(description="Picked").add_class("sb-picked"), column()
    on_change(field, lambda: choice.choose(int(field.value) if field.value.isdecimal() else None))
    show(field, False)
    top = column(page(document).add_class("sb-copy"), field).add_class("sb-picks")
    return column(top, row(choice.widget), holder)


def finder(targets: Sequence[str], find: Callable[[str, Tell], Widget]) -> tuple[Widget, Widget]:
    """A button with a choice of targets, and the place for what it finds."""

    def tell(text: str) -> None:
        status.value = to_html([Paragraph(f"{text}…", "busy")])

    def clicked(_: object) -> None:
        try:
            replace_children(holder, find(target.value, tell))
        except Exception as error:
            replace_children(holder, page(failure(error)))
        finally:
            status.value = ""

    button = widgets.Button(description="Find the best").add_class("sb-tab")
    button.on_click(clicked)
    target = Choice("for", [(name, name) for name in targets], lambda: None)
    status, holder = page(), column()
    return row(button, target.widget, status), holder
