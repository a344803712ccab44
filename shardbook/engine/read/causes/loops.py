"""Communication inside a loop that could as well come before it, or after."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Jaxpr, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.trace.earlier_forms import earlier_forms
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site, scan_steps
from shardbook.model.changes import Change, Respec
from shardbook.model.layout import with_axes
from shardbook.model.observations import LoopedSum
from shardbook.model.record import Collective

_ADDING = ("add", "add_any", "sub")


def unchanged_by(
    origins: Origins, site: Site, variable: Var, gather: Collective
) -> tuple[Site, Var] | None:
    """A loop that gathers the same array again on each iteration, and that array."""
    forms = earlier_forms(origins.program.sites, site, variable)
    for loop, array, _ in [form for form in forms if form.role == "constant"][-1:]:
        around = list(loop.lineage())[1:]
        # The compiler may have moved it out of this loop, and not out of one around it.
        is_again = gather.count is None or gather.count > scan_steps(around)
        if gather.in_loop and is_again and all(x.primitive != "while" for x in around):
            return loop, array
    return None


def gathered_before(origins: Origins, array: Var, axes: tuple[str, ...]) -> Change | None:
    """Where the array is made, or else where it comes in."""
    program, spec = origins.program, with_axes(origins.inherited(array), None, axes)
    if at := not origins.typed_axes(array) and constraints.own_place(program, array):
        return constraints.constrain(program, at, spec)
    for axis, _, number in origins.claims(array):
        if axis in axes:
            origin = origins.all[number]
            return Respec("input", origin.name, with_axes(origin.spec, None, axes))
    return None


def _other_operand(equation: Equation, primitive: str, number: int) -> Var | None:
    pairs = itertools.permutations(equation.invars) if equation.primitive.name == primitive else ()
    return next((x for x, y in pairs if not jaxprs.is_variable(y) and y.val == number), None)


def _counts_steps(program: Program, loop: Site, variable: Var) -> bool:
    (body,), (first, count) = jaxprs.bodies(loop.equation), internals.scan_arity(loop.equation)
    place = next((n for n, own in enumerate(body.invars) if own is variable), -1)
    if place < first:
        return False
    given = loop.equation.invars[place]
    if place >= first + count:
        maker, steps = program.sites.maker(given), np.arange(loop.equation.params["length"])
        is_known = jaxprs.is_variable(given) and given in program.constants
        values = program.constants[given] if is_known else getattr(given, "val", ())
        return maker.primitive == "iota" if maker else np.array_equal(values, steps)
    step = program.sites.maker(body.outvars[place - first])
    is_from_zero = getattr(given, "val", None) == 0 and not loop.equation.params["reverse"]
    return bool(is_from_zero and step and _other_operand(step.equation, "add", 1) is variable)


def slices_in_order(program: Program, loop: Site, slicer: Site) -> bool:
    """Whether a ``dynamic_slice`` in a scan takes the first rows, then the next, and so on."""
    start, rows = slicer.equation.invars[1], slicer.equation.params["slice_sizes"][0]
    while maker := program.sites.maker(start):
        operands = maker.equation.invars
        if maker.primitive == "convert_element_type":
            start = operands[0]
        elif maker.primitive == "select_n" and maker.calls[:1] == slicer.calls[:1]:
            start = operands[1]  # JAX lets an index be negative.
        elif (factor := _other_operand(maker.equation, "mul", rows)) is not None:
            start, rows = factor, 1
        else:
            return False
    return rows == 1 and _counts_steps(program, loop, start)


def _is_only_a_term(body: Jaxpr, given: Var, terms: Sequence[Var]) -> bool:
    atoms = [*body.outvars, *(atom for equation in body.eqns for atom in equation.invars)]
    return any(given is term for term in terms) and sum(atom is given for atom in atoms) == 1


def collectors(
    program: Program, site: Site, variable: Var
) -> Iterator[tuple[Site, Literal["total", "stacked"]]]:
    """The scans that add up or return a result and never read it, the innermost first."""
    terms: list[Var] = []
    while user := program.expressions.only_user(site, variable):
        others, place = [x for x in user.equation.invars if x is not variable], 0
        if user is site.parent:
            body, *rivals = jaxprs.bodies(user.equation)
            place = next((n for n, x in enumerate(body.outvars) if x is variable), -1)
            if rivals or user.primitive == "shard_map":
                return
            if user.primitive == "scan":
                first, count = internals.scan_arity(user.equation)
                if place < count and not _is_only_a_term(body, body.invars[first + place], terms):
                    return
                yield user, "total" if place < count else "stacked"
            given = zip(body.invars, user.equation.invars)
            terms = [outer for own, outer in given if _is_only_a_term(body, own, terms)]
        elif user.primitive in _ADDING:
            terms += others
        elif user.primitive not in (*internals.RELABELLING, "reduce_sum", "neg"):
            is_scaled = user.primitive == "mul" or user.equation.invars[0] is variable
            if user.primitive not in ("mul", "div") or not is_scaled or any(map(shape_of, others)):
                return
        site, variable = user, user.equation.outvars[place]


def totalled_by(program: Program, site: Site, variable: Var) -> Site | None:
    """The outermost of those that adds it up."""
    loops = [loop for loop, fate in collectors(program, site, variable) if fate == "total"]
    return loops[-1] if loops else None


def own_totals(program: Program) -> Iterator[LoopedSum]:
    """The user's own sums over devices, or those of ``grad``, that a scan only adds up."""
    sums = [x for x in program.sites.all if x.is_psum and x.in_loop]
    needed = {
        site.source
        for site in sums
        if not all(totalled_by(program, site, v) for v in site.equation.outvars)
    }
    for source in dict.fromkeys(site.source for site in sums if site.source not in needed):
        yield LoopedSum(source=source)
