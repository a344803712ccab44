"""The matrix-multiplication work of a partitioned module."""

from __future__ import annotations

import math
import re

from shardbook.hlo.collectives import Context
from shardbook.hlo.parse import Instruction, Module


def count_flops(module: Module, reached: dict[str, Context]) -> int | None:
    """Per device; None if some of it runs an unknown number of times."""
    total = 0
    for instruction in module.instructions():
        context = reached.get(instruction.computation.name)
        if context and instruction.opcode in ("dot", "convolution", "ragged-dot"):
            depth = _contracted_size(instruction)
            if context.count is None or depth is None or not instruction.shapes:
                return None
            total += 2 * instruction.shapes[0].size * depth * context.count
    return total


def _contracted_size(instruction: Instruction) -> int | None:
    right = instruction.operand_shape(1)
    if right is None:
        return None
    if instruction.opcode == "convolution":
        labels = re.search(r"dim_labels=\w+_(\w+)->", instruction.rest)
        dims = [i for i, label in enumerate(labels[1]) if label != "o"] if labels else []
    else:
        dims = instruction.numbers("rhs_contracting_dims")
    return math.prod(right.dims[dim] for dim in dims if dim < len(right.dims))
