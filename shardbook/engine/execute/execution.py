"""Compiles a program on the right backend, and runs it unless it is only a plan."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import jax

from shardbook.analysis import ragged
from shardbook.engine.execute import refusals, rewrites, targets
from shardbook.engine.execute.absent import Absent
from shardbook.engine.execute.backend import Backend, Local
from shardbook.engine.execute.compiler import Binary, Compiled, Variant, unoptimized
from shardbook.engine.execute.options import Options
from shardbook.engine.execute.probes import Probe
from shardbook.engine.interop import devices, kernels, layouts, versions
from shardbook.engine.interop.aliases import Array, Executable, Jaxpr
from shardbook.engine.trace.hazards import Hazards
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.suspects import suspects_in
from shardbook.model.errors import ShardbookError
from shardbook.model.hardware import Target
from shardbook.model.observations import CompilerRefusal, Observation
from shardbook.model.omissions import attempting
from shardbook.model.record import Memory


@dataclass
class Execution:
    program: Program
    options: Options
    backend: Backend
    hazards: Hazards
    remarks: list[str] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    binary: Binary | None = None
    """None if the compiler refused."""
    memory: Memory | None = None
    probe: Probe | None = None
    outputs: list[Array] = field(default_factory=list)


def _target(program: Program, options: Options) -> Target | None:
    implied = targets.implied_by(program.mesh)
    if implied and options.target and str(options.target) != str(implied):
        raise ShardbookError(
            f"The mesh is of {implied}'s devices, but the target is {options.target}.\n"
            "Leave the target out, or make the mesh for it."
        )
    target = options.target or implied
    return target and target.for_devices(program.mesh.size if program.mesh else 1)


def _backend(program: Program, target: Target | None) -> tuple[Backend, str]:
    """And why it is not the target's own, if there is one."""
    mesh, kind = program.mesh, target and targets.compiler_for(target)
    for axis in mesh.axis_names if mesh else ():
        devices.require_compilable(str(axis))
    if not (target and kind):
        return Local(mesh), ""
    if not mesh:
        return Local(mesh), f"Only a program on a mesh goes to the {kind.kind} compiler."
    obstacle = kind.obstacle(target, program.jaxpr)
    if obstacle and targets.implied_by(mesh):
        raise ShardbookError(f"{obstacle}\nMake the mesh with no target.")
    return Local(mesh) if obstacle else kind(target, mesh), obstacle


def _compile(execution: Execution, jaxpr: Jaxpr) -> Compiled | None:
    program, backend = execution.program, execution.backend
    if backend.info.platform == "cpu" and not execution.options.runs:
        refusals.require_kernels_per_device(program)
        program, jaxpr = unoptimized(program), kernels.with_stand_ins(jaxpr)
    with execution.options.progress(f"Compiling for {backend.name}"):
        compiled = backend.compile(program, jaxpr)
    if not isinstance(compiled, CompilerRefusal):
        return compiled
    assert isinstance(backend, Absent)
    gives_way = backend.gives_way(compiled) and not targets.implied_by(program.mesh)
    if compiled.is_out_of_memory or not gives_way:
        execution.observations.append(compiled)
    if not gives_way:
        return None
    why = "It ran out of memory." if compiled.is_out_of_memory else f"It says: {compiled.summary}"
    execution.backend = Local(program.mesh)
    execution.remarks.append(_stand_in(execution, f"The {backend.kind} compiler refused. {why}"))
    return _compile(execution, jaxpr)


def _stand_in(execution: Execution, why: str) -> str:
    return f"The collectives and the memory are from XLA for {execution.backend.name}. {why}"


@versions.same_on_every_host()
def execute(program: Program, options: Options) -> Execution:
    options = replace(options, target=_target(program, options))
    backend, obstacle = _backend(program, options.target)
    hazards = Hazards(program, backend.info.platform)
    execution = Execution(program, options, backend, hazards, observations=hazards.observations)
    with attempting("the check of its collectives", execution.observations):
        execution.observations += suspects_in(program)
    if obstacle:
        execution.remarks.append(_stand_in(execution, obstacle))
    if options.runs:
        refusals.require_data(program)
        refusals.require_agreement(hazards, options)
    jaxpr = rewrites.without_taps(program.jaxpr)
    if not (compiled := _compile(execution, jaxpr)):
        return execution
    execution.binary = compiled.binary
    with attempting("the memory", execution.observations):
        execution.memory = memory_of(compiled.binary.executable, execution.backend.chip)
    if options.runs:
        execution.outputs = _run(execution, compiled, jaxpr)
    return execution


def memory_of(executable: Executable, chip: str = "") -> Memory | None:
    stats = executable.memory_analysis()
    if not stats:
        return None
    on_host = stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes
    return Memory(
        stats.argument_size_in_bytes,
        stats.output_size_in_bytes,
        stats.temp_size_in_bytes,
        stats.alias_size_in_bytes,
        host=on_host + stats.host_temp_size_in_bytes - stats.host_alias_size_in_bytes,
        compiled_for=chip,
    )


def placed_arguments(program: Program) -> list[Array]:
    """The inputs on their devices. Donated ones are copies, so the user's survive."""
    values = []
    with program.in_mesh():
        for item in program.inputs:
            value = layouts.uncached(item.value)
            if item.sharding is not None and getattr(value, "sharding", None) != item.sharding:
                value = jax.device_put(value, item.sharding)
            value = value.copy() if item.donated and isinstance(value, jax.Array) else value
            # A copy is row-major.
            is_ordered = item.format is not item.sharding
            values.append(jax.device_put(value, item.format) if is_ordered else value)
    return values


def _run(execution: Execution, compiled: Compiled, jaxpr: Jaxpr) -> list[Array]:
    program, options, backend = execution.program, execution.options, execution.backend
    if execution.memory:
        refusals.require_room(program, execution.memory, backend.devices, options)
    arguments = placed_arguments(program)
    refusals.require_no_deadlock(compiled, jaxpr, backend.devices, arguments, options)
    probe = Probe(program, with_previews=options.previews)
    if probe.is_needed and probe.must_be_the_run:
        execution.probe = probe
        return probe.run(arguments)
    sound = not probe.exchange_sites
    with attempting("the values inside the program", execution.observations):
        if probe.is_needed:
            donates = any(item.donated for item in program.inputs)
            probe.run(placed_arguments(program) if donates else arguments)
        execution.probe, sound = probe, not any(map(ragged.faults, probe.exchanges))
    if backend.info.platform != "cpu" and not sound:
        # The native operation would read or write out of bounds.
        compiled = Variant.of(program, rewrites.with_safe_exchanges(jaxpr)).compile(inspect=False)
    return compiled.run(arguments)
