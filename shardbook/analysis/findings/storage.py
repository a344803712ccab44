"""Weights, gradients and state whose blocks do not lie inside those that the products work on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardbook.analysis.findings.draft import placed
from shardbook.analysis.findings.mirrors import counterparts, weights_by_state
from shardbook.model.layout import Spec, axes_in, dim_with, divides, splitting, with_axes
from shardbook.model.notation import spec_as_python
from shardbook.model.observations import UsualRows
from shardbook.model.record import Record, Value
from shardbook.model.units import format_axes, plural


class Misstored(NamedTuple):
    value: Value
    spec: Spec
    better: Spec
    weight: tuple[str, Spec] | None
    """Its own, if that has an axis on another dimension."""


def _batch_last(spec: Spec, rows: UsualRows) -> Spec:
    return tuple(tuple(sorted(entry, key=rows.axes.__contains__)) for entry in spec)


def _like(spec: Spec, weight: Spec) -> Spec:
    """The weight's axes where it has them, and the others behind those."""
    shared = [axis for axis in axes_in(weight) if axis in axes_in(spec)]
    own = with_axes(spec, None, shared)
    return tuple((*(x for x in entry if x in shared), *rest) for entry, rest in zip(weight, own))


def misstored(record: Record, rows: UsualRows) -> Iterator[Misstored]:
    inputs = [(value, x.spec) for value, x in placed(record.with_role("input")) if x.spec]
    specs, weights = {value.name: spec for value, spec in inputs}, weights_by_state(record)
    free = {value.state_of for value in record.with_role("output") if value.requested is None}
    stored = [pair for pair in inputs if pair[0].name not in rows.inputs]
    # A result that is shaped like a weight is taken for its gradient.
    shapes, results = {value.shape for value, _ in stored}, placed(record.with_role("output"))
    gradients = [
        (value, layout.spec)
        for value, layout in results
        if layout.spec and value.requested is not None
        if value.shape in shapes and not value.state_of
    ]
    leaves = (value for value, _ in stored if value.name != value.variable)
    weights = counterparts((value for value, _ in gradients), leaves) | weights
    for value, spec in stored + gradients:
        better, weight = _batch_last(spec, rows), None
        if (name := weights[value.name].name if value.name in weights else "") in specs:
            own = specs[name]
            if name in free and set(axes_in(own)) == set(axes_in(spec)) and own != spec:
                continue  # The weight drifts, which is a finding of its own.
            better = _like(better, _batch_last(own, rows))
            is_crossed = any(dim_with(spec, [x]) != dim_with(better, [x]) for x in axes_in(spec))
            weight = (name, own) if is_crossed or _batch_last(spec, rows) == spec else None
        is_changed = splitting(better, record.mesh) != splitting(spec, record.mesh)
        if is_changed and divides(better, value.shape, record.mesh):
            yield Misstored(value, spec, better, weight)


def why_misstored(leaves: list[Misstored], rows: UsualRows, record: Record) -> tuple[str, str]:
    """A headline and a cause, for the first."""
    first, others = leaves[0], plural(len(leaves) - 1, "more leaf is", "more leaves are")
    name, more = first.value.name, f" {others} stored amiss too." if leaves[1:] else ""
    if first.weight:
        weight, spec = first.weight
        return (
            f"{name} is split otherwise than its weight.",
            f"It is {spec_as_python(first.spec)}, but {weight} is {spec_as_python(spec)}. So "
            f"gradients and updates are resharded at every step.{more}",
        )
    old, new = splitting(first.spec, record.mesh), splitting(first.better, record.mesh)
    dim = next(dim for dim, entry in enumerate(old) if entry != new[dim])
    batch = format_axes([axis for axis in old[dim] if axis in rows.axes])
    tensor = format_axes([axis for axis in old[dim] if axis not in rows.axes])
    return (
        f"{name} has {batch} ahead of {tensor} on dimension {dim}.",
        f"{batch} splits the batch, so the products work on the blocks of {tensor} alone. In this "
        f"order, many devices store a part that lies outside their own such block. With {tensor} "
        f"first, none would.{more}",
    )
