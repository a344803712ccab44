"""Every finding: its code, its severity, and the rule that finds it in a record."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from shardbook.analysis.findings import (
    arguments,
    compiler,
    conflicts,
    crossings,
    drift,
    exchanges,
    halos,
    leaves,
    local_steps,
    loops,
    manual,
    memory,
    misaligned,
    odd_collectives,
    offsets,
    partial_copies,
    placements,
    recompiles,
    replicas,
    results,
    rings,
    splits,
    traffic,
    weights,
    whole_outputs,
)
from shardbook.analysis.findings.draft import Draft
from shardbook.analysis.findings.respecs import with_their_state
from shardbook.model.changes import Figures
from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.model.record import Finding, Record

_SEVERITIES = ("error", "warning", "note")


class Rule(NamedTuple):
    severity: str
    find: Callable[[Record], Iterable[Draft]]
    aims: tuple[str, ...] = ()
    """For a finding about cost: the figures of which a fix must lower one."""
    awaits_proof: bool = False
    """It is a note until a trial removes it. Any other note stays one."""
    has_any_name: bool = False
    """It is named after the first buffer or spec of several, which a change may leave second."""


def _all(*rules: Callable[[Record], Iterable[Draft]]) -> Callable[[Record], Iterable[Draft]]:
    return lambda record: (draft for rule in rules for draft in rule(record))


_ANY_FIGURE = Figures._fields
# Fixes are tried in this order, which has causes before their symptoms.
RULES = {
    "divergent-collective": Rule("error", manual.divergent_collectives),
    "compiler-refused": Rule("error", compiler.refusals),
    "ragged-size-mismatch": Rule("error", exchanges.size_mismatches),
    "ragged-bounds": Rule("error", exchanges.out_of_bounds),
    "ragged-overlap": Rule("error", exchanges.overlaps),
    "replicas-differ": Rule(
        "error",
        _all(
            results.unequal_inputs,
            results.differing_replicas,
            results.unproven_replicas,
            results.unsummed_products,
        ),
    ),
    "mismatch": Rule("error", results.mismatches),
    "donated-twice": Rule("error", arguments.donated_twice),
    "same-key": Rule("warning", _all(manual.same_keys, manual.clashing_keys)),
    "hidden-psum": Rule("warning", manual.hidden_psums),
    "misaligned-blocks": Rule(
        "warning",
        _all(
            misaligned.misaligned_blocks,
            halos.stray_halos,
            rings.lost_in_rings,
            offsets.wrong_offsets,
            offsets.foreign_indices,
        ),
    ),
    "suspect-collective": Rule(
        "warning", _all(odd_collectives.suspect_collectives, exchanges.wrong_ways_back)
    ),
    "block-local": Rule("note", local_steps.local_steps),
    "unreadable-hlo": Rule("warning", compiler.unreadable),
    "recompiles": Rule("warning", recompiles.recompilations),
    "ignored-placement": Rule(
        "warning",
        _all(placements.ignored_placements, placements.idle_constraints),
        _ANY_FIGURE,
        awaits_proof=True,
    ),
    "replicated": Rule(
        "warning",
        _all(
            leaves.copied_whole,
            partial_copies.copied_along_an_axis,
            replicas.replicated,
            whole_outputs.whole_outputs,
        ),
        ("memory",),
    ),
    "conflicting-specs": Rule(
        "warning",
        _all(conflicts.conflicting_specs, conflicts.unlike_weights),
        _ANY_FIGURE,
        awaits_proof=True,
        has_any_name=True,
    ),
    "repeated-work": Rule("warning", splits.repeated_work, ("flops",)),
    "large-transfer": Rule(
        "warning",
        _all(splits.large_transfers, weights.costly_splits, crossings.crossings),
        ("bytes_sent",),
        awaits_proof=True,
    ),
    "rematerialization": Rule("warning", compiler.rematerializations, ("bytes_sent", "memory")),
    "full-gather": Rule(
        "warning", _all(traffic.full_gathers, traffic.costly_gathers), ("bytes_sent", "memory")
    ),
    "collective-in-loop": Rule("warning", loops.in_loops, ("bytes_sent",)),
    "layout-drift": Rule("warning", drift.drift, _ANY_FIGURE),
    "unused-donation": Rule("warning", arguments.donations, ("memory",)),
    "does-not-fit": Rule("error", memory.does_not_fit, ("memory",), has_any_name=True),
    # Last, so that it also tells of any rule above that failed.
    "incomplete-report": Rule("warning", results.omissions),
}


def checked_codes(codes: str | Iterable[str] | None) -> frozenset[str]:
    if isinstance(codes, str):
        codes = codes.replace(",", " ").split()
    chosen = frozenset(map(str, codes if isinstance(codes, Iterable) else filter(None, [codes])))
    if unknown := sorted(chosen - set(RULES)):
        raise ShardbookError(
            f"There is no finding called {unknown[0]}.{did_you_mean(unknown[0], RULES)}\n"
            f"The codes are {', '.join(RULES)}."
        )
    return chosen


def in_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """By severity. Then wrong results come before waste, and the costliest waste first."""

    def rank(finding: Finding) -> tuple[int, bool, int]:
        is_waste = bool(RULES[finding.code].aims)
        cost = finding.cost_bytes or 0 if is_waste else 0
        return _SEVERITIES.index(finding.severity), is_waste, -cost

    return tuple(sorted(dict.fromkeys(findings), key=rank))


def _finding(code: str, draft: Draft, record: Record) -> Finding:
    severity = "note" if draft.deliberate else "warning" if draft.in_doubt else RULES[code].severity
    evidence = dict.fromkeys(draft.evidence)
    facts = draft.name, draft.line, draft.message, draft.fix, draft.cost_bytes, severity
    remedies = tuple(dict.fromkeys(with_their_state(x, record) for x in draft.remedies))
    return Finding(
        code,
        *facts,
        tuple(evidence),
        remedies,
        is_suspicion=draft.is_suspicion,
        has_rivals=draft.has_rivals,
    )


def judged(record: Record, codes: Iterable[str] = RULES) -> Record:
    """The record with its findings of these codes made afresh."""
    found = [finding for finding in record.findings if finding.code not in codes]
    for code in [code for code in codes if code not in record.ignored]:
        failures: list[Observation] = []
        with attempting(f"the check for {code}", failures):
            found += (_finding(code, draft, record) for draft in RULES[code].find(record))
        record = replace(record, observations=(*record.observations, *failures))
    return replace(record, findings=in_order(found))


def given_up(record: Record) -> Record:
    """With no fix waiting to be tried."""
    return replace(record, findings=tuple(replace(x, remedies=()) for x in record.findings))
