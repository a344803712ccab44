"""Arrays that meet, each split in its own way, so that one is resharded to suit the other."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property

from shardbook.engine.interop import jaxprs, layouts
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import BY_ELEMENT, bits, paired, shape_of
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.causes.pairs import is_between_pairs, one_side_whole
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Remedy, Respec
from shardbook.model.layout import Spec, dim_with, divides, splitting, with_axes
from shardbook.model.observations import Crossing


class Mismatches:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._program = origins, origins.program
        self._inputs = dict(zip(self._program.input_variables, self._program.inputs))

    def _names(self, site: Site, operands: Sequence[Var]) -> list[str]:
        """An array and its transpose have one name, and are told apart by their code."""
        names = [self._origins.name_of(site, variable) for variable in operands]
        if names[0] != names[1]:
            return names
        first, second = map(self._program.expressions.called, operands)
        return [first or names[0], second]

    def _of_elements(self, operands: Sequence[Var], specs: Sequence[Spec]) -> Iterator[Remedy]:
        for variable, spec in zip(operands[::-1], specs):
            if variable in self._inputs and divides(spec, shape_of(variable), self._origins.mesh):
                yield (Respec("input", self._inputs[variable].name, spec),)

    def _of_pairs(self, site: Site, specs: Sequence[Spec], dims: Sequence[int]) -> Crossing:
        origins, operands = self._origins, site.equation.invars
        marks = (origins.of(variable)[dim] for variable, dim in zip(operands, dims))
        sides = [origins.all[origins.best(mask) or 0].name for mask in marks]
        names = [name or side for name, side in zip(self._names(site, operands), sides)]
        return Crossing(
            names[0],
            site.source,
            cause="pairs",
            axes=specs[0][dims[0]],
            dim=dims[0],
            shape=shape_of(operands[0]),
            other=(names[1], dims[1]),
            remedies=(
                *self._of_elements(operands, specs),
                *one_side_whole(origins, site, specs, sides),
            ),
        )

    def _of_a_product(self, site: Site, dims: Sequence[int]) -> Iterator[Remedy]:
        """A weight takes the split of a dimension that it shares, first that of a stack."""
        origins, operands = self._origins, site.equation.invars
        summed, kept = paired(site.equation)
        for shared, (own, other) in itertools.product((kept, summed), ((0, 1), (1, 0))):
            axes, marks = origins.inherited(operands[other])[dims[other]], origins.of(operands[own])
            # Under FSDP, it is the weight that is split where the product sums.
            if shared is summed and origins.is_activation(operands[own], axes[0]):
                continue
            for pair in (pair for pair in shared if pair[other] == dims[other]):
                for origin in map(origins.all.__getitem__, bits(marks[pair[own]])):
                    # The two dimensions trade axes, so that the weight stays as small.
                    spec = with_axes(origin.spec, dim_with(origin.spec, axes), origin.axes)
                    yield (Respec("input", origin.name, with_axes(spec, origin.dim, axes)),)

    def of_dimensions(self, site: Site, axes: Sequence[str]) -> Crossing | None:
        """The axes split one dimension of one operand, and another of the other."""
        operands, is_product = site.equation.invars, site.primitive == "dot_general"
        if len(operands) != 2 or not (is_product or site.primitive in BY_ELEMENT):
            return None
        specs = list(map(self._origins.inherited, operands))
        dims = [dim for spec in specs if (dim := dim_with(spec, axes)) is not None]
        if len(dims) < 2:
            return None
        if is_product:
            shared = itertools.chain(*paired(site.equation))
            meet, remedies = (dims[0], dims[1]) in shared, tuple(self._of_a_product(site, dims))
        else:
            meet, remedies = dims[0] == dims[1], tuple(self._of_elements(operands, specs))
        if meet or (is_product and not remedies):
            return None
        if not is_product and is_between_pairs(site):
            return self._of_pairs(site, specs, dims)
        names = self._names(site, operands)
        return Crossing(
            names[0],
            site.source,
            cause="product" if is_product else "unlike",
            axes=specs[0][dims[0]],
            dim=dims[0],
            shape=shape_of(operands[0]),
            other=(names[1], dims[1]),
            remedies=remedies,
        )

    def of_weights(
        self, repeated: Iterable[Site], weights: Container[str], axes: Sequence[str]
    ) -> Iterator[Crossing]:
        """In the forward pass of these products, as often only the backward one repeats."""
        calls = {site.calls[0] for site in repeated if site.calls}
        for site in self._program.sites.all:
            if site.primitive != "dot_general" or site.backward or calls.isdisjoint(site.calls[:1]):
                continue
            seen = self.of_dimensions(site, axes)
            if seen and any(getattr(x, "name", "") in weights for x in seen.remedies[0]):
                yield seen

    def of_a_weight(self, site: Site, variable: Var, spec: Spec, axis: str) -> Crossing | None:
        """An array has ``spec``, but would have the axis on another dimension from its weight."""
        origins, wanted = self._origins, dim_with(spec, [axis])
        claim = next((x for x in origins.claims(variable) if x[0] == axis), None)
        if wanted is None or not claim or claim[1] == wanted:
            return None
        own, batch = origins.all[claim[2]], origins.all[next(bits(origins.of_activations))]
        others = map(origins.all.__getitem__, bits(origins.of(variable)[wanted]))
        if not (other := next((x for x in others if x.name == own.name != batch.name), None)):
            return None
        return Crossing(
            own.name,
            site.source,
            cause="wanted",
            axes=(axis,),
            dim=own.dim,
            shape=origins.shapes[own.name],
            other=("", other.dim),
            remedies=((other.given([axis]),),),
        )

    @cached_property
    def _written(self) -> list[tuple[str, Spec]]:
        """Every spec of the user's, with what has it. The inputs' come last."""
        program = self._program
        asked = ((x, x.asked) for x in program.sites.all if not x.backward)
        ends = ((x.name, getattr(x.sharding, "spec", ())) for x in program.outputs if x.asked)
        return [
            *((f"the constraint on {x.source.where}", spec) for x, spec in asked if spec),
            *((name, layouts.plain_spec(spec)) for name, spec in ends if spec),
            *dict.fromkeys((origin.name, origin.spec) for origin in self._origins.all),
        ]

    def of_order(self, site: Site, axes: Sequence[str]) -> Crossing | None:
        """The same axes split a dimension twice, but in two orders."""
        origins = self._origins

        def order(entry: tuple[str, ...]) -> Spec:
            return splitting((entry,), origins.mesh)

        for variable in filter(jaxprs.is_variable, site.equation.invars):
            for origin in (origins.all[number] for _, _, number in origins.claims(variable)):
                own = origin.axes
                rivals = (
                    (name, entry)
                    for name, spec in self._written
                    for entry in spec
                    if set(entry) == set(own) >= set(axes) and order(entry) != order(own)
                )
                for name, entry in rivals:
                    spec = (*origin.spec[: origin.dim], entry, *origin.spec[origin.dim + 1 :])
                    return Crossing(
                        origin.name,
                        site.source,
                        cause="order",
                        axes=own,
                        dim=origin.dim,
                        shape=shape_of(variable),
                        other=(name, origin.dim),
                        remedies=((Respec("input", origin.name, spec),),),
                    )
        return None
