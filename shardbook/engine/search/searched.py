"""What a search needs of a function or a cell, and how one layout of it is priced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from jax.sharding import Mesh

from shardbook.analysis.findings import given_up
from shardbook.engine import pipeline
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import devices
from shardbook.engine.interop.aliases import Var
from shardbook.engine.trace.program import Program
from shardbook.model.changes import Change
from shardbook.model.errors import ShardbookError
from shardbook.model.hardware import Target
from shardbook.model.layout import Spec
from shardbook.model.record import Record
from shardbook.model.search import Proposal


class Searched(ABC):
    """A function or a cell."""

    program: Program
    fixed: dict[Var, Spec]
    """The arguments and constants whose specs are not to be chosen."""
    mesh: Mesh | None = None
    """If it is not to be chosen."""
    can_constrain = can_pin = True
    remarks: tuple[str, ...] = ()

    @abstractmethod
    def laid_out(self, proposal: Proposal) -> Program: ...

    @abstractmethod
    def yours(self, target: Target) -> Record | None:
        """The user's own layout, if there is one for so many devices."""

    def allows(self, change: Change) -> bool:
        return True

    def mesh_for(self, proposal: Proposal) -> Mesh:
        sizes = dict(proposal.mesh)
        return self.mesh or devices.make_mesh(sizes, explicit=False, platform=None, for_a_plan=True)


def is_for(program: Program, target: Target) -> bool:
    return bool(program.mesh and program.mesh.size in (target.chips, target.chips * target.cores))


def priced(program: Program, target: Target) -> Record:
    """By this machine's compiler: a target's own can take minutes for each layout."""
    program = replace(program, is_passing=True)
    record = pipeline.run(program, Options(plan=True, previews=False)).record
    if not record.compiled:
        raise ShardbookError(next((x.message for x in record.findings), "The compiler refused it."))
    return given_up(pipeline.on_other_hardware(record, target))
