"""A scene as SVG. Hovering needs no script and no ids: each hotspot holds its own outlines."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

from shardbook.views.scene import FONT, Band, Box, Hotspot, Item, Label, Rects, Scene

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_HOVER = (
    "<style>.sb-hot{fill:none;pointer-events:all}.sb-mark{display:none;pointer-events:none}"
    ".sb-hot:hover{stroke:currentColor;stroke-width:2}.sb-hot:hover+.sb-mark{display:inline;"
    "fill:#fff;fill-opacity:.25;stroke:currentColor;stroke-width:2.5}</style>"
)
_MARGIN = 10


def escape(text: str) -> str:
    """Also hides dollars, which MathJax would take for mathematics."""
    return html.escape(_NOT_XML.sub("\ufffd", text)).replace("$", "&#36;")


def _boxes(boxes: Iterable[Box]) -> str:
    return "".join([f"M{x:.5g} {y:.5g}h{w:.4g}v{h:.4g}h{-w:.4g}z" for x, y, w, h in boxes])


def _band(band: Band) -> str:
    p = [f"{x:.5g} {y:.5g}" for x, y in band.outline()]
    return f"M{p[0]}C{p[1]} {p[2]} {p[3]}L{p[4]}C{p[5]} {p[6]} {p[7]}z"


def _item(item: Item) -> str:
    if isinstance(item, Label):
        style = f' text-anchor="{item.anchor}"' if item.anchor != "start" else ""
        style += f' opacity="{item.opacity}"' if item.opacity < 1 else ""
        style += ' font-weight="bold"' if item.bold else ""
        return (
            f'<text x="{item.x:.5g}" y="{item.y + item.size * 0.35:.5g}" font-size="{item.size:g}" '
            f'fill="{item.fill}"{style}>{escape(item.text)}</text>'
        )
    path, width = (
        (_boxes(item.boxes), item.width) if isinstance(item, Rects) else (_band(item), 1.5)
    )
    style = f' fill-opacity="{item.opacity:.2f}"' if item.opacity < 1 else ""
    if item.stroke:
        style += f' stroke="{item.stroke}" stroke-width="{width:g}"'
        style += ' stroke-dasharray="3 2"' if item.dashed else ""
    return f'<path d="{path}" fill="{item.fill or "none"}"{style}/>' if path else ""


def _hotspot(spot: Hotspot) -> str:
    area = _band(spot.area) if isinstance(spot.area, Band) else _boxes([spot.area])
    marks = f'<path class="sb-mark" d="{_boxes(spot.marks)}"/>' if spot.marks else ""
    return f'<path class="sb-hot" d="{area}"><title>{escape(spot.tip)}</title></path>{marks}'


def _content(scene: Scene, hover: bool) -> Iterator[str]:
    yield from map(_item, scene.items)
    for x, y, part in scene.parts:
        yield f'<g transform="translate({x:.5g} {y:.5g})">'
        yield from _content(part, hover)
        yield "</g>"
    if hover:
        yield from map(_hotspot, scene.hotspots)


def to_svg(scene: Scene, *, themed: bool = False, hover: bool = True) -> str:
    """``themed`` takes the page's colours. Otherwise it stands alone, dark on white."""
    margin = 2 if themed else _MARGIN
    width, height = scene.width + 2 * margin, scene.height + 2 * margin
    paper = f'<path d="{_boxes([Box(-margin, -margin, width, height)])}" fill="#fff"/>'
    colours = "" if themed else ' color="#1a1a1a"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-margin} {-margin} {width:.0f} {height:.0f}" role="img" xml:space="preserve" '
        f'font-family="{FONT},Menlo,Consolas,monospace"{colours}>'
        f"{_HOVER * hover}{'' if themed else paper}{''.join(_content(scene, hover))}</svg>"
    )
