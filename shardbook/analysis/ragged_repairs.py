"""Ways to mend a ragged all-to-all's four arrays, each tried on the numbers of a run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardbook.analysis.ragged import is_sound, sends_rows_twice
from shardbook.model.exchange import Exchange


class Term(NamedTuple):
    """One of the four arrays, as code and as numbers."""

    form: str
    """``{0}`` to ``{3}`` are the given arrays, and ``{bare[0]}`` the first as an operand."""
    values: Callable[[Exchange], np.ndarray]


class Repair(NamedTuple):
    cause: str
    terms: tuple[Term, ...]
    at_once: str = ""
    """The form of all four, if one call gives them."""

    def of(self, exchange: Exchange) -> Exchange:
        return replace(exchange, arguments=np.stack([x.values(exchange) for x in self.terms], 1))


class Run(NamedTuple):
    exchange: Exchange
    dispatch: Exchange | None = None
    """A sound one, whose rows it may be meant to return."""


def _given(place: int) -> Term:
    return Term(f"{{{place}}}", lambda exchange: exchange.arguments[:, place])


def _swapped(term: Term) -> Term:
    def values(exchange: Exchange) -> np.ndarray:
        peers, own = len(exchange.groups[0]), term.values(exchange)
        by_pair = own.reshape(-1, peers, peers, exchange.slices_per_peer)
        return by_pair.swapaxes(1, 2).reshape(own.shape)

    return Term(f"jax.lax.all_to_all({term.form}, {{axes}}, 0, 0, tiled=True{{groups}})", values)


def _starts(sizes: Term) -> Callable[[Exchange], np.ndarray]:
    return lambda exchange: sizes.values(exchange).cumsum(1) - sizes.values(exchange)


def _packed(cause: str, sizes: Term) -> Repair:
    call, arriving = f"shardbook.ragged_offsets({sizes.form}, {{axes}}{{groups}})", _swapped(sizes)
    starts = Term(f"{call}[0]", _starts(sizes))
    landings = Term(f"{call}[2]", _swapped(Term("", _starts(arriving))).values)
    return Repair(cause, (starts, sizes, landings, arriving), f"*{call}")


def _less_its_size(place: int) -> Term:
    form = f"{{bare[{place}]}} - {{bare[1]}}"
    return Term(form, lambda exchange: exchange.arguments[:, place] - exchange.arguments[:, 1])


def _in_rows(place: int) -> Term:
    def values(exchange: Exchange) -> np.ndarray:
        rows, rest = np.divmod(exchange.arguments[:, place], max(exchange.row_size, 1))
        return np.where(rest, -1, rows)  # A part of a row is a fault.

    return Term(f"{{bare[{place}]}} // {{row_size}}", values)


def _within_the_block(exchange: Exchange) -> np.ndarray:
    ranks = np.arange(len(exchange.devices))[:, None] % len(exchange.groups[0])
    return exchange.arguments[:, 0] - ranks * exchange.operand_rows


AS_GIVEN = _STARTS, _SEND, _LANDINGS, _RECV = tuple(map(_given, range(4)))
_LOCAL = Term("{bare[0]} - jax.lax.axis_index({axes}) * {operand_rows}", _within_the_block)
_ANEW = _packed("", _SEND)
_RECEIVERS = Repair("receivers", (_STARTS, _SEND, _swapped(_LANDINGS), _RECV))
_ORDERS = sorted(
    itertools.permutations(AS_GIVEN), key=lambda order: sum(map(tuple.__ne__, order, AS_GIVEN))
)

WAY_BACK = Repair("not turned", (_swapped(_LANDINGS), _RECV, _swapped(_STARTS), _SEND))
_WAYS_BACK = (
    WAY_BACK,
    _RECEIVERS,
    Repair("not exchanged", (_swapped(_STARTS), _SEND, _swapped(_LANDINGS), _RECV)),
    Repair("not exchanged", (_swapped(_STARTS), _SEND, _LANDINGS, _RECV)),
)
"""Slips with a dispatch's own arrays."""
_SLIPS = (
    Repair("ends", (_less_its_size(0), _SEND, _LANDINGS, _RECV)),
    Repair("ends", (_STARTS, _SEND, _less_its_size(2), _RECV)),
    Repair("ends", (_less_its_size(0), _SEND, _less_its_size(2), _RECV)),
    Repair("global", (_LOCAL, _SEND, _LANDINGS, _RECV)),
    Repair("elements", tuple(map(_in_rows, range(4)))),
    *(Repair("order", order) for order in _ORDERS[1:]),
)
"""These claim a cause, so they need more proof than the rest."""
_DERIVED = (
    Repair("", (_STARTS, _SEND, _LANDINGS, _swapped(_SEND))),
    Repair("send_sizes", (_STARTS, _swapped(_RECV), _LANDINGS, _RECV)),
    _RECEIVERS,
    Repair("", (_STARTS, _SEND, _ANEW.terms[2], _RECV)),
    Repair("", (_ANEW.terms[0], _SEND, _LANDINGS, _RECV)),
)
"""These change one array."""
_AFRESH = Repair("", (_STARTS, _SEND, *_ANEW.terms[2:])), _ANEW


