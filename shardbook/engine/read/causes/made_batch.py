"""A batch that the program makes, or is first to split. It is then followed as an input's is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import shape_of, union
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import MadeBatch, Origins
from shardbook.engine.read.causes.starts import Start, Starts


def _named(origins: Origins, name: str) -> str:
    return name if name and name not in origins.shapes else "the batch"


def _first_split(origins: Origins, dims_in: Callable[[Var], Iterable[int]]) -> MadeBatch | None:
    """Where a spec first gives axes to one of these dimensions."""
    program = origins.program
    for site in (x for x in program.sites.all if not x.backward):
        if spec := constraints.written_spec(program, site, is_typed=origins.is_typed):
            result = site.equation.outvars[0]
            if (dim := next((n for n in dims_in(result) if spec[n]), None)) is not None:
                name = _named(origins, origins.name_of(site, result))
                return MadeBatch(name, result, dim, spec[dim])
    return None


def _is_from_nothing(origins: Origins, start: Start) -> bool:
    """An expert's slots are not: they are sorted from the batch, or begin as zeros."""
    is_derived = any(any(origins.of(atom)) for atom in start.site.equation.invars)
    return not is_derived and start.site.primitive != "broadcast_in_dim"


def _from_nothing(origins: Origins, first: Var) -> MadeBatch | None:
    """It is in the first product, and reaches as much of the work as any input's dimension."""
    sizes = enumerate(zip(origins.of(first), shape_of(first)))
    if not (dims := [dim for dim, (mask, size) in sizes if size > 1 and not mask]):
        return None
    starts, mask = Starts(origins), origins.of_activations
    rival = sum(flops for result, flops in origins.work.items() if union(origins.of(result)) & mask)
    for dim in dims:
        reach = starts.reach(first, dim)
        start = next((x for x in starts.of(first, dim) if _is_from_nothing(origins, x)), None)
        if start and (reach > rival or (reach == rival and not dim)):
            name, constraint = starts.name_of(start), partial(starts.constraint, start)
            whole = MadeBatch(_named(origins, name), start.variable, start.dim, (), constraint)
            return _first_split(origins, partial(starts.dims_in, start=start)) or whole
    return None


def _of_a_whole_input(origins: Origins) -> MadeBatch | None:
    mask = origins.of_activations
    if not origins.all or origins.meeting(mask) & union(origins.split_over.values()):
        return None
    return _first_split(origins, lambda x: (n for n, own in enumerate(origins.of(x)) if own & mask))


def made_batch(origins: Origins) -> MadeBatch | None:
    if (first := next(iter(origins.work), None)) is None:
        return None
    return _from_nothing(origins, first) or _of_a_whole_input(origins)
