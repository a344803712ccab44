"""Weights that multiply one activation, as for queries and keys, but are split unlike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardbook.analysis.findings.draft import grouped
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bits, paired, union
from shardbook.engine.read.causes.origins import Origins
from shardbook.model.changes import Respec
from shardbook.model.layout import Spec, axes_in, dim_with, divides, splitting
from shardbook.model.observations import UnlikeWeights, WrittenSpec
from shardbook.model.source import Source

_MOST_TIMES_LARGER = 8
"""Keys may have that many fewer heads. An adapter or a router is smaller still."""


class _Use(NamedTuple):
    weight: WrittenSpec
    size: int
    activation: Var
    summed: frozenset[int]
    """The weight's dimensions."""
    source: Source


def _uses(origins: Origins) -> Iterator[_Use]:
    for site in origins.program.sites.all:
        if site.primitive != "dot_general" or site.backward or site.is_manual:
            continue
        summed, operands = paired(site.equation)[0], site.equation.invars
        for own, other in ((0, 1), (1, 0)):
            masks = origins.of(operands[own])
            is_a_layer = union(origins.of(operands[other])) & origins.of_activations
            names = origins.inputs_in_all(masks)
            if is_a_layer and len(names) == 1 and not union(masks) & origins.of_activations:
                ends = (origins.all[n] for pair in summed for n in bits(masks[pair[own]]))
                if dims := [origin for origin in ends if origin.name in names]:
                    weight = WrittenSpec(dims[0].name, Source(), dims[0].spec)
                    along = frozenset(origin.dim for origin in dims)
                    yield _Use(weight, operands[own].aval.size, operands[other], along, site.source)


def _usual(origins: Origins, uses: Sequence[_Use]) -> _Use:
    """Between equals, the one whose product needs no sum over devices."""
    counts = Counter(use.weight.spec for use in uses)

    def needs_a_sum(use: _Use) -> bool:
        axes = axes_in(splitting(tuple(use.weight.spec[dim] for dim in use.summed), origins.mesh))
        return not all(map(origins.splits_a_batch, axes))

    return min(uses, key=lambda use: (-counts[use.weight.spec], needs_a_sum(use)))


def unlike_weights(origins: Origins) -> Iterator[UnlikeWeights]:
    def spec(use: _Use) -> Spec:
        return splitting(use.weight.spec, origins.mesh)

    def kind(use: _Use) -> object:
        return id(use.activation), use.summed, len(spec(use)), frozenset(axes_in(spec(use)))

    odd: list[tuple[_Use, _Use]] = []
    for uses in grouped(_uses(origins), kind):
        usual = _usual(origins, uses)
        for use in (x for x in uses if spec(x) != spec(usual)):
            is_alike = max(use.size, usual.size) <= _MOST_TIMES_LARGER * min(use.size, usual.size)
            if is_alike and divides(spec(usual), origins.shapes[use.weight.name], origins.mesh):
                odd.append((use, usual))
    for use, usual in odd[:1]:
        moved = (
            x for x in origins.mesh.axes if dim_with(spec(use), [x]) != dim_with(spec(usual), [x])
        )
        changes = (Respec("input", own.weight.name, like.weight.spec) for own, like in odd)
        yield UnlikeWeights(
            use.weight.name,
            use.source,
            axes=tuple(moved) or tuple(axes_in(spec(use))),
            stray=tuple(dict.fromkeys(own.weight for own, _ in odd)),
            usual=usual.weight,
            remedy=tuple(dict.fromkeys(changes)),
        )
