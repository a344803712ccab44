"""Controls that plan a cell again with other specs or another mesh shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import ipywidgets as widgets

from shardbook.analysis import choices
from shardbook.model.layout import Spec
from shardbook.model.record import Record, Value
from shardbook.views import report
from shardbook.views.comparison import comparison_table
from shardbook.views.controls import Choice, SpecPicker, Widget, busy, column, page, repaint, row
from shardbook.views.document import Document, Paragraph

Changes = Mapping[tuple[str, str], Spec]
"""New specs, by role and name."""
Planner = Callable[[tuple[int, ...], Changes], tuple[str, Callable[[], Record]]]
"""Gives the magic line for a choice, and a function that compiles it."""
_MOST_ROWS = 6
_MOST_DEVICES_WITH_HOVER = 32


class WhatIf:
    def __init__(self, original: Record, values: Sequence[Value], planner: Planner) -> None:
        self._original, self._planner = original, planner
        self._values = {(value.role, value.name): value for value in values}
        self._changes: dict[tuple[str, str], Spec] = {}
        self._latest = original
        self._plan = lru_cache(maxsize=128)(self._compile)
        self._mesh: Choice[tuple[int, ...]] = Choice(
            "Mesh", [("", original.mesh.sizes)], self._update
        )
        keys = list(self._values)
        self._rows: list[tuple[Callable[[], tuple[str, str]], SpecPicker]] = []
        lines = [row(self._mesh.widget)]
        if len(keys) > _MOST_ROWS:
            chooser = Choice("Array", [(" ".join(key), key) for key in keys], self._offer)
            lines.append(row(chooser.widget, self._picker(lambda: chooser.value)))
        for key in keys if len(keys) <= _MOST_ROWS else ():
            name = page([Paragraph(key[0], lead=key[1])])
            name.layout.min_width = "9em"
            lines.append(row(name, self._picker(lambda key=key: key)))  # type: ignore[misc]
        self._status = widgets.HTML()
        self._view = page(
            [Paragraph("Change a spec or the mesh. Your variables stay as they are.", "muted")]
        )
        self._offer()
        self.widget = column(*lines, self._status, self._view)

    def _picker(self, key: Callable[[], tuple[str, str]]) -> Widget:
        def changed() -> None:
            self._changes[key()] = picker.spec
            self._update()

        picker = SpecPicker(changed)
        self._rows.append((key, picker))
        return picker.widget

    def _state(self, key: tuple[str, str]) -> tuple[Sequence[int], Spec]:
        """The lengths that its spec must divide, and the spec."""
        value = next(
            (v for v in self._latest.values if (v.role, v.name) == key and v.layout),
            self._values[key],
        )
        spec = self._changes.get(key, value.layout and value.layout.spec or ())
        # A shard_map's blocks are joined into its output, so any axis will do, and all divide 0.
        joined = value.role == "output" and self._original.title == "%%shard_map"
        return [0] * len(value.shape) if joined else value.shape, spec

    def _offer(self) -> None:
        mesh = self._original.mesh
        binding = [
            self._state(key)
            for key, value in self._values.items()
            if value.role == "input" or value.requested or key in self._changes
        ]

        def suits(sizes: tuple[int, ...]) -> bool:
            shape = dict(zip(mesh.axes, sizes))
            return all(
                choices.fits(axes, [n], shape)
                for lengths, spec in binding
                for n, axes in zip(lengths, spec)
            )

        current = self._mesh.value
        shapes = [
            s
            for s in choices.factorisations(len(mesh.devices), len(mesh.axes))
            if s == current or suits(s)
        ]
        self._mesh.offer(
            [(" ".join(f"{a}={n}" for a, n in zip(mesh.axes, s)), s) for s in shapes], current
        )
        for key, picker in self._rows:
            lengths, spec = self._state(key())
            picker.offer(lengths, dict(zip(mesh.axes, current)), spec)

    def _compile(
        self, sizes: tuple[int, ...], changes: frozenset[tuple[tuple[str, str], Spec]]
    ) -> tuple[str, Record | str, Document]:
        line, plan = self._planner(sizes, dict(changes))
        with busy(self._status, "Compiling"):
            try:
                record = plan()
            except Exception as error:
                return line, f"{type(error).__name__}: {error}", ()
        table = comparison_table(["original", "what if"], [self._original, record])
        return line, record, [table, *report.answer(record)]

    def _document(self) -> Document:
        line, record, parts = self._plan(self._mesh.value, frozenset(self._changes.items()))
        if isinstance(record, str):
            return [Paragraph(line, "code"), Paragraph(record, "error", "This cannot be planned.")]
        self._latest = record
        return [Paragraph(line, "code"), *parts]

    def _update(self) -> None:
        # On a large mesh, hotspots are most of what the browser has to lay out.
        few = len(self._original.mesh.devices) <= _MOST_DEVICES_WITH_HOVER
        repaint(self._view, self._document, hover=few)
        self._offer()
