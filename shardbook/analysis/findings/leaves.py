"""Leaves that every device holds whole, though others of their pytree are split."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import ne
from typing import NamedTuple

from shardbook.analysis.findings.draft import Draft, grouped, is_noticeable, placed
from shardbook.analysis.findings.mirrors import mirrors, stem_of, trained_leaves
from shardbook.analysis.findings.respecs import (
    LARGE_BYTES,
    Placed,
    respecified,
    usual_axes,
    ways_to_split,
)
from shardbook.model.layout import Layout, Spec, axes_in, divides
from shardbook.model.mesh import MeshInfo
from shardbook.model.notation import spec_as_python
from shardbook.model.observations import MissingSplit
from shardbook.model.record import Record, Value
from shardbook.model.units import format_bytes, plural, some_of

NEVER_LARGE_ELEMENTS = 256
LEAST_SHARE_OF_MEMORY = 0.05
_SLIGHT = "That is under 5% of the memory, and often by design, as for an adapter."


class WholeLeaf(NamedTuple):
    value: Value
    layout: Layout
    specs: list[Spec]
    """Those that suggest themselves, the likeliest first."""
    like: str
    """A split leaf that has the first."""
    family: str
    """The variable whose mistake it is."""
    is_a_guess: bool
    """No other layer or argument has a split like of it."""
    is_accident: bool = False
    """Its family has such a like, or costs much."""


def weight_axes(record: Record) -> dict[str, set[str]]:
    """For each trained leaf, the axes that split any. Under ZeRO-1, its optimizer's have more."""
    names = trained_leaves(record)
    weights = (x for v, x in placed(record.with_role("input")) if v.name in names and x.is_split)
    return dict.fromkeys(names, {axis for layout in weights for axis in axes_in(layout.spec)})


def whole_leaves(record: Record) -> list[WholeLeaf]:
    leaves = [x for x in placed(record.with_role("input")) if x[0].name != x[0].variable]
    split, trees = defaultdict(list), defaultdict(list)
    for value, layout in leaves:
        if layout.is_split and layout.spec:
            split[layout.shape].append((value, layout))
            trees[value.variable].append(layout)
    whole = [
        (value, layout)
        for value, layout in leaves
        if layout.is_replicated and layout.size >= NEVER_LARGE_ELEMENTS
        if value.requested is None and not axes_in(layout.spec)
    ]
    found: dict[tuple[int, ...], list[WholeLeaf]] = defaultdict(list)
    of_weights = weight_axes(record)
    for value, layout in whole if split else ():
        axes = of_weights.get(value.name, set(record.mesh.axes))
        alike = [x for x in split[layout.shape] if axes.intersection(axes_in(x[1].spec))]
        tree = [x for x in trees[value.variable] if axes.intersection(axes_in(x.spec))]
        earlier = (x for x in found[layout.shape] if mirrors(x.value, value))
        if twin := next(earlier, None):
            found[layout.shape].append(twin._replace(value=value, layout=layout))
        elif leaf := _among(record, (value, layout), alike, tree):
            found[layout.shape].append(leaf)
    families = grouped((x for group in found.values() for x in group), lambda x: x.family)
    each = ((family, _is_an_accident(family, record)) for family in families)
    return [x._replace(is_accident=is_one) for family, is_one in each for x in family]


def _is_an_accident(family: list[WholeLeaf], record: Record) -> bool:
    repeats = (x for x in record.observed(MissingSplit) if is_noticeable(x.surplus_flops, record))
    blamed = {name for seen in repeats for name in seen.weights}
    least = LEAST_SHARE_OF_MEMORY * (record.figures.memory or 0)
    is_large = sum(leaf.layout.nbytes for leaf in family) >= least
    return is_large or any(x.value.name in blamed or not x.is_a_guess for x in family)


def _among(
    record: Record, leaf: Placed, alike: list[Placed], tree: list[Layout]
) -> WholeLeaf | None:
    """``alike`` are the split leaves of its shape, and ``tree`` those of its pytree."""
    value, layout = leaf
    is_large, is_matrix = layout.nbytes >= LARGE_BYTES, len(layout.shape) > 1
    # Layers that alternate between two specs have whole biases by design.
    models = [x for x in alike if mirrors(x[0], value)] or [
        x for x in alike if (is_large or is_matrix) and stem_of(x[0]) == stem_of(value)
    ]
    if is_a_guess := not models:
        is_large |= is_matrix and all(layout.size >= math.prod(x.shard_shape) for x in tree)
        if not (tree and is_large):
            return None
        models = [x for x in alike if x[0].variable == value.variable]
    specs = [spec for spec, _ in Counter(x.spec or () for _, x in models).most_common(2)]
    specs = specs or _like_the_tree(layout, tree, record.mesh)
    if not specs:
        return None
    specs = _likeliest(record, value, specs) if is_a_guess else specs
    like = next((model.name for model, its in models if its.spec == specs[0]), "")
    return WholeLeaf(value, layout, specs, like, value.variable, is_a_guess)


