"""Matrices that lack a mesh axis which others of their pytree have."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardbook.analysis.findings.draft import Draft, grouped, is_noticeable, is_sizeable, placed
from shardbook.analysis.findings.leaves import (
    LEAST_SHARE_OF_MEMORY,
    NEVER_LARGE_ELEMENTS,
    and_more_leaves,
    any_drifts,
    state_among,
    transposed,
    whole_leaves,
)
from shardbook.analysis.findings.mirrors import stem_of, trained_leaves, weights_by_state
from shardbook.analysis.findings.respecs import LARGE_BYTES, respecified, unused_axes
from shardbook.model.layout import Layout, Spec, axes_in, dim_with, divides, with_axes
from shardbook.model.notation import spec_as_python
from shardbook.model.observations import MissingSplit
from shardbook.model.record import Record, Value
from shardbook.model.units import format_axes, format_bytes


class PartialCopy(NamedTuple):
    value: Value
    layout: Layout
    specs: list[Spec]
    """Those that suggest themselves, the likeliest first."""
    why: str
    is_accident: bool
    """More than its pytree says so. A table or a key head often lacks an axis by design."""
    family: str
    """The variable whose mistake it is, or that weight's state."""
    repeats: MissingSplit | None = None

    @property
    def lacking(self) -> list[str]:
        assert self.layout.mesh
        unused = unused_axes(self.layout.spec, self.layout.mesh)
        return [axis for axis in unused if axis in axes_in(self.specs[0])]

    @property
    def surplus_bytes(self) -> int:
        assert self.layout.mesh
        better = self.layout.with_spec(self.specs[0], self.layout.mesh)
        return self.layout.bytes_per_device - better.bytes_per_device


class _Matrix(NamedTuple):
    value: Value
    layout: Layout
    spec: Spec
    axes: frozenset[str]
    """Those that split it."""


class _Tree:
    """The matrices of one argument. Its optimizer's are apart, as under ZeRO-1 they have more."""

    def __init__(self, record: Record, matrices: Sequence[_Matrix]) -> None:
        self._record, self.matrices = record, matrices
        self.axes = frozenset[str]().union(*(x.axes for x in matrices))

    @cached_property
    def _kinds(self) -> dict[object, _Matrix]:
        """One for each name, shape and spec, whatever its layer."""
        return {(stem_of(x.value), x.value.shape, x.spec): x for x in self.matrices[::-1]}

    @cached_property
    def _stacks(self) -> set[int]:
        """First lengths that several shapes share, and that none splits, as of scanned layers."""
        shapes = {x.value.shape for x in self.matrices if x.spec[2:]}
        shared = {group[0][0] for group in grouped(shapes, lambda shape: shape[0]) if group[1:]}
        return shared - {x.value.shape[0] for x in self.matrices if x.spec[0]}

    @cached_property
    def _entries(self) -> set[tuple[str, ...]]:
        inputs = placed(self._record.with_role("input"))
        return {entry for _, layout in inputs for entry in layout.spec or ()}

    def in_another_layer(self, own: _Matrix) -> _Matrix | None:
        """Items of a list have no names to show that they are alike."""
        stem, is_named = stem_of(own.value), not re.search(r"\[\d+\]$", own.value.name)
        others = (x for x in self._kinds.values() if x.value.shape == own.value.shape and is_named)
        return next((x for x in others if stem_of(x.value) == stem and x.axes > own.axes), None)

    def having(self, axes: Sequence[str]) -> list[_Matrix]:
        return [x for x in list(self._kinds.values())[::-1] if x.axes.intersection(axes)]

    def specs_for(self, own: _Matrix, lacking: Sequence[str]) -> list[Spec]:
        """An axis tends to have a dimension to itself, and to keep to dimensions of one size."""
        shape, ways = own.value.shape, [own.spec]
        for axis in lacking:
            ways = [with_axes(way, dim, [axis]) for way in ways for dim in range(len(shape))]
        each = (zip(x.spec, x.value.shape) for x in self.having(lacking))
        known = {(axis, size) for entry, size in itertools.chain(*each) for axis in entry}

        def rank(spec: Spec) -> tuple[object, ...]:
            novel = {x for entry, size in zip(spec, shape) for x in entry if (x, size) not in known}
            joined = [entry not in self._entries for entry in spec if entry[1:]]
            splits_layers = bool(spec[0] and spec[2:]) and shape[0] in self._stacks
            return splits_layers, len(joined), sum(joined), len(novel & own.axes), len(novel)

        ways = list(dict.fromkeys([*ways, *map(transposed, ways)]))
        return sorted((x for x in ways if divides(x, shape, self._record.mesh)), key=rank)[:2]


