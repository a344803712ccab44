"""What each line computes: step by step, and the large activations."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from shardbook.model.notation import array_type, itemsize_of, placement, short_scope
from shardbook.model.record import Activation, Collective, Record, Value
from shardbook.model.source import Source, Stack
from shardbook.model.units import format_bytes, plural
from shardbook.views.drawings import blocks
from shardbook.views.pages import arrays, communication
from shardbook.views.render.document import Brief, Lazily, Paragraph, Part, Table

_MOST_GRIDS = 4
_MOST_ACTIVATIONS = 12
_MOST_COLLECTIVES = 8


@dataclass
class Step:
    stack: Stack
    """Empty for the last, which has the communication of all other lines."""
    values: list[Value] = field(default_factory=list)
    collectives: list[int] = field(default_factory=list)
    """By their number in the record."""


def _key(stack: Stack) -> tuple[tuple[str, int | None], ...]:
    return tuple((frame.file, frame.line) for frame in stack)


def _counted(activation: Activation) -> Value:
    if activation.count == 1:
        return activation.value
    times = "in a loop or a branch" if activation.count is None else f"{activation.count:,} times"
    said = f"It is computed {times}. {activation.value.remark}"
    return replace(activation.value, remark=said.strip())


def steps(record: Record) -> list[Step]:
    """A helper's lines come before the line that calls it."""
    made = [(a.stack, _counted(a)) for a in record.activations if a.is_step]
    if record.lines:
        own = (value for value in record.values if value.role != "input")
        made += [((Source(value.line or 1),), value) for value in own]
        made.sort(key=lambda pair: pair[0][0].line or 0)
    found: dict[object, Step] = {}
    for stack, value in made:
        found.setdefault(_key(stack), Step(stack)).values.append(value)
    others = Step(())
    for number, collective in enumerate(record.collectives):
        path = _key(collective.stack or (collective.source,))
        nearest = (found.get(path[:depth]) for depth in range(len(path), 0, -1))
        next(filter(None, nearest), others).collectives.append(number)
    return [*found.values(), *([others] if found and others.collectives else [])]


def _listing(record: Record, stack: Stack) -> str:
    first = stack[0].line or 1
    if record.lines and len(stack) == 1:
        near = range(max(first - 4, 1), min(first + 3, len(record.lines)) + 1)
        return "\n".join(
            f"{'▶' if n == first else ' '} {n:>2}  {record.lines[n - 1]}" for n in near
        )
    lines = [f"{'  ' * depth}{frame.place}  {frame.text}" for depth, frame in enumerate(stack)]
    return "\n".join([*(f"  {line}" for line in lines[:-1]), f"▶ {lines[-1]}"])


def _numbered(values: list[Value]) -> list[Value]:
    """A line in a Python loop assigns its variable several times."""
    totals, seen, numbered = Counter(value.name for value in values), Counter[str](), []
    for value in values:
        seen[value.name] += 1
        which = f" ({seen[value.name]} of {totals[value.name]})" if totals[value.name] > 1 else ""
        numbered.append(replace(value, name=value.name + which))
    return numbered


def _only(record: Record, numbers: list[int]) -> Record:
    collectives: tuple[Collective, ...] = tuple(record.collectives[n] for n in numbers)
    estimate = record.estimate and replace(
        record.estimate, each=tuple(record.estimate.each[n] for n in numbers)
    )
    return replace(record, collectives=collectives, estimate=estimate)


def step_page(record: Record, step: Step) -> list[Part]:
    parts: list[Part] = [
        Paragraph(_listing(record, step.stack), "code")
        if step.stack
        else Paragraph("On other lines", "heading")
    ]
    values = _numbered(step.values)
    if len(values) > _MOST_GRIDS:
        parts += arrays.arrays_document(values)
    for value in values if len(values) <= _MOST_GRIDS else ():
        if value.blocks and value.layout:
            parts.append(blocks.blocks_drawing(value))
        parts += arrays.value_document(value)
    if step.collectives:
        parts += communication.by_scope(_only(record, step.collectives), _MOST_COLLECTIVES)
    return parts


def step_table(record: Record, shown: int | None = arrays.MOST_ROWS) -> list[Part]:
    rows = [
        [
            "  " * (len(step.stack) - 1) + step.stack[-1].place,
            Brief.of(v.name, 48),
            arrays.summary(v),
        ]
        for step in steps(record)
        for v in step.values
    ]
    rest = f"and {len(rows[shown:]):,} more"
    return (
        [Table(["line", "array", "type and sharding"], rows, shown=shown, rest=rest)]
        if rows
        else []
    )


def _bytes(value: Value) -> int:
    if value.layout:
        return value.layout.bytes_per_device
    return math.ceil(math.prod(value.shape) * itemsize_of(value.dtype)) if value.blocks else 0


def activation_table(record: Record, shown: int | None = _MOST_ACTIVATIONS) -> list[Part]:
    """The largest on a device first."""
    listed = [a for a in record.activations if not a.is_alias and a.value.shape and _bytes(a.value)]
    listed.sort(key=lambda activation: -_bytes(activation.value))
    scopes = communication.without_shared_start([activation.scope for activation in listed])
    callers = communication.Callers(activation.stack for activation in listed)

    def row(number: int) -> list[str]:
        activation = listed[number]
        value, layout, stack = activation.value, activation.value.layout, activation.stack
        return [
            Brief.of(scopes[number], 32, short_scope),
            Brief.of(callers.place(stack, stack[-1]), 32),
            Brief.of(value.name, 28),
            array_type(value.dtype, value.shape),
            placement(layout) if layout else f"a block; {blocks.varying_text(value)}",
            format_bytes(_bytes(value)),
            "?" if activation.count is None else f"{activation.count:,}",
        ]

    rows = Lazily(row, range(len(listed)))
    header = ["scope", "line", "activation", "type", "sharding", "per device", "runs"]
    rest = f"and {plural(len(listed[shown:]), 'smaller activation')}"
    table = Table(header, rows, code=(0, 2, 3, 4), shown=shown, rest=rest, is_sparse=True)
    return [table] if rows else []


def has_steps(record: Record) -> bool:
    own = record.lines and any(value.role != "input" for value in record.values)
    return bool(own) or any(activation.is_step for activation in record.activations)
