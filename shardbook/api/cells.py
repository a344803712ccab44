"""Runs a magic cell, assigns its outputs and shows its report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax.sharding import Mesh

from shardbook.api import session, sightings
from shardbook.api.report import Report, with_fixes
from shardbook.engine import pipeline
from shardbook.engine.cell import binding, checking
from shardbook.engine.cell.named import NamedCell
from shardbook.engine.cell.runs import CellRun
from shardbook.engine.cell.source import UNSPECIFIED, Cell
from shardbook.engine.execute import targets
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import devices, layouts, previews
from shardbook.engine.trials import refused
from shardbook.engine.trials.cells import CellSubject, Replanner
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.model.observations import Observation
from shardbook.model.omissions import attempting
from shardbook.model.record import Record
from shardbook.views.pages.findings import finding_boxes
from shardbook.views.render.document import Paragraph
from shardbook.views.widgets import output


def run(
    cell: Cell,
    namespace: dict[str, Any],
    mesh: Mesh | None,
    options: Options,
    *,
    name: str | None,
    check: bool,
    quiet: bool,
) -> Any:
    """Gives the cell's last expression."""
    if name and name in (*cell.inputs, *(cell.outputs or cell.body.assigned)):
        raise ShardbookError(
            f"--name {name} would replace the cell's own variable {name}.\nChoose another name."
        )
    with pipeline.engaged():
        ran, last = _run_and_assign(cell, namespace, mesh or session.current_mesh, options, name)
        # The results are safe. From here on, a fault costs only its part of the report.
        missing = ran.execution.observations
        remarks = list(ran.results.remarks)
        if check:
            with attempting("the comparison with one device", missing):
                ran.results.remarks += filter(None, [checking.check(ran)])
        account = ran.account()
        # An interrupt during the trials leaves the report without them.
        session.last_report = Report(*account)
        report = with_fixes(account, ran.execution, lambda: CellSubject(ran, account.record))
        session.last_report = report
    record, missing = report._record, list[Observation]()
    with attempting("what show saw", missing):
        sightings.flush()
    with attempting("the previews", missing):
        previews.keep(report._readers)
    # Only the widget keeps what What if needs.
    shown = report._with(record)
    with attempting("What if", missing):
        shown._what_if = None if quiet else partial(_what_if, Replanner.of(ran, record))
    with attempting("its picture", missing):
        if quiet:
            warnings = [finding for finding in record.findings if finding.severity != "note"]
            output.warn([*finding_boxes(warnings), *map(Paragraph, remarks)])
        else:
            shown._ipython_display_()
    output.warn_of(missing)
    return last


def _what_if(replanner: Replanner, record: Record) -> Any:
    from shardbook.api import searching
    from shardbook.views.widgets.what_if import WhatIf

    def find(target: str, tell: searching.Tell) -> Any:
        found, _ = searching.search_cell(
            replanner, parse_target(target), {}, tell, keeps_mesh=False
        )
        return found._widget()

    values, manual = replanner.signature.changeable, replanner.manual
    return WhatIf(record, values, replanner.plan, manual, find=None if manual else find).widget


def _with_numpy_listed(cell: Cell, namespace: dict[str, Any]) -> Cell:
    """Unlisted, they are constants, and NumPy would do the work that is to be split."""
    read = {name: namespace.get(name) for name in cell.body.reads if name not in cell.inputs}
    arrays = [name for name, x in read.items() if isinstance(x, np.ndarray) and x.ndim > 1]
    return replace(cell, inputs={**cell.inputs, **dict.fromkeys(arrays, UNSPECIFIED)})


def _replanner(
    cell: Cell, namespace: dict[str, Any], mesh: Mesh | None, options: Options
) -> Replanner:
    """Of a cell that is traced, and never compiled as it stands."""
    any_mesh = devices.make_mesh({"devices": 1}, explicit=False, platform=None, for_a_plan=True)
    bound, journal = binding.bind(cell, namespace, mesh or session.current_mesh, any_mesh)
    try:
        with journal.recording():
            program, results = bound.trace()
    finally:
        journal.undo()
        journal.close()
    unplanned = Record(program.title, layouts.mesh_info(bound.mesh), "", "", ran=False)
    return Replanner(bound, program, results, options, unplanned)


def search(cell: Cell, namespace: dict[str, Any], mesh: Mesh | None, options: Options) -> None:
    """Shows the cell under its best layout. Nothing is run, and nothing assigned."""
    from shardbook.api import searching

    target = options.target
    assert target
    with pipeline.engaged(), output.progress("Tracing") as tell:
        try:
            replanner = _replanner(_with_numpy_listed(cell, namespace), namespace, mesh, options)
        except Exception:  # The body may need their values.
            replanner = _replanner(cell, namespace, mesh, options)
        # The line that it gives must run here.
        instead = {} if targets.can_plan(target) else {"--target": "", "--plan": "--plan"}
        found, outcome = searching.search_cell(
            replanner, target, {"--search": "", **instead}, tell, keeps_mesh=bool(mesh)
        )
    for best in outcome.candidates[:1]:
        session.last_report = Report(best.record)
    found._ipython_display_()


def _run_and_assign(
    cell: Cell, namespace: dict[str, Any], mesh: Mesh | None, options: Options, name: str | None
) -> tuple[CellRun, Any]:
    bound, journal = binding.bind(cell, namespace, mesh)
    try:
        with journal.recording():
            program, results = bound.trace()
        journal.refuse_leaks()
        ran = CellRun.of(bound, program, results, options)
        if not options.runs:
            journal.undo()
            return ran, None
        named = {name: NamedCell(name, bound)} if name else {}
        last = ran.assign(journal)
        namespace.update(named)
        return ran, last
    except BaseException as error:
        journal.undo()
        if isinstance(error, ShardbookError) and options.trials:
            refused.mend_cell(error, bound)
        raise
    finally:
        journal.close()
