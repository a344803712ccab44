"""The pages of a report."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shardbook.model.record import Record
from shardbook.model.units import plural
from shardbook.views.pages import arrays, lines, overview
from shardbook.views.pages.communication import by_line, by_scope, each_collective
from shardbook.views.pages.estimate import estimate_lines, time_chart
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.pages.findings import evidence, finding_boxes
from shardbook.views.pages.memory import course_chart, largest_buffers, memory_line
from shardbook.views.pages.trips import opening, trips
from shardbook.views.render.document import Fold, Paragraph, Part, Row, contained

_MOST_GRIDS = 4
_MOST_ARRAY_ROWS = 10
_MOST_ACTIVATIONS_PRINTED = 6
_MOST_EXCHANGES_PRINTED = 4
_MOST_BUFFERS_PRINTED = 6


def _facts(record: Record) -> list[Part]:
    facts = [record.title, record.mesh.describe(), record.compiler]
    facts += [] if record.ran else ["planned, not run"]
    return [Paragraph(" · ".join(filter(None, facts)), "muted")]


def _remarks(record: Record) -> list[Part]:
    return [Paragraph(remark, "note") for remark in record.remarks]


def findings(record: Record) -> list[Part]:
    return finding_boxes(record.findings)


def heading(record: Record) -> list[Part]:
    return [*_facts(record), *findings(record), *_remarks(record)]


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


def _charts(record: Record) -> list[Part]:
    charts = [*course_chart(record), *time_chart(record)]
    return [Row(charts)] if charts else []


def _shows_memory(record: Record) -> bool:
    is_planned = not record.ran or record.estimate is not None
    return is_planned and not overview.has_many_arrays(record)


def _section(what: str, write: Callable[[Record], list[Part]], record: Record) -> list[Part]:
    return contained(what, lambda: write(record), lambda apology: [apology])


def _body(record: Record) -> list[Part]:
    return [
        *_section("its arrays", _arrays, record),
        *_section("its communication", by_line, record),
        *_section("its estimate", estimate_lines, record),
        *(_section("its memory", memory_line, record) if _shows_memory(record) else []),
        *(_section("its charts", _charts, record) if _shows_memory(record) else []),
    ]


def _first_diagram(record: Record) -> list[Part]:
    if not record.exchanges:
        return []
    found = trips(record.exchanges)
    number, run = opening(found)
    shown = [*found[number].view(run).document(), *found[number].chart(run)]
    if others := len(record.exchanges) - len(found[number].runs[run]):
        shown.append(Paragraph(f"{plural(others, 'more exchange')} ran.", "muted"))
    return shown


class Answer(NamedTuple):
    """What a still shows. A live report has controls between these parts, or in their place."""

    top: list[Part]
    middle: list[Part]
    end: list[Part]

    @property
    def parts(self) -> list[Part]:
        return [*self.top, *self.middle, *self.end]


def answer(record: Record) -> Answer:
    """A model's findings follow its first screen."""
    exchange = _section("its exchange", _first_diagram, record)
    if not overview.has_many_arrays(record):
        return Answer(_section("its findings", heading, record), exchange, _body(record))
    top = [
        *_section("its verdict", overview.verdict, record),
        *_section("its facts", _facts, record),
        *_section("its charts", overview.charts, record),
        *_section("its map", overview.map_of_model, record),
    ]
    middle = [*_section("its communication", overview.costliest, record), *_remarks(record)]
    return Answer(top, middle, [*exchange, *_section("its findings", findings, record)])


def _other_diagrams(record: Record, most: int | None = _MOST_EXCHANGES_PRINTED - 1) -> list[Part]:
    found = trips(record.exchanges)
    number, run = opening(found) if found else (0, 0)
    others = [e for e in record.exchanges if (e,) != found[number].runs[run]]
    return [part for exchange in others[:most] for part in ExchangeView(exchange).document()]


def _line_by_line(record: Record) -> list[Part]:
    if not (record.lines and record.with_role("intermediate")):
        return []
    return [Paragraph("Line by line", "heading"), *lines.step_table(record)]


def _activations(record: Record) -> list[Part]:
    table = lines.activation_table(record, _MOST_ACTIVATIONS_PRINTED)
    return [Paragraph("Activations", "heading"), *table] if table else []


def _rest_of_memory(record: Record) -> list[Part]:
    chart = [] if _shows_memory(record) else course_chart(record)
    return [*chart, *largest_buffers(record, _MOST_BUFFERS_PRINTED)]


def _arrays_of_model(record: Record) -> list[Part]:
    ends = [value for value in record.values if value.role != "intermediate"]
    return [Paragraph("Arrays", "heading"), *arrays.leaf_table(ends, _MOST_ARRAY_ROWS, roles=True)]


def summaries(record: Record) -> list[Part]:
    """For plain text: the largest items of what the widget folds away."""
    is_model = overview.has_many_arrays(record)
    return [
        *(_section("its estimate", estimate_lines, record) if is_model else []),
        *_section("its evidence", evidence, record),
        *_section("its other exchanges", _other_diagrams, record),
        *(_section("its arrays", _arrays_of_model, record) if is_model else []),
        *_section("its lines", _line_by_line, record),
        *_section("its activations", _activations, record),
        *([] if _shows_memory(record) else _section("its memory", memory_line, record)),
        *_section("its buffers", _rest_of_memory, record),
    ]


def time_page(record: Record) -> list[Part]:
    return [*estimate_lines(record), *time_chart(record)]


def _each_array(record: Record) -> list[Part]:
    ends = [value for value in record.values if value.role != "intermediate"]
    return arrays.leaf_table(ends, None, roles=True, picks=overview.picks(record)) if ends else []


def _each_buffer(record: Record) -> list[Part]:
    return [*memory_line(record), *course_chart(record), *largest_buffers(record, None)]


def folds(record: Record) -> list[Part]:
    """Every detail."""
    is_model = overview.has_many_arrays(record)
    details: dict[str, Callable[[Record], list[Part]]] = {
        "Time": time_page if is_model else lambda _: [],
        "Arrays": _each_array,
        "Activations": partial(lines.activation_table, shown=None),
        "Line by line": partial(lines.step_table, shown=None),
        "Communication by scope": partial(by_scope, with_code=True),
        "Each collective": each_collective,
        "Other exchanges": partial(_other_diagrams, most=None),
        "Memory": _each_buffer,
        "Plain JAX": lambda record: [Paragraph(record.code, "code")] if record.code else [],
    }
    written = ((title, _section(title.lower(), write, record)) for title, write in details.items())
    return [Fold(title, parts) for title, parts in written if parts]
