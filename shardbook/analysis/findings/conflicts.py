"""Specs that disagree with the others, on the batch's arrays or on what is stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardbook.analysis.findings import compiler, splits
from shardbook.analysis.findings.draft import LEAST_BYTES, Draft, is_noticeable, listed, sent_by
from shardbook.analysis.findings.respecs import in_every_layer
from shardbook.analysis.findings.storage import misstored, why_misstored
from shardbook.model.changes import Respec
from shardbook.model.notation import spec_as_python
from shardbook.model.observations import (
    Conflict,
    MissingSplit,
    UnlikeWeights,
    UsualRows,
    WeightConflict,
    WrittenSpec,
)
from shardbook.model.record import Record
from shardbook.model.units import format_axes

_LEAST_SHARE_OF_TRAFFIC = 0.1


def _whose(specs: Sequence[WrittenSpec]) -> str:
    first, more = specs[0], f" and {len(specs) - 1} more" if specs[1:] else ""
    return (f"on {first.source.where}" if first.source.line else f"of {first.name}") + more


def _headline(seen: Conflict | WeightConflict | UnlikeWeights, usual: Sequence[WrittenSpec]) -> str:
    return (
        f"Specs disagree on how to split over {format_axes(seen.axes)}: the one "
        f"{_whose(seen.stray)}, against that {_whose(usual)}."
    )


def _said(written: WrittenSpec) -> str:
    spec = spec_as_python(written.spec)
    if not written.source.line:
        return f"{written.name} comes in as {spec}"
    mapped = ", counting what vmap maps" * written.source.is_mapped
    return f"{written.name or 'an array'} is made {spec} on {written.source.where}{mapped}"


def _is_told(seen: Conflict, record: Record) -> bool:
    """A lost split has findings of its own."""
    if any(seen.only_gathers or splits.is_strays_doing(x, seen) for x in splits.repeating(record)):
        return True
    suspected = splits.suspected(record)
    return seen.only_gathers and any(splits.is_strays_doing(x, seen) for x in suspected)


def _of_activations(seen: Conflict) -> Draft:
    arriving = "" if seen.dim is None else f", which splits dimension {seen.dim} of that array"
    first, untried = seen.stray[0], ""
    said = _said(first)
    if seen.in_specs is not None:
        said = (
            f"The shard_map on {first.source.where} takes {first.name or 'an array'} as "
            f"{spec_as_python(first.spec)}"
        )
        untried = (
            f" The in_specs would agree as {spec_as_python(seen.in_specs)}, with the out_specs "
            "changed alike. That is not tried, as the body may mean something else on other blocks."
        )
    return Draft(
        seen.name,
        seen.source.line,
        _headline(seen, seen.usual),
        f"{said}, but {_said(seen.usual[0])}{arriving}. The compiler reshards "
        f"between the two, or moves weights to suit them.{untried}",
        evidence=[*map(_said, (*seen.stray[1:], *seen.usual[1:]))],
        remedies=seen.remedies,
    )


def _of_weights(seen: WeightConflict) -> Draft:
    first, leaf = seen.stray[0], seen.leaf
    why = (
        "Its products are then split otherwise, or it is resharded there and back. To gather "
        "weights, as for FSDP, leave out only the axes that split the batch."
    )
    if seen.is_an_update:
        why = "So that is resharded there, and back again."
    first = first._replace(name="its gradient or update" if seen.is_an_update else "it")
    return Draft(
        seen.name,
        seen.source.line,
        _headline(seen, [leaf]),
        f"{_said(leaf)}, but {_said(first)}. {why}",
        evidence=[*map(_said, seen.stray[1:])],
        remedies=seen.remedies,
    )


def _of_storage(record: Record, rows: UsualRows) -> Iterator[Draft]:
    if leaves := sorted(misstored(record, rows), key=lambda x: -math.prod(x.value.shape)):
        yield Draft(
            leaves[0].value.name,
            leaves[0].value.line,
            *why_misstored(leaves, rows, record),
            remedies=[tuple(Respec(x.value.role, x.value.name, x.better) for x in leaves)],
        )


def conflicting_specs(record: Record) -> Iterator[Draft]:
    """Notes, until a trial bears them out. A known design is one only if XLA cannot follow it."""
    for rows in record.observed(UsualRows):
        collectives = [record.collectives[number] for number in rows.surplus]
        sent = sent_by(collectives)
        is_copied = not all(draft.deliberate for draft in compiler.rematerializations(record))
        least = max(LEAST_BYTES, _LEAST_SHARE_OF_TRAFFIC * sent_by(record.collectives))
        repeated = sum(x.surplus_flops for x in record.observed(MissingSplit))
        is_costly = is_copied or sent >= least or is_noticeable(repeated, record)
        open_ones = (x for x in record.observed(Conflict) if is_copied or not x.is_a_design)
        drafts = [_of_activations(x) for x in open_ones if is_costly and not _is_told(x, record)]
        for seen in record.observed(WeightConflict):
            is_told = any(splits.is_strays_doing(x, seen) for x in splits.repeating(record))
            if (is_costly or seen.nbytes >= least) and not is_told:
                drafts.append(_of_weights(seen))
        for draft in (*drafts, *(_of_storage(record, rows) if is_costly else ())):
            yield draft._replace(
                cost_bytes=sent,
                evidence=[*draft.evidence, *listed(collectives)],
                deliberate=True,
                is_suspicion=True,
                has_rivals=True,
            )


def unlike_weights(record: Record) -> Iterator[Draft]:
    """Notes, until a trial bears them out."""
    for seen in record.observed(UnlikeWeights):
        collectives = [c for c in record.collectives if set(c.axes) & set(seen.axes)]
        yield Draft(
            seen.name,
            seen.source.line,
            _headline(seen, [seen.usual]),
            f"{_said(seen.stray[0])}, but {_said(seen.usual)}, though both multiply the same "
            f"array. So the product on {seen.source.where} is split otherwise than the other.",
            cost_bytes=sent_by(collectives),
            evidence=[*map(_said, seen.stray[1:]), *listed(collectives)],
            remedies=[in_every_layer(seen.remedy, record), seen.remedy],
            deliberate=True,
            is_suspicion=True,
        )
