"""The pages of a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from shardbook.analysis.ragged import faults
from shardbook.model.record import Collective, Record, Value
from shardbook.model.units import format_axes, format_bytes, format_seconds, plural
from shardbook.views.pages import arrays, movement
from shardbook.views.pages.estimate import estimate_lines, time_chart
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.pages.findings import evidence, finding_boxes
from shardbook.views.pages.memory import course_chart, largest_buffers, memory_line
from shardbook.views.render.document import Paragraph, Part, Row, Table, contained
from shardbook.views.render.scene import shortened

_MOST_GRIDS = 4
_MOST_ARRAY_ROWS = 10
_MOST_COMMUNICATION_ROWS = 12
_MOST_LINES_QUOTED = 10
_MOST_EXCHANGES_PRINTED = 4
_MOST_BUFFERS_PRINTED = 6


def heading(record: Record) -> list[Part]:
    facts = [record.title, record.mesh.describe(), record.compiler]
    facts += [] if record.ran else ["planned, not run"]
    return [
        Paragraph(" · ".join(facts), "muted"),
        *finding_boxes(record.findings),
        *(Paragraph(remark, "note") for remark in record.remarks),
    ]


def _arrays(record: Record) -> list[Part]:
    inputs, outputs = record.with_role("input"), record.with_role("output")
    leaving = {value.name for value in outputs}
    staying = {
        value.name: value
        for value in record.with_role("intermediate")
        if value.blocks
        and value.blocks.corners
        and value.varying != ()
        and value.name not in leaving
        and not value.name.startswith("_")
    }
    inside = [] if record.exchanges else list(staying.values())[-2:]
    ends = inputs + outputs
    if not record.exchanges and len(ends) <= _MOST_GRIDS and all(value.layout for value in ends):
        return [arrays.side_by_side(inputs + inside + outputs)] if ends or inside else []
    drawn = (
        [] if record.exchanges or len(outputs) >= _MOST_GRIDS else [v for v in outputs if v.layout]
    )
    listed = [value for value in ends if not any(value is other for other in drawn)]
    parts: list[Part] = arrays.leaf_table(listed, _MOST_ARRAY_ROWS, roles=True) if listed else []
    if inside or drawn:
        parts.append(arrays.side_by_side(inside + drawn))
    return parts


def _cells(group: Sequence[Collective], seconds: dict[int, float | None] | None) -> list[str]:
    largest = max(group, key=lambda collective: collective.total_bytes)
    moved = movement.moved(largest)
    sent = format_bytes(largest.bytes_sent) + movement.times(largest)
    if len(group) > 1:
        moved += f" +{len(group) - 1} more"
        sent = _total(group)
    why = [
        "written" if largest.written else "by JAX" if largest.inserted else "by the compiler",
        "backward" if largest.backward else "",
        largest.remark,
    ]
    cells = [movement.operation(largest), moved, sent]
    if seconds is not None:
        known = [
            (seconds[id(c)] or 0) * (c.count or 1) for c in group if seconds[id(c)] is not None
        ]
        cells.append(format_seconds(sum(known) if known else None))
    return [*cells, ", ".join(filter(None, why))]


def _total(collectives: Sequence[Collective]) -> str:
    total = sum(collective.total_bytes for collective in collectives)
    if all(collective.is_exact for collective in collectives):
        return format_bytes(total)
    return f"at least {format_bytes(total)}" if total else "unknown"


def communication(record: Record, most: int | None = _MOST_COMMUNICATION_ROWS) -> list[Part]:
    """The source, with its communication beside each line."""
    if not record.collectives:
        return [
            Paragraph("No communication." if record.compiled else "The communication is unknown.")
        ]
    alike = defaultdict(list)
    for number, c in enumerate(record.collectives):
        alike[
            c.source.file, c.source.line, c.kind, c.axes, c.written, c.backward, most or number
        ].append(c)
    groups = sorted(alike.values(), key=lambda group: -sum(c.total_bytes for c in group))
    kept = set(map(id, groups[:most]))
    by_line: dict[tuple[str, int], list[list[Collective]]] = defaultdict(list)
    if 0 < len(record.lines) <= _MOST_LINES_QUOTED:
        by_line.update(
            {
                ("", n): []
                for n, text in enumerate(record.lines, 1)
                if n > 1 and text.split("#")[0].strip()
            }
        )
    for group in alike.values():
        if id(group) in kept:
            by_line[group[0].source.file, group[0].source.line or 0].append(group)
    estimate = record.estimate
    seconds = (
        {id(c): time for c, time in zip(record.collectives, estimate.each)} if estimate else None
    )
    header = [
        "line",
        "code",
        "communication",
        "array → block",
        "sent per device",
        *(["estimated"] if estimate else []),
        "",
    ]
    rows, captions, sent = [], [], []
    for (file, line), on_line in sorted(by_line.items()):
        text = record.lines[line - 1] if record.lines and line else on_line[0][0].source.text
        place = [f"{file}:{line}" if file else str(line or "?"), shortened(text.rstrip(), 48)]
        for cells in [_cells(group, seconds) for group in on_line] or [[""] * (len(header) - 2)]:
            rows.append(place + cells)
            captions.append(place[0] and f"{place[0]}  {shortened(text.rstrip(), 100)}")
            place = ["", ""]
        sent += [sum(c.total_bytes for c in group) for group in on_line] or [0]
    shares = [amount / (max(sent) or 1) for amount in sent] if len(kept) > 1 else []
    table = Table(header, rows, captions=captions, bars=(header.index("sent per device"), shares))
    by_axes = defaultdict(list)
    for collective in record.collectives:
        by_axes[collective.axes].append(collective)
    totals = "; ".join(
        f"{format_axes(a) if a else 'no named axis'}: {_total(cs)}"
        for a, cs in sorted(by_axes.items())
    )
    rest = sum(map(len, groups[most:])) if most else 0
    note = f" (with {plural(rest, 'smaller collective')} not listed)" if rest else ""
    return [table, Paragraph(totals + note, lead="Sent per device, by mesh axis:")]


def _charts(record: Record) -> list[Part]:
    charts = [*course_chart(record), *time_chart(record)]
    return [Row(charts)] if charts else []


def _shows_memory(record: Record) -> bool:
    return not record.ran or record.estimate is not None


def _section(what: str, write: Callable[[Record], list[Part]], record: Record) -> list[Part]:
    return contained(what, lambda: write(record), lambda apology: [apology])


def body(record: Record) -> list[Part]:
    return [
        *_section("its arrays", _arrays, record),
        *_section("its communication", communication, record),
        *_section("its estimate", estimate_lines, record),
        *(_section("its memory", memory_line, record) if _shows_memory(record) else []),
        *(_section("its charts", _charts, record) if _shows_memory(record) else []),
    ]


def first_exchange(record: Record) -> int:
    """The one to open with: the first that went wrong, if any did."""
    return next((n for n, exchange in enumerate(record.exchanges) if faults(exchange)), 0)


def _first_diagram(record: Record) -> list[Part]:
    if not record.exchanges:
        return []
    shown = ExchangeView(record.exchanges[first_exchange(record)]).document()
    if others := len(record.exchanges) - 1:
        shown.append(Paragraph(f"{plural(others, 'more exchange')} ran.", "muted"))
    return shown


def answer(record: Record) -> list[Part]:
    """What fits one screen."""
    return [
        *_section("its findings", heading, record),
        *_section("its exchange", _first_diagram, record),
        *body(record),
    ]


def steps(record: Record) -> list[Value]:
    return [value for value in record.values if value.role != "input"] if record.lines else []


def _other_diagrams(record: Record) -> list[Part]:
    first = first_exchange(record)
    others = [e for n, e in enumerate(record.exchanges) if n != first]
    shown = others[: _MOST_EXCHANGES_PRINTED - 1]
    return [part for exchange in shown for part in ExchangeView(exchange).document()]


def _line_by_line(record: Record) -> list[Part]:
    if not record.with_role("intermediate"):
        return []
    values = steps(record)
    rows = [[str(v.line), v.name, arrays.summary(v)] for v in values[: arrays.MOST_ROWS]]
    if rest := len(values) - len(rows):
        rows.append(["", f"and {rest} more", ""])
    return [Paragraph("Line by line", "heading"), Table((), rows)]


def _rest_of_memory(record: Record) -> list[Part]:
    chart = [] if _shows_memory(record) else course_chart(record)
    return [*chart, *largest_buffers(record, _MOST_BUFFERS_PRINTED)]


def in_full(record: Record) -> list[Part]:
    """The answer, then what the widget folds away."""
    return [
        *answer(record),
        *_section("its evidence", evidence, record),
        *_section("its other exchanges", _other_diagrams, record),
        *_section("its lines", _line_by_line, record),
        *([] if _shows_memory(record) else _section("its memory", memory_line, record)),
        *_section("its buffers", _rest_of_memory, record),
    ]
