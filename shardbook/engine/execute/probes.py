"""The second program: the same one with taps added, run only to look inside."""

from __future__ import annotations

import itertools
import pickle
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jax.sharding import Mesh, PartitionSpec

from shardbook.analysis.journeys import paired
from shardbook.engine.execute import rewrites
from shardbook.engine.execute.compiler import Variant, unoptimized
from shardbook.engine.execute.row_values import RowValues
from shardbook.engine.interop import jaxprs, layouts, previews, versions
from shardbook.engine.interop.aliases import Array, Equation, IrValue, LoweringContext
from shardbook.engine.ops import taps
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.feeders import Feeders
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.ragged_calls import call_of, is_derived
from shardbook.engine.trace.sites import Site
from shardbook.model.exchange import Exchange

MOST_PREVIEWED = 128
_BLOCKS = -1
_MOST_ELEMENTS_IF_LIGHT = 2**25


@dataclass(frozen=True)
class _Corners(taps.Reporting):
    def lower(self, ctx: LoweringContext, *values: IrValue) -> None:
        def look(*blocks: Array) -> None:
            taps.send_to_host(partial(self.sink, _BLOCKS), *map(previews.corner, blocks))

        taps.lower_python(ctx, look, *values)


@dataclass(frozen=True)
class _Arguments(taps.Reporting):
    site: int

    def lower(self, ctx: LoweringContext, *values: IrValue) -> None:
        def look(*arrays: Array) -> None:
            firsts = [jnp.reshape(buffer, (len(buffer), -1))[:, 0] for buffer in arrays[4:]]
            itemsize = firsts[0].dtype.itemsize if firsts else 1
            step = versions.MOST_BYTES_IN_A_CALLBACKS_OPERAND // itemsize
            pieces = [x[at : at + step] for x in firsts for at in range(0, len(x), step)]
            taps.send_to_host(partial(self.sink, self.site), *arrays[:4], *pieces)

        taps.lower_python(ctx, look, *values)


@dataclass(frozen=True)
class _Keeps(taps.Tap):
    """Does nothing but keep its values from being removed as unused."""


def _with_a_result(equation: Equation) -> list[Equation]:
    """The compiler dissolves a ``shard_map`` that has no result and uses no operand, and then
    fails on the callbacks in it."""
    if equation.primitive.name != "shard_map" or equation.outvars or not equation.effects:
        return [equation]
    spare = jax.make_jaxpr(lambda x: (x, np.int32(0)))(np.int32(0)).jaxpr
    result, zero = spare.outvars
    body = equation.params["jaxpr"].replace(outvars=[zero])
    params = {**equation.params, "jaxpr": body, "out_specs": (PartitionSpec(),)}
    mapped = equation.replace(outvars=[result], params=params)
    return [mapped, taps.tapping(equation, [result], _Keeps())]


def _has_blocks(assignment: Site) -> bool:
    """JAX cannot deliver an unreduced array."""
    aval = assignment.equation.invars[0].aval
    is_unreduced = versions.typed_unreduced(aval) or layouts.is_unreduced(aval)
    return bool(assignment.parent) and not is_unreduced


def _is_light(program: Program) -> bool:
    """Whether optimizing its machine code would take longer than running it without."""
    mesh, sites = program.mesh, program.sites.all
    if not mesh or mesh.devices.flat[0].platform != "cpu" or any(site.in_loop for site in sites):
        return False
    arrays = (v.aval for site in sites for v in (*site.equation.invars, *site.equation.outvars))
    return mesh.size * sum(getattr(aval, "size", 0) for aval in arrays) <= _MOST_ELEMENTS_IF_LIGHT


