"""Compiles a program, keeps the compiler's intermediate texts, and caches both."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shardbook.engine.diagnosis.explaining import Setting, explained
from shardbook.engine.execute import crashes, trial_compile
from shardbook.engine.execute.switchboard import Switchboard
from shardbook.engine.interop import internals, jaxprs, native_log
from shardbook.engine.interop.aliases import (
    Array,
    Aval,
    Callback,
    Equation,
    Executable,
    Jaxpr,
    Jitted,
    Lowered,
)
from shardbook.engine.ops import taps
from shardbook.engine.trace.program import Program, committed
from shardbook.engine.trace.steering import a_callback_steers_a_loop

_GATHERED_FFT = "Falling back to replicated execution for tiled FFT"
"""A finding says that in the user's terms."""
_MOST_CACHED = 32
_MOST_CONSTANT_BYTES_CACHED = 32 * 2**20
# The user's own XLA_FLAGS could otherwise suppress these dumps, or strip them of their marks.
_DUMP_OPTIONS = {
    "xla_dump_hlo_pass_re": "spmd-partitioning",
    "xla_dump_hlo_module_re": ".*",
    "xla_dump_hlo_pipeline_re": ".*",
    "xla_dump_hlo_as_text": True,
    "xla_dump_disable_metadata": False,
    "xla_dump_max_hlo_modules": -1,
    "xla_enable_dumping": True,
}
_UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def unoptimized(program: Program) -> Program:
    """For the CPU. No figure depends on the machine code, which is slow to optimize."""
    return replace(program, compiler_options=_UNOPTIMIZED | program.compiler_options)


@dataclass
class Binary:
    """What XLA made of one text. It holds nothing of any run."""

    executable: Executable
    switchboard: Switchboard
    propagated: str = ""
    """After shardings were propagated: every instruction has the compiler's choice."""
    partitioned: str = ""
    """Just after partitioning: true dtypes, and collectives not yet merged."""
    buffers: str = ""
    """Where each buffer is, and when it is live."""
    warnings: tuple[str, ...] = ()
    constant_bytes: int = 0
    rehearsed: bool = False


_cache: OrderedDict[Hashable, Binary] = OrderedDict()


@dataclass
class Compiled:
    variant: Variant
    binary: Binary

    def run(self, arguments: list[Array]) -> list[Array]:
        internals.drop_earlier_failures()
        callbacks = self.variant.callbacks
        # A cached executable reaches today's lowering, which calls through today's switchboard.
        with (
            self.binary.switchboard.connected(callbacks),
            self.variant.switchboard.connected(callbacks),
        ):
            try:
                with self.variant.program.in_mesh():
                    results = jax.block_until_ready(self.binary.executable(*arguments))
                internals.wait_for_callbacks()
            except Exception as error:
                internals.drop_earlier_failures()
                if internals.is_nan_error(error):
                    raise FloatingPointError(
                        f"invalid value ({error.args[-1]}) encountered in the program's results"
                    ) from None
                raise
        return results


