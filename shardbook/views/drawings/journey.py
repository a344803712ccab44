"""Senders, experts and senders again, with a ribbon for each leg of each path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from shardbook.analysis.journeys import Path, Place
from shardbook.model.exchange import Exchange
from shardbook.model.flow import Buffer
from shardbook.views.drawings.ribbons import ROW_WIDTH, Side, band_between, draw_side, lay_out
from shardbook.views.drawings.row_buffers import are_few, clipped, row_buffer
from shardbook.views.render.scene import (
    FAULT,
    GREY,
    INK,
    Band,
    Box,
    Hotspot,
    Label,
    Mover,
    Rects,
    Scene,
)

LEG_SECONDS = 0.7
_MOST_ROWS_PICKED_SINGLY = 128
_NAMES_ROOM = 14
_CROSS = 9


class JourneyDrawing:
    def __init__(
        self,
        dispatch: Exchange,
        combine: Exchange,
        paths: Sequence[Path],
        tip: Callable[[Path], str],
    ) -> None:
        self._dispatch, self._combine, self._paths, self._tip = dispatch, combine, paths, tip
        self._colours = {device: n for n, device in enumerate(dispatch.devices)}
        self._lengths = dispatch.operand_rows, dispatch.output_rows, combine.output_rows
        self.is_by_row = are_few(
            ((x.start or x.middle).device, x.middle.device, x.size) for x in paths
        )

    def _colour(self, path: Path) -> int:
        return self._colours[(path.start or path.middle).device]

    def _buffers(self, stage: int, *, of_all: bool) -> list[Buffer]:
        values = self._dispatch.sent_by, self._dispatch.received_by, self._combine.received_by
        paths, slices = self._paths, defaultdict(list)
        for path in paths:
            if place := _places(path)[stage]:
                slices[place.device].append((place.row, path.size, self._colour(path)))
        senders = {path.start.device for path in paths if path.start}
        shown = [d for d in self._colours if of_all or d in slices or (stage != 1 and d in senders)]
        return [
            row_buffer(
                d,
                self._lengths[stage],
                slices[d],
                values[stage](d),
                singly=self.is_by_row,
                shows_unused=False,
            )
            for d in shown or self._dispatch.devices[:1]
        ]

    def _shapes(
        self, sides: Sequence[Side], path: Path, opacity: float
    ) -> tuple[list[Box], list[Band]]:
        stops = [
            place and side.box(place.device, *clipped(place.row, path.size, length))
            for side, place, length in zip(sides, _places(path), self._lengths)
        ]
        start, middle, end = stops
        assert middle
        below = middle._replace(h=middle.h + _NAMES_ROOM)
        legs = [
            band_between(a, b, self._colour(path), opacity)
            for a, b in ((start, middle), (below, end))
            if a and b
        ]
        return list(filter(None, stops)), legs if path.start else [
            x._replace(fill=GREY) for x in legs
        ]

    def scene(self, lit: Collection[Path], *, of_all: bool, moves: bool) -> Scene:
        """``of_all`` also draws the devices that no path touches."""
        scene = Scene()
        sides = lay_out(
            [self._buffers(n, of_all=of_all) for n in range(3)], ROW_WIDTH, squeezes=True
        )
        names = [draw_side(scene, *each) for each in zip(sides, ("senders", "experts", "back"))]
        for path in self._paths:
            scene.items += self._shapes(sides, path, 0.1 if lit else 0.6)[1]
        for path in self._paths:
            if path.is_lost:
                boxes, legs = self._shapes(sides, path, 0)
                scene.items += [
                    leg._replace(fill=FAULT, opacity=0.45, stroke=FAULT, dashed=True)
                    for leg in legs
                ]
                scene.items.append(Rects(boxes, stroke=FAULT, width=2.5))
                x, y, w, _ = boxes[-1]
                if w >= _CROSS:
                    scene.items.append(
                        Label(x + w / 2, y - 8, "×", _CROSS * 1.5, "middle", bold=True)
                    )
        for path in lit:
            boxes, legs = self._shapes(sides, path, 0.9)
            scene.items += [
                leg._replace(stroke=FAULT if path.is_lost else INK, width=1) for leg in legs
            ]
            scene.items.append(Rects(boxes, stroke=FAULT if path.is_lost else INK, width=2))
            scene.movers += [
                Mover(x, n * LEG_SECONDS, LEG_SECONDS) for n, x in enumerate(legs) if moves
            ]
        self._add_hotspots(scene, sides, names)
        return scene

    def _add_hotspots(
        self, scene: Scene, sides: Sequence[Side], names: Sequence[dict[int, Box]]
    ) -> None:
        paths = sorted(self._paths, key=lambda path: -path.size)
        if sum(path.size for path in paths) <= _MOST_ROWS_PICKED_SINGLY:
            paths = [path.part(row, 1) for path in paths for row in range(path.size)]
        for path in paths:
            boxes, legs = self._shapes(sides, path, 1)
            pick = f"row-{path.start.device}-{path.start.row}" if path.start else ""
            scene.hotspots.append(Hotspot([*boxes, *legs], self._tip(path), pick=pick))
        for role, boxes_by_device in zip(("sender", "expert", "sender"), names):
            tip = "Click to follow the rows of this " + role
            scene.hotspots += [
                Hotspot(box, tip, pick=f"{role}-{d}") for d, box in boxes_by_device.items()
            ]


def _places(path: Path) -> tuple[Place | None, ...]:
    return path.start, path.middle, path.end
