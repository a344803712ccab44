"""Decides what leaves a cell, and under which spec."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from shardbook.engine.cell.body import LAST
from shardbook.engine.cell.scope import Scope
from shardbook.engine.cell.source import UNSPECIFIED, Cell
from shardbook.engine.cell.variables import placement
from shardbook.engine.diagnosis.unproved import typed_as_differing, ways_out
from shardbook.engine.interop import layouts, specs, trees, unfinished
from shardbook.engine.interop.aliases import Array
from shardbook.engine.interop.trees import Leaf, Skeleton
from shardbook.engine.reflect import reachable
from shardbook.engine.trace.blocks import spec_with
from shardbook.engine.trace.body_so_far import BodySoFar
from shardbook.engine.trace.dataflow import NOTHING, Facts, spec_axes
from shardbook.engine.trace.differing import Result
from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.layout import Spec, axes_in
from shardbook.model.notation import spec_as_python, spec_as_signature
from shardbook.model.observations import Reason
from shardbook.model.units import format_axes, some_of


@dataclass
class Results:
    """What leaves the cell. The arrays themselves are the function's results."""

    leaves: list[Leaf] = field(default_factory=list)
    """Without their values."""
    specs: list[PartitionSpec | None] = field(default_factory=list)
    skeleton: Skeleton | None = None
    python: dict[str, Any] = field(default_factory=dict)
    homes: dict[int, Any] = field(default_factory=dict)
    """The user's containers that were changed in place, by identity in the skeleton."""
    deleted: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    reads_only_values: bool = False
    """Whether nobody could tell if the body were traced again."""

    def filled(self, arrays: Sequence[Array], homes: Mapping[int, Any]) -> dict[str, Any]:
        assert self.skeleton
        placements = [placement(spec, x) or () for spec, x in zip(self.specs, arrays)]
        return {**self.python, **self.skeleton.fill(arrays, placements, homes)}

    def drop(self, variables: set[str]) -> None:
        assert self.skeleton
        self.specs = [
            s for leaf, s in zip(self.leaves, self.specs) if leaf.variable not in variables
        ]
        self.leaves = [leaf for leaf in self.leaves if leaf.variable not in variables]
        self.skeleton = self.skeleton.only(self.skeleton.roots.keys() - variables)


def needs_spec(name: str, axes: Sequence[str], rank: int, facts: Facts = NOTHING) -> str:
    """Why a value cannot leave a ``%%shard_map`` cell as it is, and what to add."""
    along, spec = format_axes(axes), spec_as_signature(spec_with(axes, facts, rank))
    how = f"list it as -> {name}{spec}" if rank else f"list -> out{spec} with out = {name}[None]"
    if name == LAST:
        how = f"assign it to out, and list -> out{spec}"
    return f"{name} differs along {along}, so it needs a spec to leave the cell: {how}."


