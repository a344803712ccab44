"""A program's exchanges as the reader chooses among them: journeys first, then each alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardbook.analysis.ragged import faults
from shardbook.model.exchange import Exchange
from shardbook.views.drawings.loads import load_chart
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.pages.journey import JourneyView, journey_name
from shardbook.views.render.document import Part

View = ExchangeView | JourneyView
_ROLES = "the dispatch", "the combine"
_REVERSED = "the combine in reverse", "the dispatch in reverse"


class Trip(NamedTuple):
    """One exchange of the code, or a dispatch with its combine."""

    runs: Sequence[tuple[Exchange, ...]]
    """One for each iteration."""
    role: str = ""

    @property
    def label(self) -> str:
        first, *rest = self.runs[0]
        if rest:
            return f"{journey_name(first, *rest)}, {first.stage}: there and back"
        what = f"{first.name}, {first.stage}" if first.name else first.stage
        return f"{what}: {self.role or first.source.label}"

    def view(
        self,
        run: int = 0,
        sender: int | None = None,
        receiver: int | None = None,
        step: int = 0,
        row: int | None = None,
    ) -> View:
        first, *rest = self.runs[run]
        choices = sender, receiver, step, row
        return JourneyView(first, rest[0], *choices) if rest else ExchangeView(first, *choices)

    def chart(self, run: int = 0, receiver: int | None = None) -> list[Part]:
        return [load_chart([each[0] for each in self.runs], receiver, run)] if self.runs[1:] else []


def trips(exchanges: Sequence[Exchange]) -> list[Trip]:
    journeys, singles, roles = defaultdict(list), defaultdict(list), dict[object, str]()
    for exchange in exchanges:
        key = exchange.site, exchange.name, exchange.stage
        singles[key].append((exchange,))
        if exchange.answers is not None:
            dispatch = exchanges[exchange.answers]
            journeys[key].append((dispatch, exchange))
            keys = (dispatch.site, dispatch.name, dispatch.stage), key
            roles |= zip(keys, _REVERSED if exchange.stage == "backward" else _ROLES)
    return [
        *map(Trip, journeys.values()),
        *(Trip(runs, roles.get(key, "")) for key, runs in singles.items()),
    ]


def opening(found: Sequence[Trip]) -> tuple[int, int]:
    """The trip and the run to show first: the first exchange that went wrong, if any did."""
    singles = ((n, r, run) for n, trip in enumerate(found) for r, run in enumerate(trip.runs))
    return next(((n, r) for n, r, run in singles if not run[1:] and faults(run[0])), (0, 0))
