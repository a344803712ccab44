"""Controls that plan a cell or a function again with other specs or another mesh shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import ipywidgets as widgets

from shardbook.analysis.choices import SpecRules, factorisations
from shardbook.analysis.folding import Folded, bytes_per_device, chosen_together
from shardbook.model.chips import targets_of
from shardbook.model.layout import Spec
from shardbook.model.notation import array_type, short_name
from shardbook.model.record import Record, Value
from shardbook.views.drawings.blocks import block_shape
from shardbook.views.pages import report
from shardbook.views.pages.comparison import changes_table
from shardbook.views.render.document import Document, Fold, Paragraph, Part
from shardbook.views.render.scene import shortened
from shardbook.views.widgets.controls import (
    Choice,
    SpecPicker,
    Widget,
    busy,
    column,
    page,
    repaint,
    row,
    show,
)
from shardbook.views.widgets.search import Tell, finder

Key = tuple[str, str]
"""An array's role and name."""
Changes = Mapping[Key, Spec]
Planner = Callable[[tuple[int, ...], Changes], tuple[str, Callable[[], Record]]]
"""Gives the code for a choice, such as the whole cell, and a function that compiles it."""
_MOST_ROWS = 6
_MOST_LINES_UNFOLDED = 6
_HINT = Paragraph("Choose something else above. Your variables stay as they are.", "muted")
_WAY_OUT = Paragraph(
    "Under shard_map the body works on blocks, so these specs may need another body.", "muted"
)


class _Plan(NamedTuple):
    record: Record | None
    figures: Document
    picture: Document


def _label(group: Folded[Value]) -> str:
    value, count = group.first, len(group.items)
    text = f"{value.role} {short_name(group.name, 44)} {array_type(value.dtype, value.shape)}"
    return text + (f", {count} arrays" if count > 1 else "")


def _to_copy(code: str) -> list[Part]:
    first, *body = code.split("\n")
    if not first.startswith("%%"):
        return [Paragraph(code, "code")]
    how = "The whole cell. Click it to select it, then copy it."
    if len(body) <= _MOST_LINES_UNFOLDED:
        return [Paragraph(how, "muted"), Paragraph(code, "code")]
    return [Paragraph(first, "code"), Fold(how, [Paragraph(code, "code")])]


def _targets(record: Record) -> list[str]:
    """The report's own, and then others with as many chips as it has devices."""
    own = [str(record.estimate.target)] if record.estimate else []
    return list(dict.fromkeys([*own, *targets_of(len(record.mesh.devices))]))