def are_alike(one: Exchange, other: Exchange) -> bool:
    """The offsets of an empty slice do not matter."""
    if one.groups != other.groups or one.arguments.shape != other.arguments.shape:
        return False
    same = one.arguments == other.arguments
    return bool(same[:, 1::2].all() and (same.all(1) | (one.arguments[:, 1] == 0)).all())


def _return_their_rows(runs: Sequence[Run], repair: Repair) -> bool:
    return all(
        x.dispatch and are_alike(repair.of(x.exchange), WAY_BACK.of(x.dispatch)) for x in runs
    )


def way_back(runs: Sequence[Run]) -> Repair | None:
    """For sound runs that do not undo their dispatch, but would after a slip is mended."""
    if _return_their_rows(runs, Repair("", AS_GIVEN)):
        return None
    # The same arrays twice may be a second step round a ring, or the next exchange of a halo.
    strays = (x.keeps_rows and (x.traffic.sum(0) != x.traffic.sum(1)).any() for x, _ in runs)
    slips = _WAYS_BACK if any(strays) else _WAYS_BACK[1:]
    return next((repair for repair in slips if _return_their_rows(runs, repair)), None)


def _are_plausible(mended: Sequence[Exchange]) -> bool:
    """A slice or two fit nearly any reading."""
    if not all(is_sound(x) and not sends_rows_twice(x) for x in mended):
        return False
    return sum(len(x.transfers) for x in mended) > 2


def _starts_at_zero(exchange: Exchange) -> bool:
    """As nearly every layout does, on the sender and on the receiver."""
    return not any(x.values(exchange).min(1).any() for x in (_STARTS, _swapped(_LANDINGS)))


def _candidates(runs: Sequence[Run], is_grouped: bool) -> Iterator[Repair]:
    """On a small mesh several leave no fault, so the likeliest come first."""
    given = [run.exchange for run in runs]
    slips = [x for x in _SLIPS if not (is_grouped and _LOCAL in x.terms)]
    returning = *_WAYS_BACK, *slips, *_DERIVED, *_AFRESH, _packed("send_sizes", _swapped(_RECV))
    yield from (repair for repair in returning if _return_their_rows(runs, repair))

    slips = [fix for fix in slips if _are_plausible([*map(fix.of, given)])]
    tidy = (fix for fix in slips if all(_starts_at_zero(fix.of(x)) for x in given))
    yield from (*tidy, *_DERIVED, *slips, *_AFRESH)


def repair_of(runs: Sequence[Run], *, is_grouped: bool) -> Repair | None:
    """One that leaves no fault in any of them."""
    found = _candidates(runs, is_grouped)
    return next((fix for fix in found if all(is_sound(fix.of(x.exchange)) for x in runs)), None)