@dataclass
class Variant:
    """One rewriting of a program, ready to compile."""

    program: Program
    jitted: Jitted
    callbacks: list[Callback]
    switchboard: Switchboard
    outline: list[str]
    """What the lowered text leaves out, yet the executable or its marks depend on."""
    constants: list[Array]
    cacheable: bool

    @classmethod
    def of(cls, program: Program, jaxpr: Jaxpr, *, results: bool = True) -> Variant:
        callbacks: list[Callback] = []
        switchboard, outline = Switchboard(), [site.primitive for site in program.sites.all]
        relay = partial(switchboard.relay, callbacks)

        def relayed(equation: Equation) -> list[Equation]:
            name, params, tap = equation.primitive.name, equation.params, taps.tap_of(equation)
            if name == internals.PRINT or tap:
                outline.append(repr(params))
                if isinstance(tap, taps.Reporting):
                    return [equation.replace(params={"tap": replace(tap, sink=relay(tap.sink))})]
            elif name != internals.INSPECTION and callable(params.get("callback")):
                return [equation.replace(params={**params, "callback": relay(params["callback"])})]
            return [equation]

        constants = [*program.constants.values(), *jaxprs.constants(jaxpr)]
        # An inspection speaks only while compiling, and the cache would keep a JAX array alive.
        cacheable = not any(isinstance(constant, jax.Array) for constant in constants) and not any(
            site.primitive == internals.INSPECTION for site in program.sites.all
        )
        jitted = program.jitted(jaxprs.rewrite(jaxpr, relayed), results=results)
        return cls(program, jitted, callbacks, switchboard, outline, constants, cacheable)

    def _guarding(self) -> AbstractContextManager[None]:
        """Also relays the callbacks that no jaxpr shows."""
        mesh, board = self.program.mesh, self.switchboard
        steers = cache(partial(a_callback_steers_a_loop, self.program.sites))

        def changed(callback: Callback, results: list[Aval], is_manual: bool) -> Callback:
            relay = board.relay(self.callbacks, callback)
            is_split = mesh and mesh.size > 1
            return board.guarded(relay, results, is_manual, steers=steers) if is_split else relay

        return internals.changing_callbacks(changed)

    def compile(self, *, inspect: bool) -> Compiled:
        """For the program's own devices. With ``inspect``, the intermediate texts are kept."""
        program = self.program
        sites = program.sites.all
        solvers = {x.source for x in sites if x.primitive == internals.SOLVE and x.is_manual}
        only = solvers.pop() if len(solvers) == 1 else None
        maps = (x for x in sites if x.primitive == "shard_map" and x.backward)
        nested = next((x.source for x in maps if x.parent and x.parent.is_manual), None)
        given = committed(program.inputs)
        setting = Setting(shardings=given, caller=program.caller, solver=only, nested=nested)
        with explained(setting), program.in_mesh(), warnings.catch_warnings(), self._guarding():
            warnings.filterwarnings("ignore", "Some donated buffers")  # A finding says which.
            lowered = self.jitted.lower(*program.abstract_arguments())
        first = program.mesh.devices.flat[0] if program.mesh else jax.devices()[0]
        devices = *(item.sharding for item in program.inputs), program.mesh, jax.devices()[0]
        return self.compile_lowered(lowered, devices, inspect=inspect, platform=first.platform)

    def compile_lowered(
        self, lowered: Lowered, devices: Hashable, *, inspect: bool, platform: str
    ) -> Compiled:
        """Keyed on the program's text, so a rerun is never stale, and never compiles twice."""
        if not self.cacheable or self.program.is_passing:
            return Compiled(self, self._binary(lowered, inspect, platform))
        described = [_text_of(lowered), *self.outline, repr(self.program.compiler_options)]
        # The text has only the arguments that are read, and no key's kind or weak type.
        ends = (*self.program.jaxpr.invars, *self.program.jaxpr.outvars)
        described += str(internals.arguments_read(lowered)), *(repr(x.aval) for x in ends)
        digest = hashlib.sha256(" ".join(described).encode())
        # Newer JAX leaves large constants out of the text, and keeps them in the executable.
        for constant in self.constants:
            digest.update(np.asarray(constant).tobytes())
        key = digest.digest(), devices, inspect
        if key not in _cache:
            _cache[key] = self._binary(lowered, inspect, platform)
        _cache.move_to_end(key)
        _evict()
        return Compiled(self, _cache[key])

    def _after_a_crash(self, lowered: Lowered) -> Binary | None:
        """What XLA dumped before it crashed in another process, if it did."""
        program = self.program
        with tempfile.TemporaryDirectory(prefix="shardbook-") as folder:
            options = {**program.compiler_options, **_DUMP_OPTIONS, "xla_dump_to": folder}
            count = program.mesh.size if program.mesh else 1
            if not (part := trial_compile.crash(lowered.as_text(debug_info=True), count, options)):
                return None
            if part == "partitioner":
                raise crashes.unpartitionable(program)
            asked = [output.sharding for output in program.outputs]
            remains: Any = trial_compile.Dumped(Path(folder), len(program.inputs), asked)
            return _with_dumps(Binary(remains, self.switchboard), Path(folder))

    def _binary(self, lowered: Lowered, inspect: bool, platform: str) -> Binary:
        options, dumps = self.program.compiler_options, inspect
        if platform == "cpu":
            options = reduce(_without_pass, crashes.faulty_passes(self.program), options)
            is_at_risk = crashes.is_at_risk(self.program, lowered)
            if is_at_risk and (remains := self._after_a_crash(lowered)):
                return remains
        binary = _past_the_disk_cache(lowered, options, self.switchboard, dumps=dumps)
        if dumps and "xla_dump_to" in " ".join([*options, os.environ.get("XLA_FLAGS", "")]):
            # Our dump took the place of the user's own.
            _compile(lowered, options, self.switchboard, dumps=False)
        binary.constant_bytes = sum(getattr(c, "nbytes", 0) for c in self.constants)
        return binary


