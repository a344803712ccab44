"""``explain`` and ``compare``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from shardbook.analysis.findings import checked_codes
from shardbook.api import sightings
from shardbook.api.picture import Picture
from shardbook.api.report import Report, with_fixes
from shardbook.engine import pipeline, staged
from shardbook.engine.execute.execution import execute
from shardbook.engine.execute.options import Options
from shardbook.engine.functions import as_shapes, trace_function
from shardbook.engine.interop import previews
from shardbook.engine.ops import ragged
from shardbook.engine.trials import refused
from shardbook.engine.trials.subject import FunctionSubject
from shardbook.model.changes import Respec
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import Spec
from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.model.record import Record
from shardbook.views.pages.comparison import comparison_document
from shardbook.views.widgets import output

_MOST_BYTES_KEPT = 16 * 2**20


def explain(
    fn: Callable[..., Any] | Lowered | Compiled,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    ignore: str | Iterable[str] = (),
    allow_divergent: bool = False,
    compiler_options: Mapping[str, Any] | None = None,
    trials: bool = True,
) -> Report:
    """The report of any function, jitted or not.

    >>> shardbook.explain(train_step, params, batch)
    >>> shardbook.explain(train_step, param_shapes, batch_shape, target="v5e:16x16")

    It runs the function once, on copies of anything that it donates or changes. If an argument
    is a ``ShapeDtypeStruct``, or there is a ``target``, it only compiles.

    Args:
        fn: The function. A ``Lowered`` or a ``Compiled`` takes no arguments, and is not run.
        *args: Its arguments. Only arrays are traced, and the scalars that its own jit traces.
        kwargs: Its keyword arguments.
        target: Hardware to plan for, such as ``"v5e:16x16"``.
        ignore: The codes of findings to leave out.
        allow_divergent: Whether to run a collective that only some devices may reach.
        compiler_options: XLA's options, as for ``jax.jit``. They add to the function's own.
        trials: Whether to try the findings' fixes now, which takes up to four more compilations.
            Without it, or with a ``target``, they wait for ``Report.try_fixes()``. Without it,
            an error's fix is sought only on the line that failed.

    Returns:
        The ``Report``. The function's own results are not kept.
    """
    if not (callable(fn) or isinstance(fn, Lowered)):
        raise ShardbookError(
            f"explain needs a function first, not a {type(fn).__name__}.\nWrite explain(fn, "
            "*args), or draw(x) for an array."
        )
    for name, given in (("kwargs", kwargs), ("compiler_options", compiler_options)):
        if given is not None and not (
            isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        ):
            raise ShardbookError(
                f"{name} is a {type(given).__name__}, but must map names to values.\n"
                f"Write {name}={{'name': value}}."
            )
    chosen, codes = None if target is None else parse_target(target), checked_codes(ignore)
    if isinstance(fn, Lowered | Compiled):
        if args or kwargs or (compiler_options and isinstance(fn, Compiled)):
            raise ShardbookError(
                f"A {type(fn).__name__} has its arguments already, and a Compiled its options.\n"
                "Write explain(it), or pass the function itself."
            )
        with pipeline.engaged(), output.progress("Compiling"):
            options = Options(target=chosen, ignore=codes)
            return Report(staged.describe(fn, options, dict(compiler_options or {})))
    with pipeline.engaged():
        ragged.install()
        try:
            program = trace_function(fn, args, kwargs or {})
        except ShardbookError as error:
            if trials:
                refused.mend_function(error, fn, args, kwargs or {})
            raise
        program.compiler_options |= compiler_options or {}
        options = Options(
            plan=program.lacks_devices
            or any(isinstance(item.value, jax.ShapeDtypeStruct) for item in program.inputs),
            target=chosen,
            allow_divergent=allow_divergent,
            ignore=codes,
            trials=trials,
            progress=output.progress,
        )
        execution = execute(program, options)
        subject = cache(partial(FunctionSubject, program, options, fn, args, kwargs or {}))
        report = with_fixes(pipeline.account(execution), execution, subject)
    missing: list[Observation] = []
    with attempting("what show saw", missing):
        sightings.flush()
    with attempting("the previews", missing):
        previews.keep(report._readers if output.is_notebook() else {})
    with attempting("What if", missing):
        if output.is_notebook() and program.mesh and program.constant_bytes <= _MOST_BYTES_KEPT:
            report._what_if = partial(_what_if, subject(), (fn, *as_shapes(args, kwargs or {})))
    output.warn_of(missing)
    return report


def _what_if(subject: FunctionSubject, call: tuple[Any, Any, Any], record: Record) -> Any:
    from shardbook.api import searching
    from shardbook.engine.search.functions import SearchedFunction
    from shardbook.views.widgets.what_if import WhatIf

    def find(target: str, tell: searching.Tell) -> Any:
        make = partial(SearchedFunction, *call, None, (), subject.program.mesh)
        return searching.search_function(make, parse_target(target), tell)._widget()

    def planner(
        _: object, specs: Mapping[tuple[str, str], Spec]
    ) -> tuple[str, Callable[[], Record]]:
        changes = tuple(Respec(role, name, spec) for (role, name), spec in specs.items())
        return subject.fix(changes), partial(subject.plan, changes, like=record)

    values = [value for value in record.values if value.shape and value.role != "intermediate"]
    return WhatIf(record, values, planner, keeps_mesh=True, find=find).widget


def compare(*reports: Report, **named: Report) -> Picture:
    """Reports side by side, with a conclusion. For two, also what changed between them.

    >>> shardbook.compare(data_parallel=first, fsdp=second)

    Args:
        *reports: Reports, labelled by their position.
        **named: Reports, labelled by their keyword.

    Returns:
        A ``Picture`` with a column for each.
    """
    columns = {f"#{number}": report for number, report in enumerate(reports, 1)} | named
    if not columns or not all(isinstance(report, Report) for report in columns.values()):
        kinds = ", ".join(type(report).__name__ for report in columns.values()) or "nothing"
        raise ShardbookError(
            f"compare takes reports, but got {kinds}.\nMake them with explain(), last() or load()."
        )
    return Picture(
        comparison_document(list(columns), [report._record for report in columns.values()])
    )
