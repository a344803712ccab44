"""The repair of a ragged all-to-all, in words and as the user's line."""

from __future__ import annotations

import re

from shardbook.analysis.findings.draft import with_code
from shardbook.analysis.ragged_lines import Line, is_grouped
from shardbook.analysis.ragged_repairs import AS_GIVEN, Repair
from shardbook.model.exchange import ARRAY_NAMES, GAP
from shardbook.model.notation import axes_as_python
from shardbook.model.record import Record

_MOST_DEVICES_LISTED = 8
LANDS = "where my slice lands in device j's output"
Words = tuple[str, str, str]
"""The cause as a headline, what more there is to say of it, and what to do."""


def _changed(repair: Repair) -> list[str]:
    return [name for name, new, old in zip(ARRAY_NAMES, repair.terms, AS_GIVEN) if new != old]


def derivation(repair: Repair) -> str:
    if "input_offsets" in (changed := _changed(repair)):
        return "If the operand holds its slices one after another, derive the rest from send_sizes"
    if "output_offsets" in changed:
        return "Give each slice rows of its own on its receiver"
    return "Derive them from send_sizes"


def slip(line: Line, repair: Repair) -> Words:
    exchange, dispatch = line.runs[0]
    brought = f"The exchange on {dispatch.source.where} brought these rows." if dispatch else ""
    match repair.cause:
        case "receivers":
            landings = zip(exchange.devices, repair.of(exchange).arguments[:, 2].tolist())
            listed = [f"device {device}: {row}" for device, row in landings]
            more = ["and so on"] * (len(listed) > _MOST_DEVICES_LISTED)
            right = f"The right ones are {'; '.join(listed[:_MOST_DEVICES_LISTED] + more)}."
            return (
                f"output_offsets say where each device receives, but entry j must say {LANDS}",
                f"{brought} {right}".lstrip(),
                "Let each receiver tell its senders",
            )
        case "order":
            fits = (ARRAY_NAMES[repair.terms.index(given)] for given in AS_GIVEN)
            return (
                "The offsets and sizes are passed in another order",
                f"As they stand, their numbers fit {', '.join(fits)}.",
                f"Pass them as {', '.join(ARRAY_NAMES)}",
            )
        case "ends":
            return (
                f"{' and '.join(_changed(repair))} say where each slice ends, not where it starts",
                "A running sum includes the slice's own size.",
                "Take that off",
            )
        case "global":
            return (
                "input_offsets count from the start of the whole array",
                "Entry j is where my slice for device j starts in my own operand.",
                "Take off where the device's block starts",
            )
        case "elements":
            return (
                "The offsets and sizes count elements, but must count rows",
                f"A row has {exchange.row_size} elements.",
                "Divide them by that",
            )
        case "send_sizes":
            return (
                "send_sizes do not match what the peers expect",
                "Entry j of send_sizes is how many rows I send to device j.",
                "Derive them from recv_sizes",
            )
        case "not turned":
            return (
                "The way back has the offsets and sizes of the way there",
                f"{brought} To return them, each device must send what it received.",
                "Swap the two sides, and exchange the offsets",
            )
    return (
        "input_offsets say where the way there landed on the peers, not where my own rows lie",
        brought,
        "Let each device tell its peers",
    )


def written(sentence: str, line: Line, repair: Repair, record: Record) -> str:
    """As the user's statement, or else with the names of JAX's parameters."""
    exchange = line.runs[0].exchange
    call = None if line.is_shared else exchange.call
    if any("shardbook." in term.form for term in repair.terms):  # %load_ext binds no such name.
        sentence += ", after import shardbook"
    given, groups = (call.arrays, call.groups) if call else (ARRAY_NAMES, "groups")
    parts = {
        "bare": [x if re.fullmatch(r"[\w.]+(\[[^]]*\])?", x) else f"({x})" for x in given],
        "axes": axes_as_python(exchange.axes),
        "groups": f", axis_index_groups={groups}" if is_grouped(exchange, record) else "",
        "row_size": exchange.row_size,
        "operand_rows": exchange.operand_rows,
    }
    new = [term.form.format(*given, **parts) for term in repair.terms]
    if not call:
        names = _changed(repair)
        values = (code for name, code in zip(ARRAY_NAMES, new) if name in names)
        whose = ", for this call alone" if line.is_shared and exchange.call else ""
        return with_code(f"{sentence}{whose}:", f"{', '.join(names)} = {', '.join(values)}")
    statement = call.statement
    if repair.at_once:
        all_four = r",\s*".join(f"{GAP}{place}" for place in range(4))
        statement = re.sub(all_four, lambda _: repair.at_once.format(*given, **parts), statement)
    statement = re.sub(rf"{GAP}(\d)", lambda gap: new[int(gap[1])], statement)
    proof = f"This run has no such fault with {call.where} written so:"
    return with_code(f"{sentence}. {proof}", statement)
