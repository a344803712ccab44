"""A magic cell as a JAX function of its array inputs."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from shardbook.engine import compat, freshness, guard, jax_errors, layouts, specs, taps, trees
from shardbook.engine.body import HOOK, LAST, Body
from shardbook.engine.dataflow import spec_axes
from shardbook.engine.trees import Leaf, Skeleton
from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.notation import axis_token
from shardbook.model.units import format_axes


class _Unspecified:
    """No spec was written. None would not do: it is a spec, meaning replicated."""


UNSPECIFIED: Any = _Unspecified()


@dataclass(frozen=True)
class Cell:
    kind: str
    """``shard_jit`` or ``shard_map``."""
    body: Body
    inputs: dict[str, Any]
    """Each listed name with its written spec."""
    outputs: dict[str, Any] | None
    """None without ``->``."""
    manual: tuple[str, ...] | None = None
    check_vma: bool = True


@dataclass
class Environment:
    """What the cell could see when it ran."""

    namespace: dict[str, Any]
    values: dict[str, Any]
    helper_reads: tuple[str, ...]
    digest: int | None


@dataclass
class Results:
    """What leaves the cell. The arrays themselves are the function's results."""

    leaves: list[Leaf] = field(default_factory=list)
    """Without their values."""
    specs: list[PartitionSpec | None] = field(default_factory=list)
    skeleton: Skeleton | None = None
    python: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def drop(self, variables: set[str]) -> None:
        assert self.skeleton
        self.specs = [
            s for leaf, s in zip(self.leaves, self.specs) if leaf.variable not in variables
        ]
        self.leaves = [leaf for leaf in self.leaves if leaf.variable not in variables]
        self.skeleton = self.skeleton.only(
            [v for v in self.skeleton.structures if v not in variables]
        )


class _Scope(dict[str, Any]):
    """The body's globals: its own assignments, then the notebook's variables."""

    def __init__(self, values: Mapping[str, Any], notebook: dict[str, Any]) -> None:
        super().__init__(values, __name__=notebook.get("__name__", "__main__"))
        self._notebook = notebook

    def __missing__(self, name: str) -> Any:
        return self._notebook[name]


def is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | bool | int | float | complex):
        return True
    return layouts.is_array(value) and value.dtype.kind not in "OUSMm"


def needs_spec(name: str, axes: Sequence[str], rank: int) -> str:
    """Why a value cannot leave a ``%%shard_map`` cell as it is, and what to add."""
    along = format_axes(axes)
    split = format_axes(list(map(axis_token, axes)))
    how = (
        f"list it as -> {name}[{split}]"
        if rank
        else f"list -> out[{split}] with out = {name}[None]"
    )
    if name == LAST:
        how = f"assign it to out, and list -> out[{split}]"
    return f"{name} differs along {along}, so it needs a spec to leave the cell: {how}."


