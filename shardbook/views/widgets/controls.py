"""The few kinds of widget that all live pictures are built from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import ipywidgets as widgets
from traitlets import TraitError

from shardbook.analysis.choices import Axes, SpecRules
from shardbook.model.layout import Spec
from shardbook.model.units import format_axes
from shardbook.views.render.as_html import to_html
from shardbook.views.render.document import Document, Paragraph, Part, Table

T = TypeVar("T")
Widget = Any


def row(*children: Widget) -> Widget:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def column(*children: Widget) -> Widget:
    return widgets.VBox(children, layout={"max_width": "100%"})


def page(document: Document = ()) -> Widget:
    return widgets.HTML(to_html(document))


def _on_demand(table: Table) -> Widget:
    def toggled() -> None:
        repaint(view, lambda: [table.tail] if button.value else [])
        show(view, button.value)

    view, button = page(), widgets.ToggleButton(description=table.rest).add_class("sb-more")
    show(view, False)
    return column(on_change(button, toggled), view)


def unfolding(document: Document) -> Widget:
    """A page that sends the browser the rest of a long table only when that is opened."""
    children, plain = [], list[Part]()
    for part in document:
        if isinstance(part, Table) and part.is_long:
            children += [page([*plain, part.head]), _on_demand(part)]
            plain = []
        else:
            plain.append(part)
    children += [page(plain)] if plain or not children else []
    return column(*children) if children[1:] else children[0]


def show(widget: Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def failure(error: Exception) -> Document:
    """An error in a widget's callback would go to a log that nobody reads, so it is shown."""
    return [Paragraph(str(error), "error", f"{type(error).__name__}:")]


def repaint(target: Widget, build: Callable[[], Document]) -> None:
    try:
        target.value = to_html(build())
    except Exception as error:
        target.value = to_html(failure(error))


@contextmanager
def busy(status: Widget, text: str) -> Iterator[None]:
    status.value = to_html([Paragraph(f"{text}…", "busy")])
    try:
        yield
    finally:
        status.value = ""


def on_change(widget: Widget, react: Callable[[], None]) -> Widget:
    def changed(_: object) -> None:
        widget.was_set = True
        react()

    widget.observe(changed, "value")
    return widget


Settings = dict[tuple[str, int], Any]
"""By a control's description, and the number of those before it that share it."""


def _visible_controls(root: Widget) -> Iterator[tuple[tuple[str, int], Widget]]:
    """It looks into a box only on reaching it, so a panel that was just opened is included."""
    seen, waiting = Counter[str](), [root]
    while waiting:
        widget = waiting.pop()
        if widget.layout.display != "none":
            if description := getattr(widget, "description", ""):
                yield (description, seen[description]), widget
                seen[description] += 1
            waiting += reversed(getattr(widget, "children", ()))


def settings_of(root: Widget) -> Settings:
    """What the user has changed."""
    controls = ((k, w) for k, w in _visible_controls(root) if getattr(w, "was_set", False))
    return {key: getattr(widget, "label", widget.value) for key, widget in controls}


def restore(root: Widget, settings: Settings) -> None:
    for key, widget in _visible_controls(root):
        if key in settings:
            with suppress(TraitError):  # This picture has no such choice.
                setattr(widget, "label" if hasattr(widget, "label") else "value", settings[key])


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

    def choose(self, value: T) -> None:
        """As the user would."""
        self.widget.value = self._values.index(value)

    def offer(self, options: Sequence[tuple[str, T]], chosen: T) -> None:
        self._quiet, was_set = True, getattr(self.widget, "was_set", False)
        try:
            self._values = [value for _, value in options]
            labels = tuple((label, number) for number, (label, _) in enumerate(options))
            with self.widget.hold_sync():
                if labels != tuple(self.widget.options):
                    self.widget.options = labels
                self.widget.value = self._values.index(chosen) if chosen in self._values else 0
        finally:
            self._quiet, self.widget.was_set = False, was_set


class SpecPicker:
    """A dropdown for each dimension, offering only what gives a valid spec."""

    def __init__(self, react: Callable[[], None]) -> None:
        self.widget = row().add_class("sb-spec")
        self.spec: Spec = ()
        self._react = react
        self._dims: list[Choice[Axes]] = []
        self._rules = SpecRules((), {})

    def offer(self, rules: SpecRules, spec: Spec) -> None:
        """Keeps as much of ``spec`` as is valid."""
        self._rules, self.spec = rules, rules.kept(spec)
        for dim in range(len(self._dims), len(self.spec)):
            self._dims.append(Choice(f"dim {dim}", [("_", ())], partial(self._changed, dim)))
        self.widget.children = [choice.widget for choice in self._dims]
        for dim, choice in enumerate(self._dims):
            show(choice.widget, dim < len(self.spec))
            if dim < len(self.spec):
                entries = rules.entries(self.spec, dim)
                choice.offer(
                    [(format_axes(axes) if axes else "_", axes) for axes in entries], self.spec[dim]
                )

    def _changed(self, dim: int) -> None:
        # The picture goes first: the browser handles each message in turn.
        if dim < len(self.spec):
            self.spec = self._rules.with_entry(self.spec, dim, self._dims[dim].value)
            self._react()
        self.offer(self._rules, self.spec)


class Tabs:
    """Buttons that each unfold a panel, built when it is first asked for."""

    def __init__(
        self,
        panels: Mapping[str, Callable[[], Widget]],
        on_open: Callable[[str], None] = lambda _: None,
        status: Widget | None = None,
        *,
        stays_open: bool = False,
    ) -> None:
        self._stays_open = stays_open
        self._panels, self._on_open = panels, on_open
        self._built: dict[str, Widget] = {}
        # Each layout and style is a widget too, and takes as long to make as a button.
        shared = {"layout": widgets.Layout(), "style": widgets.ToggleButton.style.klass()}
        self._buttons = {
            title: on_change(
                widgets.ToggleButton(description=title, **shared).add_class("sb-tab"),
                partial(self._toggled, title),
            )
            for title in panels
        }
        buttons = self._buttons.values()
        self.bar = row(*buttons) if status is None else row(*buttons, status)
        self.holder = column()

    def open(self, title: str) -> None:
        self._buttons[title].value = True

    def _toggled(self, title: str) -> None:
        is_open = self._buttons[title].value
        if self._stays_open and not any(button.value for button in self._buttons.values()):
            self.open(title)
            return
        if is_open:
            for other in self._buttons.keys() - {title}:
                self._buttons[other].value = False
            if title not in self._built:
                self._built[title] = self._build(title)
                self.holder.children = list(self._built.values())
            self._on_open(title)
        show(self._built[title], is_open)

    def _build(self, title: str) -> Widget:
        try:
            return self._panels[title]()
        except Exception as error:
            return page(failure(error))


def tabs(panels: Mapping[str, Callable[[], Widget]]) -> Widget:
    made = Tabs(panels)
    return column(made.bar, made.holder)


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


def replace_children(box: Widget, *children: Widget) -> None:
    old, box.children = box.children, children
    for child in old:
        close(child)