class _Judge:
    def __init__(self, record: Record) -> None:
        self._record = record
        outputs = placed(record.with_role("output"))
        self._back = {v.state_of: x.spec for v, x in outputs if v.requested is None}
        blamed = {name: seen for seen in record.observed(MissingSplit) for name in seen.weights}
        inputs = (value for value in record.with_role("input") if value.name in blamed)
        # One rule serves all layers, though the first may have no product that repeats.
        self._repeats = {(stem_of(value), value.shape): blamed[value.name] for value in inputs}

    def _come_back_with(self, own: _Matrix, axes: frozenset[str]) -> Spec | None:
        back = self._back.get(own.value.name) or ()
        is_finer = all(set(old) <= set(new) for old, new in zip(own.spec, back))
        return back if is_finer and own.axes < set(axes_in(back)) <= axes else None

    def of(self, own: _Matrix, tree: _Tree) -> PartialCopy | None:
        (value, layout, *_), record = own, self._record
        lacking = record.mesh.ordered(tree.axes - own.axes)
        seen = self._repeats.get((stem_of(value), value.shape))
        idle = [axis for axis in lacking if seen and axis in seen.axes]
        repeats = seen if idle else None
        if not (idle or (lacking and own.axes)):
            return None
        if other := tree.in_another_layer(own):
            why = f"{other.value.name}, like it, is {spec_as_python(other.spec)}."
            return PartialCopy(value, layout, [other.spec], why, True, value.variable, repeats)
        back = self._come_back_with(own, tree.axes)
        if not (idle or layout.nbytes >= LARGE_BYTES):
            return None
        if not (specs := [back] if back else tree.specs_for(own, idle or lacking)):
            return None
        others = tree.having([x for x in axes_in(specs[0]) if x in lacking])
        other = max(others, key=lambda x: len(os.path.commonprefix([x.value.name, value.name])))
        why = f"{other.value.name}, beside it, is {spec_as_python(other.spec)}."
        # Where only the gradient repeats, the product itself has the split that its weight lacks.
        is_enough = is_noticeable if repeats and repeats.cause == "gradient" else is_sizeable
        is_accident = bool(repeats and is_enough(repeats.surplus_flops, record))
        return PartialCopy(value, layout, specs, why, is_accident, value.variable, repeats)


def _like(own: Spec, model: Spec) -> Spec:
    """With each axis that it lacks, on the dimension where the model has it."""
    for axis in (x for x in axes_in(model) if x not in axes_in(own)):
        own = with_axes(own, dim_with(model, [axis]), [axis])
    return own


def _of_state(own: _Matrix, weight: _Matrix, its: PartialCopy | None) -> PartialCopy | None:
    (value, layout, *_), mesh = own, own.layout.mesh
    assert mesh
    # Under ZeRO, it has axes of its own as well.
    spec = weight.spec if own.axes < weight.axes else _like(own.spec, weight.spec)
    if own.axes and weight.axes - own.axes and divides(spec, value.shape, mesh):
        why = f"Its weight, {weight.value.name}, is {spec_as_python(weight.spec)}."
        return PartialCopy(value, layout, [spec], why, True, f"{weight.value.variable}'s state")
    if not its:
        return None
    specs = its.specs if own.spec == weight.spec else [_like(own.spec, x) for x in its.specs]
    is_sound = all(x != own.spec and divides(x, value.shape, mesh) for x in specs)
    return its._replace(value=value, layout=layout, specs=specs) if is_sound else None


