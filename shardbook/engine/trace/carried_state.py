"""Finds the outputs that are an input's next value, as in a training step."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from shardbook.engine.interop import dimensions, internals, jaxprs
from shardbook.engine.interop.aliases import DType, Equation, Var
from shardbook.engine.trace.dataflow import NOTHING, Dataflow, Facts, Scope
from shardbook.engine.trace.program import Program
from shardbook.model.notation import variable_of


def _type(variable: Var) -> tuple[tuple[int, ...], DType]:
    return variable.aval.shape, variable.aval.dtype


def _is_key_or_scalar(variable: Var) -> bool:
    shape, dtype = _type(variable)
    return not shape or (str(dtype) == "uint32" and shape in ((2,), (4,)))


def _dependencies(program: Program) -> dict[Var, int]:
    """For each variable, a bit for every input that it is computed from, then one for ``grad``."""
    masks = {variable: 1 << number for number, variable in enumerate(program.input_variables)}
    for equation in program.jaxpr.eqns:
        mask = internals.is_transposed(equation) << len(program.inputs)
        for operand in filter(jaxprs.is_variable, equation.invars):
            mask |= masks.get(operand, 0)
        masks.update(dict.fromkeys(equation.outvars, mask))
    return masks


class _From(NamedTuple):
    tree: str


class _Forward(Dataflow):
    """What comes from each argument otherwise than through a backward pass."""

    needs, follows_solvers = "", False

    def __init__(self, program: Program) -> None:
        self._inputs = dict(zip(program.input_variables, program.inputs))
        super().__init__(program.sites)

    def start(self, variable: Var) -> Facts:
        item = self._inputs.get(variable)
        return frozenset([_From(variable_of(item.name))] if item else ())

    def handed_out(self, facts: Facts) -> Facts:
        return frozenset(x for x in facts if isinstance(x, _From))

    def _equation(self, equation: Equation, operands: list[Facts], scope: Scope) -> list[Facts]:
        if internals.is_transposed(equation):
            return [NOTHING] * len(equation.outvars)
        return super()._equation(equation, operands, scope)


def trained(program: Program) -> frozenset[str]:
    """The state that a gradient is computed from: the weights, and not their optimizer's."""
    masks, read = _dependencies(program), 0
    outermost = {[*site.lineage()][-1] for site in program.sites.all if site.backward}
    for operand in (atom for site in outermost for atom in site.equation.invars):
        read |= masks.get(operand, 0) if jaxprs.is_variable(operand) else 0
    names = frozenset(item.name for n, item in enumerate(program.inputs) if read >> n & 1)
    return names.intersection(item.state_of for item in program.outputs)


def link_state(program: Program, *, by_increment: bool) -> None:
    """Sets ``state_of``: by name, else by a pytree's whole structure, else by donation.

    ``by_increment`` also takes a gradient's step, a counter's or a write into a cache, where
    outputs have no names.
    """
    inputs = {item.name: number for number, item in enumerate(program.inputs)}
    masks, variables = _dependencies(program), program.input_variables
    arrays = sum(1 << number for number, x in enumerate(variables) if not _is_key_or_scalar(x))
    free, ends = {}, {}
    for item, variable in zip(program.outputs, program.jaxpr.outvars):
        item.reads_inputs = jaxprs.is_variable(variable) and bool(masks.get(variable, 0) & arrays)
        if item.name in inputs:
            same = _type(variable) == _type(variables[inputs[item.name]])
            item.state_of = item.name if same else None
            continue
        ends[item.name] = item, variable
        if jaxprs.is_variable(variable):
            site = program.sites.producer.get(variable)
            # A gradient has its parameters' structure, but does not replace them.
            if not (site and site.backward):
                free[item.name] = item, variable
    linked = {item.state_of for item in program.outputs}
    trees: dict[str, dict[str, int]] = defaultdict(dict)
    for name, number in inputs.items():
        if name not in linked:
            trees[variable_of(name)][name.removeprefix(variable_of(name))] = number

    def follows(name: str, number: int) -> bool:
        if name not in free or not masks.get(free[name][1], 0) >> number & 1:
            return False
        (shape, dtype), before = _type(free[name][1]), variables[number].aval
        # A step of a wider type widens the state.
        return shape == before.shape and (dtype == before.dtype or step_of(name) is not None)

    def step_of(name: str) -> Equation | None:
        site = program.sites.producer.get(free[name][1])
        return site.equation if site and site.primitive in ("add", "sub") else None

    def is_update(name: str, number: int) -> bool:
        if program.inputs[number].donated or not by_increment:
            return program.inputs[number].donated
        site = program.sites.producer.get(free[name][1])
        if site and dimensions.updated(site.equation):
            return site.equation.invars[0] is variables[number]
        if not (equation := step_of(name)):
            return False
        own = 1 << number
        start, step = (masks.get(x, 0) if jaxprs.is_variable(x) else 0 for x in equation.invars)
        is_descent = equation.primitive.name == "sub" and step & own and step != own
        is_count = not step and not variables[number].aval.shape
        return start == own and bool(step >> len(variables) or is_descent or is_count)

    forward = cache(lambda: _Forward(program))

    def carried(leaves: dict[str, int], prefix: str) -> dict[str, int]:
        """Those that follow, if they are most of it. Flags and placeholders are made anew."""
        found = {}
        for path, number in leaves.items():
            if follows(name := prefix + path, number):
                found[path] = number
            elif name not in ends or _type(ends[name][1]) != _type(variables[number]):
                return {}
        kept, total = (sum(variables[n].aval.size for n in x.values()) for x in (found, leaves))
        return found if 2 * kept >= total else {}

    def is_a_gradient(tree: str, leaves: dict[str, int], prefix: str) -> bool:
        """One that was then averaged, clipped or added up. Most steps are told without a pass."""
        for path, number in leaves.items():
            if (step := step_of(prefix + path)) and any(
                x is variables[number] for x in step.invars
            ):
                return False
        if not any(site.backward for site in program.sites.all):
            return False
        return all(_From(tree) not in forward().of(free[prefix + x][1]) for x in leaves)

    for tree, leaves in trees.items():
        suffix, first = next(iter(leaves.items()))
        prefixes = [name.removesuffix(suffix) for name in ends if name.endswith(suffix)]
        for prefix in sorted(prefixes, key=len):
            if (kept := carried(leaves, prefix)) and (
                not is_a_gradient(tree, kept, prefix) if suffix else is_update(prefix, first)
            ):
                for path, number in leaves.items():
                    free.pop(prefix + path, None)
                    ends.pop(prefix + path)[0].state_of = program.inputs[number].name
                break
