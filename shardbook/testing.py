"""Regression checks for your own tests. They fail with a table of what was found."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from jax.sharding import NamedSharding

from shardbook.analysis.differences import differences
from shardbook.api.drawing import array_leaves, described
from shardbook.api.explaining import explain
from shardbook.api.loading import load
from shardbook.api.report import Report
from shardbook.engine.interop import layouts, specs
from shardbook.model import notation
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.record import KINDS, Record
from shardbook.model.units import format_bytes, plural, some_of
from shardbook.views.pages.communication import by_scope
from shardbook.views.pages.differences import differences_table
from shardbook.views.pages.findings import finding_boxes
from shardbook.views.pages.memory import largest_buffers, memory_line
from shardbook.views.render.document import Table, to_text

__all__ = [
    "assert_collectives",
    "assert_fits",
    "assert_no_findings",
    "assert_sharding",
    "assert_unchanged",
]


def _names(given: str | Iterable[str]) -> set[str]:
    if isinstance(given, str):
        return {given}
    if not isinstance(given, Iterable):
        raise ShardbookError(
            f"Expected names, not {given!r}.\nWrite kinds=['all-reduce'], axes=['x']."
        )
    return set(map(str, given))


def assert_collectives(
    subject: Any,
    *args: Any,
    kinds: str | Iterable[str] | None = None,
    axes: str | Iterable[str] | None = None,
    counts: Mapping[str, int] | None = None,
    max_bytes: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> Report:
    """Check a program's communication.

    >>> assert_collectives(step, params, batch, kinds=["all-reduce"], axes=["data"], max_bytes=4096)

    Args:
        subject: A ``Report``, or a function to ``explain``.
        *args: The function's arguments.
        kinds: Exactly the kinds that occur. ``[]`` means no communication.
        axes: Exactly the mesh axes that carry any.
        counts: For the kinds that it names, how many arrays move, counting through loops.
        max_bytes: A budget for all that one device sends.
        kwargs: The function's keyword arguments.
        target: Hardware to plan the function for. A report must have been planned for it.

    Returns:
        The report.

    Raises:
        AssertionError: With a table of what was expected and found.
    """
    __tracebackhide__ = True
    if kinds is axes is counts is max_bytes is None:
        raise ShardbookError(
            "assert_collectives has nothing to check.\nGive kinds, axes, counts or "
            "max_bytes; kinds=[] means no communication."
        )
    kinds, axes = (None if given is None else _names(given) for given in (kinds, axes))
    if counts is not None and not (
        isinstance(counts, Mapping) and all(isinstance(n, Integral) for n in counts.values())
    ):
        raise ShardbookError(
            f"counts must map kinds to numbers, but is {counts!r}.\n"
            "Write counts={'all-reduce': 2}."
        )
    if max_bytes is not None and not isinstance(max_bytes, Real):
        raise ShardbookError(
            f"max_bytes must be a number, but is {max_bytes!r}.\nWrite max_bytes=2**20."
        )
    if misspelt := (_names(kinds or ()) | set(counts or ())) - {*KINDS, "unknown"}:
        kind = min(misspelt)
        raise ShardbookError(
            f"There is no collective called {kind}.{did_you_mean(kind, KINDS)}\nThe kinds "
            f"are {', '.join(KINDS)}."
        )
    if not isinstance(subject, Report):
        subject = explain(subject, *args, kwargs=kwargs, target=target)
    elif target is not None and str(parse_target(target)) != (subject._plain["estimate"] or {}).get(
        "target"
    ):
        raise ShardbookError(
            f"This report was not planned for {target}, whose compiler may choose otherwise.\n"
            "Pass the function and its arguments, or a report made with that target."
        )
    report = subject
    found = report._record.collectives
    problems: list[Sequence[str]] = (
        [] if report._record.compiled else [("compiler", "readable", "not")]
    )
    for what, wanted, seen in (
        ("kinds", kinds, {c.kind for c in found}),
        ("axes", axes, {a for c in found for a in c.axes}),
    ):
        if wanted is not None and _names(wanted) != seen:
            problems.append(
                (what, *(", ".join(sorted(names)) or "none" for names in (_names(wanted), seen)))
            )
    runs: Counter[str] = Counter()
    for collective in found:
        runs[collective.kind] += collective.count or 0
    for kind, count in (counts or {}).items():
        unknown = any(c.kind == kind and c.count is None for c in found)
        if unknown or runs[kind] != count:
            problems.append(
                (f"{kind} count", str(count), "unknown" if unknown else str(runs[kind]))
            )
    total, exact = sum(c.total_bytes for c in found), all(c.is_exact for c in found)
    if max_bytes is not None and (total > max_bytes or not exact):
        problems.append(
            (
                "bytes per device",
                f"at most {max_bytes:,}",
                f"{total:,} ({format_bytes(total)})" if exact else "unknown",
            )
        )
    if problems:
        tables = (
            to_text([Table(("", "expected", "found"), problems)]),
            to_text(by_scope(report._record, with_code=True), full=True),
        )
        raise AssertionError("The communication is not as expected.\n\n" + "\n\n".join(tables))
    return report


def assert_sharding(x: Any, expected: Any) -> None:
    """Check that every array of ``x`` is placed as ``expected``.

    >>> assert_sharding(params, {"w": P(None, "model"), "b": P()})

    Args:
        x: An array, or a pytree of them.
        expected: A spec, a ``NamedSharding``, or a pytree prefix of them. Placements are
            compared, not spellings: ``P("x")`` matches ``P("x", None)``.

    Raises:
        AssertionError: With a table of the arrays that differ.
    """
    __tracebackhide__ = True
    leaves = array_leaves("x", x, "assert_sharding")
    if not leaves:
        raise ShardbookError(
            f"assert_sharding got {x!r}, which holds no array.\nPass an array, or a pytree of them."
        )
    layouts.require_untraced({leaf.name: leaf.value for leaf in leaves})
    meshes = [node.mesh for node in specs.spec_nodes(expected) if isinstance(node, NamedSharding)]
    rows, wrong = [], []
    for leaf, spec in zip(leaves, specs.specs_for("x", leaves, expected)):
        layout, plain = described(leaf).layout, layouts.plain_spec(spec)
        assert layout
        mesh = layouts.mesh_info(meshes[0]) if meshes else layout.mesh
        fits = (
            mesh
            and len(plain) <= len(layout.shape)
            and {a for axes in plain for a in axes} <= set(mesh.axes)
        )
        if not (
            mesh
            and mesh.axes
            and fits
            and layouts.with_partition_spec(layout, spec, mesh).same_placement(layout)
        ):
            wrong.append(leaf.name)
            rows.append(
                (
                    leaf.name,
                    notation.array_type(layout.dtype, layout.shape),
                    notation.spec_as_python(plain),
                    notation.placement(layout),
                )
            )
    if wrong:
        table = to_text([Table(("array", "type", "expected", "found"), rows)])
        where = " on that mesh" if meshes else ""
        raise AssertionError(f"{some_of(wrong)}: not sharded as expected{where}.\n\n{table}")


def _record_of(report: Report, check: str) -> Record:
    if not isinstance(report, Report):
        raise ShardbookError(
            f"{check} needs a report, not a {type(report).__name__}.\nMake one with explain."
        )
    return report._record


def assert_fits(report: Report) -> None:
    """Check that a program is known to fit its target's memory. A doubt fails.

    >>> assert_fits(shardbook.explain(step, params, batch, target="v5e:16x16"))

    Raises:
        AssertionError: With what fills the memory.
    """
    __tracebackhide__ = True
    record = _record_of(report, "assert_fits")
    memory = record.memory
    if memory and memory.fits:
        return
    if record.compiled and not record.estimate:
        raise ShardbookError(
            "This report has no target to fit.\nMake it with explain(…, target='v5e:16x16')."
        )
    reasons = finding_boxes(
        x for x in record.findings if x.code in ("does-not-fit", "compiler-refused")
    )
    evidence = to_text([*reasons, *memory_line(record), *largest_buffers(record)])
    verdict = "does not fit" if memory and memory.fits is False else "is not known to fit"
    raise AssertionError(f"The program {verdict}.\n\n{evidence}")


def assert_no_findings(report: Report) -> None:
    """Check that a report has no error and no warning. Notes pass, as does what ``ignore`` hid.

    >>> assert_no_findings(shardbook.explain(step, params, batch))

    Raises:
        AssertionError: With the findings and their fixes.
    """
    __tracebackhide__ = True
    record = _record_of(report, "assert_no_findings")
    if loud := [finding for finding in record.findings if finding.severity != "note"]:
        raise AssertionError(
            f"The report has {plural(len(loud), 'finding')}.\n\n{to_text(finding_boxes(loud))}"
        )


def assert_unchanged(report: Report, path: str | os.PathLike[str], *, rtol: float = 0.05) -> None:
    """Check a report against a baseline, which ``report.save(path)`` writes or updates.

    >>> assert_unchanged(shardbook.explain(step, params, batch), "step.json")

    Args:
        report: Today's.
        path: The baseline's JSON. If it is missing, the check fails.
        rtol: By what share bytes, counts and times may differ from the baseline's.

    Raises:
        AssertionError: With the collectives, arrays and buffers that are new, gone or changed.
    """
    __tracebackhide__ = True
    record = _record_of(report, "assert_unchanged")
    if not (isinstance(rtol, int | float) and rtol >= 0):
        raise ShardbookError(f"rtol must be a share, not {rtol!r}.\nWrite rtol=0.05.")
    how = f"report.save({str(path)!r})"
    if isinstance(path, str | os.PathLike) and not Path(path).expanduser().exists():
        raise AssertionError(f"There is no baseline {path}.\nWrite it with {how}, and commit it.")
    baseline = load(path)._record
    if changes := [change for part in differences(baseline, record, rtol) for change in part]:
        table = to_text([differences_table(changes, "baseline", "now")], full=True)
        makers = [f"{each.compiler}, JAX {each.jax_version}" for each in (baseline, record)]
        doubt = (
            f"The baseline is from {makers[0]}, and this from {makers[1]}.\n"
            if len(set(makers)) > 1
            else ""
        )
        raise AssertionError(
            f"The program differs from {path}.\n\n{table}\n\n"
            f"{doubt}If that is meant, update it with {how}."
        )
