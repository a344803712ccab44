"""Makes changes in a traced program, so that the user's Python need not run again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardbook.engine.interop import internals, jaxprs, layouts, versions
from shardbook.engine.interop.aliases import Aval, Equation, Jaxpr, Var
from shardbook.engine.trace.program import Input, Program
from shardbook.engine.trace.sites import Site, Sites
from shardbook.engine.trials.per_block import as_shard_map
from shardbook.model.changes import (
    Cast,
    Change,
    Constrain,
    Donate,
    PassIn,
    PerBlock,
    Pin,
    Respec,
    Withhold,
    spmd_axes,
)
from shardbook.model.layout import Spec
from shardbook.model.notation import variable_of
from shardbook.model.source import Expression

Specs = Sequence[PartitionSpec]


def sharding_for(program: Program, spec: Spec) -> NamedSharding:
    assert program.mesh
    return NamedSharding(program.mesh, layouts.partition_spec(spec))


def _asked(change: Constrain, spec: Spec) -> PartitionSpec:
    """As ``vmap`` would make it."""
    hidden = {dim for dim, _ in change.mapped if not spec[dim]}
    entries = enumerate(versions.spec_entries(layouts.partition_spec(spec)))
    return PartitionSpec(*(PartitionSpec.UNCONSTRAINED if n in hidden else x for n, x in entries))


def _widened(spec: PartitionSpec, site: Site, change: Constrain) -> PartitionSpec:
    """``jacrev`` maps the backward pass alone, whose arrays then lead with more dimensions."""
    more = site.equation.outvars[0].aval.ndim - len(change.specs[0])
    return PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * more, *versions.spec_entries(spec))


class _Editor:
    def __init__(self, program: Program) -> None:
        self._program, self._expressions = program, program.expressions
        self._site_of = {id(site.equation): site for site in program.sites.all}
        self._added: dict[tuple[Site | None, Var], tuple[Specs, Equation]] = {}
        """By the body that holds it: a variable's new constraints, and whose line they have."""
        self._replaced: dict[Site, Specs] = {}
        self._instead: dict[Site, list[Equation]] = {}
        self._constraint = cache(self._traced_constraint)

    def constrain(self, change: Constrain) -> None:
        """A constraint on a value is also one on its cotangent, in the opposite order."""
        expressions, specs = self._expressions, [_asked(change, x) for x in change.specs]
        runs = expressions.runs(change.at)
        if not runs:
            raise ValueError(f"The program has nothing from {change.at.source.where}.")
        if len({run[-1].manual_axes for run in runs if run[-1].is_partitioned}) > 1:
            raise ValueError(f"{change.at.source.where} takes both blocks and whole arrays.")
        if change.replaces:
            backward = expressions.runs(change.at, transposed=True)
            for each, its in ((runs, specs), (backward, specs[::-1])):
                sites = (s for run in each for s in run if s.primitive in internals.PLACING)
                self._replaced.update({x: [_widened(y, x, change) for y in its] for x in sites})
            return
        leaves = (leaf for run in runs for leaf in expressions.ends(run))
        for site, variable in (
            leaves if change.is_for_leaves else expressions.every_value(change.at)
        ):
            self._added[site.parent, variable] = specs, site.equation
        for key in expressions.cotangents(change.at):
            maker = self._program.sites.producer.get(key[1]) or key[0] or runs[0][-1]
            self._added[key] = specs[::-1], maker.equation

    def pin(self, change: Pin) -> None:
        site = self._program.sites.all[change.site]
        key = site.parent, site.equation.outvars[0]
        self._added.setdefault(key, ([layouts.partition_spec(change.spec)], site.equation))

    def name_axes(self, call: Expression, axes: tuple[str, ...]) -> None:
        """A ``vmap``'s ``spmd_axis_name`` also reaches the constraints that were there."""
        for site in self._program.sites.all:
            is_inside = any(call in outer.calls for outer in site.lineage())
            if not is_inside or site in self._replaced:
                continue
            open_dims = layouts.open_dims(site.equation)
            if site.primitive == internals.CONSTRAINT and len(open_dims) == 1:
                entries = versions.spec_entries(site.equation.params["sharding"].spec)
                named = (axes if dim in open_dims else x for dim, x in enumerate(entries))
                self._replaced[site] = [PartitionSpec(*named)]
            elif site.primitive in (internals.CONSTRAINT, "shard_map"):
                raise ValueError(f"spmd_axis_name would also change {site.source.where}.")

    def on_blocks(self, change: PerBlock) -> None:
        program, expressions = self._program, self._expressions
        assert program.mesh
        whole = [[site for site in program.sites.all if not site.parent]]
        (run,) = expressions.runs(change.at) if change.at else whole
        ends = expressions.operands(run), [variable for _, variable in expressions.results(run)]
        mapped = as_shard_map([site.equation for site in run], *ends, change, program.mesh)
        self._instead.update({**{site: [] for site in run}, run[-1]: [mapped]})

    def _traced_constraint(self, aval: Aval, spec: PartitionSpec) -> Equation:
        mesh = self._program.mesh
        assert mesh
        is_made_auto = layouts.typed_axes(aval, mesh.explicit_axes) != set(mesh.explicit_axes)
        is_inside = is_made_auto or layouts.manual_axes(aval)
        with jax.sharding.use_abstract_mesh(aval.sharding.mesh) if is_inside else nullcontext():
            sharding = spec if is_made_auto else versions.placing(mesh, spec)
            traced = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))(aval)
        return traced.eqns[0]

    def _constraints(self, variable: Var, specs: Specs, like: Equation) -> list[Equation]:
        equations = []
        for spec in specs:
            model = self._constraint(variable.aval, spec)
            operand, variable = variable, jaxprs.new_variable(model.outvars[0].aval)
            equations.append(
                model.replace(invars=[operand], outvars=[variable], source_info=like.source_info)
            )
        return equations

    def edited(self, jaxpr: Jaxpr, parent: Site | None = None) -> Jaxpr:
        opened, equations = jaxprs.opened(jaxpr), list[Equation]()
        renamed: dict[Var, Var] = {}

        def now(atoms: Sequence[Var]) -> list[Var]:
            return [renamed.get(x, x) if jaxprs.is_variable(x) else x for x in atoms]

        def add_constraints(variables: Sequence[Var]) -> None:
            for variable in variables:
                if (parent, variable) in self._added:
                    equations.extend(self._constraints(variable, *self._added[parent, variable]))
                    renamed[variable] = equations[-1].outvars[0]

        add_constraints(opened.invars)
        for old in opened.eqns:
            site = self._site_of.get(id(old))
            if site is None:
                return jaxpr  # One of JAX's own functions.
            if site in self._replaced:
                (operand,) = now(old.invars)
                new = self._constraints(operand, self._replaced[site], old)
                equations += new
                renamed[old.outvars[0]] = new[-1].outvars[0] if new else operand
                continue
            inner = jaxprs.map_bodies(old, lambda body, s=site: self.edited(body, s))  # type: ignore[misc]
            for equation in self._instead.get(site, [inner]):
                equations.append(equation.replace(invars=now(equation.invars)))
                add_constraints(equation.outvars)
        return internals.with_results(jaxprs.with_equations(jaxpr, equations), now(opened.outvars))


