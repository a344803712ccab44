"""Traffic that comes of the dimension on which weights are split."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from shardbook.analysis.findings.draft import LEAST_BYTES, Draft, listed, sent_by
from shardbook.analysis.findings.respecs import respecified
from shardbook.model.changes import Remedy
from shardbook.model.observations import CostlySplit, Crossing
from shardbook.model.record import Record
from shardbook.model.units import format_axes, format_bytes, some_of

_LEAST_SHARE_OF_TRAFFIC = 0.25


def is_worth_a_trial(saving: float, record: Record) -> bool:
    return saving >= max(LEAST_BYTES, _LEAST_SHARE_OF_TRAFFIC * sent_by(record.collectives))


def remedy_for(seen: CostlySplit) -> Remedy:
    return (*respecified(dict(seen.specs)), *seen.constraints)


def together(crossings: Iterable[Crossing]) -> list[Remedy]:
    """The first remedy of each, as one."""
    changes = (change for seen in crossings for remedy in seen.remedies[:1] for change in remedy)
    return [*filter(None, [tuple(dict.fromkeys(changes))])]


def why_unlike(seen: Crossing) -> str:
    return (
        f"On {seen.source.where}, {format_axes(seen.axes)} splits dimension {seen.dim} of "
        f"{seen.name or 'an array'}, but dimension {seen.other[1]} of "
        f"{seen.other[0] or 'the other operand'}. One is resharded to meet the other."
    )


def why_unlike_its_update(seen: Crossing) -> str:
    name = seen.name or "an array"
    return (
        f"What {seen.source.where} writes into {name} is split over {format_axes(seen.axes)} on "
        f"dimension {seen.dim}, and {name} is not."
    )


def why_costly(seen: CostlySplit, record: Record) -> str:
    (dim, better), along = seen.dims, format_axes(seen.axes)
    if seen.cause == "batch":
        unplaced = "" if seen.is_placed else f"Nothing places {seen.name}, so the compiler chose. "
        return (
            f"{unplaced}{along} does not split the batch, dimension {dim} of {seen.name}. So "
            "devices with different parts of a weight have the same rows. Under FSDP the batch is "
            "split too, and only weights and their gradients are sent."
        )
    worst = max((record.collectives[n] for n in seen.collectives), key=lambda c: c.total_bytes)
    why = {
        "stream": "which runs through all the layers, so each product needs its own sum or gather. "
        f"Dimension {better} belongs to one layer, which would then need only one sum.",
        "heads": "which is inside each head, so attention needs the other devices' parts. Along "
        f"dimension {better}, the heads keep apart.",
        "stack": "which is inside each matrix of a stack, so their products need the other "
        f"devices' parts. Along dimension {better}, the matrices keep apart.",
        "other": f"and the largest transfer over {along} is the {worst.kind} on "
        f"{worst.source.where}. With dimension {better}, less would be summed or gathered.",
    }[seen.cause]
    return f"{along} splits dimension {dim} of {seen.name}, {why}"


def costly_splits(record: Record) -> Iterator[Draft]:
    total = sent_by(record.collectives)
    for seen in (x for x in record.observed(CostlySplit) if x.collectives):
        collectives = [record.collectives[number] for number in seen.collectives]
        sent = sent_by(collectives)
        names = some_of((name for name, _ in seen.specs), most=2) or seen.name
        reason = f"much of it to suit the split of {names}"
        if seen.cause == "batch":
            reason = f"which does not split the rows of {names}"
        yield Draft(
            seen.name,
            seen.source.line,
            f"{sent / total:.0%} of the traffic, {format_bytes(sent)} per device, goes over "
            f"{format_axes(seen.axes)}, {reason}.",
            why_costly(seen, record),
            cost_bytes=sent,
            evidence=listed(collectives),
            remedies=list(filter(None, [remedy_for(seen)])),
            deliberate=True,
            is_suspicion=True,
        )
