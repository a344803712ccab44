"""Checks a ragged all-to-all's run-time arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from shardbook.model.exchange import Exchange, Transfer
from shardbook.model.record import Collective
from shardbook.model.units import plural


class FaultKind(Enum):
    SIZE_MISMATCH = auto()
    BOUNDS = auto()
    OVERLAP = auto()


class Fault(NamedTuple):
    kind: FaultKind
    transfers: tuple[Transfer, ...]
    rows: int
    text: str
    array: str
    """The one of ``ARRAY_NAMES`` whose entry is wrong. Of two sizes, it is the sender's."""
    is_negative: bool = False


def _rows(start: int, size: int) -> str:
    return f"rows {start}:{start + size}"


def _route(transfer: Transfer) -> str:
    return f"device {transfer.src}'s slot {transfer.slot}"


def _bounds(exchange: Exchange, t: Transfer) -> Iterator[Fault]:
    def fault(rows: int, text: str, array: str, is_negative: bool = False) -> Fault:
        text = f"{_route(t)}, for device {t.dst}, {text}"
        return Fault(FaultKind.BOUNDS, (t,), rows, text, array, is_negative)

    if (size := min(t.size, t.expected)) < 0:
        array = "send_sizes" if t.size < 0 else "recv_sizes"
        yield fault(0, f"has a negative size: {size} rows", array, is_negative=True)
    for side, verb, buffer, offset, rows in (
        ("input", "reads", "operand", t.src_offset, exchange.operand_rows),
        ("output", "writes", "output", t.dst_offset, exchange.output_rows),
    ):
        if offset < 0:
            text = f"has the negative {side} offset {offset} for {plural(t.size, 'row')}"
            yield fault(max(t.size, 0), text, f"{side}_offsets", is_negative=True)
        if t.size > 0 and (excess := offset + t.size - rows) > 0:
            text = f"{verb} {_rows(offset, t.size)} of an {buffer} of {rows}"
            yield fault(min(excess, t.size), text, f"{side}_offsets")


def _overlaps(transfers: Sequence[Transfer]) -> Iterator[Fault]:
    furthest: dict[int, Transfer] = {}
    for t in sorted((t for t in transfers if t.size > 0), key=lambda t: t.dst_offset):
        other = furthest.get(t.dst)
        end = other.dst_offset + other.size if other else t.dst_offset
        if other and end > t.dst_offset:
            shared = min(end - t.dst_offset, t.size)
            text = (
                f"{_route(other)} and {_route(t)} both write "
                f"{_rows(t.dst_offset, shared)} of device {t.dst}"
            )
            yield Fault(FaultKind.OVERLAP, (other, t), shared, text, "output_offsets")
        if t.dst_offset + t.size > end:
            furthest[t.dst] = t


def is_sound(exchange: Exchange) -> bool:
    """The same checks on whole arrays, since nearly every exchange passes them."""
    peers = len(exchange.groups[0])
    shape = len(exchange.groups), peers, peers, exchange.slices_per_peer
    starts, sizes, landings, expected = (exchange.arguments[:, i].reshape(shape) for i in range(4))
    if (sizes != expected.swapaxes(1, 2)).any() or exchange.arguments.min(initial=0) < 0:
        return False
    past = (starts + sizes > exchange.operand_rows) | (landings + sizes > exchange.output_rows)
    if (past & (sizes > 0)).any():
        return False
    # By receiver. An empty slice is put at row 0, where it touches nothing.
    first, last = (
        np.sort(np.where(sizes > 0, rows, 0).swapaxes(1, 2).reshape(len(exchange.devices), -1))
        for rows in (landings, landings + sizes)
    )
    return bool((first[:, 1:] >= last[:, :-1]).all())


def faults(exchange: Exchange) -> tuple[Fault, ...]:
    if is_sound(exchange):
        return ()
    found = []
    for t in exchange.slots:
        if t.size != t.expected:
            text = (
                f"{_route(t)} sends {plural(t.size, 'row')} to device {t.dst}, whose "
                f"recv_sizes[{t.recv_slot}] expects {t.expected}"
            )
            rows = abs(t.size - t.expected)
            found.append(Fault(FaultKind.SIZE_MISMATCH, (t,), rows, text, "send_sizes"))
        found += _bounds(exchange, t)
    return (*found, *_overlaps(exchange.slots))


def sends_rows_twice(exchange: Exchange) -> bool:
    reads = sorted((t.src, t.src_offset, t.size) for t in exchange.slots if t.size > 0)
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(reads))


def with_run_time_bytes(
    collectives: Sequence[Collective], exchanges: Sequence[Exchange]
) -> Iterator[Collective]:
    """Gives each ragged entry the most that one device sent in one of its runs."""
    for collective in collectives:
        if collective.kind == "ragged-all-to-all":
            runs = [e.most_bytes_sent for e in exchanges if e.site == collective.site]
            remark = "" if runs else "its sizes are known only at run time"
            collective = replace(collective, ragged_bytes=max(runs, default=None), remark=remark)
        yield collective
