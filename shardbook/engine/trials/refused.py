"""A program that JAX refused, traced again with an earlier spec changed."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh, NamedSharding

from shardbook.engine.cell.binding import BoundCell
from shardbook.engine.cell.outputs import Results
from shardbook.engine.diagnosis.explaining import answer_to
from shardbook.engine.execute.options import Options
from shardbook.engine.functions import trace_function
from shardbook.engine.interop import layouts, versions
from shardbook.engine.reflect import callers
from shardbook.engine.reflect.recompiling import EditTree
from shardbook.engine.trials.cells import specs_in, with_body_edited
from shardbook.engine.trials.earlier_specs import Suspect, suspects
from shardbook.engine.trials.reshards import resharding
from shardbook.engine.trials.signature import Signature
from shardbook.engine.trials.subject import FunctionSubject
from shardbook.engine.trials.wording import Wording
from shardbook.engine.trials.wrapping import Wrap, wrapping
from shardbook.model.changes import Constrain, Remedy
from shardbook.model.errors import ShardbookError
from shardbook.model.record import Record
from shardbook.model.source import Expression

_MOST_SUSPECTS, _MOST_STEPS = 2, 4
_OTHERWISE = "If that spec is meant, do this instead."
Retrace = Callable[[Remedy, EditTree], Callable[[], str]]
"""It raises what the changed program does, or else gives what writes the fix."""


def _suspects_of(error: Exception, inputs: Sequence[str]) -> Iterator[Suspect]:
    answer, setting = answer_to(error)
    return suspects(answer, inputs, setting.cell_file) if setting.may_run_again else iter(())


def _traced(steps: Sequence[Suspect], mesh: Mesh, retrace: Retrace) -> Callable[[], str]:
    remedy = tuple(change for step in steps for change in step.remedy)
    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        for _, own, program in steps:
            if program:
                stack.enter_context(
                    resharding(program, [x for x in own if isinstance(x, Constrain)])
                )
        wraps = [change for change in remedy if isinstance(change, Wrap)]
        return retrace(remedy, stack.enter_context(wrapping(wraps, mesh, wraps=True)))


def _fix(
    first: Suspect, place: Expression | None, inputs: Sequence[str], mesh: Mesh, retrace: Retrace
) -> str:
    """With the fixes of errors at other places. Empty unless all of the program then traces."""
    steps, places = [first], {place}
    while len(steps) <= _MOST_STEPS:
        try:
            return _traced(steps, mesh, retrace)()
        except ShardbookError as error:
            answer = answer_to(error)[0]
            own = Suspect("", (answer.change,), None) if answer.change else None
            if answer.place in places or not (step := next(_suspects_of(error, inputs), own)):
                break
            steps.append(step)
            places.add(answer.place)
    return ""


def _lead_with_an_earlier_spec(
    error: ShardbookError, inputs: Sequence[str], mesh: Mesh, retrace: Retrace
) -> None:
    answer = answer_to(error)[0]
    with contextlib.suppress(Exception):  # The answer that it has is better than a second error.
        for suspect in itertools.islice(_suspects_of(error, inputs), _MOST_SUSPECTS):
            if fix := _fix(suspect, answer.place, inputs, mesh, retrace):
                error.args = (
                    f"{str(error).removesuffix(answer)}{answer.cause}\n{suspect.cause}\n{fix}\n"
                    f"JAX then traces all of it.\n{_OTHERWISE} {answer.remedy}",
                )
                return


def mend_function(
    error: ShardbookError,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Adds to the error's text."""
    setting = answer_to(error)[1]
    named = (x.mesh for x in setting.shardings.values() if isinstance(x, NamedSharding))
    if not isinstance(mesh := next(named, None) or versions.ambient_mesh(), Mesh):
        return

    def retrace(remedy: Remedy, _: EditTree) -> Callable[[], str]:
        specs = {name: layouts.partition_spec(x) for (_, name), x in specs_in(remedy).items()}
        shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
        program = trace_function(function, args, kwargs, shardings)
        return lambda: FunctionSubject(program, Options(), function, args, kwargs).fix(remedy)

    _lead_with_an_earlier_spec(error, list(setting.arguments), mesh, retrace)


def mend_cell(error: ShardbookError, bound: BoundCell) -> None:
    """Adds to the error's text."""
    leaves = bound.variables.leaves

    def retrace(remedy: Remedy, edit: EditTree) -> Callable[[], str]:
        specs = specs_in(remedy)
        changed = {leaf.variable for leaf in leaves if ("input", leaf.name) in specs}
        placed = {
            ("input", leaf.name): layouts.plain_spec(spec, leaf.value.ndim)
            for leaf, spec in zip(leaves, bound.placement())
            if leaf.variable in changed
        }
        unplanned = Record("", layouts.mesh_info(bound.mesh), "", "", ran=False)
        line, cell = Signature(bound.cell, leaves, [], Results(), unplanned).changed(
            {**placed, **specs}
        )
        program, _ = replace(bound, cell=with_body_edited(cell, edit)).traced_again()
        mesh = callers.name_of_mesh(lambda x: x == bound.mesh, bound.notebook)
        return lambda: Wording(program, lambda _: mesh).of(remedy, line)

    _lead_with_an_earlier_spec(error, [leaf.name for leaf in leaves], bound.mesh, retrace)
