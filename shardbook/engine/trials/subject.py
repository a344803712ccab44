"""A program that is kept, without its data, to be planned again with changes."""

from __future__ import annotations

import contextlib
import io
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
from jax.sharding import Sharding

from shardbook.engine import pipeline
from shardbook.engine.execute.options import Options
from shardbook.engine.functions import as_shapes, trace_function
from shardbook.engine.interop import internals, versions
from shardbook.engine.reflect import callers
from shardbook.engine.reflect.recompiling import EditTree
from shardbook.engine.trace.program import Program
from shardbook.engine.trials import edits
from shardbook.engine.trials.reshards import resharding
from shardbook.engine.trials.wording import Wording
from shardbook.engine.trials.wrapping import Wrap, transformation, wrapping
from shardbook.model.changes import (
    Change,
    Constrain,
    PerBlock,
    Remedy,
    Respec,
    Rewrite,
    SetMesh,
)
from shardbook.model.record import Record


def _steps_on_arrays(program: Program) -> list[tuple[str, list[tuple[int, ...]]]]:
    """Under a mesh, JAX adds steps of its own on scalars."""
    made = ((x.primitive, x.equation.outvars) for x in program.sites.all)
    steps = ((name, [getattr(v.aval, "shape", ()) for v in results]) for name, results in made)
    return [(name, shapes) for name, shapes in steps if any(shapes)]


class Subject(ABC):
    def __init__(self, program: Program, options: Options, wording: Wording) -> None:
        self.program, self._wording = program.without_data(), wording
        self._options = replace(options, plan=True, previews=False, activations=False)

    def retyping(self, changes: Sequence[Change]) -> list[Change]:
        """Those for which the Python must be traced. On Explicit axes a spec is part of a type."""
        is_typed = self.program.mesh and self.program.mesh.explicit_axes
        inputs = [c for c in changes if is_typed and isinstance(c, Respec) and c.role == "input"]
        inner = filter(edits.needs_a_trace, changes)
        return [*inputs, *inner, *(c for c in changes if isinstance(c, Rewrite | SetMesh))]

    def allows(self, remedy: Remedy) -> bool:
        """Whether the user could make these changes and get the same results."""
        arguments = {item.name for item in self.program.inputs}
        specs = (x for x in remedy if isinstance(x, Respec) and x.role == "input")
        return all(change.name in arguments for change in specs)

    def can_try_unasked(self, remedy: Remedy) -> bool:
        return True

    @abstractmethod
    def retraced(self, changes: Sequence[Change], edit: EditTree) -> Program:
        """From the user's Python, with those of these changes that are not in its source."""

    def fix(self, remedy: Remedy) -> str:
        return self._wording.of(remedy)

    def fixed_cell(self, remedy: Remedy) -> str | None:
        return None

    def _traced_for(self, changes: Sequence[Change]) -> Program:
        wraps = [change for change in changes if isinstance(change, Wrap)]
        with wrapping(wraps, self.program.mesh, wraps=False) as edit:
            if wraps and self.retraced([], edit).outline != self.program.outline:
                raise ValueError("The program has changed since it was planned.")
        with (
            resharding(self.program, [c for c in changes if isinstance(c, Constrain)]),
            wrapping(wraps, self.program.mesh, wraps=True) as edit,
        ):
            new = self.retraced(changes, edit)
        shapes = ([v.aval.shape for v in each.jaxpr.outvars] for each in (new, self.program))
        if wraps and operator.ne(*shapes):
            raise ValueError("Its results would have other shapes.")
        return new

    def plan(self, changes: Sequence[Change], like: Record) -> Record:
        """Priced for the same target as ``like``, which may have been given another since."""
        with pipeline.engaged():
            typed = self.retyping(changes)
            program = self._traced_for(typed) if typed else self.program
            record = pipeline.run(edits.changed(program, changes), self._options).record
        if record.compiled and like.estimate:
            return pipeline.on_other_hardware(record, like.estimate.target)
        return record


class FunctionSubject(Subject):
    def __init__(
        self,
        program: Program,
        options: Options,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        has_mesh = program.mesh is not None and versions.ambient_mesh() == program.mesh
        # Not a method, whose cycle would keep the function's arrays until a collection.
        self._mesh_at = partial(callers.mesh_on_line, program.mesh, function)
        wording = Wording(program, self._mesh_at, has_mesh=has_mesh)
        super().__init__(replace(program, sets_mesh=has_mesh), options, wording)
        self._call = function, *as_shapes(args, kwargs)

    @cached_property
    def _may_set_mesh(self) -> bool:
        """Some libraries fail under a mesh, and some begin to constrain."""
        with contextlib.suppress(Exception), pipeline.engaged(), jax.set_mesh(self.program.mesh):
            again = self.retraced([], lambda _, tree: tree)
            return _steps_on_arrays(again) == _steps_on_arrays(self.program)
        return False

    def _with_its_mesh(self, remedy: Remedy) -> str:
        """A model's own file seldom has the mesh."""
        named = super().fix(remedy)
        lines = (at for change in remedy if (at := getattr(change, "at", None)))
        if self.program.sets_mesh or all(map(self._mesh_at, lines)):
            return named
        bare = Wording(self.program, self._mesh_at).of(remedy)
        if bare == named:
            return named
        if not self._may_set_mesh:
            return f"{named}\nThat code has no variable for the mesh, so pass it in."
        return (
            f"{bare}\nThat code has no variable for the mesh, so call the function under "
            f"jax.set_mesh({self.program.caller.mesh})."
        )

    def fix(self, remedy: Remedy) -> str:
        edited = self._wording.edits(remedy).items()
        files = (file for file, each in edited if any("jax." in edit.text for edit in each))
        lacks_jax = any("jax" not in callers.globals_of(file, self._call[0]) for file in files)
        return self._with_its_mesh(remedy) + "\nThat code must also import jax." * lacks_jax

    def retraced(self, changes: Sequence[Change], edit: EditTree) -> Program:
        old, (function, args, kwargs) = self.program, self._call
        old = replace(old, sets_mesh=True) if SetMesh() in changes else old
        specs = {change.name: change.spec for change in changes if isinstance(change, Respec)}
        shardings: dict[str, Sharding] = {
            name: edits.sharding_for(old, spec) for name, spec in specs.items()
        }
        declared = {x.name: x.sharding for x in old.inputs if x.declared and x.sharding}
        if declared.keys() & shardings:
            function, shardings = internals.without_in_shardings(function), declared | shardings
        for whole in (x for x in changes if isinstance(x, PerBlock) and not x.at):
            function = transformation(whole, old.mesh)(function)
        with old.in_mesh(), contextlib.redirect_stdout(io.StringIO()):
            new = trace_function(function, args, kwargs, shardings)
        new.sets_mesh, new.lacks_devices = old.sets_mesh, old.lacks_devices
        return replace(new, compiler_options=old.compiler_options)
