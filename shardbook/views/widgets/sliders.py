"""Sliders that call a function again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from shardbook.views.widgets import controls
from shardbook.views.widgets.controls import Widget, busy, column, on_change, page, row


def sliders_widget(options: Mapping[str, Sequence[Any]], live: Callable[..., Widget]) -> Widget:
    """``live`` takes each slider's position. Its controls keep their settings as a slider moves."""

    def moved() -> None:
        settings.update(controls.settings_of(view))
        try:
            with busy(status, "Running"):
                shown = live(*(slider.value for slider in sliders))
                controls.restore(shown, settings)
        except Exception as error:
            shown = page(controls.failure(error))
        controls.replace_children(view, shown)

    sliders = [
        widgets.SelectionSlider(
            description=name,
            options=[(str(value), at) for at, value in enumerate(values)],
            continuous_update=False,
        )
        for name, values in options.items()
    ]
    status, view = widgets.HTML(), column(live(*[0] * len(sliders)))
    settings: controls.Settings = {}
    return column(row(*(on_change(slider, moved) for slider in sliders), status), view)
