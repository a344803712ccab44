"""Any function and its arguments as a program: the engine behind ``explain``."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, Sharding

from shardbook.engine.diagnosis.explaining import Setting, explained
from shardbook.engine.diagnosis.scene import Scene, scene_of_call
from shardbook.engine.interop import (
    devices,
    internals,
    jax_errors,
    jaxprs,
    layouts,
    trees,
    versions,
)
from shardbook.engine.interop.aliases import AnyMesh, Array, Equation, Jaxpr, Var
from shardbook.engine.interop.layouts import abstract
from shardbook.engine.interop.placing import Placing, opened
from shardbook.engine.interop.trees import Leaf, Split
from shardbook.engine.reflect import code_files, syntax
from shardbook.engine.reflect.reachable import Reachable
from shardbook.engine.trace import (
    call_names,
    carried_state,
    fingerprints,
    named_meshes,
    trace_cache,
)
from shardbook.engine.trace.module_scopes import naming_modules
from shardbook.engine.trace.program import Input, Output, Program, committed
from shardbook.engine.trace.sites import Attribution
from shardbook.model.errors import ShardbookError
from shardbook.model.notation import variable_of


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{number}" for number in range(len(names), count))][:count]


def own_sharding(value: Array) -> Sharding | None:
    """None where JAX is free to place the value."""
    sharding = getattr(value, "sharding", None)
    if named_meshes.is_abstract(sharding):
        return sharding.update(mesh=devices.with_devices(sharding.mesh.abstract_mesh))
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        return None
    if isinstance(value, jax.Array) and value.is_deleted():
        return sharding
    return sharding if getattr(value, "committed", True) else None


def _says_more(call: Equation) -> bool:
    """Than its body: the user's line, for a library's function, or a ``vmap`` around it."""

    def has_a_line(equation: Equation) -> bool:
        return not all(
            code_files.is_framework(x.co_filename) for x, _ in internals.frames(equation)
        )

    is_mapped = internals.vmaps(call) > 0
    inside = jaxprs.walk(call.params["jaxpr"])
    return internals.is_jax_function(call) or (
        has_a_line(call) and (is_mapped or not any(map(has_a_line, inside)))
    )


def _open_jit(
    closed: Jaxpr, inputs: list[Input], outputs: list[Output], mesh: AnyMesh | None
) -> Jaxpr:
    """If the function is one ``jax.jit``, its shardings and donation become the program's."""
    jaxpr = closed.jaxpr
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive.name != "jit":
        return closed
    (call,) = jaxpr.eqns
    in_shardings, out_shardings = (
        [named_meshes.moved_to(mesh, x) for x in call.params[key]]
        for key in ("in_shardings", "out_shardings")
    )
    settings = *in_shardings, *out_shardings
    is_set = any(isinstance(x, Sharding) for x in settings) or any(call.params["donated_invars"])
    if not is_set and _says_more(call):
        return closed
    by_variable, given = dict(zip(jaxpr.invars, inputs)), [item.sharding for item in inputs]
    for operand, sharding, donated in zip(call.invars, in_shardings, call.params["donated_invars"]):
        if item := jaxprs.is_variable(operand) and by_variable.get(operand):
            item.donated = donated
            if isinstance(sharding, Sharding):
                if item.sharding and not item.sharding.is_equivalent_to(
                    sharding, operand.aval.ndim
                ):
                    raise ShardbookError(
                        f"{item.name} is sharded as "
                        f"{getattr(item.sharding, 'spec', item.sharding)}, but "
                        f"the function's in_shardings say {getattr(sharding, 'spec', sharding)}.\n"
                        f"Move {variable_of(item.name)} there first. jax.device_put takes the same "
                        "shardings as in_shardings, also for a whole pytree."
                    )
                item.sharding, item.declared = sharding, True
    asked = dict(zip(call.outvars, out_shardings))
    orders = dict(zip(call.outvars, call.params["out_layouts"]))
    for variable, output in zip(jaxpr.outvars, outputs):
        if jaxprs.is_variable(variable) and isinstance(asked.get(variable), Sharding):
            output.sharding, output.order, output.asked = asked[variable], orders[variable], True
    is_whole = [*call.invars, None, *call.outvars] == [*jaxpr.invars, None, *jaxpr.outvars]
    if is_whole and given == [item.sharding for item in inputs]:
        return call.params["jaxpr"]  # Tracing it again would cost a tenth of all the time.

    def inlined(*leaves: Array) -> list[Array]:
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *leaves)))

        def read(atom: Var) -> Array:
            return known[atom] if jaxprs.is_variable(atom) else atom.val

        known.update(
            zip(call.outvars, core.jaxpr_as_fun(call.params["jaxpr"])(*map(read, call.invars)))
        )
        return list(map(read, jaxpr.outvars))

    return jax.make_jaxpr(inlined)(*(abstract(item.value, item.sharding) for item in inputs))


