"""Ragged all-to-alls whose run-time arguments were wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardbook.analysis import ragged
from shardbook.analysis.findings.draft import Draft
from shardbook.analysis.findings.exchange_repairs import LANDS, Words, derivation, slip, written
from shardbook.analysis.ragged import Fault, FaultKind
from shardbook.analysis.ragged_lines import wrong_lines
from shardbook.model.exchange import Exchange
from shardbook.model.record import Record
from shardbook.model.units import plural

_CODES = {
    FaultKind.SIZE_MISMATCH: "ragged-size-mismatch",
    FaultKind.BOUNDS: "ragged-bounds",
    FaultKind.OVERLAP: "ragged-overlap",
}


def size_mismatches(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.SIZE_MISMATCH)


def out_of_bounds(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.BOUNDS)


def overlaps(record: Record) -> Iterator[Draft]:
    return _drafts(record, FaultKind.OVERLAP)


def wrong_ways_back(record: Record) -> Iterator[Draft]:
    """They have no fault, but do not return the rows of their dispatch."""
    for line in wrong_lines(record):
        if line.repair and all(ragged.is_sound(run.exchange) for run in line.runs):
            exchange, (headline, cause, fix) = line.runs[0].exchange, slip(line, line.repair)
            yield Draft(
                exchange.name,
                exchange.source.line,
                f"{headline} ({exchange.label}).",
                f"{cause} As it is, they do not go back to where they came from.",
                written(fix, line, line.repair, record),
            )


def _drafts(record: Record, kind: FaultKind) -> Iterator[Draft]:
    """One for each cause, however many iterations went wrong, and in however many ways."""
    for line in wrong_lines(record):
        if line.room and kind is FaultKind.BOUNDS:
            runs = sorted((line.mend(x.exchange) for x in line.runs), key=lambda x: -x.most_load)
            yield from _draft(runs, kind, _too_short(runs[0], line.room))
        runs = line.with_room
        faults = [fault for run in runs for fault in ragged.faults(run)]
        kinds = [x for x in _CODES if any(fault.kind is x for fault in faults)]
        heeded = [x for x in kinds if _CODES[x] not in record.ignored]
        if kind not in (heeded[:1] if line.repair else heeded):
            continue
        first = next(run for run in runs if _faults(run, kind))
        headline, cause, fix = _symptom(first, _faults(first, kind))
        if line.repair and line.repair.cause:
            headline, cause, fix = slip(line, line.repair)
        elif line.repair:
            fix = derivation(line.repair)
        fix = written(fix, line, line.repair, record) if line.repair else fix
        yield from _draft(runs, kind, (headline, cause, fix))


def _faults(exchange: Exchange, kind: FaultKind) -> list[Fault]:
    return [fault for fault in ragged.faults(exchange) if fault.kind is kind]


def _draft(runs: Sequence[Exchange], kind: FaultKind, words: Words) -> Iterator[Draft]:
    wrong = [run for run in runs if _faults(run, kind)]
    for exchange in wrong[:1]:
        (headline, cause, fix), faults = words, _faults(exchange, kind)
        more = f", and {len(faults) - 1} more like it" if faults[1:] else ""
        again = f" It goes wrong {plural(len(wrong) - 1, 'more time')}." if wrong[1:] else ""
        if exchange.source.is_mapped:
            cause += " These numbers are for all that vmap maps, with the buffers laid end to end."
        yield Draft(
            exchange.name,
            exchange.source.line,
            f"{headline} ({exchange.label}).",
            f"Here {faults[0].text}{more}.{again} "
            f"On real hardware the result is undefined. {cause.lstrip()}",
            fix,
            sum(fault.rows for fault in faults) * exchange.row_bytes,
            evidence=[fault.text for fault in faults if more],
        )


def _too_short(exchange: Exchange, rows: int) -> Words:
    load, most = exchange.most_load, len(exchange.groups[0]) * exchange.operand_rows
    receiver = exchange.devices[exchange.traffic.sum(axis=0).argmax()]
    length = "longer" if exchange.source.is_mapped else f"at least {rows} rows long"
    cause = "Rows that are sent twice need room twice." if ragged.sends_rows_twice(exchange) else ""
    if not cause and rows == load < most:
        cause = f"Other data could send it up to {most}."
    return (
        f"The output has {exchange.output_rows} rows, but device {receiver} is sent {load}",
        cause,
        f"Make the output {length}, or cap send_sizes before computing offsets.",
    )


def _symptom(exchange: Exchange, faults: list[Fault]) -> Words:
    first = min(faults, key=lambda fault: not fault.is_negative)
    if exchange.is_derived:
        return (
            "Rows are sent twice, so their gradients land on each other",
            "The backward pass sends them the other way, and does not add them up.",
            "Copy such rows in the operand first, as by operand[indices], and send each copy once.",
        )
    if first.kind is FaultKind.SIZE_MISMATCH:
        return (
            "recv_sizes do not match what the peers send",
            "Entry j of recv_sizes is how many rows I get from device j.",
            "Derive them from send_sizes, with an all_to_all.",
        )
    if first.is_negative:
        return (
            f"{first.array} has a negative entry",
            "Nothing counts from the end here, and an empty slice is a size of 0.",
            f"Keep {first.array} at 0 or above. If it is a difference or a running sum, check its "
            "order, and that it fits its dtype.",
        )
    if first.array == "output_offsets":
        is_past = first.kind is FaultKind.BOUNDS
        if is_past and exchange.most_load > exchange.output_rows:
            return _too_short(exchange, exchange.most_load)
        what = "a slice past the output's end" if is_past else "two slices on the same rows"
        fix = "Give each slice rows of its own on its receiver, as shardbook.ragged_offsets does."
        return f"output_offsets land {what}", f"Entry j is {LANDS}.", fix
    sender = first.transfers[0].src
    rows = sum(max(t.size, 0) for t in exchange.slots if t.src == sender)
    is_too_much = rows > exchange.operand_rows and not ragged.sends_rows_twice(exchange)
    return (
        "A slice runs past the end of the operand",
        f"Device {sender}'s send_sizes add up to {rows}." if is_too_much else "",
        "Keep each of input_offsets + send_sizes within the operand's "
        f"{exchange.operand_rows} rows. To send rows twice, give both slices the same offset.",
    )
