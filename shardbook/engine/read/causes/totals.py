"""A scan that sums over devices on every step, where one mean after it gives the same."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

import numpy as np

from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, marked, shape_of, union
from shardbook.engine.read.causes.blockwise import consumes_marks
from shardbook.engine.read.causes.loops import collectors
from shardbook.engine.read.causes.operations import ends_in_a_sum
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.reflect import code_files, syntax
from shardbook.engine.trace.expressions import is_transposed
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Remedy, StandIn

_DEFINITION = """\
def scan_per_device(f, init, xs, *more, **options):
    def mean(x):
        return x.mean(0) if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact) else x.max(0)
    own = jax.tree.map(lambda x: x.reshape(len(x), {count}, -1, *x.shape[2:]), xs)
    each = jax.vmap(lambda xs: jax.lax.scan(f, init, xs, *more, **options), in_axes=1)(own)
    return jax.tree.map(mean, each)"""
_PROVISO = "all that it adds up or returns is a mean over a step's rows"
# Marks. In the backward pass, a dimension comes from the reduction that removed it.
_ROWS, _FROM_A_MEAN, _FROM_A_SUM, _BROADCAST, _BY_PLACE = 1, 2, 4, 8, 16
_FROM = {"mean": _FROM_A_MEAN, "sum": _FROM_A_SUM}


def _is_in(function: str, equation: Equation) -> bool:
    codes = (code for code, _ in internals.frames(equation))
    inside = itertools.takewhile(lambda code: code_files.is_framework(code.co_filename), codes)
    return any(code.co_name == function for code in inside)


def _rows_in(each: list[Marks]) -> list[Marks]:
    return [tuple(mask & _ROWS for mask in marks) for marks in each]


def _with_places(variable: Var, marks: Marks) -> Marks:
    """Along any other dimension, values may depend on their place, as a ``linspace``'s do."""
    return tuple(mask or _BY_PLACE * (size > 1) for mask, size in zip(marks, shape_of(variable)))


class _Rows:
    """Follows a step's rows. They may meet only in means, which the loop only collects."""

    def __init__(self, origins: Origins, loop: Site, count: int) -> None:
        self._origins, self._loop, self._count = origins, loop, count
        (body,), self._are_apart, self._is_inside_a_sum = jaxprs.bodies(loop.equation), True, False
        first = sum(internals.scan_arity(loop.equation))
        given = [marked(x, 0 if n >= first else -1) for n, x in enumerate(body.invars)]
        given = list(map(_with_places, body.invars, given))
        results = dimensions.follow(body, given, self._visit)
        are_returned = union(map(union, results)) & _ROWS or self._has_their_number(body.outvars)
        self.are_only_averaged = self._are_apart and not are_returned

    def _depends_on_their_number(self, equation: Equation, results: list[Marks]) -> bool:
        """A device's fewer rows would be given other draws, positions or weights."""
        name = equation.primitive.name
        if name in internals.DRAWS:
            return True
        if name == "iota":
            return equation.params["shape"][equation.params["dimension"]] == self._count
        is_arithmetic = name in ("mul", "div", "add", "sub") and not _is_in("mean", equation)
        return is_arithmetic and not union(results[0]) and self._has_their_number(equation.invars)

    def _has_their_number(self, atoms: Sequence[Var]) -> bool:
        literals = (
            np.asarray(x.val).item() for x in atoms if not (jaxprs.is_variable(x) or shape_of(x))
        )
        return any(value and abs(value) % self._count == 0 for value in literals)

    def _is_a_collected_mean(self, site: Site, operands: list[Marks]) -> bool:
        equation = site.equation
        if len(equation.outvars) != 1 or not ends_in_a_sum(equation):
            return False
        loops = (x for x, _ in collectors(self._origins.program, site, equation.outvars[0]))
        masks = (mask for marks in operands for mask in marks if mask & _ROWS)
        is_a_mean = union(masks) & _FROM_A_MEAN if is_transposed(site) else _is_in("mean", equation)
        return bool(is_a_mean) and self._loop in loops

    def _visit(self, equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        site = self._origins.site_of.get(id(equation))
        if equation.primitive.name == "broadcast_in_dim":
            kinds = _FROM.items() if site and is_transposed(site) else ()
            new = next((x for name, x in kinds if _is_in(name, equation)), _BROADCAST)
            old = equation.params["broadcast_dimensions"]
            results[0] = tuple(x if dim in old else new for dim, x in enumerate(results[0]))
        results[:] = map(_with_places, equation.outvars, results)
        rows, masks = _rows_in(results), itertools.chain(*results)
        is_no_mean = any(x & _ROWS and x & (_FROM_A_SUM | _BY_PLACE) for x in masks)
        is_paired = any(sum(marks) > 1 for marks in rows)
        if is_no_mean or is_paired or self._depends_on_their_number(equation, rows):
            self._are_apart = False
        # The equations inside one of JAX's functions come before its site.
        self._is_inside_a_sum |= consumes_marks(equation, _rows_in(operands), rows)
        if site and self._is_inside_a_sum:
            self._is_inside_a_sum = False
            self._are_apart &= not any(map(union, rows)) and self._is_a_collected_mean(
                site, operands
            )


def mean_afterwards(origins: Origins, loop: Site, axes: tuple[str, ...]) -> tuple[Remedy, ...]:
    """Each device scans its own rows, under a ``vmap``."""
    at, program = next(iter(loop.calls), None), origins.program
    node = at and syntax.node_of(at)
    if not (at and isinstance(node, ast.Call) and syntax.name_called(node) == "scan"):
        return ()
    scans = [x for x in program.sites.all if x.primitive == "scan" and x.calls[:1] == [at]]
    scanned = loop.equation.invars[sum(internals.scan_arity(loop.equation)) :]
    counts = {shape_of(x)[1:2] for x in scanned}
    if scans != [loop] or program.vmaps.mapped(at) != () or len(counts) != 1 or () in counts:
        return ()
    ((count,),), is_split = counts, any({*origins.placed(x)[1]} == {*axes} for x in scanned)
    if not (is_split and _Rows(origins, loop, count).are_only_averaged):
        return ()
    definition = _DEFINITION.replace("{count}", str(origins.mesh.size(axes)))
    return ((StandIn(at, "scan_per_device", definition, proviso=_PROVISO, instead_of="scan"),),)
