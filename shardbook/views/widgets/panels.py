"""The live parts of pictures and reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import ipywidgets as widgets
import numpy as np

from shardbook.model.exchange import Exchange
from shardbook.model.record import Record, Value
from shardbook.views.drawings import blocks
from shardbook.views.pages import arrays, memory, movement, report
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.render.document import Document, Paragraph, Part
from shardbook.views.render.scene import shortened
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
)

Readers = Mapping[tuple[str, str], Callable[[int], "np.ndarray | str"]]
"""By role and name: what gives a device's preview, or the reason that there is none."""
_MOST_COLLECTIVES_LISTED = 500


def _corner(value: Value, device: int, readers: Readers) -> np.ndarray | str:
    if reader := readers.get((value.role, value.name)):
        return reader(device)
    if value.blocks and not value.layout and device in value.blocks.corners:
        return value.blocks.corners[device]
    return "Its values were not fetched."


def inspector(values: Sequence[Value], readers: Readers, *, with_grid: bool) -> Widget:
    """Pick an array and a device, and see that device's index ranges and values."""

    def devices() -> list[tuple[str, int | None]]:
        value = array.value
        mesh = value.layout.mesh if value.layout else value.blocks.mesh if value.blocks else None
        found = (
            [(mesh.describe_device(d).removeprefix("device "), d) for d in mesh.devices]
            if mesh
            else []
        )
        return [("pick one", None), *found]

    def document() -> Document:
        value, chosen = array.value, device.value
        parts: list[Part] = arrays.value_document(value, picked=chosen) if with_grid else []
        if chosen is not None:
            parts += arrays.device_document(value, chosen, _corner(value, chosen, readers))
        return parts + (arrays.notations(value) if with_grid or chosen is not None else [])

    def picked() -> None:
        device.offer(devices(), device.value)
        repaint(view, document)

    def label(value: Value) -> str:
        if value.line is None:
            return value.name
        return f"{value.name} ({value.role}, line {value.line})"

    array = Choice("Array", [(label(value), value) for value in values], picked)
    device: Choice[int | None] = Choice("Device", devices(), picked)
    view = page(document())
    show(array.widget, len(values) > 1)
    return column(row(array.widget, device.widget), view)


def arrays_widget(values: Sequence[Value], readers: Readers, document: Document) -> Widget:
    placed = [value for value in values if value.blocks or (value.layout and value.layout.mesh)]
    if len(placed) > 1:
        return column(
            page(document), tabs({"Arrays": lambda: inspector(placed, readers, with_grid=True)})
        )
    return column(page(document), *[inspector(placed, readers, with_grid=False) for _ in placed])


def _origin(exchange: Exchange) -> str:
    """A helper's own line tells apart the exchanges that one line of the cell causes."""
    via = exchange.source.via
    return f"{exchange.label}, through {shortened(via, 56)}" if via else exchange.label


def exchange_widget(exchanges: Sequence[Exchange], start: int = 0) -> Widget:
    def current() -> ExchangeView:
        return ExchangeView(which.value, sender.value, receiver.value, step.value)

    def devices() -> list[tuple[str, int | None]]:
        return [("all", None), *((str(device), device) for device in which.value.devices)]

    def filtered() -> None:
        for choice in (sender, receiver):
            choice.offer(devices(), choice.value)
        step.value = 0
        step.max = play.max = len(current().transfers)
        repaint(view, lambda: current().document())

    which = Choice(
        "Exchange",
        [(f"{n + 1}. {_origin(e)}", e) for n, e in enumerate(exchanges)],
        filtered,
        start,
    )
    show(which.widget, len(exchanges) > 1)
    sender: Choice[int | None] = Choice("Sender", devices(), filtered)
    receiver: Choice[int | None] = Choice("Receiver", devices(), filtered)
    count = len(which.value.transfers)
    step = widgets.IntSlider(description="Transfer", max=count)
    play = widgets.Play(max=count, interval=600, show_repeat=False)
    on_change(step, lambda: repaint(view, lambda: current().document()))
    widgets.link((play, "value"), (step, "value"))
    view = page(current().document())
    return column(row(which.widget, sender.widget, receiver.widget, step, play), view)


def _stepper(record: Record) -> Widget:
    values = report.steps(record)
    lines = sorted({value.line or 1 for value in values})

    def document() -> Document:
        line = lines[slider.value]
        near = range(max(line - 4, 1), min(line + 3, len(record.lines)) + 1)
        listing = "\n".join(
            f"{'▶' if n == line else ' '} {n:>2}  {record.lines[n - 1]}" for n in near
        )
        here = [value for value in values if (value.line or 1) == line]
        parts: list[Part] = [Paragraph(listing, "code")]
        if len(here) > 4:
            parts += arrays.arrays_document(here)
        for value in here if len(here) <= 4 else ():
            if value.blocks and value.layout:
                parts.append(blocks.blocks_drawing(value))
            parts += arrays.value_document(value)
        return (
            parts
            + [
                Paragraph(movement.describe(c), "note")
                for c in record.collectives
                if c.source.line == line
            ][:8]
        )

    slider = widgets.IntSlider(description="Step", max=len(lines) - 1, readout=False)
    view = page(document())
    return column(on_change(slider, lambda: repaint(view, document)), view)


def _movement(record: Record) -> Widget:
    options = [(f"{c.source.where}: {movement.describe(c)}", c) for c in record.collectives]
    choice = Choice(
        "Collective",
        options,
        lambda: repaint(view, lambda: movement.collective_document(choice.value)),
    )
    view = page(movement.collective_document(choice.value))
    everything = report.communication(
        record, None if len(options) <= _MOST_COLLECTIVES_LISTED else 100
    )
    return column(row(choice.widget), view, page(everything if len(options) > 3 else ()))


def _heading(record: Record, try_fixes: Callable[[Record], Record] | None) -> Widget:
    view = page(report.heading(record))
    if not try_fixes:
        return view

    def document() -> Document:
        nonlocal record
        with busy(status, "Compiling"):
            record = try_fixes(record)
        show(button, any(finding.remedies for finding in record.findings))
        return report.heading(record)

    status, button = page(), widgets.Button(description="Try fixes").add_class("sb-tab")
    button.on_click(lambda _: repaint(view, document))
    return column(view, row(button, status))


def report_widget(
    record: Record,
    readers: Readers,
    what_if: Callable[[], Widget] | None,
    try_fixes: Callable[[Record], Record] | None = None,
) -> Widget:
    panels: dict[str, Callable[[], Widget]] = {}
    if record.values:
        panels["Arrays"] = lambda: inspector(record.values, readers, with_grid=True)
    if report.steps(record):
        panels["Line by line"] = lambda: _stepper(record)
    if record.collectives:
        panels["Data movement"] = lambda: _movement(record)
    panels["Memory"] = lambda: page(memory.memory_page(record))
    if what_if:
        panels["What if"] = what_if
    if record.code:
        panels["Plain JAX"] = lambda: page([Paragraph(record.code, "code")])
    parts = [_heading(record, try_fixes)]
    if record.exchanges:
        parts.append(exchange_widget(record.exchanges, report.first_exchange(record)))
    return column(*parts, page(report.body(record)), tabs(panels))