def _with_ends_changed(program: Program, changes: Sequence[Change]) -> Program:
    specs = {(c.role, c.name): c.spec for c in changes if isinstance(c, Respec)}
    passed = {c.name: c.spec for c in changes if isinstance(c, PassIn)}
    donated = {c.name for c in changes if isinstance(c, Donate)}
    withheld = {c.name for c in changes if isinstance(c, Withhold)}
    supply, inputs, constants = iter(program.inputs), [], dict(program.constants)
    for variable in program.jaxpr.invars:
        if variable not in constants:
            item = next(supply)
            if (spec := specs.get(("input", item.name))) is not None:
                item = replace(item, sharding=sharding_for(program, spec))
            is_donated = item.donated or variable_of(item.name) in donated
            inputs.append(replace(item, donated=is_donated and item.name not in withheld))
        elif (name := program.constant_names[variable]) in passed:
            sharding = sharding_for(program, passed[name])
            inputs.append(
                Input(name, layouts.abstract(constants.pop(variable), sharding), sharding)
            )
    outputs = [
        item if spec is None else replace(item, sharding=sharding_for(program, spec), asked=True)
        for item in program.outputs
        for spec in [specs.get(("output", item.name))]
    ]
    return replace(program, inputs=inputs, outputs=outputs, constants=constants)


def _with_casts(program: Program, jaxpr: Jaxpr, dtypes: dict[str, str]) -> Jaxpr:
    equations, results = list(jaxpr.eqns), []
    for output, result in zip(program.outputs, jaxpr.outvars):
        if output.name in dtypes:
            cast = partial(jax.lax.convert_element_type, new_dtype=dtypes[output.name])
            (model,) = jax.make_jaxpr(cast)(result.aval).eqns
            operand, result = result, jaxprs.new_variable(model.outvars[0].aval)
            equations.append(model.replace(invars=[operand], outvars=[result]))
        results.append(result)
    return internals.with_results(jaxprs.with_equations(jaxpr, equations), results)


def needs_a_trace(change: Change) -> bool:
    """Of those that could otherwise be made here."""
    is_saved = isinstance(change, Constrain) and change.is_saved
    return is_saved or (isinstance(change, Constrain | PerBlock) and change.retypes)


def changed(program: Program, changes: Sequence[Change]) -> Program:
    """An input's new spec must leave its type as it is."""
    program = _with_ends_changed(program, changes)
    changes = [change for change in changes if not needs_a_trace(change)]
    if not any(isinstance(change, Constrain | Pin | PerBlock | Cast) for change in changes):
        return program
    editor = _Editor(program)
    with program.in_mesh():
        for change in changes:
            if isinstance(change, Constrain):
                editor.constrain(change)
            elif isinstance(change, Pin):
                editor.pin(change)
            elif isinstance(change, PerBlock):
                editor.on_blocks(change)
        for call, axes in spmd_axes(changes).items():
            editor.name_axes(call, axes)
        dtypes = {c.name: c.dtype for c in changes if isinstance(c, Cast)}
        jaxpr = _with_casts(program, editor.edited(program.jaxpr), dtypes)
    return replace(program, sites=Sites(jaxpr, program.sites.attribution))