def _text_of(lowered: Lowered) -> str:
    """Each lowering of ``shard_alike`` takes a new group id, so they are numbered afresh."""
    ids: dict[str, int] = {}
    return re.sub(
        r"(?<=group_id=)\d+", lambda old: str(ids.setdefault(old[0], len(ids))), lowered.as_text()
    )


def _if_for_one_device(text: str) -> str:
    return "" if "num_partitions=" in text.partition("\n")[0] else text


def _evict() -> None:
    """An executable holds a copy of its constants. The newest two stay: a cell and its probe."""
    while len(_cache) > _MOST_CACHED:
        _cache.popitem(last=False)
    held = 0
    for age, (key, binary) in enumerate(reversed(list(_cache.items()))):
        held += binary.constant_bytes
        if age > 1 and held > _MOST_CONSTANT_BYTES_CACHED:
            held -= _cache.pop(key).constant_bytes


def _compile(
    lowered: Lowered, options: dict[str, Any], switchboard: Switchboard, *, dumps: bool
) -> Binary:
    with tempfile.TemporaryDirectory(prefix="shardbook-") as folder:
        if dumps:
            options = {**options, **_DUMP_OPTIONS, "xla_dump_to": folder}
        with native_log.captured(f"(?i)involuntary full remat|{_GATHERED_FFT}") as said:
            executable = lowered.compile(compiler_options=options or None)
        warnings = tuple(line for line in said if _GATHERED_FFT not in line)
        return _with_dumps(Binary(executable, switchboard, warnings=warnings), Path(folder))


def _past_the_disk_cache(
    lowered: Lowered, options: dict[str, Any], switchboard: Switchboard, *, dumps: bool
) -> Binary:
    binary = _compile(lowered, options, switchboard, dumps=dumps)
    if not dumps or binary.partitioned or not jax.config.values["jax_compilation_cache_dir"]:
        return binary
    # JAX's disk cache answered, so no pass ran. A made-up pass name makes it miss.
    return _compile(lowered, _without_pass(options, uuid.uuid4().hex), switchboard, dumps=True)


def _without_pass(options: dict[str, Any], name: str) -> dict[str, Any]:
    passes = [options.get("xla_disable_hlo_passes"), name]
    return options | {"xla_disable_hlo_passes": ",".join(filter(None, passes))}


def binary_of(staged: Lowered | Executable, options: dict[str, Any]) -> Binary:
    """Of what the user has lowered or compiled."""
    if isinstance(staged, jax.stages.Compiled):
        return Binary(staged, Switchboard())
    return _past_the_disk_cache(staged, options, Switchboard(), dumps=True)


def _with_dumps(binary: Binary, folder: Path) -> Binary:
    def read(pattern: str) -> str:
        paths = sorted(folder.glob(pattern))
        return paths[0].read_text(errors="replace") if paths else ""

    return replace(
        binary,
        propagated=read("*.before_*spmd-partitioning.txt"),
        partitioned=read(trial_compile.PARTITIONED)
        or _if_for_one_device(read("*.before_optimizations.txt")),
        buffers=read("*-buffer-assignment.txt") + read("*-live-range.txt"),
    )
