"""Finding an array, and looking at one device's share of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import ipywidgets as widgets
import numpy as np

from shardbook.model.notation import array_type, path_of, placement, short_name
from shardbook.model.record import Value
from shardbook.model.units import plural
from shardbook.views.pages import arrays
from shardbook.views.render.document import Document, Paragraph, Part
from shardbook.views.widgets.controls import (
    Choice,
    Widget,
    column,
    on_change,
    page,
    repaint,
    replace_children,
    row,
    show,
    tabs,
    unfolding,
)

Readers = Mapping[tuple[str, str], Callable[[int], "np.ndarray | str"]]
"""By role and name: what gives a device's preview, or the reason that there is none."""
_MOST_UNSEARCHED = 10
_MOST_OFFERED = 200


def _corner(value: Value, device: int, readers: Readers) -> np.ndarray | str:
    if reader := readers.get((value.role, value.name)):
        return reader(device)
    if value.blocks and not value.layout and device in value.blocks.corners:
        return value.blocks.corners[device]
    return "Its values were not fetched."


def _matching(values: Sequence[Value], query: str) -> list[Value]:
    """Those whose role, name, type or sharding has every word. A star stands for anything."""

    def text(value: Value) -> str:
        layout, path = value.layout, path_of(value.name)
        where = (
            placement(layout) + (" whole replicated" if layout.is_replicated else "")
            if layout
            else ""
        )
        spellings = value.name, ".".join(path), "/".join(path)
        return " ".join(
            [value.role, *spellings, array_type(value.dtype, value.shape), where]
        ).lower()

    words = query.lower().replace("*", " ").split()
    return [value for value in values if all(map(text(value).__contains__, words))]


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

    def options(found: Sequence[Value]) -> list[tuple[str, Value]]:
        def label(value: Value) -> str:
            name = short_name(value.name, 64)
            return name if value.line is None else f"{name} ({value.role}, line {value.line})"

        return [(label(value), value) for value in found[:_MOST_OFFERED]]

    def listing(found: Sequence[Value]) -> Document:
        more = f" The list below has the first {_MOST_OFFERED}." if found[_MOST_OFFERED:] else ""
        count = Paragraph(f"{len(found):,} of {plural(len(values), 'array')}.{more}", "muted")
        return [count, *(arrays.leaf_table(found, _MOST_UNSEARCHED, roles=True) if found else [])]

    def searched() -> None:
        found = _matching(values, search.value)
        replace_children(table, unfolding(listing(found)))
        if found:
            array.offer(options(found), array.value)
            picked()

    array = Choice("Array", options(values), picked)
    device: Choice[int | None] = Choice("Device", devices(), picked)
    view = page(document())
    show(array.widget, len(values) > 1)
    if len(values) <= _MOST_UNSEARCHED:
        return column(row(array.widget, device.widget), view)
    search = widgets.Text(description="Search", placeholder="a name, an axis, or whole")
    table = column(unfolding(listing(values)))
    return column(on_change(search, searched), table, row(array.widget, device.widget), view)


def arrays_widget(values: Sequence[Value], readers: Readers, document: Document) -> Widget:
    placed = [value for value in values if value.blocks or (value.layout and value.layout.mesh)]
    if len(placed) > 1:
        return column(
            unfolding(document),
            tabs({"Arrays": lambda: inspector(placed, readers, with_grid=True)}),
        )
    return column(page(document), *[inspector(placed, readers, with_grid=False) for _ in placed])


def with_picks(document: Document, values: Sequence[Value]) -> Widget:
    """A page whose map opens the grid of the leaf that is clicked."""

    def picked() -> None:
        chosen = [values[int(field.value)]] if field.value.isdecimal() else []
        repaint(view, lambda: [part for v in chosen for part in arrays.value_document(v, v.role)])
        show(view, bool(chosen))

    field, view = widgets.Text(description="Picked").add_class("sb-picked"), page()
    show(on_change(field, picked), False)
    show(view, False)
    return column(page(document), field, view).add_class("sb-picks")
