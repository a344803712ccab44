"""What one device's memory holds."""

from __future__ import annotations

from collections.abc import Hashable

from shardbook.analysis.capacity import likely_range
from shardbook.analysis.folding import folded
from shardbook.model.chips import Chip
from shardbook.model.notation import array_type, placement, short_name, short_scope
from shardbook.model.record import Buffer, Memory, Record
from shardbook.model.units import format_bytes, plural
from shardbook.views.drawings import costs
from shardbook.views.render.document import Brief, Drawing, Lazily, Paragraph, Part, Table

_LARGEST_LEAVES = 8
_LARGEST_BUFFERS = 12
_JAX_TAKES_OF_A_GPU = 0.75


def _verdict(record: Record, memory: Memory, capacity: int) -> str:
    text = f"; {memory.total / capacity:.0%} of the {format_bytes(capacity)} on offer."
    if memory.fits is None:
        least, most = map(format_bytes, likely_range(record, memory))
        text += f" Whether it fits is in doubt: the chip's own compiler may need {least} to {most}."
    else:
        text += " It fits." if memory.fits else " It does not fit."
    is_gpu = record.estimate and Chip.of(record.estimate.target.hardware).node_size
    if is_gpu and memory.fits is not False and _JAX_TAKES_OF_A_GPU < memory.total / capacity <= 1:
        text += " JAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says more."
    return text


def memory_line(record: Record) -> list[Part]:
    memory = record.memory
    if not memory:
        return []
    text = (
        f"{format_bytes(memory.total)} = arguments {format_bytes(memory.arguments)} + outputs "
        f"{format_bytes(memory.outputs)} + temporaries {format_bytes(memory.temporaries)}"
    )
    if memory.aliased:
        text += f" − donated {format_bytes(memory.aliased)}"
    if memory.host:
        text += f", and {format_bytes(memory.host)} on the host"
    if memory.capacity:
        text += _verdict(record, memory, memory.capacity)
    if memory.is_narrowed:
        text += " Arrays that the CPU's compiler widens count in their true dtypes."
    return [Paragraph(text, lead="Memory per device:")]


def course_chart(record: Record) -> list[Drawing]:
    memory = record.memory
    if not memory or not memory.course or not memory.total:
        return []

    def describe() -> str:
        sizes = costs.by_category(memory).items()
        parts = ", ".join(f"{costs.WORDS[name]} {format_bytes(n)}" for name, n in sizes if n)
        share = (costs.peak_time(memory) + 0.5) / len(memory.course)
        return f"At the peak, {share:.0%} of the way through: {parts}."

    return [Drawing(lambda: costs.memory_course(memory), describe)]


def _row(buffer: Buffer, name: str, count: int) -> list[str]:
    """``name`` is its scope and its own, with a line between."""
    source, (scope, own) = buffer.source, name.split("\n", 1)
    is_end = buffer.category in ("argument", "output")
    return [
        format_bytes(buffer.nbytes * count),
        buffer.category + (", recomputed" if buffer.recomputed else ""),
        Brief.of(own, 32, short_name) if own else Brief.of(source.text.strip(), 32),
        "" if buffer.shape is None else array_type(buffer.dtype, buffer.shape),
        str(count) if count > 1 else "",
        Brief.of(source.place, 24) if source.line else "",
        "" if is_end else Brief.of(scope, 32, short_scope),
    ]


def largest_buffers(record: Record, shown: int | None = _LARGEST_BUFFERS) -> list[Part]:
    """Like buffers share a row, unless all are ``shown``."""

    def likeness(buffer: Buffer) -> Hashable:
        place = buffer.stack, buffer.source, buffer.recomputed
        return (
            id(buffer)
            if shown is None
            else (buffer.category, buffer.nbytes, buffer.shape, buffer.dtype, place)
        )

    peak = record.memory.peak if record.memory else ()
    groups = folded(peak, lambda b: f"{b.scope}\n{b.name}", likeness)
    groups.sort(key=lambda group: -group.first.nbytes * len(group.items))
    rows = Lazily(lambda group: _row(group.first, group.name, len(group.items)), groups)
    hidden = [buffer.nbytes for group in groups[shown:] for buffer in group.items]
    rest = f"and {plural(len(hidden), 'smaller buffer')}, {format_bytes(sum(hidden))}"
    header = ["at the peak", "kind", "array or code", "block", "count", "line", "scope"]
    table = Table(header, rows, code=(2, 3, 6), shown=shown, rest=rest, is_sparse=True)
    return [table] if rows else []


def _largest_arrays(record: Record) -> list[Part]:
    """For a report that has no buffers: its compiler refused, or an earlier release saved it."""
    sized = [(v.layout.bytes_per_device, v, v.layout) for v in record.values if v.layout]
    largest = sorted(sized, key=lambda item: -item[0])[:_LARGEST_LEAVES]
    rows = [
        [Brief.of(v.name, 60, short_name), v.role, placement(layout), format_bytes(size)]
        for size, v, layout in largest
    ]
    return (
        [Table(["largest arrays", "role", "sharding", "per device"], rows, code=(0, 2))]
        if rows
        else []
    )


def memory_page(record: Record) -> list[Part]:
    listed = largest_buffers(record) or _largest_arrays(record)
    return [*memory_line(record), *course_chart(record), *listed]
