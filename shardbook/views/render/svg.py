"""A scene as SVG. Hovering needs no script and no ids: each hotspot holds its own outlines."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from shardbook.views.render.scene import FONT, Band, Box, Hotspot, Item, Label, Rects, Scene

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SPECIAL = re.compile(f"[&<>\"'$]|{_NOT_XML.pattern}")
HOVER_STYLE = (
    ".sb-hot{fill:none;pointer-events:all}.sb-mark{display:none;pointer-events:none}"
    ".sb-hot:hover{stroke:currentColor;stroke-width:2}.sb-hot:hover+.sb-mark{display:inline;"
    "fill:#fff;fill-opacity:.25;stroke:currentColor;stroke-width:2.5}"
)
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


def _hotspot(spot: Hotspot) -> str:
    area, tip, marks, pick = spot
    path = _band(area) if isinstance(area, Band) else _box(area)
    hot = f'<path class="sb-hot" d="{path}"><title>{escape(tip)}</title></path>'
    if pick:
        return f'<a href="#sb-{pick}" data-pick="{pick}" tabindex="-1">{hot}</a>'
    if not marks:
        return hot
    return (
        f'{hot}<path class="sb-mark" d="{_box(marks[0]) if len(marks) == 1 else _boxes(marks)}"/>'
    )


def _shared_style(item: Item) -> str:
    return _text_style(*item[3:]) if isinstance(item, Label) else ""


def _content(scene: Scene, hover: bool) -> Iterator[str]:
    for style, run in itertools.groupby(scene.items, _shared_style):
        items: Any = run
        yield _labels(style, items) if style else "".join(map(_shape, items))
    for x, y, part in scene.parts:
        yield f'<g transform="translate({x:.5g} {y:.5g})">'
        yield from _content(part, hover)
        yield "</g>"
    if hover:
        yield from map(_hotspot, scene.hotspots)


def to_svg(scene: Scene, *, themed: bool = False, hover: bool = True) -> str:
    """``themed`` takes the page's colours, and its ``HOVER_STYLE``: a style that came with each
    repaint would make the browser restyle the whole page. Otherwise it stands alone, on white."""
    margin = 2 if themed else _MARGIN
    width, height = scene.width + 2 * margin, scene.height + 2 * margin
    # Chromium does not pass xml:space down to the text, and tables are aligned with spaces.
    own_style = f"<style>svg text{{white-space:pre}}{HOVER_STYLE * hover}</style>"
    paper = f'<path d="{_boxes([Box(-margin, -margin, width, height)])}" fill="#fff"/>'
    style = f' style="min-width:{width * _SMALLEST_SCALE:.0f}px"' if themed else ' color="#1a1a1a"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-margin} {-margin} {width:.0f} {height:.0f}" role="img" xml:space="preserve" '
        f'font-family="{FONT},Menlo,Consolas,monospace"{style}>'
        f"{'' if themed else own_style + paper}{''.join(_content(scene, hover))}</svg>"
    )
