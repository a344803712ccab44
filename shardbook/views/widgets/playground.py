"""The playground: layouts, resharding, collectives and ragged exchanges, with no code."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ipywidgets as widgets
import numpy as np

from shardbook.analysis.choices import SpecRules
from shardbook.analysis.moves import Reshard
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import Layout, Spec
from shardbook.model.mesh import MeshInfo
from shardbook.model.record import Collective, Record, Value
from shardbook.model.units import format_axes
from shardbook.views.drawings.blocks import format_array
from shardbook.views.pages import arrays, movement, report
from shardbook.views.render.document import Document, Paragraph, Table
from shardbook.views.widgets.controls import (
    Choice,
    SpecPicker,
    Tabs,
    Widget,
    busy,
    column,
    on_change,
    page,
    repaint,
    replace_children,
    restore,
    row,
    settings_of,
    show,
)
from shardbook.views.widgets.exchanges import exchange_widget
from shardbook.views.widgets.send_matrix import SendMatrix

_MOST_DEVICES = 1024
_MOST_LISTED = 8


@dataclass(frozen=True)
class Engine:
    """What the playground asks of JAX."""

    code: Callable[..., str]
    plan_reshard: Callable[[Layout, Layout], Sequence[Collective]]
    collectives: Sequence[str]
    run_collective: Callable[[MeshInfo, str, str], tuple[Record, np.ndarray, np.ndarray, str]]
    run_exchange: Callable[[tuple[tuple[int, ...], ...]], tuple[Record, str]]


def imagined_mesh(sizes: Mapping[str, int]) -> MeshInfo:
    """Drawing a layout needs no devices."""
    count = math.prod(sizes.values())
    if not sizes or not 0 < count <= _MOST_DEVICES:
        raise ShardbookError(f"Give a mesh of 1 to {_MOST_DEVICES:,} devices, such as x=4 y=2.")
    return MeshInfo(tuple(sizes), tuple(sizes.values()), tuple(range(count)), platform="")


def _parse_mesh(text: str) -> MeshInfo:
    pairs = re.findall(r"(\w+)\s*=\s*(\d+)", text)
    valid = len(dict(pairs)) == len(pairs) and not re.sub(r"\w+\s*=\s*\d+|[\s,]", "", text)
    return imagined_mesh({axis: int(size) for axis, size in pairs} if valid else {})


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.findall(r"\d+", text)
    if (
        re.search(r"[^\d\s,x×()\[\]]", text)
        or len(sizes) > 8
        or any(len(size) > 9 for size in sizes)
    ):
        raise ShardbookError("Give a shape of up to 8 sizes, such as 8, 16.")
    return tuple(map(int, sizes))


def layout_document(layout: Layout, code: str) -> Document:
    value = Value("x", "input", None, layout.dtype, layout.shape, layout)
    return [*arrays.arrays_document([value]), *arrays.notations(value), Paragraph(code, "code")]


def _run_table(mesh: MeshInfo, axis: str, before: np.ndarray, after: np.ndarray) -> Table:
    """Group by group, so that its first rows are the devices of the diagram."""

    def values(block: np.ndarray) -> str:
        if len(block) <= _MOST_LISTED:
            return format_array(block)
        return f"{format_array(block[:_MOST_LISTED])[:-1]}, …] ({len(block):,} values)"

    devices = [device for group in mesh.groups([axis]) for device in group]
    rows = [
        [
            mesh.describe_device(device).removeprefix("device "),
            *(values(blocks[mesh.position[device]]) for blocks in (before, after)),
        ]
        for device in devices[:_MOST_LISTED]
    ]
    if rest := len(devices) - len(rows):
        rows.append([f"and {rest:,} more", "", ""])
    return Table(["device", "before", "after the real run"], rows)


class _KeptSpec:
    """A spec that outlasts a shape or a mesh that it does not suit."""

    def __init__(self, wanted: Spec, react: Callable[[], None]) -> None:
        def picked() -> None:
            self.wanted = self._picker.spec
            react()

        self.wanted = wanted
        self._picker: SpecPicker = SpecPicker(picked)
        self.widget = self._picker.widget

    def applied(self, layout: Layout, mesh: MeshInfo) -> tuple[Layout, list[Paragraph]]:
        """With a note on each dimension that cannot be split as it was."""
        self._picker.offer(SpecRules(layout.shape, mesh.shape), self.wanted)
        notes = []
        for dim, (size, axes, kept) in enumerate(zip(layout.shape, self.wanted, self._picker.spec)):
            if axes != kept:
                why = f"The mesh lacks {format_axes([a for a in axes if a not in mesh.axes])}"
                if set(axes) <= set(mesh.axes):
                    why = f"{size} does not divide over {format_axes(axes)} = {mesh.size(axes)}"
                now = f"split over {format_axes(kept)}" if kept else "left whole"
                notes.append(Paragraph(f"{why}, so dimension {dim} is {now} for now.", "warning"))
        return layout.with_spec(self._picker.spec, mesh), notes


class Playground:
    def __init__(self, start: Layout, engine: Engine) -> None:
        assert start.mesh
        self._engine, self._status = engine, widgets.HTML()
        self._painters: dict[str, Callable[[], None]] = {}
        self._open = "Layout"
        field = {"continuous_update": False, "layout": {"width": "15em"}}
        self._shape = widgets.Text(", ".join(map(str, start.shape)), description="Shape", **field)
        self._mesh = widgets.Text(
            " ".join(f"{a}={n}" for a, n in start.mesh.shape.items()), description="Mesh", **field
        )
        self._spec = _KeptSpec(start.spec or (), self._paint)
        panels = {
            "Layout": self._layout_panel,
            "Reshard": self._reshard_panel,
            "Collective": self._collective_panel,
            "Ragged": self._ragged_panel,
        }
        tabs = Tabs(panels, self._opened, self._status, stays_open=True)
        fields = (on_change(text, self._paint) for text in (self._mesh, self._shape))
        self.widget = column(tabs.bar, row(*fields, self._spec.widget), tabs.holder)
        tabs.open(self._open)

    def _opened(self, title: str) -> None:
        """A panel is painted only while it is open, since it may have to compile."""
        self._open = title
        show(self._mesh, title != "Ragged")
        for control in (self._shape, self._spec.widget):
            show(control, title in ("Layout", "Reshard"))
        self._paint()

    def _paint(self) -> None:
        self._painters[self._open]()

    def _unplaced(self) -> tuple[Layout, MeshInfo]:
        return Layout(_parse_shape(self._shape.value), "float32", 4), _parse_mesh(self._mesh.value)

    def _panel(
        self,
        title: str,
        document: Callable[[], Document],
        *controls: Widget,
        between: Sequence[Widget] = (),
    ) -> Widget:
        view = page()
        self._painters[title] = lambda: repaint(view, document)
        return column(row(*controls), *between, view)

    def _slow(self, function: Callable[..., Any], text: str) -> Callable[..., Any]:
        @lru_cache(maxsize=128)
        def remembered(*args: Any) -> Any:
            with busy(self._status, text):
                return function(*args)

        return remembered

    def _layout_panel(self) -> Widget:
        def document() -> Document:
            layout, notes = self._spec.applied(*self._unplaced())
            return [*notes, *layout_document(layout, self._engine.code(layout))]

        return self._panel("Layout", document)

    def _reshard_panel(self) -> Widget:
        plan = self._slow(self._engine.plan_reshard, "Compiling")
        second = _KeptSpec(tuple(reversed(self._spec.wanted)), self._paint)

        def document() -> Document:
            (before, notes), (after, more) = (
                x.applied(*self._unplaced()) for x in (self._spec, second)
            )
            moves = movement.reshard_document("x", Reshard(before, after), plan(before, after))
            return [*notes, *more, *moves, Paragraph(self._engine.code(before, after), "code")]

        return self._panel("Reshard", document, widgets.Label("Reshard to"), second.widget)

    def _collective_panel(self) -> Widget:
        run = self._slow(self._engine.run_collective, "Running")
        name = Choice("Collective", [(n, n) for n in self._engine.collectives], self._paint)
        axis = Choice("Axis", [("", "")], self._paint)

        def document() -> Document:
            mesh = _parse_mesh(self._mesh.value)
            axis.offer([(a, a) for a in mesh.axes], axis.value)
            record, before, after, code = run(mesh, name.value, axis.value)
            diagrams = [
                part for c in record.collectives for part in movement.collective_document(c)
            ]
            alone = [Paragraph(f"Axis {axis.value} has one device, so nothing moves.")]
            table = _run_table(record.mesh, axis.value, before, after)
            return [*report.heading(record), *(diagrams or alone), table, Paragraph(code, "code")]

        return self._panel("Collective", document, name.widget, axis.widget)

    def _ragged_panel(self) -> Widget:
        run = self._slow(self._engine.run_exchange, "Running")
        matrix, live = SendMatrix(self._paint), column()

        def document() -> Document:
            record, code = run(matrix.counts)
            settings = settings_of(live)
            replace_children(live, exchange_widget(record.exchanges))
            restore(live, {key: x for key, x in settings.items() if key[0] != "Transfer"})
            return [*report.heading(record), Paragraph(code, "code")]

        return self._panel("Ragged", document, matrix.widget, between=[live])
