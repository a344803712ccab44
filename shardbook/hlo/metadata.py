"""What JAX writes on an instruction: its name stack and its Python stack."""

from __future__ import annotations

import re
from typing import NamedTuple

from shardbook.hlo.parse import Instruction

_CALL = re.compile(r"\b(?:p?jit|xla_call)\([^()]*\)")
_TRANSFORMATION = re.compile(r"\w+\(|\)")
_CONTROL = re.compile(
    r"while|body|cond|branch_\d+_fun|closed_call|shard_map|remat2?|custom_\w+_call"
)


class Frame(NamedTuple):
    filename: str
    function: str
    line: int


def name_stack(op_name: str) -> tuple[list[str], str]:
    """Its scopes, without calls, transformations and control flow; and its primitive."""
    *scopes, primitive = _TRANSFORMATION.sub("", _CALL.sub("", op_name.split(";")[0])).split("/")
    return [scope for scope in scopes if scope and not _CONTROL.fullmatch(scope)], primitive


def stack_of(instruction: Instruction) -> tuple[Frame, ...]:
    """Outermost first. Older JAX gives only the innermost, without its function."""
    if found := re.search(r'source_file="([^"]*)" source_line=(\d+)', instruction.rest):
        return (Frame(found[1], "", int(found[2])),)
    tables, frames = instruction.computation.tables, list[Frame]()

    def numbers(table: str, row: int) -> list[int]:
        return list(map(int, re.findall(r"=(\d+)", tables[table][row - 1])))

    found = re.search(r"stack_frame_id=(\d+)", instruction.rest)
    number = int(found[1]) if found and tables else 0
    while number:
        location, parent = numbers("StackFrames", number)
        file, function, line, *_ = numbers("FileLocations", location)
        names = tables["FileNames"][file - 1], tables["FunctionNames"][function - 1]
        frames.insert(0, Frame(names[0].strip('"'), names[1].strip('"'), line))
        number = min(parent, number) - 1  # XLA prints a parent's number one too high.
    return tuple(frames)
