"""State that is updated in place, but is not split as what is written into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType

from shardbook.engine.interop import dimensions
from shardbook.engine.interop.dimensions import Shape, bits, shape_of, union
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.communication import Cause
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Respec
from shardbook.model.layout import Spec, divides, with_axes
from shardbook.model.observations import Crossing


def _as_its_update(origins: Origins, site: Site, dims: Mapping[int, int], spec: Spec) -> Spec:
    """``dims`` has the input's dimension for each of the operand's."""
    equation = site.equation
    number = 1 if site.primitive == "dynamic_update_slice" else 2
    given = origins.inherited(equation.invars[number])
    for dim, into in dimensions.links(equation, number, equation.outvars[0]):
        if given[dim] and into in dims:
            spec = with_axes(spec, dims[into], given[dim])
    return spec


def unlike_its_update(
    origins: Origins, site: Site, mended: Mapping[Shape, Spec] = MappingProxyType({})
) -> Crossing | None:
    """``mended`` has the new specs of earlier caches, whose mistakes its update inherits."""
    program, along = origins.program, dimensions.updated(site.equation)
    if site.backward or site.is_manual or not along:
        return None
    marks = origins.of(site.equation.invars[0])
    sources = [(dim, origins.all[n]) for dim, mask in enumerate(marks) for n in bits(mask)]
    names = {origin.name for dim, origin in sources if dim == along[0]}
    if not (output := next((x for x in program.outputs if x.state_of in names), None)):
        return None
    own = {dim: origin for dim, origin in sources if origin.name == output.state_of}
    name, _, old = own[along[0]]
    spec = _as_its_update(origins, site, {dim: origin.dim for dim, origin in own.items()}, old)
    shape = origins.shapes[name]
    spec = old if spec == old else mended.get(shape, spec)
    dim = next((dim for dim, axes in enumerate(spec) if axes and axes != old[dim]), None)
    if dim is None or not divides(spec, shape, origins.mesh):
        return None
    returned = [Respec("output", output.name, spec)] if output.asked else []
    return Crossing(
        name,
        site.source,
        cause="update",
        axes=spec[dim],
        dim=dim,
        shape=shape,
        remedies=((Respec("input", name, spec), *returned),),
    )


def moved_caches(origins: Origins, causes: Mapping[int, Cause]) -> Iterator[Crossing]:
    """With the collectives that move the state, and not the update."""
    found: dict[Site, Crossing] = {}
    mended: dict[Shape, Spec] = {}
    for site in origins.program.sites.all:
        if seen := unlike_its_update(origins, site, mended):
            found[site] = seen
            mended[seen.shape] = next(x.spec for x in seen.remedies[0] if isinstance(x, Respec))
    # For some, the compiler moves what they meet instead, which the same mistake costs.
    together = tuple(dict.fromkeys(x for seen in found.values() for x in seen.remedies[0]))
    for site, seen in found.items():
        cache = site.equation.invars[0]
        shape, mask = shape_of(cache), origins.of(cache)[dimensions.updated(site.equation)[0]]
        numbers = tuple(
            number
            for number, (_, moved) in causes.items()
            if any(
                shape_of(x)[-len(shape) :] == shape and union(origins.of(x)) & mask for x in moved
            )
        )
        yield replace(seen, collectives=numbers, remedies=(together,))
