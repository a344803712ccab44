"""``Report.by``: sums as plain rows, and as a table."""

from __future__ import annotations

from typing import Any

from shardbook.analysis.totals import Total
from shardbook.model.notation import short_scope
from shardbook.model.source import Source
from shardbook.model.units import format_bytes, format_seconds, plural
from shardbook.views.pages.communication import axes_label, sent
from shardbook.views.render.document import Brief, Table

_MOST_ROWS = 40


def plain_row(total: Total) -> dict[str, Any]:
    traffic = total.traffic
    key = {name: list(x) if isinstance(x, tuple) else x for name, x in total.key.items()}
    return {
        **key,
        "count": traffic.runs,
        "bytes_sent": traffic.sent,
        "estimated_seconds": traffic.seconds,
        "complete": traffic.is_exact,
        "memory": total.memory,
    }


def _label(key: dict[str, Any]) -> str:
    match key:
        case {"scope": scope, "repeats": repeats}:
            return Brief.of(scope or "(no scope)", 60, short_scope).between(
                "", f" × {repeats}" if repeats > 1 else ""
            )
        case {"line": line, "file": file}:
            return Source(line, file=file or "").place if line else "(no line)"
        case {"axes": axes}:
            return "(buffers)" if axes is None else axes_label(axes)
    return key["kind"]


def totals_table(key: str, totals: list[Total], *, is_priced: bool) -> Table:
    rows = []
    for total in totals:
        traffic = total.traffic
        runs, time = (
            "?" if traffic.runs is None else f"{traffic.runs:,}",
            format_seconds(traffic.seconds),
        )
        moved = [runs, sent(traffic), time if is_priced else ""] if total.collectives else [""] * 3
        rows.append(
            [_label(total.key), *moved, format_bytes(total.memory) if total.buffers else ""]
        )
    costs = [total.traffic.seconds or 0 if is_priced else total.traffic.sent for total in totals]
    most = max(costs, default=0) or 1
    return Table(
        [key, "collectives run", "sent per device", "their time", "memory at the peak"],
        rows,
        bars=(3 if is_priced else 2, [cost / most for cost in costs]),
        code=[0],
        shown=_MOST_ROWS,
        rest=f"and {plural(len(rows[_MOST_ROWS:]), 'smaller row')}",
        is_sparse=True,
    )