def _matrices(record: Record) -> Iterator[_Matrix]:
    for value, layout in placed(record.with_role("input")):
        is_a_leaf = value.name != value.variable and layout.size >= NEVER_LARGE_ELEMENTS
        if is_a_leaf and layout.mesh == record.mesh and layout.spec and layout.spec[1:]:
            axes = frozenset(x for x in axes_in(layout.spec) if record.mesh.shape[x] > 1)
            yield _Matrix(value, layout, layout.spec, axes)


def partial_copies(record: Record) -> list[PartialCopy]:
    matrices = list(_matrices(record))
    if len({x.axes for x in matrices}) < 2:
        return []
    trained, judge = trained_leaves(record), _Judge(record)
    told = {leaf.value.name for leaf in whole_leaves(record)}
    groups = grouped(matrices, lambda x: (x.value.variable, x.value.name in trained))
    trees = [_Tree(record, group) for group in groups]
    widest = frozenset[str]().union(*(tree.axes for tree in trees))
    weights = {x.value.name: x for x in matrices if x.value.name in trained}
    of_state, found = weights_by_state(record), dict[str, PartialCopy]()
    for tree in sorted(trees, key=lambda tree: tree.matrices[0].value.name not in trained):
        for own in tree.matrices:
            value = own.value
            if own.axes == widest or value.name in told or value.requested is not None:
                continue
            if (weight := of_state.get(value.name)) and weight.name in weights:
                leaf = _of_state(own, weights[weight.name], found.get(weight.name))
            else:
                leaf = judge.of(own, tree)
            found |= {value.name: leaf} if leaf else {}
    return list(found.values())


def copied_along_an_axis(record: Record) -> Iterator[Draft]:
    least = LEAST_SHARE_OF_MEMORY * (record.figures.memory or 0)
    found = partial_copies(record)
    for group in grouped(found, lambda x: (x.family, x.is_accident)):
        first = max(group, key=lambda x: (x.value.variable == x.family, x.surplus_bytes))
        surplus = sum(leaf.surplus_bytes for leaf in group)
        repeats = next((leaf.repeats for leaf in group if leaf.repeats), None)
        if not (first.is_accident or repeats or surplus >= least):
            continue
        axes = record.mesh.ordered({axis for leaf in group for axis in leaf.lacking})
        along = " or ".join(map(str, axes)) if group[1:] else format_axes(axes)
        why = f"It is {spec_as_python(first.layout.spec or ())}. {first.why}"
        if repeats:
            why += f" Groups of {repeats.factor} devices do the same work on {repeats.work.where}."
        if twins := state_among(first.value, (x.value for x in group)):
            why += f" It is mirrored by {twins}."
        # The compiler may have found another way to split the products of some that lack it.
        kin = [x for x in found if x.family == first.family and set(x.lacking) <= set(axes)]
        choices = (kin if first.is_accident else group, 0), (group, 0), (group, -1)
        yield Draft(
            first.value.name,
            first.value.line,
            f"{first.value.name} is copied along {along}{and_more_leaves(len(group) - 1)}: "
            f"{format_bytes(surplus)} more on each device.",
            f"{why} A sharding rule may lack that axis.",
            cost_bytes=surplus,
            evidence=[
                f"{x.value.name}: {spec_as_python(x.layout.spec or ())}" for x in group if group[1:]
            ],
            remedies=[
                respecified({x.value.name: x.specs[choice] for x in leaves})
                for leaves, choice in choices
            ],
            deliberate=not first.is_accident,
            # Gathering it may cost more than its copies do.
            is_suspicion=not (repeats or any_drifts(group, record)),
            has_rivals=True,
        )