class OutputSelector:
    """Looks at the body's variables while they are still traced."""

    def __init__(self, cell: Cell, mesh: Mesh, lines: dict[str, int]) -> None:
        self._cell, self._mesh, self._lines = cell, mesh, lines
        self._manual = cell.manual_axes(mesh)
        self.results = Results()
        self.unproven = ""
        """The explanation to give if JAX refuses an output's spec."""

    def _names_leaving(self, scope: Scope, changed: list[str]) -> list[str]:
        cell, assigned = self._cell, scope.assigned()
        if cell.outputs is None:
            in_order = [*(name for name in cell.body.assigned if name in assigned), *assigned]
            own = [name for name in in_order if not name.startswith("_") and name != LAST]
            names = [
                name
                for name in dict.fromkeys(own + changed)
                if name in scope and not self._is_own_code(scope, name)
            ]
        else:
            names = list(cell.outputs)
            if lost := [name for name in changed if name not in names]:
                raise ShardbookError(
                    f"The cell changes {lost[0]} in place, but -> omits it, so the change would "
                    f"be lost.\nAdd {lost[0]} after ->."
                )
            for name in names:
                if name not in scope or name not in (*assigned, *changed, *cell.inputs):
                    raise ShardbookError(
                        f"{name} is listed after ->, but the cell never assigns it."
                        f"{did_you_mean(name, set(assigned) - {LAST})}\nAssign it, or take it "
                        "off the list."
                    )
                if self._is_own_code(scope, name):
                    raise ShardbookError(
                        f"{name} is a function or class, and those stay inside the cell.\n"
                        "Define it in an ordinary cell."
                    )
        # A temporary that would not have left does not take the notebook's variable with it.
        private = {n for n in assigned if cell.outputs is not None or n.startswith("_")}
        self.results.deleted = sorted(scope.deleted - private)
        last = cell.body.last
        if last and not (isinstance(last, ast.Name) and last.id in names):
            names.append(LAST)
        return names

    def _is_own_code(self, scope: Scope, name: str) -> bool:
        """A function or class that the cell made, which may well read its traced values."""
        value = scope[name]
        if isinstance(value, type):
            return name in self._cell.body.classes
        is_code = isinstance(value, FunctionType | functools.partial) or (
            callable(value) and hasattr(value, "__wrapped__")
        )
        return is_code and reachable.holds(
            value,
            lambda x: (
                isinstance(x, jax.core.Tracer)
                or (isinstance(x, FunctionType) and x.__globals__ is scope)
            ),
        )

    def arrays(self, scope: Scope, changed: list[str], homes: Mapping[int, Any]) -> list[Array]:
        """``changed`` names what was changed in place. ``homes`` has each copy's original."""
        results = self.results
        listed, leaving, arrays = self._cell.outputs or {}, {}, []
        names = self._names_leaving(scope, changed)
        bounded = {name for name in names if name not in listed and name not in self._cell.inputs}
        for name in names:
            written = listed.get(name, UNSPECIFIED)
            leaves, rest, _ = trees.split({name: scope[name]}, self._is_array, bounded=bounded)
            if reachable.holds_tracer([leaf.value for leaf in rest.kept]):
                problem = (
                    f"{name} holds traced values in an object that is not a pytree, so it cannot "
                    "leave the cell. Use a dict, a tuple or jax.tree_util.register_dataclass."
                )
            else:
                problem = (
                    self._why_it_stays(leaves, is_listed=name in listed)
                    if written is UNSPECIFIED
                    else ""
                )
            if problem and name in listed:
                raise ShardbookError(problem.replace(": ", ":\n", 1))
            if problem:
                results.remarks.append(problem)
                continue
            if not leaves and name not in changed:
                results.python[name] = scope[name]
                continue
            found = (
                [None] * len(leaves)
                if written is UNSPECIFIED
                else specs.specs_for(name, leaves, written, rest.kept)
            )
            for leaf, spec in zip(leaves, found):
                value = leaf.value if isinstance(leaf.value, jax.Array) else jnp.asarray(leaf.value)
                if spec is not None:
                    self._check_output(leaf.name, value, spec)
                arrays.append(value)
                results.leaves.append(leaf._replace(value=None))
                results.specs.append(spec)
            leaving[name] = scope[name]
        results.skeleton = trees.split(leaving, self._is_array, bounded=bounded).skeleton
        results.homes = {
            node.identity: homes[node.identity]
            for node in results.skeleton.nodes
            if node.variable in changed and node.identity in homes
        }
        return arrays

    def _is_array(self, leaf: Leaf) -> bool:
        has_spec = (self._cell.outputs or {}).get(leaf.variable, UNSPECIFIED) is not UNSPECIFIED
        if has_spec and trees.takes_a_spec(leaf) and not isinstance(leaf.value, jax.Array):
            return not layouts.is_ref(leaf.value) and not layouts.is_float0(leaf.value)
        return layouts.is_jax_array(leaf.value)

    @functools.cached_property
    def _body(self) -> BodySoFar | None:
        with contextlib.suppress(Exception):  # It only improves advice, and must not stop a cell.
            body = unfinished.body_around(inspect.currentframe())
            return BodySoFar(body, self._cell.body.filename)
        return None

    def _result(self, value: Array, given: Spec = ()) -> Result:
        facts = self._body.of_value(value) if self._body else NOTHING
        differing = typed_as_differing(jax.typeof(value)) if self._cell.check_vma else facts
        axes = (x for x in self._mesh.axis_names if x in differing and x not in axes_in(given))
        return Result(facts, value.ndim, tuple(axes), given, spec_as_signature)

    def _reason(self, result: Result) -> Reason | None:
        with contextlib.suppress(Exception):
            return self._body.reason(result) if self._body else None
        return None

    def _why_it_stays(self, leaves: list[Leaf], *, is_listed: bool) -> str:
        if not (self._manual and leaves):
            return ""
        name, is_checked = leaves[0].variable, self._cell.check_vma
        if is_checked and not any(typed_as_differing(jax.typeof(x.value)) for x in leaves):
            return ""
        results = {leaf.name: self._result(leaf.value) for leaf in leaves}
        first = max(results.values(), key=lambda result: bool(result.axes))
        if not is_checked:
            spec = spec_with(first.axes or [min(self._manual)], first.facts, first.rank)
            return (
                f"Under --no-check-vma nothing is known to be the same on every device, so {name} "
                f"needs a spec to leave the cell: list it as -> {name}{spec_as_signature(spec)}, "
                f"or as {name}[] if it is replicated."
            )
        each = {leaf: spec_with(x.axes, x.facts, x.rank) for leaf, x in results.items()}
        if len(set(each.values())) > 1:
            listed = some_of(f"{spec_as_python(spec)} for {leaf}" for leaf, spec in each.items())
            return (
                f"{name} differs along {format_axes(first.axes)}, so it needs specs to leave the "
                f"cell: list it as -> {name}=…, with a pytree that has {listed}."
            )
        problem = needs_spec(name, first.axes, first.rank, first.facts)
        reason = self._reason(first) if is_listed else None
        return f"{problem}\n{reason.cause}\n{reason.fix}" if reason and reason.sources else problem

    def _check_output(self, name: str, value: Any, spec: PartitionSpec) -> None:
        specs.check_rank(name, value.shape, spec)
        blocks = layouts.plain_spec(specs.restricted(spec, self._manual), value.ndim)
        info = layouts.mesh_info(self._mesh)
        specs.check(
            name, [n * info.size(axes) for n, axes in zip(value.shape, blocks)], spec, self._mesh
        )
        if typed_as_differing(jax.typeof(value)) - spec_axes(spec) and not self.unproven:
            # JAX has the last word. If it refuses, this is how that is explained.
            line, result = self._lines.get(name), self._result(value, layouts.plain_spec(spec))
            where = f"On line {line}: {self._cell.body.lines[line - 1].strip()}\n" if line else ""
            self.unproven = (
                f"{where}{name} can differ along {format_axes(result.axes)}, but its spec calls it "
                f"the same there.\n{ways_out(result.axes, self._reason(result))}"
            )
