"""The few kinds of widget that all live pictures are built from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import ipywidgets as widgets

from shardbook.analysis import choices
from shardbook.model.layout import Spec
from shardbook.model.units import format_axes
from shardbook.views.document import Document, Paragraph, to_html

T = TypeVar("T")
Widget = Any


def row(*children: Widget) -> Widget:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def column(*children: Widget) -> Widget:
    return widgets.VBox(children, layout={"max_width": "100%"})


def page(document: Document = ()) -> Widget:
    return widgets.HTML(to_html(document))


def repaint(target: Widget, build: Callable[[], Document], *, hover: bool = True) -> None:
    """An error in a widget's callback would go to a log that nobody reads, so it is shown here."""
    try:
        target.value = to_html(build(), hover=hover)
    except Exception as error:
        target.value = to_html([Paragraph(str(error), "error", f"{type(error).__name__}:")])


@contextmanager
def busy(status: Widget, text: str) -> Iterator[None]:
    status.value = to_html([Paragraph(f"⏳ {text}…", "muted")])
    try:
        yield
    finally:
        status.value = ""


def on_change(widget: Widget, react: Callable[[], None]) -> Widget:
    widget.observe(lambda _: react(), "value")
    return widget


class Choice(Generic[T]):
    """A dropdown of any values. Changing its options from code calls nobody."""

    def __init__(
        self,
        description: str,
        options: Sequence[tuple[str, T]],
        react: Callable[[], None],
        start: int = 0,
    ) -> None:
        self._quiet = False
        self._values = [value for _, value in options]
        labels = [(label, number) for number, (label, _) in enumerate(options)]
        self.widget = widgets.Dropdown(
            description=description,
            options=labels,
            value=start,
            layout={"width": "auto", "max_width": "100%"},
        )
        on_change(self.widget, lambda: None if self._quiet else react())

    @property
    def value(self) -> T:
        return self._values[self.widget.value]

    def offer(self, options: Sequence[tuple[str, T]], chosen: T) -> None:
        self._quiet = True
        try:
            self._values = [value for _, value in options]
            labels = tuple((label, number) for number, (label, _) in enumerate(options))
            with self.widget.hold_sync():
                if labels != tuple(self.widget.options):
                    self.widget.options = labels
                self.widget.value = self._values.index(chosen) if chosen in self._values else 0
        finally:
            self._quiet = False


class SpecPicker:
    """A dropdown for each dimension, offering only the axes that are free and that divide it."""

    def __init__(self, react: Callable[[], None]) -> None:
        self.widget = row()
        self.spec: Spec = ()
        self._react = react
        self._dims: list[Choice[tuple[str, ...]]] = []
        self._shape: Sequence[int] = ()
        self._sizes: Mapping[str, int] = {}

    def offer(self, shape: Sequence[int], sizes: Mapping[str, int], spec: Spec) -> None:
        """Keeps as much of ``spec`` as is valid."""
        self._shape, self._sizes = shape, sizes
        padded = (*spec, *[()] * len(shape))
        self.spec = tuple(
            axes if set(axes) <= set(sizes) and choices.fits(axes, [length], sizes) else ()
            for axes, length in zip(padded, shape)
        )
        while len(self._dims) < len(shape):
            self._dims.append(Choice(f"dim {len(self._dims)}", [("_", ())], self._changed))
        self.widget.children = [choice.widget for choice in self._dims]
        for dim, choice in enumerate(self._dims):
            choice.widget.layout.display = None if dim < len(shape) else "none"
            if dim < len(shape):
                entries = choices.entries_for(dim, self.spec, [shape[dim]], sizes)
                choice.offer(
                    [(format_axes(axes) if axes else "_", axes) for axes in entries], self.spec[dim]
                )

    def _changed(self) -> None:
        # The picture goes first: the browser handles each message in turn.
        self.spec = tuple(choice.value for choice in self._dims[: len(self._shape)])
        self._react()
        self.offer(self._shape, self._sizes, self.spec)


def tabs(panels: Mapping[str, Callable[[], Widget]], opened: str | None = None) -> Widget:
    """Buttons that each unfold a panel, built when it is first asked for."""
    built: dict[str, Widget] = {}
    holder = column()
    buttons = {
        title: widgets.ToggleButton(description=title).add_class("sb-tab") for title in panels
    }

    def toggled(title: str) -> None:
        if buttons[title].value:
            for other in buttons.keys() - {title}:
                buttons[other].value = False
            if title not in built:
                built[title] = panels[title]()
                holder.children = list(built.values())
        built[title].layout.display = None if buttons[title].value else "none"

    for title, button in buttons.items():
        on_change(button, lambda title=title: toggled(title))  # type: ignore[misc]
    if opened:
        buttons[opened].value = True
    return column(row(*buttons.values()), holder)


def close(widget: Widget) -> None:
    """ipywidgets keeps every widget until it is closed, its layout and style included."""
    for part in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if isinstance(part, widgets.Widget):
            close(part)
    widget.unobserve_all("value")
    widget.close()
