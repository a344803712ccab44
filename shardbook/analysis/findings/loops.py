"""Communication on every iteration of a loop, other than gathers of whole arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardbook.analysis.findings import splits
from shardbook.analysis.findings.draft import Draft, grouped, sent_by
from shardbook.analysis.findings.traffic import Added, unexplained
from shardbook.model.observations import Crossing, LoopedSum
from shardbook.model.record import Collective, Record
from shardbook.model.units import format_axes, format_bytes, some_of

_TOLD_APART = ("lockstep", "total", "unreduced", "stacked", "written", "inserted")


def _why(cause: str, collectives: Sequence[Collective]) -> str:
    what = some_of(f"{c.kind} over {format_axes(c.axes)}" for c in collectives)
    each = f"{format_bytes(sum(c.bytes_sent or 0 for c in collectives))} per device each time"
    if len(counts := {c.count for c in collectives}) > 1 and all(counts):
        each = f"{format_bytes(sent_by(collectives))} per device in all"
    axes = f"{{{', '.join(map(repr, collectives[0].axes))}}}"
    totals = "to sum what the loop only adds up, as with gradients over microbatches"
    elsewhere = "An accelerator's compiler may move the sum itself: plan for a target to see."
    return {
        "lockstep": f"Under vmap, a while loop goes on until every example is done. The {what} "
        "asks whether any is not, so all devices wait for the slowest.",
        "total": f"It adds {what}, {each}, {totals}. One sum after the loop would do, if the "
        f"loop added each device's own, as it can under vmap or shard_map. {elsewhere}",
        "unreduced": f"It adds {what}, {each}, {totals}. One sum after the loop would do: reshard "
        f"the parameters to P(reduced={axes}) before it, start the total as P(unreduced={axes}), "
        f"and reshard it afterwards. No reshard in the loop may drop that. {elsewhere}",
        "stacked": f"It adds {what}, {each}, for results that the loop only returns, as with "
        "metrics. Each is small, but all devices wait for it. One sum after the loop would do: "
        "under shard_map, the loop can return each device's own, with a psum after it.",
        "written": f"It has {what}, {each}, {totals}. One sum after the loop would do, if the "
        f"loop added each device's own. {elsewhere}",
        "inserted": f"The gradient of a parameter that is the same on all devices is summed over "
        f"them: {what}, {each}. The loop only adds those sums up. One sum after it would do, if "
        f"the parameters were marked as varying before it. {elsewhere}",
    }.get(cause, f"It adds {what}, {each}. That is usual for split layers and solvers.")


def in_loops(record: Record) -> Iterator[Draft]:
    told = (x for x in record.observed(Crossing) if x.cause in ("steps", "drawn", "scattered"))
    crossed = {number for seen in told for number in seen.collectives}
    inside = [
        added
        for added in unexplained(record, crossed)
        if added.collective.in_loop and added.collective.count != 1 and not added.collective.whole
    ]
    lines = {seen.source for seen in record.observed(LoopedSum)}
    own = [
        c
        for c in record.collectives
        if (c.written or c.inserted) and c.kind == "all-reduce" and c.source in lines
        if c.in_loop and c.count != 1
    ]
    if sent_by(own) >= splits.LEAST_BYTES:
        inside += (Added(c, "inserted" if c.inserted else "written", None) for c in own)
    # The compiler's own order changes between versions.
    inside.sort(
        key=lambda x: (-(x[0].bytes_sent or 0), x[0].source.line or 0, x[0].kind, x[0].axes)
    )
    groups = grouped(inside, lambda x: x.cause if x.cause in _TOLD_APART else "")
    yield from (_draft([group]) for group in groups if group[0].cause == "lockstep")
    # What could wait until after the loop comes before what is usual.
    groups.sort(key=lambda group: group[0].cause not in _TOLD_APART)
    if notes := [group for group in groups if group[0].cause != "lockstep"]:
        yield _draft(notes)


def _draft(groups: Sequence[Sequence[Added]]) -> Draft:
    """The first group gives the cause, and any others the evidence."""
    (first, cause, move), each = groups[0][0], [[x.collective for x in group] for group in groups]
    places = [some_of(c.source.where for c in collectives) for collectives in each]
    whys = [_why(group[0].cause, collectives) for group, collectives in zip(groups, each)]
    who = "program" if first.written or first.inserted else "compiler"
    return Draft(
        first.name,
        first.source.line,
        f"The {who} communicates on every iteration of a loop, on {places[0]}.",
        whys[0],
        cost_bytes=sum(map(sent_by, each)),
        evidence=[f"Also on {where}. {why}" for where, why in zip(places[1:], whys[1:])],
        remedies=move.remedies if move and cause in ("lockstep", "total") else (),
        deliberate=cause != "lockstep",
    )
