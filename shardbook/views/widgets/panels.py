"""The live parts of pictures and reports."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from shardbook.analysis.totals import like_collectives
from shardbook.model.record import Record
from shardbook.views.pages import communication, lines, memory, movement, overview, report
from shardbook.views.render.document import Document, Paragraph
from shardbook.views.render.scene import shortened
from shardbook.views.widgets.arrays import Readers, inspector, with_picks
from shardbook.views.widgets.controls import (
    Choice,
    Widget,
    busy,
    column,
    on_change,
    page,
    repaint,
    row,
    show,
    tabs,
    unfolding,
)
from shardbook.views.widgets.exchanges import exchange_widget

_MOST_ROWS = 40


def _stepper(record: Record) -> Widget:
    steps = lines.steps(record)

    def document() -> Document:
        number = Paragraph(f"Step {slider.value + 1} of {len(steps)}", "muted")
        return [number, *lines.step_page(record, steps[slider.value])]

    slider = widgets.IntSlider(description="Step", max=len(steps) - 1, readout=False)
    view = page(document())
    return column(on_change(slider, lambda: repaint(view, document)), view)


def _movement(record: Record) -> Widget:
    """A model offers one of those that are alike."""
    offered = [(c.source.label, c) for c in record.collectives]
    if overview.has_many_arrays(record):
        offered = [
            (shortened(group.name, 48) or c.source.label, c)
            for group, _ in like_collectives(record)
            for c in sorted(
                {(c.dtype, c.shape): c for c, _ in group.items}.values(),
                key=lambda c: -c.total_bytes,
            )
        ]
    choice = Choice(
        "Collective",
        [(f"{where}: {movement.describe(c)}", c) for where, c in offered],
        lambda: repaint(view, lambda: movement.collective_document(choice.value)),
    )
    view = page(movement.collective_document(choice.value))
    table = (
        communication.by_scope(record, _MOST_ROWS, with_code=True) if record.collectives[3:] else []
    )
    return column(row(choice.widget), view, unfolding(table))


def _findings(
    record: Record,
    write: Callable[[Record], Document],
    try_fixes: Callable[[Record], Record] | None,
) -> Widget:
    view = page(write(record))
    if not try_fixes:
        return view

    def document() -> Document:
        nonlocal record
        with busy(status, "Compiling"):
            record = try_fixes(record)
        show(button, any(finding.remedies for finding in record.findings))
        return write(record)

    status, button = page(), widgets.Button(description="Try fixes").add_class("sb-tab")
    button.on_click(lambda _: repaint(view, document))
    return column(view, row(button, status))


def _panels(
    record: Record, readers: Readers, what_if: Callable[[], Widget] | None
) -> dict[str, Callable[[], Widget]]:
    panels: dict[str, Callable[[], Widget]] = {}
    if record.values:
        panels["Arrays"] = lambda: inspector(record.values, readers, with_grid=True)
    if any(a.value.shape and not a.is_alias for a in record.activations):
        panels["Activations"] = lambda: unfolding(lines.activation_table(record))
    if lines.has_steps(record):
        panels["Line by line"] = lambda: _stepper(record)
    if record.collectives:
        panels["Data movement"] = lambda: _movement(record)
    panels["Memory"] = lambda: unfolding(memory.memory_page(record))
    if record.estimate and overview.has_many_arrays(record):
        panels["Time"] = lambda: page(report.time_page(record))
    if what_if:
        panels["What if"] = what_if
    if record.code:
        panels["Plain JAX"] = lambda: page([Paragraph(record.code, "code")])
    return panels


def report_widget(
    record: Record,
    answer: report.Answer,
    readers: Readers,
    what_if: Callable[[], Widget] | None,
    try_fixes: Callable[[Record], Record] | None = None,
) -> Widget:
    panels = _panels(record, readers, what_if)
    exchanges = partial(exchange_widget, record.exchanges)
    if not overview.has_many_arrays(record):
        parts = [_findings(record, report.heading, try_fixes)]
        parts += [exchanges()] if record.exchanges else []
        return column(*parts, unfolding(answer.end), tabs(panels))
    first: dict[str, Callable[[], Widget]] = {}
    if record.findings:
        first["Findings"] = partial(_findings, record, report.findings, try_fixes)
    if record.exchanges:
        first["Exchanges"] = exchanges
    top = with_picks(answer.top, record.values)
    below = unfolding(answer.middle)
    return column(top, below, tabs(first | panels))
