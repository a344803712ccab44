"""``explain`` and ``compare``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from shardbook.analysis.findings import checked_codes
from shardbook.api import sightings
from shardbook.api.picture import Picture
from shardbook.api.report import Report, with_fixes
from shardbook.engine import pipeline
from shardbook.engine.execute.execution import execute
from shardbook.engine.execute.options import Options
from shardbook.engine.ops import ragged
from shardbook.engine.trace.functions import trace_function
from shardbook.engine.trials.subject import FunctionSubject
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.views.pages.comparison import comparison_document
from shardbook.views.widgets import output


def explain(
    fn: Callable[..., Any],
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
        fn: The function.
        *args: Its arguments. Only arrays are traced, and the scalars that its own jit traces.
        kwargs: Its keyword arguments.
        target: Hardware to plan for, such as ``"v5e:16x16"``.
        ignore: The codes of findings to leave out.
        allow_divergent: Whether to run a collective that only some devices may reach.
        compiler_options: XLA's options, as for ``jax.jit``. They add to the function's own.
        trials: Whether to try the findings' fixes now, which takes up to four more compilations.
            Without it, or with a ``target``, they wait for ``Report.try_fixes()``.

    Returns:
        The ``Report``. The function's own results are not kept.
    """
    if not callable(fn):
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
    with pipeline.engaged():
        ragged.install()
        program = trace_function(fn, args, kwargs or {})
        program.compiler_options |= compiler_options or {}
        options = Options(
            plan=any(isinstance(item.value, jax.ShapeDtypeStruct) for item in program.inputs),
            target=chosen,
            allow_divergent=allow_divergent,
            ignore=codes,
            trials=trials,
            progress=output.progress,
        )
        execution = execute(program, options)
        report = with_fixes(
            pipeline.account(execution),
            execution.options,
            lambda: FunctionSubject(program, options, fn, args, kwargs or {}),
        )
    missing: list[Observation] = []
    with attempting("what show saw", missing):
        sightings.flush()
    output.warn_of(missing)
    return report


def compare(*reports: Report, **named: Report) -> Picture:
    """Reports side by side: memory, bytes per axis, estimated time and findings.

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
            f"compare takes reports, but got {kinds}.\nMake them with explain() or last()."
        )
    return Picture(
        comparison_document(list(columns), [report._record for report in columns.values()])
    )
