"""A finding as people read it: a headline, the cause, and the fix with what it was seen to save."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator

from shardbook.model.record import CODE_INDENT, Finding, Record
from shardbook.views.render.document import Fold, Notice, Paragraph, Part

_MOST_EVIDENCE = 40


def _label(finding: Finding) -> str:
    return f"{finding.severity} {finding.code}" + (
        f", line {finding.line}:" if finding.line else ":"
    )


def _fix(finding: Finding) -> Iterator[Paragraph]:
    blocks = itertools.groupby(finding.fix.splitlines(), lambda line: line.startswith(CODE_INDENT))
    for number, (is_code, lines) in enumerate(blocks):
        text = textwrap.dedent("\n".join(lines))
        yield Paragraph(text, "code") if is_code else Paragraph(text, lead="" if number else "Fix:")
    if finding.tried:
        yield Paragraph(f"{finding.tried}.", lead="Tried:")
    elif finding.remedies:
        yield Paragraph("A fix is waiting to be tried: call try_fixes() on the report.", "muted")


def finding_boxes(findings: Iterable[Finding]) -> list[Part]:
    boxes: list[Part] = []
    for finding in findings:
        headline, *cause = finding.message.split("\n", 1)
        parts = [Paragraph(headline, lead=_label(finding)), *map(Paragraph, cause), *_fix(finding)]
        folds = (
            [Fold("Evidence", list(map(Paragraph, finding.evidence)))] if finding.evidence else []
        )
        if finding.fixed_cell:
            folds.insert(0, Fold("The corrected cell", [Paragraph(finding.fixed_cell, "code")]))
        boxes.append(Notice(finding.severity, parts, folds))
    return boxes


def _first_of(lines: tuple[str, ...]) -> tuple[str, ...]:
    rest = len(lines) - _MOST_EVIDENCE
    return (*lines[:_MOST_EVIDENCE], f"and {rest:,} more") if rest > 1 else lines


def evidence(record: Record) -> list[Part]:
    """What the boxes fold away."""
    each = [
        Paragraph("\n  ".join([_label(finding), *_first_of(finding.evidence)]))
        for finding in record.findings
        if finding.evidence
    ]
    return [Paragraph("Evidence", "heading"), *each] if each else []
