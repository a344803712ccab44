"""A dispatch and its combine as one journey: where each row goes, and whether it comes back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardbook.analysis.ragged import FaultKind, faults
from shardbook.model.exchange import Exchange


class Feeder(NamedTuple):
    """An exchange from whose result a value is computed."""

    site: int
    keeps_rows: bool


class Place(NamedTuple):
    device: int
    row: int

    def later(self, rows: int) -> Place:
        return Place(self.device, self.row + rows)


class Path(NamedTuple):
    """Neighbouring rows that travel together."""

    start: Place | None
    """None for rows that the combine sends, though the dispatch never wrote them."""
    middle: Place
    end: Place | None
    size: int

    @property
    def is_lost(self) -> bool:
        return bool(self.start and not (self.end and self.end.device == self.start.device))

    def part(self, skipped: int, size: int) -> Path:
        start, end = (place and place.later(skipped) for place in (self.start, self.end))
        return Path(start, self.middle.later(skipped), end, size)


class _Slice(NamedTuple):
    """Rows of an expert's buffer, and where the first of them is on its other device."""

    first: int
    last: int
    other: Place

    def at(self, row: int) -> Place:
        return self.other.later(row - self.first)


def _inside(size: int, *windows: tuple[int, int]) -> range:
    """The rows of a slice that lie in each buffer, given its offset and that buffer's length."""
    first = max(0, *(-offset for offset, _ in windows))
    return range(first, min(size, *(length - offset for offset, length in windows)))


def paths(dispatch: Exchange, combine: Exchange) -> list[Path]:
    """A row is followed by its place in the expert's buffer. One that overflows that is lost."""
    arrivals, departures = defaultdict(list), defaultdict(list)
    for t in dispatch.transfers:
        if rows := _inside(t.size, (t.src_offset, dispatch.operand_rows)):
            origin = Place(t.src, t.src_offset + rows.start)
            arrivals[t.dst].append(
                _Slice(t.dst_offset + rows.start, t.dst_offset + rows.stop, origin)
            )
    for t in combine.transfers:
        windows = (t.src_offset, combine.operand_rows), (t.dst_offset, combine.output_rows)
        if rows := _inside(t.size, *windows):
            home = Place(t.dst, t.dst_offset + rows.start)
            departures[t.src].append(
                _Slice(t.src_offset + rows.start, t.src_offset + rows.stop, home)
            )
    found = [x for d in dispatch.devices for x in _through(d, arrivals[d], departures[d])]
    return sorted(found, key=lambda path: (not path.start, path.start or path.middle))


def _through(device: int, arrivals: list[_Slice], departures: list[_Slice]) -> Iterator[Path]:
    cuts = sorted({row for each in (*arrivals, *departures) for row in each[:2]})
    number = {row: n for n, row in enumerate(cuts)}
    coming: dict[int, list[Place | None]] = defaultdict(list)
    going: dict[int, list[Place | None]] = defaultdict(list)
    for slices, covering in ((arrivals, coming), (departures, going)):
        for each in slices:
            for row in cuts[number[each.first] : number[each.last]]:
                covering[row].append(each.at(row))
    for row, stop in zip(cuts, cuts[1:]):
        for start in coming[row] or [None]:
            for end in going[row] or [None]:
                yield from (
                    [Path(start, Place(device, row), end, stop - row)] if start or end else ()
                )


def _continues(first: Exchange, second: Exchange) -> bool:
    keys = {(e.groups, e.stage, e.iteration) for e in (first, second)}
    return len(keys) == 1 and first is not second and first.output_rows == second.operand_rows


def returns(dispatch: Exchange, combine: Exchange) -> bool:
    """Whether the rows that are sent on go back to their senders: all, or most in equal numbers."""
    if not _continues(dispatch, combine):
        return False
    if any(fault.kind is FaultKind.OVERLAP for e in (dispatch, combine) for fault in faults(e)):
        return False  # Nobody can say which of two rows survives.
    sent_on = [path for path in paths(dispatch, combine) if path.start and path.end]
    home, astray = (sum(x.size for x in sent_on if x.is_lost == lost) for lost in (False, True))
    return home > astray and (not astray or bool((dispatch.traffic == combine.traffic.T).all()))


def paired(
    exchanges: Sequence[Exchange], feeders: Mapping[int | None, Collection[Feeder]]
) -> tuple[Exchange, ...]:
    """``feeders`` has, by site, those of the operand."""
    found, free = list(exchanges), dict[tuple[int | None, int | None], int]()
    for number, exchange in enumerate(exchanges):
        own = feeders[exchange.site]
        keys = ((x.site, exchange.iteration) for x in sorted(own, reverse=True))
        earlier = {key: found[free[key]] for key in keys if key in free}
        if key := next((k for k, x in earlier.items() if _continues(x, exchange)), None):
            keeps_rows = Feeder(key[0], keeps_rows=False) not in own
            found[number] = replace(exchange, follows=free[key], keeps_rows=keeps_rows)
        if key := next((k for k, x in earlier.items() if returns(x, exchange)), None):
            found[number] = replace(found[number], answers=free.pop(key))
        else:
            free[exchange.site, exchange.iteration] = number
    return tuple(found)
