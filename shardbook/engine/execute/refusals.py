"""Refuses to run a program that would end the kernel."""

from __future__ import annotations

import os
from pathlib import Path

import jax

from shardbook.analysis.findings.manual import divergence_in_words
from shardbook.engine.execute import rehearsal, rewrites
from shardbook.engine.execute.compiler import Compiled, Variant
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import kernels
from shardbook.engine.interop.aliases import Array, Device, Jaxpr
from shardbook.engine.trace.doubts import Doubt, first_doubt
from shardbook.engine.trace.hazards import Hazards
from shardbook.engine.trace.program import Program
from shardbook.model.errors import ShardbookError
from shardbook.model.notation import array_type
from shardbook.model.record import Memory
from shardbook.model.units import format_bytes, plural

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int | None:
    """Physical memory, or a container's limit if that is lower, as on Binder."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits, default=None)


def require_room(program: Program, memory: Memory, devices: list[Device], options: Options) -> None:
    local = [device for device in devices if device.process_index == jax.process_index()]
    if not local:
        return
    if local[0].platform == "cpu":
        # Simulated devices all live in the one host's memory.
        needed, have, holder = memory.total * len(local), host_memory(), "this machine"
    else:
        stats = local[0].memory_stats() or {}
        needed, have, holder = memory.total, stats.get("bytes_limit"), "each device"
    if have is not None and needed > have:
        raise ShardbookError(
            f"This needs {format_bytes(memory.total)} on each of {plural(len(local), 'device')}, "
            f"{format_bytes(memory.total * len(local))} in all, and {holder} has "
            f"{format_bytes(have)}. The largest array is {_largest_array(program)}.\n"
            f"{options.how_to_plan} to compile and report without running."
        )


def _largest_array(program: Program) -> str:
    made = [v for site in program.sites.all for v in site.equation.outvars]
    arrays = [v for v in (*program.input_variables, *made) if hasattr(v.aval, "size")]
    largest = max(arrays, key=lambda v: v.aval.size, default=None)
    if largest is None:
        return "empty"
    kind = array_type(str(largest.aval.dtype), largest.aval.shape)
    return (
        f"{program.name_of(program.sites.producer.get(largest), largest) or 'a temporary'}, {kind}"
    )


def require_data(program: Program) -> None:
    for item in program.inputs:
        if isinstance(item.value, jax.ShapeDtypeStruct):
            raise ShardbookError(
                f"{item.name} is a ShapeDtypeStruct, which has no values to run on.\n"
                "Add --plan to compile and report from shapes alone."
            )
        if isinstance(item.value, jax.Array) and item.value.is_deleted():
            raise ShardbookError(f"{item.name} was deleted or donated.\nMake it again.")


def require_kernels_per_device(program: Program) -> None:
    """No compiler can split a kernel, so a plan with its stand-in would be false."""
    if not program.mesh or program.mesh.size == 1:
        return
    for site in program.sites.all:
        if kernels.needs_its_hardware(site.equation) and not site.is_manual:
            raise ShardbookError(
                f"The Pallas kernel {kernels.name_of(site.equation)} on {site.source.where} cannot "
                "be split between devices by the compiler.\nCall it inside jax.shard_map."
            )


def require_agreement(hazards: Hazards, options: Options) -> None:
    """A collective that only some devices reach aborts the process."""
    if hazards.divergences and not options.allow_divergent:
        said = divergence_in_words(hazards.divergences[0])
        cause = said.message.replace("\n", " ")
        raise ShardbookError(f"{cause}\n{said.fix}\nTo run it anyway, {options.how_to_insist}.")


def require_no_deadlock(
    compiled: Compiled,
    jaxpr: Jaxpr,
    devices: list[Device],
    arguments: list[Array],
    options: Options,
) -> None:
    binary = compiled.binary
    if options.allow_divergent:
        return
    # Whether devices agree depends on the values, so an earlier run shows nothing.
    doubt = first_doubt(compiled.variant.program.sites)
    if doubt:
        is_at_risk = rehearsal.could_stall(devices, binary.executable)
    else:
        is_at_risk = not binary.rehearsed and rehearsal.is_at_risk(devices, binary.executable)
    if not is_at_risk or rewrites.acts_outside(jaxpr):
        return
    with options.progress("Trying it in another process"):
        if compiled.variant.callbacks or jaxpr.effects:
            silent = Variant.of(compiled.variant.program, rewrites.without_prints(jaxpr))
            compiled = silent.compile(inspect=False)
        if rehearsal.stalls(compiled.binary.executable, devices, arguments):
            is_crowded = rehearsal.is_at_risk(devices, binary.executable)
            said = _parted(doubt, options, is_crowded) if doubt else _crowded(len(devices), options)
            raise ShardbookError(f"{said} To run it anyway, {options.how_to_insist}.")
    binary.rehearsed = True


def _crowded(count: int, options: Options) -> str:
    return (
        f"On {count:,} simulated devices this program deadlocks XLA's CPU runtime, which has "
        f"{rehearsal.WORKER_THREADS} threads. That would end the kernel; it is no fault of the "
        f"program.\n{options.how_to_plan} to compile and report without running, or use a mesh of "
        f"at most {rehearsal.WORKER_THREADS} devices."
    )


def _parted(doubt: Doubt, options: Options, is_crowded: bool) -> str:
    branch, (axis, origin, maker) = doubt
    construct = "cond or switch" if branch.primitive == "cond" else "loop"
    value, when = f"what {origin.source.where} reads from a Ref", "it is tested"
    if origin.primitive == "shard_map":
        value = f"a result that the shard_map on {origin.source.where} calls replicated"
        when = "the shard_map returns it"
    inner = maker.stack[-1] if maker and maker.stack else None
    made = f" It is made on {inner.where}: {inner.text}" if inner else ""
    seen, also = "took different ways and waited for each other", ""
    if is_crowded:
        seen, threads = "waited for each other", rehearsal.WORKER_THREADS
        also = (
            f"\nOr XLA's CPU runtime used up its {threads} threads, by no fault of the program. A "
            f"mesh of at most {threads} devices tells which. {options.how_to_plan} to compile and "
            "report without running."
        )
    return (
        f"Tried in another process, the devices {seen}. That "
        f"would end the kernel.\nThe {construct} on {branch.source.where} depends on {value}. "
        f"That can differ along {axis}.{made}\nBefore {when}, combine the devices' values, as "
        f"with jax.lax.pmax(…, {axis!r}) or psum.{also}"
    )
