"""Small bar charts: one amount to a row, or several stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardbook.views.render.scene import (
    FAULT,
    INK,
    Box,
    Hotspot,
    Label,
    Rects,
    Scene,
    shortened,
    text_width,
)

_WIDTH, _TOP, _PITCH, _SIZE = 380, 18, 15, 10
_SHORTEST_TRACK = 80
_FARTHEST_LIMIT = 4
"""In longest bars. Farther than that, its line would flatten them."""


class Piece(NamedTuple):
    amount: float
    fill: str
    tip: str = ""


class Bar(NamedTuple):
    label: str
    pieces: Sequence[Piece]
    text: str
    limit: float = 0
    is_fault: bool = False

    @property
    def amount(self) -> float:
        return sum(piece.amount for piece in self.pieces)


def bar_chart(title: str, bars: Sequence[Bar], key: Mapping[str, str] | None = None) -> Scene:
    """``key`` gives the fill of each kind of piece."""
    scene, labels = Scene(), [shortened(bar.label, 22) for bar in bars]
    scene.write(Label(0, 7, title, 11, bold=True))
    left = max((text_width(label, _SIZE) for label in labels), default=0) + 6
    right = max((text_width(bar.text, _SIZE) for bar in bars), default=0) + 8
    track, longest = (
        max(_WIDTH - left - right, _SHORTEST_TRACK),
        max([b.amount for b in bars] or [0]),
    )
    limits = [bar.limit if bar.limit <= _FARTHEST_LIMIT * longest else 0 for bar in bars]
    scale = track / (max([longest, *limits]) or 1)
    for number, (label, bar, limit) in enumerate(zip(labels, bars, limits)):
        x, y, ink = left, _TOP + _PITCH * number, FAULT if bar.is_fault else INK
        scene.items.append(Label(left - 6, y + 6, label, _SIZE, "end", ink, bold=bar.is_fault))
        for amount, fill, tip in (piece for piece in bar.pieces if piece.amount):
            box = Box(x, y, max(amount * scale, 0.5), 12)
            scene.items.append(Rects([box], fill))
            scene.hotspots += [Hotspot(box, tip)] if tip else []
            x += amount * scale
        if limit:
            scene.items.append(Rects([Box(left + limit * scale - 1, y - 1.5, 2, _PITCH)], ink))
        scene.write(Label(left + track + 6, y + 6, bar.text, _SIZE, fill=ink, bold=bar.is_fault))
    entries = {**(key or {}), **({"capacity": INK} if any(limits) else {})}
    add_key(scene, entries, max(scene.width, _WIDTH))
    return scene


def add_key(scene: Scene, fills: Mapping[str, str], width: float) -> None:
    """Below what the scene has, in lines of at most that width."""
    x, y = 0.0, scene.height + 9
    for text, fill in fills.items():
        length = text_width(text, _SIZE) + 26
        if x and x + length > width + 12:
            x, y = 0, y + _PITCH
        scene.items.append(
            Rects([Box(x + 4, y - 6, 2, 12) if fill == INK else Box(x, y - 5, 10, 10)], fill)
        )
        scene.write(Label(x + 14, y, text, _SIZE))
        x += length
