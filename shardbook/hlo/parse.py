"""HLO text as computations of instructions. Linear in the text, and never raises."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) (?:\(|\{)")
_NAME = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = ")
_OPCODE = re.compile(r" ([a-z][a-z\-]{0,63})\(")
_ARRAY = re.compile(r"\b([a-z]\w{0,15})\[([\d,<= ]{0,256})\]")
_REFERENCE = re.compile(r"%([\w.\-]+)(?:#(\d+))?")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|true_computation|false_computation)=%?([\w.\-]+)"
    r"|\b(?:branch|called)_computations=\{([^{}]*)\}"
)
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_TABLES = re.compile(r"(?m)^(FileNames|FunctionNames|FileLocations|StackFrames)\n((?:\d+ .*\n)*)")
_BRACES = re.compile(r"[{}]")
_KINDS = {"s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}


class Shape(NamedTuple):
    element: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def dtype(self) -> str:
        """NumPy's name for the element type."""
        kind, bits, variant = _parts(self.element)
        if not kind:
            return "bool" if self.element == "pred" else self.element
        return f"{kind}{bits}" + (f"_{variant}" if variant else "")

    @property
    def itemsize(self) -> float:
        return _parts(self.element)[1] / 8


@lru_cache(maxsize=4096)
def shapes_in(text: str) -> tuple[Shape, ...]:
    found = _ARRAY.findall(text)
    return tuple(Shape(e, tuple(map(int, re.findall(r"\d{1,18}", dims)))) for e, dims in found)


@lru_cache(maxsize=64)
def _parts(element: str) -> tuple[str, int, str]:
    """An element type's kind, bits and variant."""
    found = re.fullmatch(r"(bf|[sufc])(\d+)(\w*)", element)
    return (_KINDS[found[1]], int(found[2]), found[3]) if found else ("", 8, "")


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    type_text: str
    rest: str
    """All that follows the opcode's opening bracket."""
    computation: Computation = field(repr=False)
    is_root: bool = False

    @cached_property
    def shapes(self) -> list[Shape]:
        """The result's arrays, with tuples flattened."""
        return list(shapes_in(self.type_text))

    @cached_property
    def references(self) -> list[tuple[Instruction, int | None]]:
        """Operands, each with its tuple index where the text says ``%name#1``."""
        if self.opcode in ("constant", "parameter"):
            return []
        end = self.rest.find("), ")
        known = self.computation.instructions
        found = _REFERENCE.findall(self.rest if end < 0 else self.rest[:end])
        return [(known[name], int(i) if i else None) for name, i in found if name in known]

    @property
    def operands(self) -> list[Instruction]:
        return [operand for operand, _ in self.references]

    def operand_shape(self, number: int) -> Shape | None:
        if number >= len(self.references):
            return None
        operand, index = self.references[number]
        return next(iter(operand.shapes[index or 0 :]), None)

    @property
    def users(self) -> list[Instruction]:
        return self.computation.users.get(self.name, [])

    @cached_property
    def op_name(self) -> str:
        found = _OP_NAME.search(self.rest)
        return found[1] if found else ""

    @cached_property
    def callees(self) -> list[str]:
        if "=%" not in self.rest and "computations={" not in self.rest:
            return []
        found = _CALLEES.findall(self.rest)
        return [name for one, many in found for name in re.findall(r"[\w.\-]+", one or many)]

    def attribute(self, key: str) -> str | None:
        """The text from just after ``key=`` to the end of the line."""
        _, found, text = self.rest.partition(f", {key}=")
        return text if found else None

    def braced(self, key: str) -> str | None:
        """An attribute of the form ``key={…}``, with its braces."""
        text, depth = self.attribute(key) or "", 0
        for brace in _BRACES.finditer(text):
            depth += 1 if brace[0] == "{" else -1
            if depth <= 0:
                return text[: brace.end()]
        return None

    def numbers(self, key: str) -> list[int]:
        text = self.attribute(key) or ""
        return list(map(int, re.findall(r"\d{1,18}", re.split(r"\}|, ", text, maxsplit=1)[0])))


@dataclass(eq=False)
class Computation:
    name: str
    instructions: dict[str, Instruction] = field(default_factory=dict, repr=False)
    tables: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """Its module's files, functions and stack frames, by the table's heading."""

    @property
    def root(self) -> Instruction | None:
        return next((i for i in reversed(self.instructions.values()) if i.is_root), None)

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        users: dict[str, list[Instruction]] = {}
        for instruction in self.instructions.values():
            for operand in instruction.operands:
                users.setdefault(operand.name, []).append(instruction)
        return users


@dataclass(eq=False)
class Module:
    computations: dict[str, Computation] = field(default_factory=dict)
    entry: Computation | None = None
    unreadable: list[str] = field(default_factory=list)
    """Lines inside a computation that are not instructions."""

    def instructions(self) -> Iterator[Instruction]:
        for computation in self.computations.values():
            yield from computation.instructions.values()


def parse_module(text: str) -> Module:
    module, current = Module(), None
    found = _TABLES.findall(text, 0, text.find(" {\n"))
    tables = {name: re.findall(r"(?m)^\d+ (.*)", rows) for name, rows in found}
    for line in text.split("\n"):
        if line.startswith("}"):
            current = None
        elif line.endswith("{") and (header := _HEADER.match(line)):
            current = module.computations[header[2]] = Computation(header[2], tables=tables)
            if header[1]:
                module.entry = current
        elif current is not None and line.strip():
            name = _NAME.match(line)
            opcode = name and _OPCODE.search(line, name.end())
            if name and opcode:
                type_text, rest = line[name.end() : opcode.start()], line[opcode.end() :]
                current.instructions[name[2]] = Instruction(
                    name[2], opcode[1], type_text, rest, current, bool(name[1])
                )
            else:
                module.unreadable.append(line.strip()[:200])
    return module
