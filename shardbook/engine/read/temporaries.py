"""Says what each of the compiler's temporaries is, and what an accelerator would hold of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from shardbook.engine.read.stage import MOST_STEPS, Stage
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site, whereabouts
from shardbook.hlo.buffers import Assignment, Made, Span
from shardbook.hlo.collectives import part_of
from shardbook.hlo.parse import Instruction, Shape
from shardbook.model.record import Buffer, Collective

_MOVING = frozenset({
    "parameter", "convert", "bitcast", "copy", "reshape", "transpose", "get-tuple-element",
})  # fmt: skip
_SLICING = frozenset({"slice", "dynamic-slice"})


class Stay(NamedTuple):
    buffer: Buffer
    start: int
    end: int


class Temporaries:
    def __init__(
        self,
        program: Program,
        final: Stage,
        early: Stage,
        assignment: Assignment,
        moved: Mapping[tuple[Instruction, int], Collective],
    ) -> None:
        self._program, self._final, self._early = program, final, early
        self._assignment, self._moved = assignment, moved
        self._named = {i.name: i for i in final.module.instructions()}
        self._arguments = {item.name for item in program.inputs}
        caller = None
        for name in reversed(assignment.order):
            # The text hides the inside of an async operation, which is ordered just before it.
            caller = self._named.get(name, caller)
            self._named.update({name: caller} if caller else {})
        self._spans = [span for span in assignment.spans if span.made.instruction in self._named]

    @cached_property
    def stays(self) -> list[Stay]:
        return [Stay(self._buffer(span), span.start, span.end) for span in self._spans]

    def narrowed(self) -> Iterator[Stay]:
        """In their true dtypes, and without the copies that are only a wider cast."""
        for span, stay in zip(self._spans, self.stays):
            buffer, start, end = stay
            if source := self._widened_from(span):
                # It stands for its source only once that is gone, which an argument never is.
                if self._final.argument(self._named[source.instruction]) is not None:
                    continue
                start = max(start, self._assignment.ends.get(source, end) + 1)
            if true := self._true_element(span):
                nbytes = round(span.shape.size * true.itemsize)
                buffer = replace(buffer, dtype=true.dtype, nbytes=nbytes)
            if start <= end:
                yield Stay(buffer, start, end)

    def _inside(self, instruction: Instruction) -> list[Instruction]:
        if instruction.opcode not in ("fusion", "fusion-start"):
            return [instruction]
        return list(self._final.module.computations[instruction.callees[0]].instructions.values())

    def _only_moves(self, instruction: Instruction) -> bool:
        inside = self._inside(instruction)
        return len(instruction.operands) == 1 and all(i.opcode in _MOVING for i in inside)

    def _result_of(self, loop: Instruction, piece: int) -> Instruction | None:
        body = part_of(loop, "body", self._final.module)
        results = body.root.operands[piece:] if body and body.root else []
        return results[0] if results and results[0].opcode != "parameter" else None

    def _origin(self, made: Made) -> tuple[Instruction, int]:
        """What it is a cast or a copy of, and which element of that."""
        instruction, piece = self._named[made.instruction], 0
        is_start = instruction.name == made.instruction and "-start" in instruction.opcode
        if made.element and ("," in made.element or not is_start):
            piece = int(made.element.rpartition(",")[2])
        for _ in range(MOST_STEPS):
            if instruction.opcode == "while" and (result := self._result_of(instruction, piece)):
                instruction, piece = result, 0
            if not (self._only_moves(instruction) or instruction.opcode.endswith("-done")):
                break
            own = next(iter(instruction.numbers("index")), piece)
            instruction, index = instruction.references[0]
            piece = own if index is None else index
        return instruction, piece

    def _site(self, instruction: Instruction) -> Site | None:
        """A scan stacks what its body makes, so the line is sought in there."""
        own = self._final.own_site(instruction)
        if own and own.primitive != "scan":
            return own
        near = [*reversed(self._inside(instruction)), *instruction.operands]
        sites = sorted(
            filter(None, map(self._final.own_site, near)), key=lambda site: site.primitive == "scan"
        )
        users = (site for site in map(self._final.own_site, instruction.users) if site)
        return (
            next(iter(sites), own)
            or next(users, None)
            or self._final.nearest_site_above(instruction)
            or self._final.site(instruction)
        )

    def _lasts_into_backward(self, span: Span) -> bool:
        """Itself, or as the copy that is its last use."""
        order = self._assignment.order

        def at(time: int) -> Instruction | None:
            return self._named.get(order[min(time, len(order) - 1)])

        last = at(span.end)
        if last and self._only_moves(last):
            last = at(self._assignment.ends.get(Made(last.name), span.end))
        site = self._final.site(last)
        return site is not None and site.backward

    def _buffer(self, span: Span) -> Buffer:
        origin, piece = self._origin(span.made)
        site, name, category = self._site(origin), "", "temporary"
        source = site.source if site else self._program.sites.attribution.fallback
        if collective := self._moved.get((origin, piece)):
            name, source = collective.name, collective.source
            category = "gathered" if collective.kind == "all-gather" else category
        elif (argument := self._final.argument(origin)) is not None:
            name = self._program.inputs[argument].name
        elif site:
            results = site.equation.outvars
            name = self._program.name_of(site, *results) if len(results) == 1 else ""
        # A cast of the weights also lasts that long, but no checkpoint would remove it.
        is_activation = category == "temporary" and name not in self._arguments
        if is_activation and site and not site.backward and self._lasts_into_backward(span):
            category = "saved"
        shape, where = span.shape, whereabouts(site)
        if collective:
            where = {key: getattr(collective, key) for key in where}
        if not name and source.line is None:
            if not site:
                return Buffer("overhead", span.nbytes)
            name = f"({site.equation.params.get('name') or site.primitive})"
        facts = category, span.nbytes, name, shape.dims, shape.dtype, source
        return Buffer(*facts, **where, site=site.number if site else None)

    def _widened_from(self, span: Span) -> Made | None:
        """The narrower array of which it is only a cast."""
        instruction = self._named[span.made.instruction]
        arrays = [i for i in self._inside(instruction) if i.shapes and i.shapes[0].size > 1]
        if not instruction.operands or not all(i.opcode in _MOVING | _SLICING for i in arrays):
            return None
        shapes = [
            instruction.operand_shape(n) or span.shape for n in range(len(instruction.operands))
        ]
        number = max(range(len(shapes)), key=lambda n: shapes[n].size)
        if shapes[number].itemsize >= span.shape.itemsize:
            return None
        source, index = instruction.references[number]
        while source.opcode in ("bitcast", "get-tuple-element") and source.references:
            element = next(iter(source.numbers("index")), None)
            source, index = source.references[0]
            index = element if index is None else index
        return Made(source.name, "" if index is None else str(index))

    @cached_property
    def _early_elements(self) -> dict[object, set[str]]:
        """The element types before widening: by site and size, and by dimensions."""
        found: dict[object, set[str]] = defaultdict(set)
        for instruction in self._early.module.instructions():
            site = self._early.own_site(instruction)
            for shape in instruction.shapes:
                if "float" in shape.dtype:
                    found[site, shape.size].add(shape.element)
                    found[site, shape.dims].add(shape.element)
                    found[shape.dims].add(shape.element)
        return found

    def _true_element(self, span: Span) -> Shape | None:
        """None unless it was widened."""
        shape = span.shape
        if shape.element not in ("f32", "f16"):
            return None
        origin, piece = self._origin(span.made)
        if collective := self._moved.get((origin, piece)):
            narrow = {"bfloat16": "bf16", "float16": "f16"}.get(collective.dtype)
            return Shape(narrow, ()) if narrow and shape.element == "f32" else None
        site, known = self._site(origin), self._early_elements
        keys = [(site, shape.dims), (site, shape.size)] if site else []
        elements = next((known[key] for key in (*keys, shape.dims) if key in known), set())
        widest = max(
            (Shape(e, ()) for e in sorted(elements)), key=lambda s: s.itemsize, default=None
        )
        return widest if widest and widest.itemsize < shape.itemsize else None
