"""Where in the user's code a constraint can be added or changed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardbook.engine.interop import internals, layouts
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import handed_on, returns, syntax
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain, OutSharding
from shardbook.model.layout import Spec
from shardbook.model.observations import WrittenSpec
from shardbook.model.source import Expression


def _is_from_a_caller(at: Expression, *arguments: ast.AST) -> bool:
    handed = syntax.parameters_around(at)
    if isinstance(inner := syntax.function_around(at), ast.Lambda):
        handed |= syntax.parameters_around(at, besides=inner)
    return bool(syntax.names_in(*arguments) & handed - {"self", "mesh"})


def _is_handed_its_spec(expression: Expression) -> bool:
    node = syntax.node_of(expression)
    rest = [*node.args[1:], *node.keywords] if isinstance(node, ast.Call) else []
    return _is_from_a_caller(expression, *rest)


def constrain(program: Program, at: Expression, *specs: Spec) -> Constrain:
    """``at`` is from ``place_for``."""
    return Constrain(at, specs, mapped=program.vmaps.mapped(at) or ())


def _calls_making(program: Program, constraint: Site) -> Iterator[Constrain]:
    """Those that do nothing but constrain one argument, innermost first, as changes to be made."""
    for at in constraint.calls:
        arrays = set(map(handed_on.array_in, program.expressions.ways_to_constrain(at)))
        if len(arrays) == 1 and ((array := arrays.pop()) or not syntax.node_of(at)):
            yield Constrain(at, (), replaces=True, array=syntax.span_of(array) if array else None)


def _nearest(calls: Sequence[Constrain]) -> Constrain | None:
    """A helper that is handed its spec serves other callers too, and so is passed over."""
    own = (call for call in calls if not _is_handed_its_spec(call.at))
    return next(own, calls[-1] if calls else None)


def respecified(program: Program, constraint: Site, *specs: Spec) -> Constrain | None:
    """The call that makes this constraint and none unlike it, with these specs instead."""
    calls = [
        replace(call, specs=specs, mapped=mapped)
        for call in _calls_making(program, constraint)
        if all(site.asked == constraint.asked for site in program.expressions.sites_of(call.at))
        if (mapped := program.vmaps.mapped(call.at)) is not None
    ]
    return _nearest(calls)


def removed(program: Program, constraint: Site) -> Constrain | None:
    """With a ``tree.map`` that does nothing else."""
    calls = list(_calls_making(program, constraint))
    if not (call := _nearest(calls)):
        return None
    if function := syntax.function_around(call.at):
        call = next((x for x in calls if handed_on.maps(x.at, function)), call)
    is_scanned = any(site.primitive == "scan" for site in constraint.lineage())
    return replace(
        call,
        retypes=constraint.primitive == internals.RESHARD,
        is_saved=is_scanned and any(site.backward for site in program.sites.all),
    )


def served_by(program: Program, change: Constrain) -> list[Site]:
    """A call may constrain several arrays: a pytree's leaves, or one in each layer."""
    return [site for site in program.expressions.sites_of(change.at) if not site.backward]


def out_sharding_of(program: Program, site: Site, variable: Var) -> Expression | None:
    """The argument that gives the variable its type, in a call that is not handed that spec."""
    for at, _, value in program.expressions.giving(site):
        call = syntax.node_of(at)
        if value is variable and isinstance(call, ast.Call) and program.vmaps.mapped(at) == ():
            for given in (x.value for x in call.keywords if x.arg == "out_sharding"):
                if not _is_from_a_caller(at, given):
                    return Expression(at.filename, syntax.span_of(given), at.source)
    return None


def written_spec(program: Program, site: Site, *, is_typed: bool) -> Spec | None:
    """The spec that the user gives its result. On Explicit axes, a keyword may do that."""
    if site.primitive == (internals.RESHARD if is_typed else internals.CONSTRAINT):
        return site.asked
    results = site.equation.outvars
    is_given = is_typed and results and out_sharding_of(program, site, results[0])
    return layouts.typed_spec(results[0].aval) if is_given else None


def taken_by(site: Site) -> Iterator[tuple[Var, Spec]]:
    """Each operand of a ``shard_map``, with its spec."""
    for variable, spec in zip(site.equation.invars, site.equation.params["in_specs"]):
        yield variable, layouts.plain_spec(spec, len(shape_of(variable)))


def rewritten(
    program: Program, site: Site, variable: Var, spec: Spec, *, is_typed: bool
) -> Constrain | OutSharding | None:
    """The constraint, ``reshard`` or ``out_sharding`` that gives the variable, with this spec."""
    if is_typed and (at := out_sharding_of(program, site, variable)):
        return OutSharding(at, spec)
    if is_typed and site.primitive != internals.RESHARD:
        return None
    if not (change := respecified(program, site, spec)):
        return None
    # A new trace goes through the vmaps, which keep their own dimensions' splits.
    return replace(change, specs=change.as_written, mapped=(), retypes=True) if is_typed else change


def _gives_several(site: Site, call: Expression) -> bool:
    """A constraint takes every leaf, even one that is dropped, or only returned."""
    for inner in reversed(site.calls[: site.calls.index(call)]):
        if returns.returns_several(inner):
            return True
        # A function that returns a call hands on whatever that gives.
        if syntax.taker_of(inner) != syntax.RETURN:
            break
    return returns.is_unpacked(call)


def place_for(program: Program, site: Site, variable: Var) -> tuple[Expression, Var] | None:
    """An expression around the site whose value is like ``variable``, and that value.

    A cell's own line comes first, since the cell can then be corrected as it stands.
    """
    alike = [
        (expression, value)
        for expression, _, value in program.expressions.giving(site)
        if value is variable or len(shape_of(value)) > 1
        if program.vmaps.mapped(expression) is not None
    ]
    here = [x for x in alike if x[0].filename == site.attribution.only_in and x[1] is variable]
    return next((x for x in (*here, *alike) if not _gives_several(site, x[0])), None)


def own_place(program: Program, variable: Var) -> Expression | None:
    """An expression whose value is this very variable."""
    maker = program.sites.maker(variable)
    place = maker and place_for(program, maker, variable)
    return place[0] if place and place[1] is variable else None


def as_written(program: Program, site: Site, spec: Spec) -> WrittenSpec:
    """A constraint, by the line that a fix would change."""
    name, source = program.name_of(site, site.equation.outvars[0]), site.source
    if change := respecified(program, site) or removed(program, site):
        name = syntax.assigned_name(change.at) or name
        if not program.sites.attribution.only_in:
            source = replace(change.at.source, is_mapped=source.is_mapped)
    return WrittenSpec(name, source, spec)
