"""What changed from one report to another."""

from __future__ import annotations

from collections.abc import Sequence

from shardbook.analysis.differences import Difference
from shardbook.model.notation import short_name, short_scope
from shardbook.model.units import plural
from shardbook.views.render.document import Brief, Table

_MOST_ROWS = 10


def differences_table(found: Sequence[Difference], before: str, after: str) -> Table:
    rows = [
        [
            x.verb,
            Brief.of(x.key.scope, 44, short_scope if "/" in x.key.scope else short_name).between(
                "", f" × {x.repeats}" if x.repeats > 1 else ""
            ),
            x.key.what,
            *(amount.text if amount else "none" for amount in (x.before, x.after)),
        ]
        for x in found
    ]
    rest = f"and {plural(len(rows[_MOST_ROWS:]), 'more change')}"
    header = ["change", "scope or array", "what", before, after]
    return Table(header, rows, code=[1], shown=_MOST_ROWS, rest=rest, is_sparse=True)