class CellFunction:
    """Call it under a trace with the traced leaves. ``results`` then describes what it returned."""

    def __init__(
        self,
        cell: Cell,
        environment: Environment,
        mesh: Mesh,
        skeleton: Skeleton,
        in_specs: Sequence[PartitionSpec],
        *,
        with_notes: bool,
    ) -> None:
        self._cell, self._environment, self._mesh = cell, environment, mesh
        self._skeleton, self._in_specs, self._with_notes = skeleton, in_specs, with_notes
        self.manual = frozenset(
            (cell.manual or mesh.axis_names) if cell.kind == "shard_map" else ()
        )
        self.results = Results()
        self._lines: dict[str, int] = {}
        self._unproven = ""

    def __call__(self, *leaves: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            try:
                return self._mapped(leaves) if self.manual else self._run(*leaves)
            except ValueError as error:
                if not self._unproven or isinstance(error, ShardbookError):
                    raise
                raise ShardbookError(self._unproven) from error

    def _mapped(self, leaves: Sequence[Any]) -> list[Any]:
        # shard_map wants its out_specs before the body has said what leaves. So the results are
        # returned in groups, one for each spec that the signature mentions.
        written = [(n, w) for n, w in (self._cell.outputs or {}).items() if w is not UNSPECIFIED]
        known = [None, *(spec for name, w in written for spec in specs.every_spec(name, w))]

        def body(*blocks: Any) -> list[dict[int, Any]]:
            groups: list[dict[int, Any]] = [{} for _ in known]
            for number, value in enumerate(self._run(*blocks)):
                groups[known.index(self.results.specs[number])][number] = value
            return groups

        def manual_part(spec: PartitionSpec | None) -> PartitionSpec:
            return PartitionSpec() if spec is None else specs.restricted(spec, self.manual)

        in_specs = tuple(map(manual_part, self._in_specs))
        groups = jax.shard_map(
            body,
            mesh=self._mesh,
            in_specs=in_specs,
            out_specs=list(map(manual_part, known)),
            axis_names=self.manual,
            check_vma=self._cell.check_vma,
        )(*map(self._typed_as, leaves, self._in_specs))
        merged = {number: value for group in groups for number, value in group.items()}
        return [merged[number] for number in range(len(merged))]

    def _typed_as(self, leaf: Any, spec: PartitionSpec) -> Any:
        """On an Explicit mesh, ``shard_map`` does not gather an argument by itself."""
        typed = jax.typeof(leaf).sharding.spec
        gathers = spec_axes(typed) - spec_axes(spec)
        return jax.sharding.reshard(leaf, spec) if gathers else leaf

    def _run(self, *leaves: Any) -> list[Any]:
        environment, body = self._environment, self._cell.body
        traced = self._skeleton.fill(leaves)
        before = {name: trees.flattened(tree) for name, tree in traced.items()}
        visible = {**environment.values, **traced}
        scope = _Scope(visible, environment.namespace)
        assigned: set[str] = set()
        scope[HOOK] = functools.partial(self._note, scope, assigned)
        for_helpers = {name: visible[name] for name in environment.helper_reads if name in visible}
        # A cached trace that closed over this run's tracers must never be served again.
        digest = None if any(name in traced for name in for_helpers) else environment.digest
        try:
            with guard.patched(environment.namespace, for_helpers), freshness.traced_under(digest):
                exec(body.code, scope)
            changed = [name for name in traced if not trees.is_same(traced[name], *before[name])]
            for name in changed:
                grown = trees.flattened(traced[name])[1] != before[name][1]
                if (
                    grown
                    and name not in self._cell.inputs
                    and isinstance(traced[name], list | dict)
                ):
                    known = {id(leaf.value) for leaf in before[name][0]}
                    fresh = (x.value for x in trees.leaves_of(name, traced[name]))
                    if any(guard.holds_tracer(x) for x in fresh if id(x) not in known):
                        raise guard.leak_error(name)
            assigned.update(
                name
                for name in body.assigned
                if name in scope and (name not in visible or scope[name] is not visible[name])
            )
            return self._leaving(scope, assigned, changed)
        finally:
            # Callbacks defined in the cell keep this scope, and must see the real variables.
            for name in [
                n for n, v in scope.items() if n in traced or isinstance(v, jax.core.Tracer)
            ]:
                del scope[name]
            del scope[HOOK]

    def _note(self, scope: dict[str, Any], assigned: set[str], line: int, *names: str) -> None:
        assigned.update(names)
        for name in names if self._with_notes else ():
            for leaf in trees.leaves_of(name, scope.get(name)):
                if isinstance(leaf.value, jax.Array):
                    self._lines[leaf.name] = line
                    taps.tap_p.bind(leaf.value, tap=taps.Named(leaf.name, line))

    def _names_leaving(
        self, scope: dict[str, Any], assigned: set[str], changed: list[str]
    ) -> list[str]:
        cell = self._cell
        if cell.outputs is None:
            own = [n for n in cell.body.assigned if n in assigned and not n.startswith("_")]
            names = [
                n for n in dict.fromkeys(own + changed) if n in scope and not _is_code(scope[n])
            ]
        else:
            names = list(cell.outputs)
            for name in changed:
                if name not in names:
                    raise ShardbookError(
                        f"The cell changes {name} in place, but -> omits it, so the change would "
                        f"be lost.\nAdd {name} after ->."
                    )
            for name in names:
                if name not in scope or not (
                    name in assigned or name in changed or name in cell.inputs
                ):
                    raise ShardbookError(
                        f"{name} is listed after ->, but the cell never assigns it."
                        f"{did_you_mean(name, assigned - {LAST})}\nAssign it, or take it off the list."
                    )
                if _is_code(scope[name]):
                    raise ShardbookError(
                        f"{name} is a function or class, and those stay inside the cell.\n"
                        "Define it in an ordinary cell."
                    )
        last = cell.body.last
        if last and not (isinstance(last, ast.Name) and last.id in names):
            names.append(LAST)
        return names

    def _leaving(self, scope: dict[str, Any], assigned: set[str], changed: list[str]) -> list[Any]:
        results = self.results = Results()
        listed, leaving, arrays = self._cell.outputs or {}, {}, []
        for name in self._names_leaving(scope, assigned, changed):
            written = listed.get(name, UNSPECIFIED)
            all_leaves = trees.leaves_of(name, scope[name])
            leaves = [leaf for leaf in all_leaves if self._is_array(leaf)]
            if any(guard.holds_tracer(x.value) for x in all_leaves if not self._is_array(x)):
                problem = (
                    f"{name} holds traced values in an object that is not a pytree, so it cannot "
                    "leave the cell. Use a dict, a tuple or jax.tree_util.register_dataclass."
                )
            else:
                problem = self._why_it_stays(leaves) if written is UNSPECIFIED else ""
            if problem and name in listed:
                raise ShardbookError(problem.replace(": ", ":\n", 1))
            if problem:
                results.remarks.append(problem)
                continue
            if not leaves:
                results.python[name] = scope[name]
                continue
            found = (
                [None] * len(leaves)
                if written is UNSPECIFIED
                else specs.specs_for(name, leaves, written)
            )
            for leaf, spec in zip(leaves, found):
                value = leaf.value if isinstance(leaf.value, jax.Array) else jnp.asarray(leaf.value)
                if spec is not None:
                    self._check_output(leaf.name, value, spec)
                arrays.append(value)
                results.leaves.append(leaf._replace(value=None))
                results.specs.append(spec)
            leaving[name] = scope[name]
        results.skeleton = trees.split(leaving, self._is_array)[1]
        return arrays

    def _is_array(self, leaf: Leaf) -> bool:
        has_spec = (self._cell.outputs or {}).get(leaf.variable, UNSPECIFIED) is not UNSPECIFIED
        return is_numeric(leaf.value) if has_spec else isinstance(leaf.value, jax.Array)

    def _differs_along(self, value: Any) -> list[str]:
        aval = jax.typeof(value)
        axes = compat.typed_varying(aval) | compat.typed_unreduced(aval)
        return [axis for axis in self._mesh.axis_names if axis in axes]

    def _why_it_stays(self, leaves: list[Leaf]) -> str:
        for leaf in leaves if self.manual else ():
            if not self._cell.check_vma:
                return (
                    f"Under --no-check-vma nothing is known to be the same on every device, so "
                    f"{leaf.variable} needs a spec to leave the cell: list it as -> "
                    f"{leaf.variable}[{axis_token(min(self.manual))}], or as {leaf.variable}[] if it is replicated."
                )
            if axes := self._differs_along(leaf.value):
                return needs_spec(leaf.variable, axes, leaf.value.ndim)
        return ""

    def _check_output(self, name: str, value: Any, spec: PartitionSpec) -> None:
        specs.check_rank(name, value.shape, spec)
        blocks = layouts.plain_spec(specs.restricted(spec, self.manual), value.ndim)
        info = layouts.mesh_info(self._mesh)
        specs.check(
            name, [n * info.size(axes) for n, axes in zip(value.shape, blocks)], spec, self._mesh
        )
        if axes := [axis for axis in self._differs_along(value) if axis not in spec_axes(spec)]:
            # JAX has the last word. If it refuses, this is how that is explained.
            line = self._lines.get(name)
            where = f"On line {line}: {self._cell.body.lines[line - 1].strip()}\n" if line else ""
            self._unproven = self._unproven or (
                f"{where}{name} can differ along {format_axes(axes)}, but its spec calls it the "
                f"same there.\nName {format_axes(axes)} in its spec; or {jax_errors.replication_fix(axes)}."
            )


def _is_code(value: Any) -> bool:
    kinds: tuple[Any, ...] = (type, FunctionType, functools.partial)
    return isinstance(value, kinds) or (callable(value) and hasattr(value, "__wrapped__"))
