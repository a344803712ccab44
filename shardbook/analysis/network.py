"""How long a collective takes on a target's links, and which of them it holds meanwhile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardbook.model.chips import Chip
from shardbook.model.hardware import Place, Placement, Target
from shardbook.model.mesh import MeshInfo
from shardbook.model.record import KINDS, Collective

# Sets of links are bit masks. A torus's own follow these.
_WITHIN, _BETWEEN = 1, 2
_FIRST_TORUS_BIT = 2
# TPU7x's two halves are joined by six times one link between chips.
_LINKS_WITHIN_A_CHIP = 6
Groups = tuple[tuple[int, ...], ...]


class Price(NamedTuple):
    latency: float
    transfer: float
    links: int

    @property
    def seconds(self) -> float:
        return max(self.latency, self.transfer)


class _Side(NamedTuple):
    """A group's extent along one side of the torus."""

    number: int
    chips: int
    stride: int
    """Groups that interleave share each link."""
    wraps: bool


def sent_by(collective: Collective) -> float | None:
    """Per device. A ragged exchange that has not run is taken as full and balanced."""
    n = collective.group_size
    if collective.bytes_sent is None and collective.offered_bytes is not None and n:
        return collective.offered_bytes * (n - 1) / n
    return collective.bytes_sent


class Network:
    def __init__(self, mesh: MeshInfo, target: Target, placement: Placement) -> None:
        self._mesh, self._target, self._chip = mesh, target, Chip.of(target.hardware)
        self._places = dict(zip(mesh.devices, placement.places))
        wraps = [side % self._chip.wrap_multiple == 0 for side in target.topology]
        self._wraps = [all(wraps)] * len(wraps) if self._chip.wrap_all_axes else wraps
        self._chips = math.prod(target.topology)
        self._routes = cache(self._route_all)

    def price(self, collective: Collective) -> Price | None:
        """One execution; None if its size or kind is unknown."""
        kind, n, sent = collective.kind, collective.group_size, sent_by(collective)
        if kind not in KINDS or sent is None or not n:
            return None
        if kind == "collective-permute":
            return self.permute(collective.pairs, sent) if sent else Price(0, 0, 0)
        # The bytes of the whole array over the group.
        volume: float = collective.result_bytes
        if kind in ("reduce-scatter", "all-to-all"):
            volume *= n
        elif kind == "ragged-all-to-all":
            volume = sent * n * n / max(n - 1, 1)
        once = self.over(collective.groups[0], volume, kind.endswith("all-to-all"))
        if kind != "all-reduce" or collective.kept_share == n:
            return once
        # A reduce-scatter, then a gather of the part that is kept.
        return Price(2 * once.latency, (1 + 1 / collective.kept_share) * once.transfer, once.links)

    def over(self, group: Sequence[int], volume: float, is_swap: bool) -> Price:
        """An all-gather, or else an all-to-all, of ``volume`` bytes in all."""
        return (self._switched if self._chip.node_size else self._sliced)(group, volume, is_swap)

    def permute(self, pairs: Groups, sent: float) -> Price:
        way = self._switched_permute if self._chip.node_size else self._torus_permute
        return way(pairs, sent)

    def _sliced(self, group: Sequence[int], volume: float, is_swap: bool) -> Price:
        places = [self._places[device] for device in group]
        near = [place for place in places if place.slice == places[0].slice]
        slices = len(places) // len(near)
        inside = self._on_torus(near, volume / slices if is_swap else volume, is_swap)
        if slices == 1:
            return inside
        share = volume / (len(places) if is_swap else len(near))
        between = share * (slices - 1) / slices / self._slice_bandwidth
        return Price(inside.latency, max(inside.transfer, between), inside.links | _BETWEEN)

    @property
    def _slice_bandwidth(self) -> float:
        assert self._chip.slice_bandwidth
        return self._chip.slice_bandwidth / self._target.cores

    def _sides(self, chips: set[tuple[int, ...]]) -> Iterator[_Side]:
        for number, along in enumerate(zip(*chips)):
            at = sorted(set(along))
            if len(at) > 1:
                stride = min(b - a for a, b in zip(at, at[1:]))
                is_ring = len(at) * stride == self._target.topology[number]
                yield _Side(number, len(at), stride, is_ring and self._wraps[number])

    def _on_torus(self, places: Sequence[Place], volume: float, is_swap: bool) -> Price:
        chips = {place.chip for place in places}
        sides, link = list(self._sides(chips)), self._chip.link_bandwidth
        if not sides:
            within = volume / (_LINKS_WITHIN_A_CHIP * link) if len(places) > 1 else 0.0
            return Price(0.0, within, _WITHIN)
        # A group with one core of each chip shares the links with the other's group.
        link *= len(places) / len(chips) / self._target.cores
        hops = sum(s.stride * (s.chips / 2 if s.wraps else s.chips - 1) for s in sides)
        if is_swap:
            longest = max(s.stride * s.chips * (1 if s.wraps else 2) for s in sides)
            transfer = volume * longest / (4 * len(chips) * link)
        else:
            # Without wraparound, the chip at the end has one link, and needs all but its own part.
            transfer = volume / (link * sum((1 if s.wraps else 0.5) / s.stride for s in sides))
            if not any(side.wraps for side in sides):
                transfer *= 1 - 1 / len(chips)
        both_ways = (1 << 2 * self._chips) - 1
        links = sum(both_ways << self._link(side.number, 0, 0) for side in sides)
        return Price(self._chip.hop_seconds * hops, transfer, links)

    def _link(self, side: int, backwards: int, chip: int) -> int:
        return _FIRST_TORUS_BIT + (2 * side + backwards) * self._chips + chip

    def _route(self, start: tuple[int, ...], end: tuple[int, ...]) -> Iterator[int]:
        """The links on the shortest way, one side after another."""
        at, lengths = list(start), self._target.topology
        for side, length in enumerate(lengths):
            ahead = end[side] - at[side]
            if self._wraps[side]:
                ahead = length // 2 - (length // 2 - ahead) % length
            for _ in range(abs(ahead)):
                chip = sum(x * math.prod(lengths[n + 1 :]) for n, x in enumerate(at))
                yield self._link(side, ahead < 0, chip)
                at[side] = (at[side] + (1 if ahead > 0 else -1)) % length

    def _route_all(self, pairs: Groups) -> tuple[int, float, int]:
        """The longest way's hops, the seconds for a byte from each sender, and the links used."""
        load: Counter[int] = Counter()
        hops, links, one_way = 0, 0, self._chip.link_bandwidth / 2
        seconds = 0.0
        for start, end in ((self._places[a], self._places[b]) for a, b in pairs if a != b):
            if start.slice != end.slice:
                seconds, links = max(seconds, 1 / self._slice_bandwidth), links | _BETWEEN
            elif start.chip == end.chip:
                seconds, links = max(seconds, 1 / (_LINKS_WITHIN_A_CHIP * one_way)), links | _WITHIN
            else:
                way = list(self._route(start.chip, end.chip))
                load.update(way)
                hops = max(hops, len(way))
        seconds = max(seconds, max(load.values(), default=0) / one_way)
        return hops, seconds, links | sum(1 << link for link in load)

    def _torus_permute(self, pairs: Groups, sent: float) -> Price:
        hops, per_byte, links = self._routes(pairs)
        return Price(hops * self._chip.hop_seconds, sent * per_byte, links)

    def _node(self, device: int) -> int:
        assert self._chip.node_size
        return self._mesh.position[device] // self._chip.node_size

    @property
    def _uplink(self) -> float:
        """One device's share of its node's."""
        assert self._chip.node_size and self._chip.node_bandwidth
        return self._chip.node_bandwidth / min(self._chip.node_size, self._target.chips)

    def _switched(self, group: Sequence[int], volume: float, is_swap: bool) -> Price:
        nodes = Counter(map(self._node, group))
        inside, across = max(nodes.values()), len(nodes)
        local = volume * (inside - 1) / inside / self._chip.link_bandwidth
        remote = volume * (across - 1) / across / (self._uplink * inside)
        if is_swap:
            local, remote = local * inside / len(group) ** 2, remote / across
        return Price(
            0.0, max(local, remote), (_WITHIN if local else 0) | (_BETWEEN if remote else 0)
        )

    def _switched_permute(self, pairs: Groups, sent: float) -> Price:
        if any(self._node(a) != self._node(b) for a, b in pairs):
            return Price(0.0, sent / self._uplink, _WITHIN | _BETWEEN)
        return Price(0.0, sent / self._chip.link_bandwidth, _WITHIN)
