"""What one device does, read from the partitioned program before any backend has changed it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shardbook.engine.interop import internals, jaxprs, kernels
from shardbook.engine.read.stage import Stage
from shardbook.engine.read.useful_work import groups_in, useful_flops
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.hlo import collectives as hlo
from shardbook.hlo.flops import MATMULS, arithmetic_of, flops_of
from shardbook.hlo.fusion import Node, Role, fused
from shardbook.hlo.parse import Computation, Instruction
from shardbook.model.mesh import MeshInfo
from shardbook.model.work import Block, Step, Unknown, Work, total

_Value = Node | list["_Value"]
Runs = Mapping[Instruction, Sequence[tuple[int, float]]]
"""The record's collectives that each instruction became, and how often they run for it."""

_RENAMING = frozenset({"copy", "reshape", "bitcast", "opt-barrier", "domain", "add-dependency"})
_ANNOTATIONS = ("Sharding", "xla.sdy.", "SPMD", "LayoutConstraint", "annotate_device", "MoveTo")
_ROLES = {
    **dict.fromkeys(("slice", "dynamic-slice", "gather"), Role.SLICE),
    **dict.fromkeys(("reduce", "reduce-window"), Role.REDUCE),
    **dict.fromkeys(("dynamic-update-slice", "scatter"), Role.UPDATE),
}
_STREAMING = frozenset({"sort", "topk", "TopK", "select-and-scatter", "rng-bit-generator"})
_UNPRICED = frozenset({"custom-call", "cholesky", "triangular-solve", "fft"})
_ARITHMETIC = frozenset({"compute"})


def _leaves(value: _Value) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    else:
        for item in value:
            yield from _leaves(item)


def _target(instruction: Instruction) -> str:
    """Its opcode, or the name of what it calls."""
    called = instruction.opcode == "custom-call" and instruction.attribute("custom_call_target")
    return called.split('"')[1] if called else instruction.opcode


def _sends(block: Block) -> bool:
    return any(step.collectives or any(map(_sends, step.blocks)) for step in block)


def matmul_flops(instruction: Instruction, site: Site | None) -> float:
    """A ragged product counts as an accelerator does it, even in a dense form."""
    is_dense = instruction.opcode == "dot" or instruction.shapes[0].dims[2:]
    if site and site.primitive == internals.RAGGED_DOT and is_dense:
        return flops_of(instruction) / groups_in(site.equation)
    return flops_of(instruction)