class Probe:
    """What there is to look at in a program, and what was seen."""

    def __init__(self, program: Program, *, with_previews: bool) -> None:
        self._program = program
        self._with_previews = with_previews
        self.exchange_sites = [s for s in program.sites.all if s.primitive == "ragged_all_to_all"]
        self._has_shows = program.has_shows
        self.must_be_the_run = rewrites.acts_outside(program.jaxpr)
        """If so there is no second run: the taps ride on the only one."""
        self.previewed: list[Site] = []
        if with_previews and not self.must_be_the_run:
            self.previewed = list(filter(_has_blocks, program.assignments))[:MOST_PREVIEWED]
        self._seen: dict[int, dict[int, list[tuple[np.ndarray, ...]]]] = {}
        """By site and mesh position."""
        self._row_values = RowValues()

    @property
    def is_needed(self) -> bool:
        return bool(self.exchange_sites or self.previewed or self._has_shows)

    def _tapped(self, equation: Equation) -> list[Equation]:
        site = self._program.sites.of(equation)
        if isinstance(taps.tap_of(equation), taps.Named):
            if not self.previewed or site is not self.previewed[-1]:
                return []
            # One callback for all values, since each costs a trip to Python per device.
            values = [s.equation.invars[0] for s in self.previewed]
            return [taps.tapping(equation, values, _Corners(sink=self._receive))]
        if equation.primitive.name != "ragged_all_to_all" or site is None:
            return [equation]
        buffers = [equation.invars[0], equation.outvars[0]]
        has_values = self._with_previews and all(buffer.aval.size for buffer in buffers)
        watched = [*equation.invars[2:], *(buffers if has_values else ())]
        tap = _Arguments(site.number, sink=self._receive)
        return [equation, taps.tapping(equation, watched, tap)]

    def _receive(self, key: int, position: int, *arrays: np.ndarray) -> None:
        if key != _BLOCKS and arrays[4:]:
            rows = self._row_values.kept(np.concatenate(arrays[4:]))
            arrays = arrays[:4] if rows is None else (*arrays[:4], rows)
        self._seen.setdefault(key, {}).setdefault(position, []).append(arrays)

    def run(self, arguments: list[Array]) -> list[Array]:
        """Gives the program's outputs only if it ``must_be_the_run``."""
        jaxpr = rewrites.with_safe_exchanges(jaxprs.rewrite(self._program.jaxpr, self._tapped))
        # Shardings depend on the outputs, so a program that shows any keeps them.
        results = self.must_be_the_run or self._has_shows
        if not self.must_be_the_run:
            jaxpr = rewrites.without_prints(jaxpr)
            jaxpr, _ = partial_eval.dce_jaxpr(
                jaxpr, [results] * len(jaxpr.outvars), instantiate=True
            )
        program = self._program
        if not results and not self.exchange_sites and _is_light(program):
            program = unoptimized(program)
        variant = Variant.of(program, jaxprs.rewrite(jaxpr, _with_a_result), results=results)
        with closing(self._row_values):
            outputs = variant.compile(inspect=False).run(arguments)
        if self._program.mesh is not None and self._program.mesh.is_multi_process:
            self._seen = _from_all_processes(self._seen)
        return outputs

    def corners(self, site: Site) -> dict[int, np.ndarray]:
        """By device id."""
        if site not in self.previewed:
            return {}
        number, ids = self.previewed.index(site), layouts.mesh_info(self._program.mesh).devices
        return {
            ids[at]: calls[0][number] for at, calls in sorted(self._seen.get(_BLOCKS, {}).items())
        }

    @cached_property
    def exchanges(self) -> tuple[Exchange, ...]:
        found = [each for site in self.exchange_sites for each in self._exchanges(site)]
        return paired(found, Feeders(self._program.sites).by_site) if found[1:] else tuple(found)

    def _name(self, site: Site) -> str:
        """Its variable in the cell, or in a helper, or else its scope."""
        calls = (call for outer in site.lineage() for call in outer.calls)
        taken = itertools.takewhile(lambda call: syntax.taker_of(call), calls)
        names = (
            self._program.name_of(site, site.equation.outvars[0]),
            *map(syntax.assigned_name, taken),
            site.scope.rpartition("/")[2],
        )
        return next(filter(None, names), "")

    def _exchanges(self, site: Site) -> list[Exchange]:
        equation, calls = site.equation, self._seen.get(site.number, {})
        meshes = [s.equation.params["mesh"] for s in site.lineage() if s.primitive == "shard_map"]
        mesh = layouts.mesh_info(
            next((m for m in meshes if isinstance(m, Mesh)), self._program.mesh)
        )
        axes = tuple(map(str, jaxprs.collective_axes(equation)))
        subsets = equation.params["axis_index_groups"] or [range(mesh.size(axes))]
        groups = [
            tuple(group[i] for i in subset) for group in mesh.groups(axes) for subset in subsets
        ]
        operand, output = (variable.aval for variable in equation.invars[:2])
        row_size, name = int(np.prod(operand.shape[1:])), self._name(site)
        found, call = [], call_of(site)
        for number in range(max(map(len, calls.values()), default=0)):
            # Under a cond or while, one group may run more exchanges than another.
            present = [g for g in groups if len(calls.get(mesh.position[g[0]], ())) > number]
            seen = [calls[mesh.position[device]][number] for group in present for device in group]
            sent = received = None
            if all(len(each) > 4 for each in seen):
                sent, received = zip(*(np.split(each[4], [operand.shape[0]]) for each in seen))
            exchange = Exchange(
                site.source,
                axes,
                tuple(present),
                np.array([[numbers.astype(np.int64) for numbers in s[:4]] for s in seen]),
                operand.shape[0],
                output.shape[0],
                row_size * operand.dtype.itemsize,
                site=site.number,
                backward=site.backward,
                iteration=number if site.in_loop else None,
                name=name,
                sent=sent,
                received=received,
                recomputed=site.recomputed,
                row_size=row_size,
                call=call,
                is_derived=is_derived(site, self._program.sites),
            )
            found.append(exchange)
        return found


def _from_all_processes(seen: dict[int, dict[int, Any]]) -> dict[int, dict[int, Any]]:
    """Each process heard only its own devices. All run the cell, so all arrive here."""
    from jax.experimental.multihost_utils import process_allgather

    payload = np.frombuffer(pickle.dumps(seen), np.uint8)
    longest = int(process_allgather(np.int32(payload.size)).max())
    merged: dict[int, dict[int, Any]] = defaultdict(dict)
    for row in process_allgather(np.pad(payload, (0, longest - payload.size))):
        for key, by_position in pickle.loads(row.tobytes()).items():
            merged[key].update(by_position)
    return merged
