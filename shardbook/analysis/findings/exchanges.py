"""Ragged all-to-alls whose run-time arguments were wrong."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from shardbook.analysis import ragged
from shardbook.analysis.findings.draft import Draft, grouped, with_code
from shardbook.analysis.ragged import Fault, FaultKind
from shardbook.model.exchange import Exchange
from shardbook.model.notation import axes_as_python
from shardbook.model.record import Record
from shardbook.model.units import plural

_MOST_DEVICES_LISTED = 8
_LANDS = "where my slice lands in device j's output"


def size_mismatches(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.SIZE_MISMATCH)


def out_of_bounds(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.BOUNDS)


def overlaps(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.OVERLAP)


def _drafts(record: Record, kind: FaultKind) -> Iterator[Draft]:
    """One for each line and pass, however many iterations went wrong."""
    wrong = [
        (exchange, faults)
        for exchange in record.exchanges
        if (faults := [fault for fault in ragged.faults(exchange) if fault.kind is kind])
    ]
    for (exchange, faults), *later in grouped(wrong, lambda x: (x[0].source, x[0].backward)):
        is_grouped = len(exchange.groups[0]) < record.mesh.size(exchange.axes)
        headline, cause, fix = _diagnosis(exchange, faults, is_grouped)
        more = f", and {len(faults) - 1} more like it" if faults[1:] else ""
        again = f" It goes wrong {plural(len(later), 'more time')}." if later else ""
        yield Draft(
            exchange.name,
            exchange.source.line,
            f"{headline} ({exchange.label}).",
            f"Here {faults[0].text}{more}.{again} "
            f"On real hardware the result is undefined. {cause}",
            fix,
            sum(fault.rows for fault in faults) * exchange.row_bytes,
            evidence=[fault.text for fault in faults if more],
        )


def _sends_rows_twice(exchange: Exchange) -> bool:
    reads = sorted((t.src, t.src_offset, t.size) for t in exchange.slots if t.size > 0)
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(reads))


def _diagnosis(exchange: Exchange, faults: list[Fault], is_grouped: bool) -> tuple[str, str, str]:
    """The cause as a headline, what more there is to say of it, and the fix."""
    axes, first = (
        axes_as_python(exchange.axes),
        min(faults, key=lambda fault: not fault.is_negative),
    )
    groups = ", axis_index_groups=groups" if is_grouped else ""
    derived = f"shardbook.ragged_offsets(send_sizes, {axes}{groups})"
    landings = with_code(
        "Give each slice rows of its own on its receiver:", f"output_offsets = {derived}[2]"
    )

    def swapped(new: str, old: str) -> str:
        return f"{new} = jax.lax.all_to_all({old}, {axes}, 0, 0, tiled=True{groups})"

    if first.kind is FaultKind.SIZE_MISMATCH:
        return (
            "recv_sizes do not match what the peers send",
            "Entry j of recv_sizes is how many rows I get from device j.",
            with_code("Derive them from send_sizes:", swapped("recv_sizes", "send_sizes")),
        )
    if first.is_negative:
        return (
            f"{first.array} has a negative entry",
            "Nothing counts from the end here, and an empty slice is a size of 0.",
            f"Keep {first.array} at 0 or above. If it is a difference or a running sum, check its "
            f"order, and that it fits its dtype. {derived} gives all four arrays.",
        )
    if first.array == "output_offsets" and (right := ragged.offsets_from_receivers(exchange)):
        listed = [f"device {device}: {row}" for device, row in right.items()][:_MOST_DEVICES_LISTED]
        more = "; and so on" if len(right) > len(listed) else ""
        return (
            f"output_offsets say where each device receives, but entry j must say {_LANDS}",
            f"The right ones are {'; '.join(listed)}{more}.",
            with_code(
                "Let each receiver tell its senders:", swapped("output_offsets", "output_offsets")
            ),
        )
    if first.kind is FaultKind.OVERLAP:
        return "output_offsets land two slices on the same rows", f"Entry j is {_LANDS}.", landings
    if first.array == "input_offsets":
        sender = first.transfers[0].src
        rows = sum(max(t.size, 0) for t in exchange.slots if t.src == sender)
        is_too_much = rows > exchange.operand_rows and not _sends_rows_twice(exchange)
        return (
            "A slice runs past the end of the operand",
            f"Device {sender}'s send_sizes add up to {rows}." if is_too_much else "",
            "Keep each of input_offsets + send_sizes within the operand's "
            f"{exchange.operand_rows} rows. To send rows twice, give both slices the same offset.",
        )
    arriving = Counter[int]()
    for t in exchange.slots:
        arriving[t.dst] += max(t.size, 0)
    receiver, rows = arriving.most_common(1)[0]
    if rows <= exchange.output_rows:
        return (
            "output_offsets land a slice past the output's end",
            f"Entry j is {_LANDS}.",
            landings,
        )
    return (
        f"The output has {exchange.output_rows} rows, but device {receiver} is sent {rows}",
        "Rows that are sent twice need room twice." if _sends_rows_twice(exchange) else "",
        f"Make the output at least {rows} rows long, or cap send_sizes before computing offsets.",
    )
