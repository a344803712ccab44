"""A whole document as one scene, for stills, SVG files and matplotlib."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from shardbook.views.render.document import (
    Document,
    Drawing,
    Fold,
    Notice,
    Part,
    Row,
    Table,
    rendered,
)
from shardbook.views.render.scene import ACCENT, FAULT, INK, MUTED, Box, Label, Rects, Scene

_PAGE_WIDTH = 1040
_WRAP = 140
_LINE = 15
_TONE_COLOURS = {"error": FAULT, "warning": "#E69F00", "note": ACCENT}


def _lines_scene(lines: Sequence[str], *, bold_first: bool = False, opacity: float = 1.0) -> Scene:
    scene = Scene()
    for number, line in enumerate(lines):
        scene.write(
            Label(0, 8 + _LINE * number, line, opacity=opacity, bold=bold_first and not number)
        )
    return scene


def _table_scene(table: Table) -> Scene:
    if not table.stacked:
        return _lines_scene(table.lines(), bold_first=bool(table.header))
    header, *rows = (f"    {line}".rstrip() for line in table.stacked.lines())
    lines = [header, *(line for pair in zip(table.captions, rows) for line in pair if line)]
    scene = _lines_scene(lines, bold_first=True)
    captioned = (number for number, line in enumerate(lines) if line in table.captions)
    strips = [Box(-2, _LINE * number, scene.width + 2, _LINE) for number in captioned]
    scene.items.insert(0, Rects(strips, INK, 0.07))
    return scene


def _scene(part: Part) -> Scene:
    if isinstance(part, Drawing):
        return part.scene
    if isinstance(part, Table):
        scene = _table_scene(part.head)
        if part.is_long:
            scene.place(_lines_scene([part.rest], opacity=MUTED), 0, scene.height)
        return scene
    if isinstance(part, Fold):
        return Scene()
    if isinstance(part, Notice):
        return _scene(part.flat)
    scene = Scene()
    if isinstance(part, Row):
        x = y = 0.0
        for inner in map(_scene, part.parts):
            if x and x + inner.width > _PAGE_WIDTH:
                x, y = 0, scene.height + 12
            scene.place(inner, x, y)
            x += inner.width + 28
        return scene
    lines = part.full_text.split("\n")
    if part.tone != "code":
        lines = [wrapped for line in lines for wrapped in textwrap.wrap(line, _WRAP)]
    opacity = MUTED if part.tone == "muted" else 1.0
    words = _lines_scene(lines, bold_first=part.tone == "heading", opacity=opacity)
    if part.tone not in _TONE_COLOURS:
        return words
    scene.items.append(Rects([Box(0, 0, 4, words.height)], _TONE_COLOURS[part.tone]))
    scene.place(words, 10, 0)
    return scene


def to_scene(document: Document) -> Scene:
    page = Scene()
    for scene in rendered(document, _scene):
        page.place(scene, 0, page.height + 8 if page.parts and scene.height else page.height)
    return page