def _as_called(call: Equation) -> Attribution:
    own = (x for x in internals.frames(call) if not code_files.is_framework(x[0].co_filename))
    line = next((syntax.expression_at(*frame).source for frame in own), None)
    vmaps, has_tangents = internals.vmaps(call), internals.has_tangents(call)
    return Attribution(vmaps=vmaps, caller=line, has_tangents=has_tangents)


def _traced_arguments(function: Callable[..., Any], names: Sequence[str]) -> Callable[[Leaf], bool]:
    """Arrays, and the scalars that the function's own ``jit`` would trace."""
    settings = internals.jit_settings(function)
    static = set()
    if settings:
        positions = [n for n in settings.static_positions if -len(names) <= n < len(names)]
        static = {*settings.static_names, *(names[number] for number in positions)}

    def is_traced(leaf: Leaf) -> bool:
        is_number = trees.holds_numbers(leaf.value) or (settings and trees.is_scalar(leaf.value))
        return bool(is_number) and leaf.variable not in static

    return is_traced


def as_shapes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The same call, keeping no array alive."""
    leaves, skeleton, _ = trees.split(
        {"call": (tuple(args), dict(kwargs))}, lambda leaf: trees.holds_numbers(leaf.value)
    )
    shapes = [
        value
        if named_meshes.is_abstract(getattr(value, "sharding", None))
        else abstract(value, own_sharding(value))
        for value in (leaf.value for leaf in leaves)
    ]
    return skeleton.fill(shapes)["call"]


class Call(NamedTuple):
    program: Program
    arguments: Split
    """With a traced leaf for each of the program's inputs that is an argument."""
    results: Split
    """Its first variable is what the function returned. Its traced leaves have no values."""


def trace_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shardings: Mapping[str, Sharding] = MappingProxyType({}),
) -> Program:
    """``shardings`` take the place of those leaves' own."""
    if isinstance(function, Placing):
        function, mesh, own = opened(function)
        with jax.set_mesh(mesh):
            program = trace_function(function, args, kwargs, {**own, **shardings})
        program.sets_mesh = True
        return program
    if isinstance(function, functools.partial) and internals.jit_settings(function.func):
        # What it binds are arguments of the jit, and not constants.
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        return trace_function(function.func, args, kwargs, shardings)
    return trace_call(function, args, kwargs, shardings, simulates=True).program


def by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return {**dict(zip(_argument_names(function, len(args)), args)), **kwargs}


