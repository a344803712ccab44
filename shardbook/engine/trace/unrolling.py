"""Takes a ``shard_map``'s body step by step, and notes which parts meet on each device."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec

from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Jaxpr, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.trace.blocks import Blocks
from shardbook.engine.trace.device_numbers import Devices, Numbers, is_an_index, varies
from shardbook.engine.trace.pairings import Pairing, at_index, pairings
from shardbook.engine.trace.parts import Known, Part, agreed, arriving, differ
from shardbook.engine.trace.sites import Site
from shardbook.model.source import Expression


class Meeting(NamedTuple):
    site: Site
    pairing: Pairing
    active: Numbers
    """Which devices get there."""

    @property
    def wrong(self) -> Numbers:
        return differ(*self.pairing.starts) & self.active


class Unrolling:
    """Loops are unrolled, until ``steps_left`` are used up. The ``turned`` calls send backward."""

    def __init__(
        self, blocks: Blocks, shard_map: Site, steps_left: int, turned: Container[Expression] = ()
    ) -> None:
        self._sites, self._turned, self.steps_left = blocks.sites, turned, steps_left
        params, (body,) = shard_map.equation.params, jaxprs.bodies(shard_map.equation)
        manual = shard_map.manual_axes
        self.devices = Devices({x: n for x, n in params["mesh"].shape.items() if x in manual})
        self.meetings: list[Meeting] = []
        given = [self._placed(blocks, *pair) for pair in zip(body.invars, params["in_specs"])]
        results = self._jaxpr(body, given, shard_map, self.devices.all(1) > 0)
        if any(x.pairing.use == "sum" and x.pairing.held.moves for x in self.meetings):
            for known, block, spec in zip(results, body.outvars, params["out_specs"]):
                if known.parts and not blocks.is_residual(block):
                    self._leave(shard_map, known, block, layouts.plain_spec(spec))

    def _placed(self, blocks: Blocks, block: Var, spec: PartitionSpec | None) -> Known:
        if spec is None or block in blocks.residuals:
            return Known()
        parts, shape = {}, shape_of(block)
        for dim, (size, given) in enumerate(zip(shape, layouts.plain_spec(spec, len(shape)))):
            axes = tuple(axis for axis in given if self.devices.sizes.get(axis, 1) > 1)
            index = self.devices.index(axes)
            parts[dim] = Part(index * size, index * 0, size, size * int(index.max() + 1), axes)
        return Known(parts=parts)

    def _leave(self, site: Site, known: Known, block: Var, spec: Sequence[Sequence[str]]) -> None:
        for dim, axes in enumerate(spec):
            part, size = known.parts.get(dim), shape_of(block)[dim]
            index = self.devices.index(x for x in axes if x in self.devices.sizes)
            if part and part.is_picked and part.span == size * (index.max() + 1):
                pairing = at_index("result", part, index * size, size)
                self.meetings.append(Meeting(site, pairing, index >= 0))

    def _jaxpr(
        self, jaxpr: Jaxpr, operands: Sequence[Known], outer: Site, active: Numbers
    ) -> list[Known]:
        known = dict(zip(jaxpr.invars, operands))

        def read(atom: Var) -> Known:
            if jaxprs.is_variable(atom):
                return known.get(atom, Known())
            return Known(self.devices.literal(atom))

        for equation in jaxpr.eqns:
            site = self._sites.of(equation) or outer
            if self.steps_left > 0 and equation.outvars and not site.backward:
                self.steps_left -= 1
                results = self._equation(equation, list(map(read, equation.invars)), site, active)
                known.update(zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _equation(
        self, equation: Equation, operands: list[Known], site: Site, active: Numbers
    ) -> Iterable[Known]:
        """What is known of its first results."""
        name, bodies = equation.primitive.name, jaxprs.bodies(equation)
        which = operands[0].number if name in ("cond", "select_n") else None
        if name == "select_n" and which is not None and not varies(which):
            return operands[1:][which[0] :][:1]
        if name == "cond":
            return () if which is None else self._cond(bodies, which, operands[1:], site, active)
        if name == "scan":
            return self._scan(equation, operands, site, active)
        if name == "ppermute":
            return [self._permute(equation, known, site) for known in operands]
        if name == "optimization_barrier":
            return operands
        if name == "iota":
            dim, zero = equation.params["dimension"], self.devices.all(0)
            size = shape_of(equation.outvars[0])[dim]
            return [Known(parts={dim: Part(zero, zero, size, 0, form="counting")})]
        if bodies:
            is_a_call = name != "shard_map" and [len(x.invars) for x in bodies] == [len(operands)]
            return self._jaxpr(bodies[0], operands, site, active) if is_a_call else ()
        number, results = self.devices.computed(equation, [x.number for x in operands]), []
        for result in equation.outvars:
            joined = arriving(equation, operands, result)
            met = pairings(equation, operands, joined)
            self.meetings += (Meeting(site.on_a_line, pairing, active) for pairing in met)
            parts = {dim: part for dim, each in joined.items() if (part := agreed(each))}
            results.append(Known(number, parts))
        return results

    def _cond(
        self,
        bodies: list[Jaxpr],
        which: Numbers,
        operands: list[Known],
        site: Site,
        active: Numbers,
    ) -> Iterator[Known]:
        taken = np.unique(which[active])
        each = [self._jaxpr(bodies[n], operands, site, active & (which == n)) for n in taken]
        for first, *others in zip(*each):
            dims = (dim for dim in first.parts if all(dim in x.parts for x in others))
            parts = {dim: agreed([x.parts[dim] for x in (first, *others)]) for dim in dims}
            yield Known(parts={dim: x for dim, x in parts.items() if x}) if others else first

    def _scan(
        self, equation: Equation, operands: list[Known], site: Site, active: Numbers
    ) -> list[Known]:
        if not any(x.primitive.name == "ppermute" for x in jaxprs.inside(equation)):
            return []
        (body,), (first, count) = jaxprs.bodies(equation), internals.scan_arity(equation)
        carry, stacks = operands[first : first + count], operands[first + count :]
        for step in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
            if self.steps_left <= 0:
                return []
            slices = map(_slice_of, stacks, body.invars[first + count :], itertools.repeat(step))
            carry = self._jaxpr(body, [*operands[:first], *carry, *slices], site, active)[:count]
        return carry

    def _permute(self, equation: Equation, known: Known, site: Site) -> Known:
        axes, perm = jaxprs.collective_axes(equation), equation.params["perm"]
        if axes[1:] or axes[0] not in self.devices.sizes:
            return Known()
        is_turned = any(call in self._turned for call in site.calls[:1])
        senders = self.devices.senders(axes[0], (x[::-1] if is_turned else x for x in perm))
        parts = {dim: part.sent(site, senders) for dim, part in known.parts.items()}
        number = None if known.number is None else np.where(senders < 0, 0, known.number[senders])
        return Known(number, parts)


def _slice_of(stack: Known, variable: Var, step: int) -> Known:
    first = stack.parts.get(0)
    is_counted = first and first.form == "counting" and is_an_index(variable)
    number = np.nan_to_num(first.start).astype(int) + step if first and is_counted else stack.number
    rest = stack.parts.items()
    return Known(number, {dim - 1: x for dim, x in rest if dim and x.form != "stacked"})
