import numpy as np
import pytest
from scenes import assert_legible, packed

from shardbook.model.exchange import Exchange
from shardbook.model.source import Source
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.render.as_scene import to_scene
from shardbook.views.render.document import to_text
from shardbook.views.render.scene import Label


@pytest.mark.parametrize(
    ("devices", "most"), [(2, 3), (8, 4), (8, 5000), (12, 9), (64, 9), (512, 3)]
)
@pytest.mark.parametrize("choice", [{}, {"sender": 1}, {"receiver": 0, "step": 1}])
def test_exchanges_stay_legible(devices, most, choice):
    assert_legible(to_scene(ExchangeView(packed(devices, most)[0], **choice).document()))


def test_hovering_a_ribbon_marks_its_numbers():
    exchange, sizes = packed(4, 4)
    scene = ExchangeView(exchange).document()[1].scene
    assert len(scene.hotspots) == np.count_nonzero(sizes)
    labels = [item for item in scene.items if isinstance(item, Label)]
    for spot, t in zip(scene.hotspots, sorted(exchange.transfers, key=lambda t: -t.size)):
        marked = [
            next(
                x.text for x in labels if abs(x.x - b.x - b.w / 2) + abs(x.y - b.y - b.h / 2) < 0.1
            )
            for b in spot.marks[2:]
        ]
        assert marked == list(map(str, (t.src_offset, t.size, t.dst_offset, t.size)))
        assert spot.area.start.w + 0.5 == pytest.approx(34 * t.size, rel=0.35)


def test_a_filtered_exchange_pages_through_every_transfer():
    exchange, sizes = packed(64, 4)
    peers, seen = np.flatnonzero(sizes[1]).tolist(), []
    for step in range(16, len(peers) + 16, 16):
        scene = ExchangeView(exchange, sender=1, step=min(step, len(peers))).document()[1].scene
        seen += sorted(
            int(spot.tip.split("device ")[2].split(":")[0]) for spot in scene.hotspots if spot.marks
        )
    assert seen == peers


def test_a_filter_shows_its_own_group():
    (first, _), (second, sizes) = packed(8, 4), packed(8, 4, seed=1)
    groups = tuple(range(0, 16, 2)), tuple(range(1, 16, 2))
    arguments = np.concatenate([first.arguments, second.arguments])
    exchange = Exchange(Source(2), ("x",), groups, arguments, 24, 24, 4)
    text = to_text(ExchangeView(exchange, sender=3).document())
    assert " ".join(map(str, ["from 3", *sizes[1]])) in " ".join(text.split())
    assert "from 2" not in text
    assert_legible(to_scene(ExchangeView(exchange, sender=3, receiver=2).document()))
