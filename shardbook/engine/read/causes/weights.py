"""Weights that tensor parallelism splits on a costly dimension, and where it would cost less."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from shardbook.analysis.findings.draft import sent_by
from shardbook.analysis.findings.weights import is_worth_a_trial
from shardbook.analysis.layouts.one_axis import OneAxis
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import paired, shape_of
from shardbook.engine.read.causes.operations import is_product, largest
from shardbook.engine.read.causes.origins import Origin, Origins
from shardbook.engine.read.causes.unsplit_batch import unsplit_batch
from shardbook.engine.read.communication import Cause
from shardbook.engine.read.outline.outlining import Outlining
from shardbook.model.changes import Respec
from shardbook.model.layout import Spec, dim_with
from shardbook.model.observations import CostlySplit, Crossing, SplitFault
from shardbook.model.outline import Outline
from shardbook.model.record import Collective, Record

_INPUTS_OF_A_PRODUCT = 2


def _is_usual(origins: Origins, collective: Collective, cause: Cause) -> bool:
    """Whether it is no product's, or only sums one whose result is no wider than its input."""
    site = cause.site
    if not site or site.backward or site.is_manual or not is_product(site.equation):
        return True
    if collective.kind != "all-reduce" or collective.kept_share > 1:
        return False
    operands = site.equation.invars
    is_of_two = site.primitive == "dot_general" and paired(site.equation)[1]
    taken = (x for x in operands if is_of_two or origins.is_activation(x, collective.axes[0]))
    return largest(site.equation.outvars) <= min((x.aval.size for x in taken), default=0)


def _fault(outline: Outline, own: Origin, groups: Sequence[int], dim: int) -> SplitFault | None:
    """None for a sequence, which attention's scores keep. That is split for the rest's sake."""
    group, better = groups[own.dim], groups[dim]
    stacks = (x for x in outline.operations if x.flops and better in x.kept_apart)
    if first := next((x for x in stacks if group in x.indices.groups), None):
        has_heads = bool(first.kept_apart[1:])
        if group in first.results[0].form.groups and (has_heads or own.spec[dim]):
            return None
        return "heads" if has_heads else "stack"
    counts = Counter(g for form in outline.inputs if form.shape[1:] for g in set(form.groups))
    rivals = (count for g, count in counts.items() if g != group)
    return "stream" if counts[group] > max([_INPUTS_OF_A_PRODUCT, *rivals]) else "other"


def _for_tensors(origins: Origins, axes: tuple[str, ...]) -> tuple[str, ...]:
    """An axis for FSDP may share their dimension."""
    return tuple(x for x in axes if not (x in origins.split_over and origins.splits_a_batch(x)))


def _over(
    origins: Origins, record: Record, axes: tuple[str, ...], numbers: list[int]
) -> CostlySplit | None:
    program, inputs = origins.program, origins.program.jaxpr.invars
    variables = {item.name: v for item, v in zip(program.inputs, program.input_variables)}
    given = (x for x in origins.all if not origins.is_made(x))
    split = {variables[x.name]: x for x in given if _for_tensors(origins, x.axes) == axes}
    fixed: dict[Var, Spec] = {v: ((),) * len(shape_of(v)) for v in inputs if v not in split}
    outline = Outlining(program, fixed).outline
    now = {number: split[v] for number, v in enumerate(inputs) if v in split}
    collectives = [record.collectives[number] for number in numbers]
    specs, sent = {number: own.spec for number, own in now.items()}, sent_by(collectives)
    best = OneAxis(outline, origins.mesh, axes, specs).cheapest(sent)
    if not (best and is_worth_a_trial(sent - best.sent, record)):
        return None
    moved = {n: dim for n, x in best.specs.items() if (dim := dim_with(x, axes)) is not None}
    if not moved:
        return None
    first = max(moved, key=lambda number: outline.inputs[number].nbytes)
    own = now[first]
    if not (cause := _fault(outline, own, outline.inputs[first].groups, moved[first])):
        return None
    return CostlySplit(
        own.name,
        max(collectives, key=lambda c: c.total_bytes).source,
        axes=axes,
        dims=(own.dim, moved[first]),
        cause=cause,
        specs=tuple((now[number].name, spec) for number, spec in best.specs.items()),
        collectives=tuple(numbers),
    )


def _of_weights(
    origins: Origins, record: Record, causes: Mapping[int, Cause], crossings: Sequence[Crossing]
) -> Iterator[CostlySplit]:
    """Traffic that has a nearer cause, and a remedy for it, is left to that."""
    # Of two operands that do not meet, the crossing may have chosen the wrong one.
    nearer = (x for x in crossings if x.remedies and x.cause != "product")
    offered = {change for seen in crossings for remedy in seen.remedies[:1] for change in remedy}
    told, collectives = {n for seen in nearer for n in seen.collectives}, record.collectives
    for axes in dict.fromkeys(_for_tensors(origins, entry) for entry in origins.entries):
        if origins.mesh.size(axes) < 2:
            continue
        numbers = [n for n in causes if n not in told and set(axes) & set(collectives[n].axes)]
        # An outline takes time, which a layout of the usual kind is spared.
        if all(_is_usual(origins, collectives[n], causes[n]) for n in numbers):
            continue
        is_large = is_worth_a_trial(sent_by(collectives[n] for n in numbers), record)
        found = _over(origins, record, axes, numbers) if is_large else None
        if found and {Respec("input", *pair) for pair in found.specs} != offered:
            yield found


def costly_splits(
    origins: Origins, record: Record, causes: Mapping[int, Cause], crossings: Sequence[Crossing]
) -> list[CostlySplit]:
    """A batch whose split would save no traffic may still explain repeated work."""
    batch = unsplit_batch(origins, record, causes)
    if batch and batch.collectives:
        return [batch]
    return [*_of_weights(origins, record, causes, crossings)] or [*filter(None, [batch])]
