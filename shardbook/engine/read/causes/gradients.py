"""Weights' gradients of which each device computes more than it keeps."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardbook.engine.interop.dimensions import bits, shape_of, union
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.read.communication import Cause
from shardbook.engine.trace.sites import Site
from shardbook.model.record import Collective


def _is_shaped_like(origins: Origins, site: Site, name: str) -> bool:
    """Its result, perhaps transposed, or as a layer of a stack."""
    shape = sorted(shape_of(site.equation.outvars[0]))
    return sorted(origins.shapes[name][-len(shape) :]) == shape


def _makes_one(origins: Origins, site: Site) -> bool:
    if not site.backward or site.primitive != "dot_general":
        return False
    marks = union(origins.of(site.equation.outvars[0]))
    alike = (_is_shaped_like(origins, site, origins.all[number].name) for number in bits(marks))
    return not marks & origins.of_activations and any(alike)


def weight_of(origins: Origins, site: Site) -> str:
    """The input that the same call multiplied, going forward, with the operand that it kept."""
    own = set(map(origins.of, site.equation.invars))
    twins = origins.program.expressions.sites_of(site.calls[0]) if site.calls else ()
    multiplied = {
        name
        for twin in twins
        if (twin.primitive, twin.calls) == (site.primitive, site.calls)
        for kept, weight in itertools.permutations(map(origins.of, twin.equation.invars))
        if kept in own
        for name in origins.inputs_in_all(filter(None, weight))
    }
    # A last product that only a sum reads is not in the program.
    found = [x for x in multiplied or origins.shapes if _is_shaped_like(origins, site, x)]
    return found[0] if len(found) == 1 else "a weight"


def gathered_for_gradients(
    origins: Origins, collectives: Sequence[Collective], causes: Mapping[int, Cause]
) -> dict[Site, list[str]]:
    """For each product that makes one, the axes over which the compiler gathers its operands."""
    found: dict[Site, list[str]] = defaultdict(list)
    for number, (site, _) in causes.items():
        if site and collectives[number].kind == "all-gather" and _makes_one(origins, site):
            found[site] += (axis for axis in collectives[number].axes if axis not in found[site])
    return found
