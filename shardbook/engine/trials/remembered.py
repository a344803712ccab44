"""A cell that has ended, kept so that it can be planned again under other specs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from shardbook.engine.cell.binding import BoundCell
from shardbook.engine.cell.outputs import Results
from shardbook.engine.cell.source import Cell
from shardbook.engine.cell.variables import Variables
from shardbook.engine.interop import devices, trees
from shardbook.engine.interop.trees import Leaf
from shardbook.engine.reflect import reachable
from shardbook.engine.trace.program import Program
from shardbook.model.errors import ShardbookError
from shardbook.model.units import some_of

_IN_THE_NOTEBOOK = object()


class RememberedCell:
    """It has shapes for arrays, and small Python values as they were. It keeps no large one, but
    looks it up again, and checks that the cell is still the same program."""

    def __init__(self, bound: BoundCell, program: Program) -> None:
        python = defaultdict(list)
        for leaf in bound.variables.skeleton.kept:
            python[leaf.variable].append(leaf.value)
        self._large = [name for name, values in python.items() if not reachable.is_light(values)]
        self._outline = program.outline if self._large else b""

        def small_only(leaf: Leaf) -> Any:
            is_large = leaf.variable in self._large and not trees.is_scalar(leaf.value)
            return _IN_THE_NOTEBOOK if is_large else leaf.value

        variables = bound.variables.without_data().with_python(small_only)
        kept = variables.behind_python().objects
        earlier = [
            saved
            for saved in bound.earlier_contents
            if id(saved.holder) in kept and reachable.is_light(saved.contents)
        ]
        self._bound = replace(bound, variables=variables, earlier_contents=earlier)
        self.cell, self.leaves = bound.cell, variables.leaves

    def _looked_up(self, leaf: Leaf) -> Any:
        if leaf.value is not _IN_THE_NOTEBOOK:
            return leaf.value
        try:
            return trees.leaf_at(self._bound.notebook[leaf.variable], leaf.path)
        except KeyError:
            raise ShardbookError(f"{leaf.name} no longer exists.\nRun the cell again.") from None

    def traced(
        self, cell: Cell, mesh: Mesh | tuple[int, ...]
    ) -> tuple[BoundCell, Program, Results]:
        """Under another signature, and another mesh or the sizes of its own, from shapes alone."""
        variables = self._bound.variables.with_python(self._looked_up)
        bound = replace(self._bound, variables=variables)
        bound = bound.on(devices.refreshed(bound.mesh))
        reached = variables.behind_python().objects.values()
        if advanced := [name for name, value in reached if isinstance(value, Iterator)]:
            raise ShardbookError(
                f"Tracing the cell again could advance {advanced[0]}, an iterator.\n"
                "Take its next value in an earlier cell."
            )
        if self._large and bound.traced_again()[0].outline != self._outline:
            raise ShardbookError(
                f"{some_of(self._large)} changed since the cell ran.\nRun the cell again."
            )
        variables = bound.variables
        if cell.inputs.keys() - self.cell.inputs.keys() - {leaf.variable for leaf in self.leaves}:
            # Listing a constant makes it an argument.
            shapes = [leaf.value for leaf in variables.leaves]
            values = variables.filled(shapes, [None] * len(shapes), {})
            variables = Variables.of(cell, values).without_data()
        mesh = mesh if isinstance(mesh, Mesh) else devices.reshaped(bound.mesh, mesh)
        other = replace(bound, cell=cell, variables=variables).on(mesh)
        return other, *other.traced_again()
