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

from shardbook.analysis.moves import Reshard
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import Layout
from shardbook.model.mesh import MeshInfo
from shardbook.model.record import Collective, Record, Value
from shardbook.views import arrays, movement, report
from shardbook.views.blocks import format_array
from shardbook.views.controls import (
    Choice,
    SpecPicker,
    Widget,
    busy,
    column,
    on_change,
    page,
    repaint,
    row,
    tabs,
)
from shardbook.views.document import Document, Paragraph, Table
from shardbook.views.exchange import ExchangeView

_MOST_DEVICES = 1024
_COUNTS = ((1, 2, 0, 1), (2, 0, 1, 1), (0, 1, 3, 0), (1, 1, 1, 1))
_MOST_LISTED = 16


@dataclass(frozen=True)
class Engine:
    """What the playground asks of JAX."""

    code: Callable[..., str]
    plan_reshard: Callable[[Layout, Layout], Sequence[Collective] | str]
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


class Playground:
    def __init__(self, start: Layout, engine: Engine) -> None:
        assert start.mesh
        self._engine, self._layout = engine, start
        self._status = widgets.HTML()
        self._painters: dict[Widget, Callable[[], None]] = {}
        field = {"continuous_update": False, "layout": {"width": "15em"}}
        self._shape = widgets.Text(", ".join(map(str, start.shape)), description="Shape", **field)
        self._mesh = widgets.Text(
            " ".join(f"{a}={n}" for a, n in start.mesh.shape.items()), description="Mesh", **field
        )
        self._spec = SpecPicker(lambda: self._changed(refit=False))
        self._spec.offer(start.shape, start.mesh.shape, start.spec or ())
        self._problem = page()
        panels = {
            "Layout": self._layout_panel,
            "Reshard": self._reshard_panel,
            "Collective": self._collective_panel,
            "Ragged": self._ragged_panel,
        }
        fields = (on_change(text, self._changed) for text in (self._shape, self._mesh))
        self.widget = column(
            row(*fields, self._spec.widget), self._problem, tabs(panels, "Layout"), self._status
        )

    def _changed(self, refit: bool = True) -> None:
        def read() -> Document:
            shape, mesh = _parse_shape(self._shape.value), _parse_mesh(self._mesh.value)
            if refit:
                self._spec.offer(shape, mesh.shape, self._spec.spec)
            self._layout = Layout(shape, "float32", 4).with_spec(self._spec.spec, mesh)
            for panel, paint in self._painters.items():
                if panel.layout.display != "none":
                    paint()
            return []

        repaint(self._problem, read)

    def _panel(
        self, document: Callable[[], Document], *controls: Widget
    ) -> tuple[Widget, Callable[[], None]]:
        """A hidden panel waits until it is opened again, since it may have to compile."""
        view = page()
        panel = column(row(*controls), view)
        paint = self._painters[panel] = lambda: repaint(view, document)
        panel.layout.observe(lambda change: change.new or paint(), "display")
        paint()
        return panel, paint

    def _slow(self, function: Callable[..., Any], text: str) -> Callable[..., Any]:
        @lru_cache(maxsize=128)
        def remembered(*args: Any) -> Any:
            with busy(self._status, text):
                return function(*args)

        return remembered

    def _layout_panel(self) -> Widget:
        return self._panel(lambda: layout_document(self._layout, self._engine.code(self._layout)))[
            0
        ]

    def _reshard_panel(self) -> Widget:
        plan = self._slow(self._engine.plan_reshard, "Compiling")
        second = SpecPicker(lambda: paint())
        second.spec = tuple(reversed(self._layout.spec or ()))

        def document() -> Document:
            before = self._layout
            assert before.mesh
            second.offer(before.shape, before.mesh.shape, second.spec)
            after = before.with_spec(second.spec, before.mesh)
            moves = movement.reshard_document("x", Reshard(before, after), plan(before, after))
            return [*moves, Paragraph(self._engine.code(before, after), "code")]

        panel, paint = self._panel(document, widgets.Label("Reshard to"), second.widget)
        return panel

    def _collective_panel(self) -> Widget:
        run = self._slow(self._engine.run_collective, "Running")
        name = Choice("Collective", [(n, n) for n in self._engine.collectives], lambda: paint())
        axis = Choice("Axis", [("", "")], lambda: paint())

        def document() -> Document:
            mesh = self._layout.mesh
            assert mesh
            axis.offer([(a, a) for a in mesh.axes], axis.value)
            record, before, after, code = run(mesh, name.value, axis.value)
            rows = [
                [str(d), format_array(a[:16]), format_array(b[:16])]
                for d, a, b in zip(record.mesh.devices, before, after)
            ]
            rest = [[f"and {len(rows) - _MOST_LISTED} more", "", ""]] * (len(rows) > _MOST_LISTED)
            diagrams = [
                part for c in record.collectives for part in movement.collective_document(c)
            ]
            table = Table(["device", "before", "after the real run"], rows[:_MOST_LISTED] + rest)
            return [*report.heading(record), *diagrams, table, Paragraph(code, "code")]

        panel, paint = self._panel(document, name.widget, axis.widget)
        return panel

    def _ragged_panel(self) -> Widget:
        run = self._slow(self._engine.run_exchange, "Running")
        cells = [
            [
                on_change(
                    widgets.BoundedIntText(
                        n, min=0, max=16, description=f"{src}→{dst}", layout={"width": "7em"}
                    ),
                    lambda: paint(),
                )
                for dst, n in enumerate(counts)
            ]
            for src, counts in enumerate(_COUNTS)
        ]

        def document() -> Document:
            record, code = run(tuple(tuple(cell.value for cell in line) for line in cells))
            return [
                *report.heading(record),
                *ExchangeView(record.exchanges[0]).document(),
                Paragraph(code, "code"),
            ]

        matrix = column(
            widgets.Label("Rows from each sender to each receiver"), *(row(*line) for line in cells)
        )
        panel, paint = self._panel(document, matrix)
        return panel


def sliders_widget(
    options: Mapping[str, Sequence[Any]], first: Document, document: Callable[..., Document]
) -> Widget:
    """Sliders that call ``document`` with their values."""
    status, view = widgets.HTML(), page(first)

    @lru_cache(maxsize=64)
    def visited(*positions: int) -> Document:
        with busy(status, "Running"):
            return document(
                **{name: values[at] for (name, values), at in zip(options.items(), positions)}
            )

    sliders = [
        on_change(
            widgets.SelectionSlider(
                description=name,
                options=[(str(v), at) for at, v in enumerate(values)],
                continuous_update=False,
            ),
            lambda: repaint(view, lambda: visited(*(slider.value for slider in sliders))),
        )
        for name, values in options.items()
    ]
    return column(row(*sliders, status), view)