def trace_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shardings: Mapping[str, Sharding] = MappingProxyType({}),
    *,
    reads_refs: bool = True,
    simulates: bool = False,
) -> Call:
    """Only if it ``simulates``, an abstract mesh that the function alone names gets devices."""
    title = getattr(function, "__name__", type(function).__name__)
    given = by_name(function, args, kwargs)
    names = _argument_names(function, len(args))
    is_traced = _traced_arguments(function, names)
    traced = {leaf.variable for leaf in trees.split(given, is_traced).traced}
    leaves, skeleton, _ = trees.split(given, is_traced, whole=given.keys() - traced)
    layouts.require_untraced({leaf.name: leaf.value for leaf in leaves})
    inputs = [
        Input(x.name, x.value, shardings.get(x.name) or own_sharding(x.value)) for x in leaves
    ]
    outputs: list[Output] = []
    results: list[Split] = []
    passed: dict[str, Any] = {}
    options, callee = _without_compiler_options(function)

    def call() -> Scene:
        name = call_names.title_in_code(function, title)
        name = name if name.isidentifier() and name not in passed else "function"
        listed = ", ".join([*names, *(f"{key}={key}" for key in kwargs)])
        return scene_of_call(f"{name}({listed})", {**passed, name: callee})

    def shardbook_program(*shardbook_inputs: Array) -> list[Array]:
        values = skeleton.fill(shardbook_inputs)
        passed.update(values)
        before = {name: trees.split({name: values[name]}) for name in traced}
        result = callee(*(values[name] for name in names), **{key: values[key] for key in kwargs})
        passed.clear()
        # An argument changed in place, as flax nnx does, is a result too.
        changed = {
            name: tree
            for name, tree in values.items()
            if name in traced and not before[name].is_like(trees.split({name: tree}))
        }
        returned = {"result" if "out" in values else "out": result, **changed}
        found, holes, _ = trees.split(returned, lambda leaf: layouts.is_jax_array(leaf.value))
        results[:] = [Split([leaf._replace(value=None) for leaf in found], holes, {})]
        outputs[:] = [Output(leaf.name) for leaf in found]
        return [leaf.value for leaf in found]

    def constant(value: Array) -> Input:
        if not layouts.is_ref(value):
            return Input.constant(value, name_of(value))
        name = next(captured)
        return Input(name, value, shardings.get(name) or own_sharding(value), unread=not reads_refs)

    captured = (f"captured[{number}]" for number in itertools.count())
    known = next(
        (item.sharding.mesh for item in inputs if isinstance(item.sharding, NamedSharding)), None
    )
    python = [("", function), *((leaf.name, leaf.value) for leaf in skeleton.kept)]
    reached = Reachable(python, {})
    name_of = trees.constant_namer(lambda: reached)
    trace_cache.see_changes_in_place(reached)
    shapes = [abstract(item.value, item.sharding) for item in inputs]
    named = {item.name: shape for item, shape in zip(inputs, shapes)}
    caller = call_names.caller_of(function, names, skeleton)
    setting = Setting(
        known.axis_names if known else (),
        shardings=committed(inputs),
        arguments=named,
        caller=caller,
        call=call if known and known.explicit_axes else None,
    )
    second, closed = named_meshes.for_a_second_trace(inputs), None
    with (
        # Some of JAX's refusals print both types alike, so any error is worth that trace.
        suppress(Exception) if second else explained(setting),
        jax_errors.with_names(title, [item.name for item in inputs]),
        trace_cache.traced_under(fingerprints.of_call(function, given.values())),
        naming_modules(),
        named_meshes.in_place_of_abstract(known),
    ):
        closed = jax.make_jaxpr(shardbook_program)(*shapes)
    if closed is None:
        return trace_call(
            function, args, kwargs, second, reads_refs=reads_refs, simulates=simulates
        )
    trace_cache.tidy_after([*closed.consts, *jaxprs.constants(closed.jaxpr)])
    # Newer JAX lets a wrapper call such a jit under a trace.
    inner_options = {
        key: value
        for equation in closed.jaxpr.eqns
        for key, value in equation.params.get("compiler_options_kvs", ())
    }
    simulated = named_meshes.simulated_mesh(inputs, closed) if simulates else None
    likely = known or simulated or versions.ambient_mesh()
    outer, closed = closed, _open_jit(closed, inputs, outputs, likely)
    attribution = Attribution() if closed is outer else _as_called(outer.jaxpr.eqns[0])
    ends = [item.sharding for item in (*inputs, *outputs)]  # type: ignore[attr-defined]
    mesh = simulated or named_meshes.real_mesh(ends, closed)
    program = Program.build(title, closed, inputs, outputs, mesh, constant, attribution)
    program.compiler_options = inner_options | options
    program.lacks_devices = simulated is not None
    program.title_in_code = call_names.title_in_code(function, title)
    program.caller = replace(caller, mesh=call_names.mesh_in_code(mesh, inputs, caller))
    if settings := internals.jit_settings(function):
        program.is_jitted = True
        program.has_static_arguments = bool(settings.static_positions or settings.static_names)
    carried_state.link_state(program, by_increment=True)
    return Call(program, Split(leaves, skeleton, {}), results[0])


def _without_compiler_options(
    function: Callable[..., Any],
) -> tuple[dict[str, Any], Callable[..., Any]]:
    """JAX takes them only from the outermost ``jit``, which will be ours."""
    settings = internals.jit_settings(function)
    if not settings or not settings.compiler_options:
        return {}, function
    return settings.compiler_options, internals.without_compiler_options(function)
