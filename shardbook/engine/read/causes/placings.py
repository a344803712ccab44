"""Shardings that do nothing: given as outside ``jit``, for a dropped result, or to idle flax."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
from jax.sharding import NamedSharding

from shardbook.analysis.findings.draft import LEAST_BYTES
from shardbook.engine.interop import internals, layouts, versions
from shardbook.engine.interop.aliases import Var
from shardbook.engine.interop.dimensions import bytes_of, shape_of
from shardbook.engine.read.causes.origins import Origins
from shardbook.engine.reflect import code_files, handed_on, syntax
from shardbook.engine.trace.dropped import statements_of
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Assign, StandIn
from shardbook.model.layout import Spec, axes_in
from shardbook.model.notation import CONSTRAIN
from shardbook.model.observations import IdleConstraint, IgnoredPlacement

_PUT = "device_put"
_LOGICAL = "with_logical_constraint"


def _device_keyword(site: Site) -> ast.keyword | None:
    call = syntax.node_of(site.calls[0])
    return next((x for x in getattr(call, "keywords", ()) if x.arg == "device"), None)


def _fills_on_a_device(site: Site) -> bool:
    """As ``jnp.zeros(…, device=…)`` does, of which only the source tells."""
    equation = site.equation
    is_fill = site.primitive == "broadcast_in_dim" and not shape_of(equation.invars[0])
    return is_fill and bytes_of(equation.outvars[0]) >= LEAST_BYTES and bool(_device_keyword(site))


def placings_in(program: Program) -> list[Site]:
    """None if any array is in a host's memory, as an accelerator then obeys them all."""
    sites = [x for x in program.sites.all if x.primitive in (_PUT, "broadcast_in_dim")]
    devices = [to for site in sites for to in site.equation.params.get("devices", ())]
    ends = [x.sharding for x in program.inputs] + [x.sharding for x in program.outputs]
    if jax.memory.Space.Host in devices or any(map(layouts.is_on_host, devices + ends)):
        return []
    own = (site for site in sites if site.calls and not (site.backward or site.is_manual))
    return [site for site in own if site.primitive == _PUT or _fills_on_a_device(site)]


def _binding(site: Site, function: str) -> StandIn | None:
    """The user's call, with a function that the compiler obeys."""
    at, keyword = site.calls[0], _device_keyword(site)
    if not isinstance(call := syntax.node_of(at), ast.Call):
        return None
    called = ast.unparse(call.func)
    given = [syntax.code_of(at.filename, x) for x in call.args]
    if called.endswith(_PUT):
        given += [syntax.code_of(at.filename, keyword.value)] if keyword else []
        return StandIn(syntax.whole(at), function, "", ", ".join(given)) if given[1:] else None
    if keyword:
        others = [ast.unparse(x) for x in call.keywords if x is not keyword]
        made = f"{called}({', '.join(given + others)})"
        return StandIn(syntax.whole(at), function, "", f"{made}, {ast.unparse(keyword.value)}")
    if handed_on.of_each_leaf(call) and given[0] == f"jax.{_PUT}":
        return StandIn(syntax.whole(at), called, "", ", ".join([function, *given[1:]]))
    return None


def _has_instead(origins: Origins, result: Var) -> Spec | None:
    """None where the compiler's text does not say, as for a loop's carry."""
    if origins.mesh.explicit:
        return layouts.typed_spec(result.aval)
    source, maker = origins.propagation.origin(result)
    if maker:
        return origins.propagation.spec_of(source, maker)
    is_input = any(source is variable for variable in origins.program.input_variables)
    return origins.inherited(source) if is_input else None


def _is_met(origins: Origins, site: Site, asked: Spec, spec: Spec) -> bool:
    hidden = origins.program.vmaps.mapped(site.calls[0])
    if hidden is None:
        return True  # There is no telling which dimensions it means.
    seen = (axes for dim, axes in enumerate(spec) if dim not in dict(hidden))
    splits = origins.split_over.__contains__
    return all([*filter(splits, a)] == [*filter(splits, b)] for a, b in zip(asked, seen))


def _of_site(origins: Origins, site: Site) -> Iterator[IgnoredPlacement]:
    equation, call = site.equation, getattr(syntax.node_of(site.calls[0]), "func", None)
    change = _binding(site, "jax.sharding.reshard" if origins.mesh.explicit else CONSTRAIN)
    is_keyword = call and _device_keyword(site) and not ast.unparse(call).endswith(_PUT)
    devices = equation.params.get("devices", [None])
    for given, result, device in zip(equation.invars, equation.outvars, devices):
        spec, asked = _has_instead(origins, result), None
        likely = origins.inherited(result) if spec is None else spec
        if isinstance(device, NamedSharding):
            rank = len(likely) - len(origins.program.vmaps.mapped(site.calls[0]) or ())
            asked = layouts.plain_spec(device.spec, rank)
            if _is_met(origins, site, asked, likely):
                continue
        elif site.primitive == _PUT or axes_in(likely):
            continue
        name = syntax.assigned_name(site.calls[0]) if len(devices) == 1 else ""
        yield IgnoredPlacement(
            name or origins.program.name_of(site, given, result) or origins.name_of(site, given),
            site.source,
            call="device=" if is_keyword else _PUT,
            asked=asked,
            spec=spec,
            nbytes=bytes_of(result),
            remedy=(change,) if change else (),
        )


def ignored(origins: Origins, placings: Sequence[Site]) -> Iterator[IgnoredPlacement]:
    """Where the array is not placed as asked by chance. No one fix suits a mesh of mixed types."""
    if len(origins.mesh.explicit) in (0, len(origins.mesh.axes)):
        for site in placings:
            yield from _of_site(origins, site)


def dropped(program: Program) -> Iterator[IgnoredPlacement]:
    for call in statements_of(x for x in program.dropped if x.primitive in internals.PLACING):
        site, at, name = call
        yield IgnoredPlacement(
            name,
            call.source,
            call="The constraint" if site.primitive == internals.CONSTRAINT else site.primitive,
            is_dropped=True,
            nbytes=sum(map(bytes_of, site.equation.outvars)),
            remedy=(Assign(syntax.whole(at), name),) if name else (),
        )


def idle(program: Program) -> Iterator[IdleConstraint]:
    """flax's logical constraint returns its operand when it finds no mesh or no rules."""
    sites, cell = [*program.dropped, *program.sites.all], program.sites.attribution.only_in
    if not any(_LOGICAL in syntax.text_of(x) for x in {x.filename for s in sites for x in s.calls}):
        return
    placings = (site.equation for site in sites if site.primitive in internals.PLACING)
    if any(code.co_name == _LOGICAL for x in placings for code, _ in internals.frames(x)):
        return
    frames = ((code, site) for site in sites for code, _ in internals.frames(site.equation))
    calling = {code: site for code, site in frames if _LOGICAL in code.co_names}
    has_mesh = program.sets_mesh or bool(versions.ambient_mesh())
    for code in (x for x in calling if not code_files.is_framework(x.co_filename)):
        for step in (x for x in dis.get_instructions(code) if x.argval == _LOGICAL):
            source = syntax.expression_at(code, step.offset).source
            if cell:
                is_here = code.co_filename == cell
                source = replace(source, file="") if is_here else calling[code].source
            yield IdleConstraint("", source, has_mesh=has_mesh)