class _Reader:
    def __init__(self, program: Program, stage: Stage, runs: Runs) -> None:
        self._program, self._stage, self._runs = program, stage, runs
        self._collectives = {found.instruction for found in stage.found}
        self._nodes: list[Node] = []
        self._undonated: set[Node] = set()
        self.unknown: list[Unknown] = []
        self.largest_temporary = 0.0

    def block(self, computation: Computation) -> Block:
        outer, self._nodes = self._nodes, []
        results = _leaves(self._evaluate(computation, None))
        nodes, self._nodes = self._nodes, outer
        steps, largest = fused(nodes, list(results))
        self.largest_temporary = max(self.largest_temporary, largest)
        return steps

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        return node

    def _arrays(self, instruction: Instruction, role: Role, operands: list[Node]) -> _Value:
        nodes = [self._add(Node(role, s.size, s.itemsize, operands)) for s in instruction.shapes]
        return [*nodes] if instruction.type_text.startswith("(") else nodes[0]

    def _opaque(self, instruction: Instruction, operands: list[Node], step: Step) -> _Value:
        node = self._add(Node(Role.OPAQUE, operands=operands, step=step))
        return self._arrays(instruction, Role.GIVEN, [node])

    def _evaluate(self, computation: Computation, arguments: list[_Value] | None) -> _Value:
        """With ``arguments`` it is a call, and is inlined."""
        values: dict[Instruction, _Value] = {}
        root: _Value = []
        for instruction in computation.instructions.values():
            operands = [_part(values[x], index) for x, index in instruction.references]
            if instruction.opcode == "parameter":
                value = self._parameter(instruction, arguments)
            else:
                value = self._instruction(instruction, operands)
            values[instruction] = value
            root = value if instruction.is_root else root
        return root

    def _parameter(self, instruction: Instruction, arguments: list[_Value] | None) -> _Value:
        number = int(instruction.rest.partition(")")[0])
        if arguments is not None:
            return arguments[number]
        value = self._arrays(instruction, Role.GIVEN, [])
        argument = self._stage.argument(instruction)
        for node in _leaves(value):
            node.is_temporary = False
            if argument is not None and not self._program.inputs[argument].donated:
                self._undonated.add(node)
        return value

    def _instruction(self, instruction: Instruction, given: list[_Value]) -> _Value:
        opcode, target = instruction.opcode, _target(instruction)
        if opcode == "tuple":
            return given
        if opcode == "get-tuple-element":
            return _part(given[0], instruction.numbers("index")[0])
        if given and (opcode in _RENAMING or target.startswith(_ANNOTATIONS)):
            return given if len(given) > 1 and opcode != "add-dependency" else given[0]
        if opcode in ("call", "fusion"):
            return self._evaluate(self._stage.module.computations[instruction.callees[0]], given)
        operands = list(_leaves(given))
        if opcode in ("while", "conditional", "custom-call"):
            site = self._stage.site(instruction)
            if site and site.primitive == kernels.KERNEL and opcode != "conditional":
                return self._opaque(
                    instruction, operands, self._kernel(site, instruction, operands)
                )
            if site and site.primitive == "ragged_all_to_all" and opcode == "while":
                return self._opaque(instruction, operands, Step())  # The CPU's stand-in for it.
        if instruction in self._collectives:
            runs = tuple(self._runs.get(instruction, ()))
            return self._opaque(instruction, operands, Step(collectives=runs))
        if opcode == "while" and self._is_random_hash(instruction):
            return self._arrays(instruction, Role.MAP, operands)
        if opcode in ("while", "conditional"):
            return self._control(instruction, operands)
        if opcode in MATMULS:
            return self._matmul(instruction, operands)
        if operands and (target in _STREAMING or opcode in _UNPRICED):
            if target not in _STREAMING:
                self._note(f"the work of {self._called(instruction)}", instruction, _ARITHMETIC)
            return self._opaque(
                instruction, operands, Step(nbytes=_all_bytes(instruction, operands))
            )
        role = _ROLES.get(opcode, Role.MAP)
        if role is Role.UPDATE and (
            operands[0] in self._undonated or operands[0].role is Role.SLICE
        ):
            role = Role.MAP  # It cannot be done in place.
        return self._arrays(instruction, role, operands)

    def _is_random_hash(self, loop: Instruction) -> bool:
        """JAX's random bits are a loop on the CPU, and elementwise work on an accelerator."""
        site = self._stage.site(loop)
        if not site or site.primitive in ("scan", "while"):
            return False
        draws = any(e.primitive.name == internals.RANDOM_BITS for e in jaxprs.inside(site.equation))
        return draws and all(shape.element in ("u32", "s32") for shape in loop.shapes)

    def _called(self, instruction: Instruction) -> str:
        primitive = instruction.op_name.split(";")[0].rsplit("/", 1)[-1]
        return primitive if primitive.isidentifier() else _target(instruction)

    def _note(self, what: str, instruction: Instruction, bounds: frozenset[str]) -> None:
        site = self._stage.site(instruction)
        self.unknown.append(Unknown(f"{what} on {site.source.label}" if site else what, bounds))

    def _matmul(self, instruction: Instruction, operands: list[Node]) -> Node:
        flops = matmul_flops(instruction, self._stage.site(instruction))
        step, result = (
            Step(flops=flops, arithmetic=arithmetic_of(instruction)),
            instruction.shapes[0],
        )
        return self._add(Node(Role.MATMUL, result.size, result.itemsize, operands, step))

    def _kernel(self, site: Site, instruction: Instruction, operands: list[Node]) -> Step:
        if cost := kernels.declared_cost(site.equation):
            return Step(flops=cost[0], nbytes=cost[1])
        what = f"the work of the kernel {kernels.name_of(site.equation)}"
        self._note(what, instruction, _ARITHMETIC)
        return Step(nbytes=_all_bytes(instruction, operands))

    def _control(self, instruction: Instruction, operands: list[Node]) -> _Value:
        module = self._stage.module
        if instruction.opcode == "conditional":
            blocks = tuple(self.block(module.computations[name]) for name in instruction.callees)
            return self._opaque(instruction, operands, Step(blocks=blocks))
        test, body = (hlo.part_of(instruction, part, module) for part in ("condition", "body"))
        assert test and body
        block = (Step(blocks=(self.block(test),)), Step((0,), blocks=(self.block(body),)))
        repeats = self._stage.trip_count(instruction)
        if repeats is None:
            adds = {
                "memory": True,
                "compute": total(block, "flops"),
                "communication": _sends(block),
            }
            bounds = frozenset(bound for bound in adds if adds[bound])
            self._note("the count of the loop", instruction, bounds)
        # What a loop fills needs no first value.
        operands = [node for node in operands if not _is_constant(node)]
        step = Step(blocks=(block,), repeats=1 if repeats is None else repeats)
        results = self._opaque(instruction, operands, step)
        for node in _leaves(results):
            node.is_temporary = False
        return results


def _is_constant(node: Node) -> bool:
    return node.role is Role.MAP and all(not x.operands and x.size <= 1 for x in node.operands)


def _part(value: _Value, index: int | None) -> _Value:
    return value if index is None or isinstance(value, Node) else value[index]


def _all_bytes(instruction: Instruction, operands: list[Node]) -> float:
    results = sum(shape.size * shape.itemsize for shape in instruction.shapes)
    return results + sum(node.nbytes for node in operands)


def read_work(program: Program, mesh: MeshInfo, stage: Stage, runs: Runs) -> Work:
    assert stage.module.entry
    reader = _Reader(program, stage, runs)
    steps = reader.block(stage.module.entry)
    useful = useful_flops(program.jaxpr, mesh) / len(mesh.devices)
    return Work(steps, useful, tuple(dict.fromkeys(reader.unknown)), reader.largest_temporary)
