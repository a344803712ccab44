"""Where the arrays of a trace that failed got their Explicit splits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

from shardbook.engine.diagnosis.scene import Side
from shardbook.engine.interop import dimensions, jaxprs, unfinished
from shardbook.engine.interop.aliases import Array, Equation, Var
from shardbook.engine.interop.dimensions import Marks, shape_of
from shardbook.engine.interop.layouts import typed_spec
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Attribution, Site, Sites
from shardbook.model.layout import Spec, axes_in


@dataclass(frozen=True, eq=False)
class SpecOrigin:
    """An input, or the result of a ``reshard`` or of a call with an ``out_sharding``."""

    variable: Var
    name: str = ""
    """An input's."""
    written: tuple[Program, Site] | None = None
    incoming: Spec = ()
    """The splits that the operands of that call bring to each dimension."""

    @property
    def spec(self) -> Spec:
        return typed_spec(self.variable.aval)


def _is_given_its_spec(program: Program, site: Site) -> bool:
    """Its result is that of a ``reshard``, or of a call with an ``out_sharding``."""
    if not any(x.arg == "out_sharding" for x in getattr(site.call, "keywords", ())):
        return site.asked is not None
    run = program.expressions.run_with(site.calls[0], site)
    return bool(run) and program.expressions.value(run) == (site, site.equation.outvars[0])


class SpecOrigins:
    def __init__(
        self,
        frame: FrameType | None,
        wanted: Sequence[Array],
        inputs: Sequence[str],
        cell: str | None,
    ) -> None:
        """``inputs`` are the program's, in order. ``cell`` is a cell's file."""
        self._places: list[tuple[SpecOrigin, int]] = []
        """For each bit of a mark."""
        self._marks: dict[Var, Marks] = {}
        self._given: set[Var] = set()
        """The inputs as they came, under any trace's variable."""
        self._seen: dict[Var, Marks] = {}
        self._used_up = 0
        levels = unfinished.levels_around(frame)
        variables = levels[0].jaxpr.invars[-len(inputs) :] if levels and inputs else []
        self.inputs = [SpecOrigin(*pair) for pair in zip(variables, inputs)]
        self._marks |= {x.variable: self._marked(x) for x in self.inputs}
        self._given.update(variables)
        # With no step to take it, a value would not count as its expression's.
        passed = (x for level in levels for x in level.outer.values())
        taken = [*filter(None, (*map(unfinished.variable_of, wanted), *passed))]
        for jaxpr, outer in levels:
            for inner, variable in outer.items():
                self._inherit(inner, variable)
            made = {x for equation in jaxpr.eqns for x in equation.outvars}
            so_far = jaxpr.replace(outvars=[x for x in taken if x in made])
            self._follow(Program("", Sites(so_far, Attribution(cell)), [], [], None, {}))

    def _marked(self, origin: SpecOrigin) -> Marks:
        first, rank = len(self._places), len(shape_of(origin.variable))
        self._places += ((origin, dim) for dim in range(rank))
        return tuple(1 << first + dim for dim in range(rank))

    def _inherit(self, inner: Var, outer: Var | None) -> None:
        marks, rank = self._marks.get(outer, ()), len(shape_of(inner))
        self._marks[inner] = marks[len(marks) - rank :] if len(marks) >= rank else ()
        if outer in self._given:
            self._given.add(inner)

    def _behind(self, mask: int) -> Iterator[tuple[SpecOrigin, int]]:
        return (self._places[number] for number in dimensions.bits(mask))

    def _incoming(self, marks: Marks) -> Spec:
        """An axis that two dimensions bring, as under FSDP, counts for the first: the batch's."""
        spec: Spec = ()
        for mask in marks:
            brought = (origin.spec[dim] for origin, dim in self._behind(mask))
            spec += (next((x for x in brought if x and set(x).isdisjoint(axes_in(spec))), ()),)
        return spec

    def _follow(self, program: Program) -> None:
        def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
            if results and not jaxprs.bodies(equation):
                self._used_up |= dimensions.used_up(operands, results)
            site = program.sites.of(equation)
            if not (site and results) or site.equation.outvars != equation.outvars:
                return
            if (variable := equation.outvars[0]) not in self._seen:
                if not _is_given_its_spec(program, site):
                    return
                origin = SpecOrigin(variable, "", (program, site), self._incoming(results[0]))
                self._seen[variable] = self._marked(origin)
            results[0] = self._seen[variable]

        dimensions.follow_equations(jaxprs.opened(program.jaxpr).eqns, self._marks, visit)

    def worked_along(self, origin: SpecOrigin) -> set[int]:
        """Its dimensions that a later step sums, sorts or cuts."""
        return {dim for other, dim in self._behind(self._used_up) if other is origin}

    def is_an_input(self, side: Side) -> bool:
        return side.array is not None and unfinished.variable_of(side.array) in self._given

    def of(self, side: Side) -> list[tuple[SpecOrigin, int]]:
        """With their dimensions."""
        variable = None if side.array is None else unfinished.variable_of(side.array)
        marks = self._marks.get(variable, ())
        behind = self._behind(marks[side.dim]) if len(marks) >= -side.dim else ()
        return [(origin, dim) for origin, dim in behind if origin.spec[dim] == side.axes]
