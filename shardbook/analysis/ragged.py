"""Checks a ragged all-to-all's run-time arguments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from shardbook.model.exchange import Exchange, Transfer
from shardbook.model.record import Collective, Finding
from shardbook.model.units import plural

_MOST_SPELLED_OUT = 3
_FIXES = {
    "ragged-size-mismatch": "Derive one from the other: recv_sizes = jax.lax.all_to_all("
    "send_sizes, axis_name, 0, 0, tiled=True), or use shardbook.ragged_offsets.",
    "ragged-bounds": "Keep every slice inside its buffer: make the buffer longer, or cap the "
    "sizes before computing the offsets.",
    "ragged-overlap": "Give each slice rows of its own on its receiver. "
    "shardbook.ragged_offsets(send_sizes, axis_name) does that.",
}


class Fault(NamedTuple):
    code: str
    transfers: tuple[Transfer, ...]
    rows: int
    text: str


def _rows(start: int, size: int) -> str:
    return f"rows {start}:{start + size}"


def _route(transfer: Transfer) -> str:
    return f"device {transfer.src}'s slot {transfer.slot}"


def _bounds(exchange: Exchange, t: Transfer) -> Iterator[Fault]:
    def fault(rows: int, text: str) -> Fault:
        return Fault("ragged-bounds", (t,), rows, f"{_route(t)}, for device {t.dst}, {text}")

    if min(t.size, t.expected) < 0:
        yield fault(0, f"has a negative size: {min(t.size, t.expected)} rows")
    if min(t.src_offset, t.dst_offset) < 0:
        which = "input" if t.src_offset < 0 else "output"
        yield fault(
            max(t.size, 0),
            f"has the negative {which} offset {min(t.src_offset, t.dst_offset)} for "
            f"{plural(t.size, 'row')}",
        )
    if t.size > 0 and (excess := t.src_offset + t.size - exchange.operand_rows) > 0:
        yield fault(
            min(excess, t.size),
            f"reads {_rows(t.src_offset, t.size)} of an operand of {exchange.operand_rows}",
        )
    if t.size > 0 and (excess := t.dst_offset + t.size - exchange.output_rows) > 0:
        yield fault(
            min(excess, t.size),
            f"writes {_rows(t.dst_offset, t.size)} of an output of {exchange.output_rows}",
        )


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
            yield Fault("ragged-overlap", (other, t), shared, text)
        if t.dst_offset + t.size > end:
            furthest[t.dst] = t


@lru_cache(maxsize=4)
def faults(exchange: Exchange) -> tuple[Fault, ...]:
    found = []
    for t in exchange.slots:
        if t.size != t.expected:
            text = (
                f"{_route(t)} sends {plural(t.size, 'row')} to device {t.dst}, whose "
                f"recv_sizes[{t.recv_slot}] expects {t.expected}"
            )
            found.append(Fault("ragged-size-mismatch", (t,), abs(t.size - t.expected), text))
        found += _bounds(exchange, t)
    return (*found, *_overlaps(exchange.slots))


def _receivers_frame(exchange: Exchange) -> str | None:
    """The fix, if the offsets say where each device receives instead of where its peer does."""
    offsets = dict(zip(exchange.devices, exchange.arguments[:, 2].tolist()))
    swapped = [t._replace(dst_offset=offsets[t.dst][t.recv_slot]) for t in exchange.slots]
    if any(_overlaps(swapped)) or any(any(_bounds(exchange, t)) for t in swapped):
        return None
    right: dict[int, list[int]] = defaultdict(list)
    for t in swapped:
        right[t.src].append(t.dst_offset)
    listed = [f"device {device}: {row}" for device, row in list(right.items())[:8]]
    return (
        "These output_offsets would be right in the receiver's frame: they say where each device "
        "receives, but JAX wants where its peers do. Swap them with jax.lax.all_to_all("
        f"output_offsets, axis_name, 0, 0, tiled=True). The right ones are {'; '.join(listed)}"
        + ("; and so on." if len(right) > 8 else ".")
    )


def check_all(exchanges: Sequence[Exchange]) -> list[Finding]:
    """One finding per line, pass and code, however many iterations went wrong."""
    hits: dict[tuple[object, ...], list[tuple[Exchange, list[Fault]]]] = defaultdict(list)
    for exchange in exchanges:
        for code in _FIXES:
            if found := [fault for fault in faults(exchange) if fault.code == code]:
                hits[code, exchange.source, exchange.backward].append((exchange, found))
    findings = []
    for (exchange, found), *later in hits.values():
        code, rest = found[0].code, len(found) - _MOST_SPELLED_OUT
        message = f"ragged_all_to_all ({exchange.label}): "
        message += "; ".join(fault.text for fault in found[:_MOST_SPELLED_OUT])
        message += f"; and {rest} more." if rest > 0 else "."
        message += f" It goes wrong {plural(len(later), 'more time')}." if later else ""
        message += " On real hardware the result is undefined."
        frame = _receivers_frame(exchange) if code != "ragged-size-mismatch" else None
        cost = sum(fault.rows for fault in found) * exchange.row_bytes
        fix = frame or _FIXES[code]
        if frame:
            message, fix = f"{message} {frame}", _FIXES["ragged-overlap"]
        findings.append(
            Finding(code, exchange.name, exchange.source.line, message, fix, cost, "error")
        )
    return findings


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
