"""The program's text at one stage of compilation, tied to its sites."""

from __future__ import annotations

from shardbook.engine.interop import kernels
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.hlo import collectives as hlo
from shardbook.hlo.parse import Instruction, Module, parse_module

MOST_STEPS = 32


class Stage:
    def __init__(self, text: str, program: Program, partitions: int) -> None:
        self.module: Module = parse_module(text)
        self._sites = program.sites
        self.contexts = hlo.contexts(self.module, self._scan_trips)
        self.found = hlo.find_collectives(self.module, partitions, self.contexts, self._talks)

    def _scan_trips(self, loop: Instruction) -> int | None:
        site = self.own_site(loop)
        if site is None or site.primitive != "scan":
            return None
        return site.equation.params["length"] // max(site.equation.params["unroll"], 1)

    def _talks(self, call: Instruction) -> bool:
        site = self.own_site(call)
        return site is not None and kernels.communicates(site.equation)

    def trip_count(self, loop: Instruction) -> int | None:
        return hlo.trip_count(loop, self.module, self._scan_trips)

    def own_site(self, instruction: Instruction) -> Site | None:
        return self._sites.behind(instruction)

    def site(self, instruction: Instruction | None) -> Site | None:
        """Its own, or else its caller's."""
        for _ in range(MOST_STEPS):
            if instruction is None:
                break
            if site := self.own_site(instruction):
                return site
            instruction = self.contexts.get(instruction.computation.name, hlo.Context()).caller
        return None

    def nearest_site_above(self, instruction: Instruction) -> Site | None:
        """Some operations are partitioned into instructions that carry no mark."""
        level = instruction.operands
        for _ in range(MOST_STEPS):
            if sites := list(filter(None, map(self.own_site, level))):
                return max(sites, key=lambda site: site.number)
            level = list({id(x): x for above in level for x in above.operands}.values())
        return None

    def argument(self, instruction: Instruction) -> int | None:
        """Which of the program's inputs it is, or is a copy of."""
        return self._sites.argument_named(instruction.op_name)