def transposed(spec: Spec) -> Spec:
    return (*spec[:-2], *spec[-2:][::-1])


def _by_heads(layout: Layout, tree: list[Layout]) -> Iterator[Spec]:
    """Attention's kernels often have their heads as a dimension, and the rest are matrices."""
    sides = [pair for x in tree if x.spec and x.spec[1:] for pair in zip(x.shape[-2:], x.spec[-2:])]
    width = max(layout.shape)
    if not (layout.shape[2:] and width in dict(sides)):
        return
    usual = {size == width: axes for (size, axes), _ in Counter(sides).most_common()[::-1]}
    own, others, stack = usual[True], usual.get(False, ()), ((),) * (len(layout.shape) - 3)
    if layout.shape[-3:].count(width) == 1 and set(own).isdisjoint(others):
        if layout.shape[-3] == width:
            yield *stack, own, others, ()
        elif layout.shape[-1] == width:
            yield *stack, others, (), own


def _like_the_tree(layout: Layout, tree: list[Layout], mesh: MeshInfo) -> list[Spec]:
    """For a leaf whose shape no split one has. An axis tends to keep to dimensions of one size."""
    own = [(x.shape, x.spec) for x in tree if x.spec and len(x.shape) == len(layout.shape)]
    spread = Counter(spec for _, spec in own if sum(map(bool, spec)) > 1).most_common(1)
    ways = [way for spec, _ in spread for way in (spec, transposed(spec))]
    uses = Counter(pair for x in tree for pair in zip(x.spec or (), x.shape))
    ways.sort(key=lambda spec: -sum(uses[pair] for pair in zip(spec, layout.shape) if pair[0]))
    # Keys have fewer heads than queries, and are otherwise like them.
    kin = [spec for shape, spec in own if shape[2:] and sum(map(ne, shape, layout.shape)) == 1]
    ways = [*kin[:1], *ways] or [*_by_heads(layout, tree)]
    if ways := [spec for spec in dict.fromkeys(ways) if divides(spec, layout.shape, mesh)]:
        return ways
    ways = ways_to_split(layout, usual_axes(tree), mesh)
    return sorted(ways, key=lambda spec: -max(n for axes, n in zip(spec, layout.shape) if axes))[:2]


def _likeliest(record: Record, value: Value, specs: list[Spec]) -> list[Spec]:
    """Square matrices look alike, though some are split by rows and some by columns.

    If the leaf is state, how it comes back shows which the program wants.
    """
    if len(value.shape) > 1 and value.shape[-1] == value.shape[-2]:
        specs = list(dict.fromkeys([*specs, transposed(specs[0])]))
    outputs = (x.layout for x in record.with_role("output") if x.state_of == value.name)
    back = next((layout.spec for layout in outputs if layout and layout.spec), ())
    return sorted(specs, key=lambda spec: any({*a} - {*b} for a, b in zip(back, spec)))[:2]


def state_among(weight: Value, others: Iterable[Value]) -> str:
    """In a list of layers, another layer's weight has the same ending too."""
    ending = weight.name.removeprefix(weight.variable)
    alike = [x.name for x in others if mirrors(x, weight) and stem_of(x) != stem_of(weight)]
    return some_of([name for name in alike if name.endswith(ending)] or alike)


def any_drifts(leaves: Iterable[tuple[Value, Layout, *tuple[object, ...]]], record: Record) -> bool:
    back = {value.state_of: layout for value, layout in placed(record.with_role("output"))}
    return not all(back.get(value.name, its).same_placement(its) for value, its, *_ in leaves)


def and_more_leaves(count: int) -> str:
    more = plural(count, "more leaf", "more leaves")
    return f", and so {'are' if count > 1 else 'is'} {more}" if count else ""


def copied_whole(record: Record) -> Iterator[Draft]:
    for group in grouped(whole_leaves(record), lambda leaf: leaf.family):
        first = max(group, key=lambda leaf: leaf.layout.nbytes)
        total = sum(leaf.layout.nbytes for leaf in group)
        why = f"{first.like}, like it, is {spec_as_python(first.specs[0])}."
        if not first.like:
            why = f"The other large leaves of {first.value.variable} are split."
        if twins := state_among(first.value, (x.value for x in group)):
            why += f" It is mirrored by {twins}, whole as well."
        yield Draft(
            first.value.name,
            first.value.line,
            f"{first.value.name} is whole on every device{and_more_leaves(len(group) - 1)}: "
            f"{format_bytes(total)} in all.",
            f"{why} {'A sharding rule may have missed it.' if first.is_accident else _SLIGHT}",
            cost_bytes=total - total // first.layout.copies,
            evidence=[
                f"{x.value.name}: {format_bytes(x.layout.nbytes)}" for x in group if group[1:]
            ],
            remedies=[
                respecified({x.value.name: x.specs[choice] for x in group}) for choice in (0, -1)
            ],
            deliberate=not first.is_accident,
            is_suspicion=all(x.is_a_guess for x in group) and not any_drifts(group, record),
            has_rivals=True,
        )
