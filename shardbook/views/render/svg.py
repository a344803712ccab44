"""A scene as SVG. Hovering needs no script and no ids: each hotspot holds its own outlines."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal

from shardbook.views.render.scene import FONT, Band, Box, Hotspot, Item, Label, Mover, Rects, Scene

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SPECIAL = re.compile(f"[&<>\"'$]|{_NOT_XML.pattern}")
HOVER_STYLE = (
    ".sb-hot{fill:none;pointer-events:all}.sb-mark{display:none;pointer-events:none}"
    ".sb-hot:hover{stroke:currentColor;stroke-width:2}.sb-hot:hover+.sb-mark{display:inline;"
    "fill:#fff;fill-opacity:.25;stroke:currentColor;stroke-width:2.5}"
)
# In an <img>, the preferred scheme is that of the page around it.
_DARK = "@media(prefers-color-scheme:dark){.sb-paper{fill:#111}.sb-paper~*{color:#e6e6e6}}"
Medium = Literal["page", "file", "still"]
"""In a page it takes the page's colours and ``HOVER_STYLE``: a style that came with each repaint
would make the browser restyle everything. A file is on white, and a still follows the theme."""
_MARGIN = 10
_SMALLEST_SCALE = 0.75
"""In a narrow window a picture shrinks this far, and then scrolls."""


def escape(text: str) -> str:
    """Also hides dollars, which MathJax would take for mathematics."""
    if not _SPECIAL.search(text):
        return text
    return html.escape(_NOT_XML.sub("\ufffd", text)).replace("$", "&#36;")


@lru_cache(maxsize=4096)
def _number(value: float) -> str:
    """Cached, as are boxes and styles, because a grid repeats each many times."""
    return f"{value:.5g}"


@lru_cache(maxsize=256)
def _outline(width: float, height: float) -> str:
    return f"h{width:.5g}v{height:.5g}h-{width:.5g}z"


@lru_cache(maxsize=4096)
def _box(box: Box) -> str:
    x, y, w, h = box
    return f"M{_number(x)} {_number(y)}{_outline(w, h)}"


@lru_cache(maxsize=256)
def _text_style(size: float, anchor: str, fill: str, opacity: float, bold: bool) -> str:
    style = f'font-size="{size:g}" fill="{fill}"'
    style += f' text-anchor="{anchor}"' if anchor != "start" else ""
    style += f' fill-opacity="{opacity}"' if opacity < 1 else ""
    style += ' font-weight="bold"' if bold else ""
    return style


def _boxes(boxes: Iterable[Box]) -> str:
    return "".join(map(_box, boxes))


def _band(band: Band) -> str:
    p = [f"{x:.5g} {y:.5g}" for x, y in band.outline()]
    return f"M{p[0]}C{p[1]} {p[2]} {p[3]}L{p[4]}C{p[5]} {p[6]} {p[7]}z"


def _labels(style: str, labels: Iterable[Label]) -> str:
    texts = (
        f'<text x="{_number(x)}" y="{_number(y + size * 0.35)}">{escape(text)}</text>'
        for x, y, text, size, *_ in labels
    )
    return f"<g {style}>{''.join(texts)}</g>"


def _shape(item: Rects | Band) -> str:
    path = _boxes(item.boxes) if isinstance(item, Rects) else _band(item)
    style = f' fill-opacity="{item.opacity:.2f}"' if item.opacity < 1 else ""
    if item.stroke:
        style += f' stroke="{item.stroke}" stroke-width="{item.width:g}"'
        style += ' stroke-dasharray="3 2"' if item.dashed else ""
    return f'<path d="{path}" fill="{item.fill or "none"}"{style}/>' if path else ""


def _path(shape: Box | Band | list[Box | Band]) -> str:
    if isinstance(shape, Band):
        return _band(shape)
    return _box(shape) if isinstance(shape, Box) else "".join(map(_path, shape))


def _hotspot(spot: Hotspot) -> str:
    area, tip, marks, pick = spot
    hot = f'<path class="sb-hot" d="{_path(area)}"><title>{escape(tip)}</title></path>'
    if marks:
        hot += f'<path class="sb-mark" d="{_boxes(marks)}"/>'
    return f'<a href="#sb-{pick}" data-pick="{pick}" tabindex="-1">{hot}</a>' if pick else hot


def _mover(mover: Mover) -> str:
    band, start, seconds = mover
    p, width = [f"{x:.5g} {y:.5g}" for x, y in band.outline()], min(band.start.w, band.end.w)
    way = f"offset-path:path('M{p[0]}C{p[1]} {p[2]} {p[3]}')"
    return (
        f'<path class="sb-move" d="{_box(Box(0, -6, width, 12))}" fill="{band.fill}" '
        f'style="{way};animation-delay:{start:g}s;animation-duration:{seconds:g}s"/>'
    )


def _shared_style(item: Item) -> str:
    return _text_style(*item[3:]) if isinstance(item, Label) else ""


def _content(scene: Scene, medium: Medium) -> Iterator[str]:
    for style, run in itertools.groupby(scene.items, _shared_style):
        items: Any = run
        yield _labels(style, items) if style else "".join(map(_shape, items))
    for x, y, part in scene.parts:
        yield f'<g transform="translate({x:.5g} {y:.5g})">'
        yield from _content(part, medium)
        yield "</g>"
    if medium == "page":
        yield from map(_mover, scene.movers)
        yield from map(_hotspot, scene.fine_hotspots())
    if medium != "still":
        yield from map(_hotspot, scene.hotspots)


def to_svg(scene: Scene, medium: Medium = "file", css_class: str = "") -> str:
    is_alone = medium != "page"
    margin = _MARGIN if is_alone else 2
    width, height = scene.width + 2 * margin, scene.height + 2 * margin
    # Chromium does not pass xml:space down to the text, and tables are aligned with spaces.
    own_style = (
        f"<style>svg text{{white-space:pre}}{HOVER_STYLE if medium == 'file' else _DARK}</style>"
    )
    paper = f'<path class="sb-paper" d="{_box(Box(-margin, -margin, width, height))}" fill="#fff"/>'
    style = (
        ' color="#1a1a1a"' if is_alone else f' style="min-width:{width * _SMALLEST_SCALE:.0f}px"'
    )
    style += f' class="{css_class}"' if css_class else ""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-margin} {-margin} {width:.0f} {height:.0f}" role="img" xml:space="preserve" '
        f'font-family="{FONT},Menlo,Consolas,monospace"{style}>'
        f"{own_style + paper if is_alone else ''}{''.join(_content(scene, medium))}</svg>"
    )