class WhatIf:
    def __init__(
        self,
        original: Record,
        values: Sequence[Value],
        planner: Planner,
        manual: Sequence[str] = (),
        *,
        keeps_mesh: bool = False,
        find: Callable[[str, Tell], Widget] | None = None,
    ) -> None:
        self._original, self._manual, self._planner = original, manual, planner
        self._keeps_mesh = keeps_mesh
        self._values = {(value.role, value.name): value for value in values}
        self._changes: dict[Key, Spec] = {}
        self._latest: dict[Key, Value] = {}
        self._plan = lru_cache(maxsize=128)(self._compile)
        self._mesh: Choice[tuple[int, ...]] = Choice(
            "Mesh", [("", original.mesh.sizes)], self._update
        )
        show(self._mesh.widget, not keeps_mesh)
        self._pickers: list[tuple[Callable[[], list[Key]], SpecPicker]] = []
        self._status, self._figures = widgets.HTML(), page()
        self._view = page([_HINT]).add_class("sb-copy")
        reset = widgets.Button(description="Reset").add_class("sb-tab")
        reset.on_click(lambda _: self._reset())
        controls = column(row(self._mesh.widget, reset, self._status), *self._spec_rows())
        top = row(controls, self._figures)
        top.layout.align_items = "flex-start"
        self._offer()
        searching = finder(_targets(original), find) if find else ()
        self.widget = column(top, self._view, *searching)

    def _spec_rows(self) -> list[Widget]:
        keys = list(self._values)
        if len(keys) > _MOST_ROWS:
            groups = chosen_together(list(self._values.values()))
            groups.sort(key=lambda x: (x.first.role != "input", -bytes_per_device(x.items)))
            options = [(_label(x), [(v.role, v.name) for v in x.items]) for x in groups]
            chooser = Choice("Array", options, self._offer)
            return [row(chooser.widget), self._picker(lambda: chooser.value)]
        captions = [
            Paragraph(f"{v.role} {array_type(v.dtype, v.shape)}", lead=shortened(v.name, 24))
            for v in self._values.values()
        ]
        longest = max((len(caption.lead + caption.text) for caption in captions), default=0)
        rows = []
        for key, caption in zip(keys, captions):
            name = page([caption])
            name.layout.width = f"{longest + 3}ch"
            rows.append(row(name, self._picker(lambda key=key: [key])))  # type: ignore[misc]
        return rows

    def _picker(self, keys: Callable[[], list[Key]]) -> Widget:
        def changed() -> None:
            self._changes.update(dict.fromkeys(keys(), picker.spec))
            self._update()

        picker = SpecPicker(changed)
        self._pickers.append((keys, picker))
        return picker.widget

    def _value(self, key: Key) -> Value:
        return self._latest.get(key, self._values[key])

    def _spec(self, key: Key) -> Spec:
        layout = self._value(key).layout
        return self._changes.get(key, layout and layout.spec or ())

    def _rules(self, key: Key, sizes: tuple[int, ...]) -> SpecRules:
        value, mesh = self._value(key), dict(zip(self._original.mesh.axes, sizes))
        if value.role == "input" or not self._manual:
            return SpecRules(value.shape, mesh)
        # A manual axis joins the body's blocks, so it need not divide them.
        block = block_shape(value, self._manual)
        return SpecRules(block, mesh | dict.fromkeys(self._manual, 1), value.varying or ())

    def _offer(self) -> None:
        mesh, current = self._original.mesh, self._mesh.value
        binding = [
            key
            for key, value in self._values.items()
            if value.role == "input" or value.requested or key in self._changes
        ]
        others = (
            [current] if self._keeps_mesh else factorisations(len(mesh.devices), len(mesh.axes))
        )
        shapes = [
            sizes
            for sizes in others
            if sizes == current or all(self._rules(k, sizes).fits(self._spec(k)) for k in binding)
        ]
        self._mesh.offer(
            [(" ".join(f"{a}={n}" for a, n in zip(mesh.axes, s)), s) for s in shapes], current
        )
        for keys, picker in self._pickers:
            picker.offer(self._rules(keys()[0], current), self._spec(keys()[0]))

    def _compile(self, sizes: tuple[int, ...], changes: tuple[tuple[Key, Spec], ...]) -> _Plan:
        code, plan = self._planner(sizes, dict(changes))
        to_copy = _to_copy(code)
        with busy(self._status, "Compiling"):
            try:
                record = plan()
            except Exception as error:
                why = Paragraph(
                    f"{type(error).__name__}: {error}", "error", "This cannot be planned."
                )
                return _Plan(None, [], [*to_copy, why, *([_WAY_OUT] if self._manual else [])])
        figures = [changes_table(self._original, record)]
        return _Plan(record, figures, [*to_copy, *report.answer(record).parts])

    def _update(self) -> None:
        def picture() -> Document:
            plan = self._plan(self._mesh.value, tuple(sorted(self._changes.items())))
            if plan.record:
                self._latest = {(v.role, v.name): v for v in plan.record.values if v.layout}
            repaint(self._figures, lambda: plan.figures)
            return plan.picture

        repaint(self._view, picture)
        self._offer()

    def _reset(self) -> None:
        sizes = self._original.mesh.sizes
        self._changes, self._latest = {}, {}
        self._mesh.offer([("", sizes)], sizes)
        repaint(self._figures, list)
        repaint(self._view, lambda: [_HINT])
        self._offer()
