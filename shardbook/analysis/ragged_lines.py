"""For each line with a ragged all-to-all: what went wrong there, and what mends it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardbook.analysis.ragged import is_sound
from shardbook.analysis.ragged_repairs import WAY_BACK, Repair, Run, are_alike, repair_of, way_back
from shardbook.model.exchange import Exchange
from shardbook.model.record import Record

_ENDLESS = 2**62


class Line(NamedTuple):
    runs: Sequence[Run]
    """Of the calls that go wrong. Earlier lines' faults are taken as mended."""
    repair: Repair | None = None
    room: int = 0
    """The rows that its output needs, if it is too short."""
    is_shared: bool = False
    """Its statement also makes exchanges that are right, which the repair would change."""

    def mend(self, exchange: Exchange) -> Exchange:
        return self.repair.of(exchange) if self.repair else exchange

    @property
    def with_room(self) -> list[Exchange]:
        return [_with_room(run.exchange, self.room) for run in self.runs]


def _with_room(exchange: Exchange, rows: int) -> Exchange:
    return replace(exchange, output_rows=max(rows, exchange.output_rows))


def is_grouped(exchange: Exchange, record: Record) -> bool:
    return len(exchange.groups[0]) < record.mesh.size(exchange.axes)


def _with_faults(runs: Sequence[Run], record: Record) -> Line:
    in_groups = is_grouped(runs[0].exchange, record)
    if any(run.exchange.is_derived for run in runs):
        return Line(runs)
    if repair := repair_of(runs, is_grouped=in_groups):
        return Line(runs, repair)
    if all(run.exchange.most_load <= run.exchange.output_rows for run in runs):
        return Line(runs)
    roomy = [run._replace(exchange=_with_room(run.exchange, _ENDLESS)) for run in runs]
    is_only_short = all(is_sound(run.exchange) for run in roomy)
    line = Line(runs, None if is_only_short else repair_of(roomy, is_grouped=in_groups))
    if not (is_only_short or line.repair):
        return line
    slices = (t for run in runs for t in line.mend(run.exchange).transfers)
    return line._replace(room=max((t.dst_offset + t.size for t in slices), default=0))


def _is_shared(line: Line, record: Record) -> bool:
    sites, call = {run.exchange.site for run in line.runs}, line.runs[0].exchange.call
    others = (x for x in record.exchanges if x.call == call and x.site not in sites)
    pairs = ((x, line.mend(x)) for x in others if not x.is_derived)
    return not all(are_alike(old, new) if is_sound(old) else is_sound(new) for old, new in pairs)


def _forward(derived: Exchange) -> Exchange:
    turned = replace(WAY_BACK.of(derived), backward=False, is_derived=False)
    return replace(turned, operand_rows=derived.output_rows, output_rows=derived.operand_rows)


def _run(exchange: Exchange, mended: Mapping[int | None, Exchange]) -> Run:
    # A gradient may not need the forward exchange, and still has its faults.
    if exchange.is_derived and not is_sound(forward := _forward(exchange)):
        return Run(forward)
    # An operand grows with the output that it is computed from.
    if dispatch := mended.get(exchange.follows):
        exchange = replace(exchange, operand_rows=dispatch.output_rows)
    return Run(exchange, dispatch)


def wrong_lines(record: Record) -> Iterator[Line]:
    by_line: dict[object, list[int]] = defaultdict(list)
    for number, exchange in enumerate(record.exchanges):
        by_line[exchange.source, exchange.stage == "backward"].append(number)
    mended: dict[int | None, Exchange] = {
        number: exchange for number, exchange in enumerate(record.exchanges) if is_sound(exchange)
    }
    faulty = set()
    for numbers in by_line.values():
        first = record.exchanges[numbers[0]]
        if first.is_derived and first.source in faulty:
            continue
        runs = {n: _run(record.exchanges[n], mended) for n in numbers}
        if sites := {run.exchange.site for run in runs.values() if not is_sound(run.exchange)}:
            runs = {n: run for n, run in runs.items() if run.exchange.site in sites}
            line = _with_faults([*runs.values()], record)
            faulty.add(first.source)
        else:
            runs = {n: run for n, run in runs.items() if run.dispatch and not first.is_derived}
            line = Line([*runs.values()], way_back([*runs.values()]))
            if not line.repair:
                continue
        if line.repair or line.room:
            mended.update(zip(runs, map(line.mend, line.with_room)))
        yield line._replace(is_shared=_is_shared(line, record))
