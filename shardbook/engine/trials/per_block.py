"""Equations that were traced on whole arrays, as a ``shard_map`` on their blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from shardbook.engine.interop import layouts
from shardbook.engine.interop.aliases import Array, Aval, Equation, Var
from shardbook.engine.interop.dimensions import Shape, shape_of
from shardbook.engine.trace.retracing import Retracing
from shardbook.model.changes import PerBlock

_SHAPE_PARAMS = ("shape", "new_sizes", "limit_indices", "slice_sizes")


class _OnBlocks(Retracing):
    def __init__(self, mesh: Mesh, wholes: Sequence[Shape], blocks: Sequence[Shape]) -> None:
        super().__init__(mesh)
        pairs = [(whole, block) for whole, block in zip(wholes, blocks) if whole != block]
        self._blocks = dict(pairs)
        self._sizes = {old: new for pair in pairs for old, new in zip(*pair) if old != new}

    def _block(self, shape: Shape) -> Shape:
        """For a shape that no operand has, the first dimension of each split size is taken."""
        sizes = dict(self._sizes)
        return self._blocks.get(shape) or tuple(sizes.pop(size, size) for size in shape)

    def typed(self, aval: Aval) -> Aval:
        return jax.core.ShapedArray(self._block(aval.shape), aval.dtype, aval.weak_type)

    def param(self, key: str, value: Any) -> Any:
        if key in _SHAPE_PARAMS:
            return self._block(tuple(value))
        return tuple(map(self.typed, value)) if key == "result_avals" else super().param(key, value)


def as_shard_map(
    equations: Sequence[Equation],
    operands: list[Var],
    results: list[Var],
    change: PerBlock,
    mesh: Mesh,
) -> Equation:
    def body(*blocks: Array) -> list[Array]:
        scaled = _OnBlocks(mesh, list(map(shape_of, operands)), [block.shape for block in blocks])
        return scaled.evaluate(equations, dict(zip(operands, blocks)), results)

    mapped = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=tuple(map(layouts.partition_spec, change.operands)),
        out_specs=layouts.partition_spec(change.results),
        check_vma=False,
    )
    (equation,) = jax.make_jaxpr(mapped)(*(variable.aval for variable in operands)).eqns
    if list(map(shape_of, equation.outvars)) != list(map(shape_of, results)):
        raise ValueError("The blocks of its results do not add up to them.")
    return equation.replace(invars=operands, outvars=results, source_info=equations[0].source_info)
