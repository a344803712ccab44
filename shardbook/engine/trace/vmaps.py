"""Inside a ``vmap``, the user's arrays lack a dimension that the jaxpr's have. This finds it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import jax

from shardbook.engine.interop import dimensions, internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, shape_of
from shardbook.engine.reflect import code_files, syntax
from shardbook.engine.trace.expressions import Expressions, Run
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Mapped
from shardbook.model.source import Expression


def calls_around(site: Site, expression: Expression) -> Iterator[tuple[Site, Expression | None]]:
    """For each ``vmap`` around one of the site's expressions: the user's code that called it."""
    is_outside = False
    for outer in site.lineage():
        pending, unseen = 0, internals.vmaps(outer.equation)
        for code, offset in internals.frames(outer.equation):
            if internals.is_vmap(code):
                pending, unseen = pending + is_outside, unseen - 1
            elif not code_files.is_framework(code.co_filename):
                here = syntax.expression_at(code, offset)
                yield from [(outer, here if pending == 1 else None)] * pending
                pending, is_outside = 0, is_outside or here == expression
        # Under grad, the equations of a checkpoint leave it, and lose the frames around it.
        yield from [(outer, None)] * (pending + is_outside * max(unseen, 0))
    yield from [(site, None)] * site.attribution.vmaps


def written_vmap(call: Expression) -> ast.Call | None:
    """Of ``vmap(f, …)(…)``, unless it may have a ``spmd_axis_name`` already."""
    made = getattr(syntax.node_of(call), "func", None)
    if not isinstance(made, ast.Call) or not ast.unparse(made.func).endswith("vmap"):
        return None
    is_open = not {keyword.arg for keyword in made.keywords} & {"spmd_axis_name", None}
    return made if is_open and made.args else None


def _in_axes(call: Expression) -> list[int]:
    """Empty unless they are spelled out."""
    if not (made := written_vmap(call)):
        return []
    given = [*made.args[1:2], *(x.value for x in made.keywords if x.arg == "in_axes")]
    try:
        return jax.tree.leaves(ast.literal_eval(given[0])) if given else [0]
    except ValueError:
        return []


def mapped_arguments(call: Expression) -> list[bool]:
    """Of ``vmap(f, …)(…)``, if it maps first dimensions alone, and has no axis to sum along.

    With a star among the arguments, one answer stands for all.
    """
    made, node = written_vmap(call), syntax.node_of(call)
    if not (made and isinstance(node, ast.Call)) or node.keywords or made.args[2:]:
        return []
    is_counted = not any(isinstance(x, ast.Starred) for x in node.args)
    match [*made.args[1:], *(x.value if x.arg == "in_axes" else None for x in made.keywords)]:
        case [] | [ast.Constant(0)]:
            return [True] * (len(node.args) if is_counted else 1)
        case [ast.Tuple(axes) | ast.List(axes)] if is_counted:
            written = [*map(ast.unparse, axes)]
            return [axis == "0" for axis in written] if {*written} <= {"0", "None"} else []
    return []


Dimensions = dict[Var, list[int]]


class Vmaps:
    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._found: dict[tuple[Expression, Site], Dimensions] = {}

    def _followed(self, call: Expression, run: Run, outside: list[Dimensions]) -> Dimensions:
        """A mapped dimension enters at one of the ``in_axes``, and nothing inside uses it up."""
        seen: dict[Var, Marks] = {}
        used_up, in_axes, made = 0, _in_axes(call), written_vmap(call)

        def visible(variable: Var) -> list[int]:
            dims = range(len(shape_of(variable)))
            return [n for n in dims if not any(n in x.get(variable, ()) for x in outside)]

        # An array that the function closes over is told by its length.
        leads = made and not made.args[2:] and "out_axes" not in (x.arg for x in made.keywords)
        values = (v for _, v in self._expressions.values(run) if leads)
        lengths = {shape_of(v)[n] for v in values for n in visible(v)[:1]}
        for number, variable in enumerate(self._expressions.operands(run)):
            dims, shape = visible(variable), shape_of(variable)
            entering = {dims[n] for n in in_axes if -len(dims) <= n < len(dims)}
            entering = {n for n in entering if not lengths or shape[n] in lengths}
            seen[variable] = tuple((n in entering) << number for n in range(len(shape)))

        def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
            nonlocal used_up
            atoms = zip((*equation.invars, *equation.outvars), (*operands, *results))
            seen.update((atom, marks) for atom, marks in atoms if jaxprs.is_variable(atom))
            if results:
                used_up |= dimensions.used_up(operands, results)

        dimensions.follow_equations([site.equation for site in run], dict(seen), visit)
        return {v: [n for n, mask in enumerate(x) if mask & ~used_up] for v, x in seen.items()}

    def _left_open(self, expression: Expression, run: Run) -> tuple[Mapped, ...] | None:
        """A constraint shows them, as each ``vmap`` leaves its own dimension unconstrained."""
        dims = layouts.open_dims(run[-1].equation)
        if run[1:] or len(dims) != len(list(calls_around(run[-1], expression))):
            return None
        return tuple(Mapped(dim, None) for dim in dims)

    def _of_run(self, expression: Expression, run: Run) -> tuple[Mapped, ...] | None:
        found, outside = [], list[Dimensions]()
        for outer, call in reversed(list(calls_around(run[-1], expression))):
            value = self._expressions.value(run)
            if not (call and value and (whole := self._expressions.run_with(call, outer))):
                return None
            if (call, whole[0]) not in self._found:
                self._found[call, whole[0]] = self._followed(call, whole, outside)
            outside.append(self._found[call, whole[0]])
            if len(dims := outside[-1].get(value[1], [])) != 1:
                return None
            found.append(Mapped(dims[0], call))
        return tuple(found)

    def mapped(self, expression: Expression) -> tuple[Mapped, ...] | None:
        """Those of its value. None if they cannot be told, or differ between its evaluations."""
        runs = (run for run in self._expressions.runs(expression) if not run[-1].backward)
        found = ((run, self._of_run(expression, run)) for run in runs)
        each = {self._left_open(expression, run) if x is None else x for run, x in found}
        return None if len(each) > 1 else next(iter(each), ())
