"""An axis that is meant for FSDP, but splits only the weights, so that activations are summed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from shardbook.analysis.findings.draft import placed, sent_by
from shardbook.analysis.findings.weights import is_worth_a_trial
from shardbook.engine.interop import layouts
from shardbook.engine.interop.dimensions import bits, shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origin, Origins
from shardbook.engine.trace.program import committed
from shardbook.model.changes import Remedy
from shardbook.model.layout import Layout, axes_in, divides, with_axes
from shardbook.model.observations import CostlySplit
from shardbook.model.record import Record
from shardbook.model.source import Source

_FOR_A_BATCH = re.compile("fsdp|data|batch|^dp$", re.IGNORECASE)
_PASSES_IN_TRAINING = 3
"""A gradient takes twice the forward pass's work, and its sum sends twice what a gather does."""


def is_named_for_a_batch(axis: str) -> bool:
    return bool(_FOR_A_BATCH.search(str(axis)))


def _meant(origins: Origins) -> Iterator[str]:
    """By its name, or as it splits nothing except together with an axis of such a name."""
    named = set(filter(is_named_for_a_batch, origins.split_over))
    for axis in origins.split_over:
        entries = [entry for entry in origins.entries if axis in entry]
        if axis in named or (entries and all(map(named.intersection, entries))):
            yield axis


def _like_the_batch(origins: Origins, batch: Origin) -> list[Origin]:
    """As its labels and masks are."""
    length = origins.shapes[batch.name][batch.dim]
    meeting = map(origins.all.__getitem__, bits(origins.meeting(origins.of_activations)))
    return [x for x in meeting if x.axes == batch.axes and origins.shapes[x.name][x.dim] == length]


def constraints_for_a_batch(origins: Origins, axes: Sequence[str]) -> Remedy:
    """A change to each spec that would undo the batch's split over these axes."""
    program, is_typed = origins.program, not set(axes).isdisjoint(origins.mesh.explicit)
    found = {}
    for site in program.sites.all:
        asked = (
            None if site.backward else constraints.written_spec(program, site, is_typed=is_typed)
        )
        if asked is None:
            continue
        array, free = site.equation.outvars[0], layouts.open_dims(site.equation)
        dims = (n for n, mask in enumerate(origins.of(array)) if mask & origins.of_activations)
        if (dim := next(dims, None)) is None or dim in free or set(axes) <= set(asked[dim]):
            continue
        spec = with_axes(asked, dim, origins.mesh.ordered((*asked[dim], *axes)))
        change = constraints.rewritten(program, site, array, spec, is_typed=is_typed)
        if change and divides(spec, shape_of(array), origins.mesh):
            found[change.at] = change
    return tuple(found.values())


def _weights(origins: Origins, record: Record, axes: Sequence[str]) -> list[Layout]:
    """Those that the axes split. A data set is no leaf of a pytree, and has no gradient."""
    names = {origins.all[n].name for n in bits(origins.contracted | origins.in_results)}
    gradients = {x.shape for x in record.with_role("output") if origins.has_gradients}
    return [
        layout
        for value, layout in placed(record.with_role("input"))
        if value.name in names and not set(axes).isdisjoint(axes_in(layout.spec))
        if value.name != value.variable or value.shape in gradients
    ]


def _outweighs(weights: Sequence[Layout], record: Record, passes: int) -> bool:
    """Whether the batch has more rows than they are wide. Otherwise, to gather them costs more."""
    flops = record.work.useful_flops * len(record.mesh.devices) if record.work else 0
    return flops >= 2 * passes * sum(layout.size * max(layout.shape) for layout in weights)


def unsplit_batch(origins: Origins, record: Record, added: Iterable[int]) -> CostlySplit | None:
    """Only its name tells such an axis from one for tensor parallelism."""
    if not origins.all:
        return None
    batch, mesh = origins.all[next(bits(origins.of_activations))], origins.mesh
    is_placed = origins.is_made(batch) or batch.name in committed(origins.program.inputs)
    chosen = axes_in(batch.spec) if is_placed else batch.axes
    axes = tuple(x for x in _meant(origins) if x not in chosen and not origins.splits_a_batch(x))
    if not (axes and (weights := _weights(origins, record, axes))[1:]):
        return None
    specs = {x.name: origins.widened(x, axes).spec for x in _like_the_batch(origins, batch)}
    if not all(divides(spec, origins.shapes[name], mesh) for name, spec in specs.items()):
        return None
    over = {n: c for n in added if set(axes) & set((c := record.collectives[n]).axes)}
    parts = ((x.bytes_per_device, mesh.size({*axes_in(x.spec)} & {*axes})) for x in weights)
    gathered = sum(nbytes * (count - 1) for nbytes, count in parts)
    passes = _PASSES_IN_TRAINING if origins.has_gradients else 1
    saves = is_worth_a_trial(sent_by(over.values()) - passes * gathered, record)
    if not (saves or _outweighs(weights, record, passes)):
        return None
    changes, dim = constraints_for_a_batch(origins, axes), batch.dim
    if (made := origins.made) and origins.is_made(batch):
        start = None if origins.is_typed else made.constraint(axes)
        changes, dim = (*filter(None, [start]), *changes), made.dim
        del specs[made.name]
    return CostlySplit(
        batch.name,
        max(over.values(), key=lambda c: c.total_bytes).source if over else Source(),
        axes=axes,
        dims=(dim, dim),
        cause="batch",
        specs=tuple(specs.items()),
        collectives=tuple(over) if saves else (),
        is_placed=is_placed,
        constraints=changes,
    )
