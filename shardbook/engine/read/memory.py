"""What fills one device's memory: at the peak, and over the program's course."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from shardbook.engine.interop import layouts
from shardbook.engine.interop.aliases import Executable
from shardbook.engine.read.stage import Stage
from shardbook.engine.read.temporaries import Stay, Temporaries
from shardbook.engine.trace.program import Program
from shardbook.hlo.parse import Shape
from shardbook.model.notation import path_of
from shardbook.model.record import CATEGORIES, Buffer, Memory

_MOST_TIMES = 120
_COLUMNS = {category: number for number, category in enumerate(CATEGORIES[:-1])}


def _buffer(category: str, name: str, shape: Shape) -> Buffer:
    nbytes, scope = int(np.ceil(shape.size * shape.itemsize)), "/".join(path_of(name)[:-1])
    return Buffer(category, nbytes, name, shape.dims, shape.dtype, scope=scope)


def with_arguments_and_outputs(
    memory: Memory, program: Program, executable: Executable, final: Stage, aliased: set[int]
) -> Memory:
    """These are allocated for the whole run. Those in the host's memory count apart."""
    entry = final.module.entry
    assert entry and entry.root
    held: list[Buffer] = []
    arguments = outputs = shared = 0
    for instruction in entry.instructions.values():
        if instruction.opcode != "parameter" or not instruction.shapes:
            continue
        # Newer JAX passes a large constant as an argument of its own.
        number = final.argument(instruction)
        item = None if number is None else program.inputs[number]
        buffer = _buffer("argument", item.name if item else "(a constant)", instruction.shapes[0])
        if item and layouts.is_on_host(item.sharding):
            arguments += buffer.nbytes
        elif buffer.dtype != "token":
            held.append(buffer)
    results = [(n, shape) for n, shape in enumerate(entry.root.shapes) if shape.element != "token"]
    for (number, shape), output, sharding in zip(
        results, program.outputs, executable.output_shardings
    ):
        buffer = _buffer("output", output.name, shape)
        if layouts.is_on_host(output.sharding or sharding):
            outputs += buffer.nbytes
            shared += buffer.nbytes if number in aliased else 0
        elif number not in aliased:
            held.append(buffer)
    if not memory.host and arguments + outputs:
        # The CPU's compiler takes the host's memory for the device's.
        memory = replace(
            memory,
            arguments=memory.arguments - arguments,
            outputs=memory.outputs - outputs,
            aliased=memory.aliased - shared,
            host=arguments + outputs - shared,
        )
    return replace(memory, peak=tuple(held))


def _levels(stays: Sequence[Stay]) -> np.ndarray:
    """For each time, the bytes of each category. Floats, as a plan's can exceed any integer."""
    changes = np.zeros((max((stay.end for stay in stays), default=0) + 2, len(_COLUMNS)))
    for buffer, start, end in stays:
        changes[start, _COLUMNS[buffer.category]] += buffer.nbytes
        changes[end + 1, _COLUMNS[buffer.category]] -= buffer.nbytes
    return changes.cumsum(axis=0)


def _described(stays: Iterable[Stay]) -> list[Stay]:
    return [stay for stay in stays if stay.buffer.category in _COLUMNS]


def _filled(memory: Memory, stays: Sequence[Stay]) -> Memory:
    levels = _levels(stays)
    top = int(levels.sum(axis=1).argmax())
    buffers = [*memory.peak, *(buffer for buffer, start, end in stays if start <= top <= end)]
    for buffer in memory.peak:
        levels[:, _COLUMNS[buffer.category]] += buffer.nbytes
    stretches = np.array_split(levels, min(len(levels), _MOST_TIMES))
    course = tuple(tuple(map(int, part[part.sum(axis=1).argmax()])) for part in stretches)
    if (overhead := memory.total - sum(buffer.nbytes for buffer in buffers)) > 0:
        buffers.append(Buffer("overhead", overhead))
    largest_first = sorted(buffers, key=lambda buffer: -buffer.nbytes)
    return replace(memory, peak=tuple(b for b in largest_first if b.nbytes), course=course)


def with_unknown_temporaries(memory: Memory) -> Memory:
    unknown = Buffer("temporary", memory.temporaries, "(all temporaries)")
    return replace(_filled(memory, [Stay(unknown, 0, 0)]), course=())


def with_temporaries(memory: Memory, temporaries: Temporaries, *, widens: bool) -> Memory:
    """``widens`` says whether the compiler holds narrow floats as float32."""
    stays = _described(temporaries.stays)
    live = _levels(stays).sum(axis=1).max()
    if live > memory.temporaries:
        # The assignment was misread, so all of it is left as overhead.
        return replace(_filled(memory, []), course=())
    filled = _filled(memory, stays)
    narrow = _described(temporaries.narrowed()) if widens else stays
    if narrow == stays:
        return filled
    # The gaps between buffers are taken to shrink with them.
    scaled = round(memory.temporaries * _levels(narrow).sum(axis=1).max() / (live or 1))
    narrowed = _filled(replace(memory, temporaries=scaled, is_narrowed=True), narrow)
    return replace(filled, narrowed=narrowed)
