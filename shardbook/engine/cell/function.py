"""A magic cell as a JAX function of its array inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from shardbook.engine.cell.body import HOOK
from shardbook.engine.cell.outputs import OutputSelector
from shardbook.engine.cell.scope import Scope
from shardbook.engine.cell.source import UNSPECIFIED, Cell
from shardbook.engine.cell.variables import Variables
from shardbook.engine.diagnosis.explaining import Setting, explained
from shardbook.engine.interop import layouts, specs, trees
from shardbook.engine.interop.aliases import Array
from shardbook.engine.interop.trees import Filled, Split
from shardbook.engine.ops import taps
from shardbook.engine.reflect import bytecode, contents, rollback
from shardbook.engine.reflect.reachable import holds_tracer
from shardbook.engine.trace import fingerprints, trace_cache
from shardbook.engine.trace.dataflow import spec_axes
from shardbook.engine.trace.module_scopes import naming_modules
from shardbook.model.errors import ShardbookError


class CellFunction:
    """Call it once, under a trace. ``results`` then describes what it returned."""

    def __init__(
        self,
        cell: Cell,
        variables: Variables,
        notebook: dict[str, Any],
        shared: Collection[str],
        mesh: Mesh,
        placement: Sequence[PartitionSpec],
        *,
        with_notes: bool,
    ) -> None:
        self._cell, self._variables, self._mesh = cell, variables, mesh
        self._notebook, self._shared, self._with_notes = notebook, shared, with_notes
        self._manual = cell.manual_axes(mesh)
        # In shard_map, every device sees an unlisted array whole.
        unlisted = PartitionSpec() if self._manual else None
        self._seen = [
            spec if leaf.variable in cell.inputs else unlisted
            for leaf, spec in zip(variables.leaves, placement)
        ]
        self._lines: dict[str, int] = {}
        self._selector = OutputSelector(cell, mesh, self._lines)
        self.results = self._selector.results

    def __call__(self, *leaves: Array) -> list[Array]:
        try:
            return self._mapped(leaves) if self._manual else self._run(*leaves)
        except ValueError as error:
            if not self._selector.unproven or isinstance(error, ShardbookError):
                raise
            raise ShardbookError(self._selector.unproven) from error

    def _mapped(self, leaves: Sequence[Array]) -> list[Array]:
        # shard_map wants its out_specs before the body has said what leaves. So the results are
        # returned in groups, one for each spec that the signature mentions.
        written = [(n, w) for n, w in (self._cell.outputs or {}).items() if w is not UNSPECIFIED]
        known = [None, *(spec for name, w in written for spec in specs.every_spec(name, w))]

        def shardbook_program(*shardbook_inputs: Array) -> list[dict[int, Array]]:
            groups: list[dict[int, Array]] = [{} for _ in known]
            for number, value in enumerate(self._run(*shardbook_inputs)):
                groups[known.index(self.results.specs[number])][number] = value
            return groups

        def manual_part(spec: PartitionSpec | None) -> PartitionSpec:
            return PartitionSpec() if spec is None else specs.restricted(spec, self._manual)

        groups = jax.shard_map(
            shardbook_program,
            mesh=self._mesh,
            in_specs=tuple(map(manual_part, self._seen)),
            out_specs=list(map(manual_part, known)),
            axis_names=self._manual,
            check_vma=self._cell.check_vma,
        )(*map(_typed_as, leaves, self._seen))
        merged = {number: value for group in groups for number, value in group.items()}
        return [merged[number] for number in range(len(merged))]

    def _lent_in_place(self) -> dict[int, Any]:
        """The body gets copies of containers, but not of those that an object also leads to."""
        variables = self._variables
        if not variables.containers:
            return {}
        pairs = zip(variables.leaves, self._seen)
        in_blocks = {x.variable for x, spec in pairs if self._manual and spec_axes(spec)}
        held = variables.behind_python().objects.keys() - {
            node.identity for node in variables.skeleton.nodes if node.variable in in_blocks
        }
        return {k: x for k, x in variables.containers.items() if k in held and trees.is_mutable(x)}

    def _run(self, *leaves: Array) -> list[Array]:
        body, lent = self._cell.body, self._lent_in_place()
        with contents.restored(lent.values()):
            values = self._variables.filled(leaves, self._seen, lent)
            before = self._pytrees(values)
            with Scope(
                values, self._notebook, self._shared, bytecode.uses(body.code).writes
            ) as scope:
                fingerprint = fingerprints.of_code(body.code, values)
                self.results.reads_only_values = fingerprint is not None
                if not set(body.assigned).isdisjoint(self._shared):
                    fingerprint = None
                scope.update({HOOK: functools.partial(self._note, scope)})
                # Here, where the body's variables are still there to try a fix with.
                setting = Setting(
                    self._mesh.axis_names,
                    self._cell.kind,
                    body.filename,
                    may_run_again=self.results.reads_only_values,
                )
                try:
                    with (
                        explained(setting),
                        trace_cache.traced_under(fingerprint),
                        naming_modules(),
                    ):
                        exec(body.code, scope)
                finally:
                    scope.pop(HOOK)
                after = self._pytrees(values)
                changed = [name for name in before if not before[name].is_like(after[name])]
                for name in changed:
                    if name not in self._cell.inputs and isinstance(values[name], list | dict):
                        _refuse_growth(name, before[name], after[name])
                originals = self._variables.containers
                homes = {
                    id(x): originals[k] for k, x in values.containers().items() if k in originals
                }
                return self._selector.arrays(scope, changed, homes)

    def _pytrees(self, values: Filled) -> dict[str, Split]:
        roots = self._variables.skeleton.roots
        return {
            name: trees.split({name: value}, bounded=values.keys() - self._cell.inputs.keys())
            for name, value in values.items()
            if not isinstance(roots[name], int)
        }

    def _note(self, scope: Scope, line: int, *names: str) -> None:
        for name in (name for name in names if self._with_notes and name != "_"):
            for leaf in trees.leaves_of(name, scope.get(name), bounded=True):
                if layouts.is_jax_array(leaf.value):
                    self._lines[leaf.name] = line
                    taps.tap_p.bind(leaf.value, tap=taps.Named(leaf.name, line))


def _typed_as(leaf: Array, spec: PartitionSpec | None) -> Array:
    """On an Explicit mesh, ``shard_map`` does not gather an argument by itself."""
    gathers = spec_axes(jax.typeof(leaf).sharding.spec) - spec_axes(spec)
    return jax.sharding.reshard(leaf, spec) if gathers else leaf


def _refuse_growth(name: str, before: Split, after: Split) -> None:
    """``history.append(loss)`` would make every run a new and longer program."""
    known = {id(leaf.value) for leaf in before.skeleton.leaves}
    new = (leaf.value for leaf in after.skeleton.leaves if id(leaf.value) not in known)
    shapes = ([node.structure for node in x.skeleton.nodes] for x in (before, after))
    if operator.ne(*shapes) and any(map(holds_tracer, new)):
        raise rollback.leak_error(name)
