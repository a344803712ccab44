"""A cell under trial: with other specs for What if, and with a finding's remedies."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from shardbook.engine import pipeline
from shardbook.engine.cell.binding import BoundCell
from shardbook.engine.cell.body import compile_body
from shardbook.engine.cell.outputs import Results
from shardbook.engine.cell.runs import CellRun
from shardbook.engine.cell.source import Cell
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import versions
from shardbook.engine.interop.trees import Leaf, holds_numbers, leaves_of
from shardbook.engine.reflect import callers, syntax
from shardbook.engine.reflect.recompiling import EditTree
from shardbook.engine.trace.program import Program
from shardbook.engine.trials.helpers import redefinition
from shardbook.engine.trials.remembered import RememberedCell
from shardbook.engine.trials.results import with_verdict
from shardbook.engine.trials.signature import Signature, Specs
from shardbook.engine.trials.subject import Subject
from shardbook.engine.trials.wording import Wording
from shardbook.model.changes import (
    Assign,
    Change,
    Constrain,
    ConstrainOperand,
    PassIn,
    PerBlock,
    Remedy,
    Respec,
    Rewrite,
    spmd_axes,
)
from shardbook.model.notation import variable_of
from shardbook.model.record import Record


def _unlisted(bound: BoundCell, variables: Container[str]) -> Iterator[Leaf]:
    """Their arrays that are not arguments, without their values."""
    for kept in (leaf for leaf in bound.variables.skeleton.kept if leaf.variable in variables):
        for leaf in leaves_of(kept.variable, kept.value, bounded=True):
            if holds_numbers(leaf.value):
                yield Leaf(leaf.variable, kept.path + leaf.path, None)


class Replanner:
    """It traces the body again, and so keeps neither the program nor its constants."""

    def __init__(
        self, bound: BoundCell, program: Program, results: Results, options: Options, record: Record
    ) -> None:
        self.remembered = RememberedCell(bound, program)
        self.manual = tuple(
            filter(bound.cell.manual_axes(bound.mesh).__contains__, record.mesh.axes)
        )
        self.sizes, self.body = record.mesh.sizes, bound.cell.body
        self._has_jax = getattr(bound.notebook.get("jax"), "__name__", "") == "jax"
        self._notebook, self._used = bound.notebook, {*self.body.reads, *bound.shared}
        outputs = {leaf.variable for leaf in results.leaves} & set(self.body.reads)
        outputs -= {leaf.variable for leaf in self.remembered.leaves}
        # A NumPy array that the cell has replaced is an argument next time.
        self._replaced: Specs = {("input", leaf.name): () for leaf in _unlisted(bound, outputs)}
        holders = {*map(variable_of, program.constant_names.values()), *outputs}
        constants = list(_unlisted(bound, holders))
        self.signature = Signature(bound.cell, self.remembered.leaves, constants, results, record)
        self._options = replace(options, plan=True, activations=False, progress=Options().progress)

    @classmethod
    def of(cls, ran: CellRun, record: Record) -> Replanner:
        return cls(ran.bound, ran.execution.program, ran.results, ran.execution.options, record)

    def plan(self, sizes: tuple[int, ...], changes: Specs) -> tuple[str, Callable[[], Record]]:
        """The whole cell, and what compiles it."""
        line, cell = self.signature.changed({**self._replaced, **changes}, sizes, names_mesh=True)

        def planned() -> Record:
            with pipeline.engaged():
                bound, program, results = self.remembered.traced(cell, sizes)
                record = CellRun.of(bound, program, results, self._options).account().record
                if not any(site.primitive == "shard_map" for site in program.sites.all):
                    return record
                original = self.remembered.traced(self.remembered.cell, self.sizes)[1]
                return with_verdict(record, original, program)

        return "\n".join([line, *cell.body.lines[1:]]), planned

    def whole_cell(self, line: str, wording: Wording, remedy: Remedy) -> str | None:
        """None if a change is in code that the cell cannot redefine."""
        own, edits = self.body.filename, wording.edits(remedy)
        places = [c.at for c in remedy if isinstance(c, Constrain | PerBlock) and c.at]
        places += spmd_axes(remedy)
        spans = [change.at for change in remedy if isinstance(change, Rewrite)]
        elsewhere = [at for at in places + spans if at.filename != own]
        in_cells = all(at.source.file.endswith(" cell") for at in elsewhere)
        if not (in_cells and all(map(syntax.node_of, places))):
            return None
        helpers = dict.fromkeys(
            (at.filename, redefinition(at, self._used, self._notebook)) for at in elsewhere
        )
        if not all(statements for _, statements in helpers):
            return None
        return "\n".join(
            [
                line,
                *(["import jax"] if (places or spans) and not self._has_jax else []),
                *(f"{definition}\n" for definition in wording.definitions(remedy)),
                *(
                    syntax.edited(file, edits[file], *lines) + "\n"
                    for file, statements in helpers
                    for lines in statements
                ),
                syntax.edited(own, edits[own], 2),
            ]
        )


def specs_in(changes: Sequence[Change]) -> Specs:
    return {(c.role, c.name): c.spec for c in changes if isinstance(c, Respec | PassIn)}


def with_body_edited(cell: Cell, edit: EditTree) -> Cell:
    body = cell.body
    code = compile_body(body.lines, body.filename, body.flags, edit).code
    return replace(cell, body=replace(body, code=code))


class CellSubject(Subject):
    def __init__(self, ran: CellRun, record: Record) -> None:
        program, bound = ran.execution.program, ran.bound
        mesh = callers.name_of_mesh(lambda x: x == program.mesh, bound.notebook)
        super().__init__(program, ran.execution.options, Wording(program, lambda _: mesh))
        self._constrains_blocks = bool(mesh or versions.CONSTRAINS_BLOCKS_BY_SPEC)
        self._replanner = Replanner.of(ran, record)
        self._signature, self._body = self._replanner.signature, bound.cell.body
        self._is_unseen = ran.results.reads_only_values

    def allows(self, remedy: Remedy) -> bool:
        """A spec must be one that the magic line can give, and leave the body's blocks alone."""
        signature, manual = self._signature, self._replanner.manual
        known = {(value.role, value.name) for value in signature.changeable}
        known |= {("input", leaf.name) for leaf in signature.constants if not manual}
        placed = [c.at for c in remedy if isinstance(c, Constrain) and not c.retypes]
        placed += (c.at for c in remedy if isinstance(c, ConstrainOperand))
        if not self._constrains_blocks and any(map(self.program.sites.is_on_blocks, placed)):
            return False
        # A variable that the cell assigns anew would be one more output.
        own = (c for c in remedy if isinstance(c, Assign) and c.at.filename == self._body.filename)
        outer = (c.target for c in own if c.target not in syntax.parameters_around(c.at))
        return set(outer) <= set(self._body.assigned) and all(
            key in known
            and all(
                [axis for axis in new if axis in manual] == [axis for axis in old if axis in manual]
                for new, old in zip(spec, signature.spec(key))
            )
            for key, spec in specs_in(remedy).items()
        )

    def can_try_unasked(self, remedy: Remedy) -> bool:
        """The body's Python runs once, unless nobody could tell."""
        return self._is_unseen or not self.retyping(remedy)

    def retraced(self, changes: Sequence[Change], edit: EditTree) -> Program:
        _, cell = self._signature.changed(specs_in(changes))
        remembered = self._replanner.remembered
        return remembered.traced(with_body_edited(cell, edit), self._replanner.sizes)[1]

    def fix(self, remedy: Remedy) -> str:
        return self._wording.of(remedy, self._signature.changed(specs_in(remedy))[0])

    def fixed_cell(self, remedy: Remedy) -> str | None:
        line, _ = self._signature.changed(specs_in(remedy))
        return self._replanner.whole_cell(line, self._wording, remedy)
