"""Refuses a ``perm`` or ``axis_index_groups`` that does not fit its axis.

JAX checks neither until it lowers the program, when it no longer knows the line.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from shardbook.engine.interop import jaxprs
from shardbook.engine.trace.sites import Site
from shardbook.model.errors import ShardbookError
from shardbook.model.units import format_axes, format_ids, plural


def _of_a_permute(perm: Sequence[tuple[int, int]], axes: str, size: int) -> str | None:
    # JAX counts a negative position from the end.
    if stray := next((pair for pair in perm if not all(-size <= x < size for x in pair)), None):
        return (
            f"ppermute's perm has the pair ({stray[0]}, {stray[1]}), but {axes} has "
            f"{plural(size, 'device')}. A perm counts positions along its axis, from 0 to "
            f"{size - 1}, and not device ids.\nFor a ring, write [(i, (i + 1) % {size}) for i in "
            f"range({size})]. To shift without wrapping, leave that pair out: a device that "
            "receives nothing gets zeros."
        )
    sources, targets = (Counter(pair[end] % size for pair in perm) for end in (0, 1))
    if twice := [source for source, count in sources.items() if count > 1]:
        return (
            f"ppermute's perm sends from position {twice[0]} of {axes} {sources[twice[0]]} times, "
            "but a device sends only once.\nTo give all of them its block, psum "
            f"jax.numpy.where(jax.lax.axis_index(…) == {twice[0]}, …, 0)."
        )
    if twice := [target for target, count in targets.items() if count > 1]:
        return (
            f"ppermute's perm sends to position {twice[0]} of {axes} {targets[twice[0]]} times, "
            "but a device receives only once.\nTo collect the blocks, use all_gather, or psum "
            "for their sum."
        )
    return None


def _of_groups(groups: Iterable[Sequence[int]], axes: str, size: int) -> str | None:
    named = sorted(position for group in groups for position in group)
    if size == 1 or named == list(range(size)):
        return None
    return (
        f"axis_index_groups has the positions {format_ids(named)}, but {axes} has {size} devices. "
        f"Groups count positions along their axis, and not device ids.\nPut each of 0 to "
        f"{size - 1} in exactly one group."
    )


def refuse_impossible(sites: Iterable[Site]) -> None:
    for site in sites:
        params = site.equation.params
        perm = params["perm"] if site.primitive == "ppermute" else None
        if perm and site.backward:
            perm = [pair[::-1] for pair in perm]
        groups = params.get("axis_index_groups")
        if not ((perm or groups) and (inner := site.shard_map)):
            continue
        mesh = inner.equation.params["mesh"]
        axes = jaxprs.collective_axes(site.equation)
        along = format_axes(axes), math.prod(mesh.shape.get(axis, 1) for axis in axes)
        if problem := _of_a_permute(perm, *along) if perm else _of_groups(groups or (), *along):
            raise ShardbookError(f"On {site.source.where}: {site.source.text}\n{problem}")
