"""Where a step takes two parts of a dimension for the same elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardbook.engine.interop import dimensions
from shardbook.engine.interop.aliases import Equation
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.trace.device_numbers import Numbers
from shardbook.engine.trace.parts import WRITING, Known, Part, agreed, starts_of
from shardbook.model.observations import RingUse

OF_SUMS = ("sum", "update", "result")


class Pairing(NamedTuple):
    """A part that may have come round a ring, and the one that it is taken for."""

    use: RingUse
    held: Part
    taken: Part
    size: int
    is_of_pairs: bool = False
    """Its array has another dimension that is split alike, as attention's scores do."""

    @property
    def starts(self) -> tuple[Numbers, Numbers]:
        if self.use in OF_SUMS:  # Each device's block adds to the same run.
            return self.held.inner, self.taken.inner
        return self.held.start, self.taken.start


def at_index(use: RingUse, held: Part, start: Numbers, size: int) -> Pairing:
    return Pairing(use, held, Part(start * 0, start, 0, 0), size)


def _split_alike(known: Known, part: Part) -> int:
    return sum(other.axes == part.axes for other in known.parts.values())


def _of_a_block(
    use: RingUse, parts: Sequence[Part], size: int, operands: Sequence[Known]
) -> Iterator[Pairing]:
    """With another block of a dimension as long, a slice of one, or positions in one."""
    held, other = sorted(parts, key=lambda x: (not x.axes, -x.moves))
    if not held.axes or held.is_picked or (other.axes and other.is_picked) or held.form != "plain":
        return
    if other.length:
        can_match = other.length == held.length and other.form == "plain"
    else:
        can_match = np.array_equal(np.unique(other.start), np.unique(held.start))
    if can_match:
        yield Pairing(use, held, other, size, any(_split_alike(x, held) > 1 for x in operands))


def _written(equation: Equation, operands: Sequence[Known]) -> Iterator[Pairing]:
    """Into a whole dimension, or at one number in a stack of its runs."""
    name = equation.primitive.name
    number = 2 if name.startswith("scatter") else 1
    whole, update = shape_of(equation.invars[0]), shape_of(equation.invars[number])
    lacking, parts = len(whole) - len(update), operands[number].parts
    for dim, start in starts_of(equation, operands, update).items() if lacking >= 0 else ():
        is_in_a_stack = lacking or (update[dim] == 1 and dim not in parts)
        own = dim + 1 - lacking if is_in_a_stack else dim
        if not (part := parts.get(own)) or part.form != "plain":
            continue
        unit, target = update[own] if is_in_a_stack else 1, operands[0].parts.get(own + lacking)
        if not part.is_picked and part.axes and part.length == whole[dim] * unit:
            yield at_index("write", part, start * unit, update[own])
        elif part.is_picked and name.endswith("add") and target and target.span == part.span:
            yield at_index("update", part, start * unit, update[own])


def _weighs_pairs(equation: Equation, operands: Sequence[Known], dim: int, part: Part) -> bool:
    """As a mask or a mass does. Otherwise blocks may be added or compared on purpose."""
    counts = {_split_alike(known, part) for known in operands if dim in known.parts}
    is_a_mask = equation.primitive.name == "select_n" and operands[0].parts.get(dim) is part
    return max(counts, default=0) > 1 and (is_a_mask or 1 in counts)


def pairings(
    equation: Equation, operands: Sequence[Known], joined: Mapping[int, Sequence[Part]]
) -> Iterator[Pairing]:
    """``joined`` has the parts that go into each dimension of its result."""
    name, shape = equation.primitive.name, shape_of(equation.outvars[0])
    if name.startswith(WRITING):
        yield from _written(equation, operands)
    for left, right in dimensions.paired(equation)[0] if name == "dot_general" else ():
        if (a := operands[0].parts.get(left)) and (b := operands[1].parts.get(right)):
            yield from _of_a_block("product", (a, b), shape_of(equation.invars[0])[left], operands)
    met = {dim: parts for dim, parts in joined.items() if parts[1:]}
    if len(met) > 1 and sum(not agreed(parts) for parts in met.values()) > 1:
        return  # Only the difference between two dimensions' positions may be meant.
    for dim, parts in met.items():
        for a, b in itertools.combinations(parts, 2):
            if name == "add" and a.is_picked and b.is_picked and a.span == b.span:
                held, taken = sorted((a, b), key=lambda x: -x.moves)
                yield Pairing("sum", held, taken, shape[dim])
            elif not (a.axes and b.axes) or _weighs_pairs(equation, operands, dim, a):
                yield from _of_a_block("elements", (a, b), shape[dim], operands)
