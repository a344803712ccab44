"""The controls of a ragged exchange, or of a journey."""

from __future__ import annotations

from collections.abc import Sequence

import ipywidgets as widgets

from shardbook.model.exchange import Exchange
from shardbook.views.pages.journey import JourneyView
from shardbook.views.pages.trips import View, opening, trips
from shardbook.views.render.document import Document, Paragraph
from shardbook.views.widgets.controls import (
    Choice,
    Widget,
    column,
    on_change,
    page,
    repaint,
    row,
    show,
)

_MILLISECONDS_A_LEG = 850


class ExchangeControls:
    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        found = trips(exchanges)
        number, run = opening(found)
        options = [(f"{n}. {trip.label}", trip) for n, trip in enumerate(found, 1)]
        self._trip = Choice("Exchange", options, self._changed, number)
        show(self._trip.widget, len(found) > 1)
        self._run = widgets.IntSlider(run, max=len(found[number].runs) - 1, description="Iteration")
        self._sender: Choice[int | None] = Choice("Sender", [("all", None)], self._changed)
        self._receiver: Choice[int | None] = Choice("Receiver", [("all", None)], self._changed)
        self._row = widgets.Text(description="Row", placeholder="any", layout={"width": "8em"})
        self._step = widgets.IntSlider(description="Transfer")
        self._play = widgets.Play(show_repeat=False)
        widgets.link((self._play, "value"), (self._step, "value"))
        self._picked = widgets.Text(description="Picked").add_class("sb-picked")
        show(self._picked, False)
        self._view, self._is_busy = page(), False
        self._changed()
        choices = self._trip.widget, on_change(self._run, self._changed)
        filters = self._sender.widget, self._receiver.widget, on_change(self._row, self._changed)
        self.widget = column(
            row(*choices, *filters, row(on_change(self._step, self._paint), self._play)),
            self._view,
            on_change(self._picked, self._clicked),
        ).add_class("sb-picks")

    def _current(self) -> View:
        text = self._row.value.strip()
        number = int(text) if text.isdecimal() and len(text) < 19 else None
        return self._trip.value.view(
            self._run.value, self._sender.value, self._receiver.value, self._step.value, number
        )

    def _document(self) -> Document:
        view, trip = self._current(), self._trip.value
        parts = [*view.document(), *trip.chart(self._run.value, self._receiver.value)]
        if self._row.value.strip() and view.row is None:
            parts.insert(0, Paragraph("Give a row's number, such as 3.", "error"))
        if view.row is not None and trip.runs[self._run.value][0].sent is None:
            parts.append(Paragraph("This exchange's values were not recorded.", "muted"))
        return parts

    def _paint(self) -> None:
        if not self._is_busy:
            repaint(self._view, self._document)

    def _changed(self) -> None:
        if self._is_busy:
            return
        self._is_busy, runs = True, self._trip.value.runs
        try:
            self._run.max, self._step.value = len(runs) - 1, 0
            devices = [("all", None), *((str(d), d) for d in runs[self._run.value][0].devices)]
            for choice in (self._sender, self._receiver):
                choice.offer(devices, choice.value)
            view = self._current()
            is_journey = isinstance(view, JourneyView)
            count = len(view.steps if isinstance(view, JourneyView) else view.transfers)
            self._step.max = self._play.max = count
            self._play.interval = _MILLISECONDS_A_LEG * (1 + is_journey)
            self._step.description = "Step" if is_journey else "Transfer"
            show(self._run, len(runs) > 1)
            show(self._row, self._sender.value is not None)
        finally:
            self._is_busy = False
        self._paint()

    def _clicked(self) -> None:
        """A click says ``row-DEVICE-ROW``, ``sender-DEVICE`` or ``expert-DEVICE``."""
        if not self._picked.value:
            return
        (kind, device, *rows), self._picked.value = self._picked.value.split("-"), ""
        now = self._sender.value, self._receiver.value, self._row.value
        wanted = (None, int(device), "") if kind == "expert" else (int(device), None, "".join(rows))
        sender, receiver, number = (None, None, "") if wanted == now else wanted
        self._is_busy = True
        self._sender.choose(sender)
        self._receiver.choose(receiver)
        self._row.value, self._is_busy = number, False
        self._changed()


def exchange_widget(exchanges: Sequence[Exchange]) -> Widget:
    return ExchangeControls(exchanges).widget
