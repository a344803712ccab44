"""An execution as a record. A reader that fails costs its own part, and the record says so."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import cached_property

import jax
from jax.sharding import Sharding

from shardbook.analysis import capacity, cost, ragged
from shardbook.engine.execute.execution import Execution
from shardbook.engine.interop import layouts, previews
from shardbook.engine.interop.accelerators import torus
from shardbook.engine.interop.aliases import Var
from shardbook.engine.read import differences, memory
from shardbook.engine.read.activations import read_activations
from shardbook.engine.read.causes import arguments
from shardbook.engine.read.causes.held import shrinkable, undone_checkpoints
from shardbook.engine.read.causes.reading import causes
from shardbook.engine.read.communication import Communication, Traffic
from shardbook.engine.read.element_work import element_work
from shardbook.engine.read.propagation import Propagation
from shardbook.engine.read.stage import Stage
from shardbook.engine.read.temporaries import Temporaries
from shardbook.engine.read.values import Values
from shardbook.engine.read.work import read_work
from shardbook.engine.trace import carried_state
from shardbook.hlo.buffers import aliased_outputs, read_assignment
from shardbook.model.hardware import Target
from shardbook.model.layout import Layout
from shardbook.model.observations import (
    DifferingCopies,
    ElementWork,
    Observation,
    Omission,
    Trained,
    UnequalInput,
    UnprovenCopies,
    UnreadableText,
)
from shardbook.model.omissions import attempting, problem_of
from shardbook.model.record import Record
from shardbook.model.work import total


def _observing(record: Record, *seen: Observation) -> Record:
    return replace(record, observations=(*record.observations, *seen))


class Reading:
    """An execution, and what several readers need of its texts."""

    def __init__(self, execution: Execution) -> None:
        self.execution, self.program = execution, execution.program
        self.binary = execution.binary
        self._mesh = execution.backend.info

    @cached_property
    def text(self) -> str:
        return self.binary and self.binary.executable.as_text() or ""

    @cached_property
    def final(self) -> Stage:
        return Stage(self.text, self.program, len(self._mesh.devices))

    @cached_property
    def early(self) -> Stage:
        text = self.binary.partitioned if self.binary else ""
        return Stage(text, self.program, len(self._mesh.devices))

    @cached_property
    def propagation(self) -> Propagation:
        return Propagation(self.program, self._mesh, self.binary.propagated if self.binary else "")

    @cached_property
    def values(self) -> Values:
        execution = self.execution
        return Values(
            self.program, self._mesh, self.propagation, execution.hazards, execution.probe
        )

    @cached_property
    def traffic(self) -> Traffic:
        return Communication(self.program, self._mesh, self.final, self.early).read()


def _values(record: Record, reading: Reading) -> Record:
    execution = reading.execution
    program, backend, binary = execution.program, execution.backend, reading.binary

    def layout(variable: Var, sharding: Sharding | None) -> Layout:
        return layouts.layout_under(variable.aval, backend.moved(sharding), backend.info)

    chosen_in = binary.executable.input_shardings[0] if binary else [None] * len(program.inputs)
    inputs = [
        layout(variable, item.sharding or chosen or getattr(item.value, "sharding", None))
        for variable, item, chosen in zip(program.input_variables, program.inputs, chosen_in)
    ]
    chosen_out = [getattr(array, "sharding", None) for array in execution.outputs]
    if not chosen_out:
        asked = [item.sharding for item in program.outputs]
        chosen_out = binary.executable.output_shardings if binary else asked
    outputs = [layout(v, s) if s else None for v, s in zip(program.jaxpr.outvars, chosen_out)]
    return replace(record, values=tuple(reading.values.describe(inputs, outputs)))


def _activations(record: Record, reading: Reading) -> Record:
    if not (record.values and reading.execution.options.activations):
        return record
    return replace(record, activations=read_activations(reading.program, reading.values))


def _exchanges(record: Record, reading: Reading) -> Record:
    execution = reading.execution
    return replace(record, exchanges=execution.probe.exchanges if execution.probe else ())


def _communication(record: Record, reading: Reading) -> Record:
    if not reading.binary:
        return record
    record = replace(record, hlo=reading.text)
    try:
        if not reading.final.module.entry:
            return _observing(record, UnreadableText(problem="it has no entry computation"))
        collectives = reading.traffic.collectives
    except Exception as error:  # XLA's spelling changes between versions.
        return _observing(record, UnreadableText(problem=problem_of(error)))
    if collectives and record.is_traced and not reading.binary.partitioned:
        part = "the true dtypes and lines of its collectives"
        record = _observing(record, Omission(part=part, problem="XLA writing no dump."))
    sized = tuple(ragged.with_run_time_bytes(collectives, record.exchanges))
    return replace(record, collectives=sized, compiled=True)


def _work(record: Record, reading: Reading) -> Record:
    if not record.compiled or not reading.early.module.entry:
        return record
    work = read_work(reading.program, record.mesh, reading.early, reading.traffic.runs)
    is_counted = not any("compute" in unknown.bounds for unknown in work.unknown)
    return replace(
        record, work=work, flops=round(total(work.steps, "flops")) if is_counted else None
    )


def _buffers(record: Record, reading: Reading) -> Record:
    program, binary, platform = reading.program, reading.binary, record.mesh.platform
    if not (record.compiled and record.memory and binary):
        return record
    fixed = memory.with_arguments_and_outputs(
        record.memory, program, binary.executable, reading.final, aliased_outputs(reading.text)
    )
    if not (record.is_traced or binary.buffers):
        return replace(record, memory=memory.with_unknown_temporaries(fixed))
    assignment = read_assignment(binary.buffers, platform)
    inside = Temporaries(program, reading.final, reading.early, assignment, reading.traffic.results)
    record = _observing(record, *undone_checkpoints(program, record))
    return replace(record, memory=memory.with_temporaries(fixed, inside, widens=platform == "cpu"))


def _replicas(record: Record, reading: Reading) -> Record:
    execution = reading.execution
    program, outputs = execution.program, {v.name: v for v in record.with_role("output")}
    for variable, item, array in zip(program.jaxpr.outvars, program.outputs, execution.outputs):
        # These are also followed through a later shard_map.
        later = (x.axes for x in record.observed(UnprovenCopies) if x.name == item.name)
        if axes := execution.hazards.unproven_behind(variable).union(*later):
            record = _observing(
                record, *differences.differing_copies(array, outputs[item.name], axes)
            )
    return _with_unequal(record, {("output", x.name) for x in record.observed(DifferingCopies)})


def _with_unequal(record: Record, arrays: Container[tuple[str, str]]) -> Record:
    """They are known by role and name."""
    values = (
        replace(x, copies_differ=True) if (x.role, x.name) in arrays else x for x in record.values
    )
    return replace(record, values=tuple(values))


def _replicas_given(record: Record, reading: Reading) -> Record:
    program, given = reading.program, reading.program.inputs if record.ran else []
    pairs = differences.unequal_in_samples([item.value for item in given])
    if not (found := [(given[number], devices) for number, devices in pairs]):
        return record
    record = _observing(record, *(UnequalInput(x.name, devices=pair) for x, pair in found))
    # Whatever is computed from them may differ too, though its type proves it equal.
    results = differences.unequal_in_samples(reading.execution.outputs)
    outputs = {("output", program.outputs[number].name) for number, _ in results}
    inputs = {
        ("input", x.name)
        for x, _ in found
        if not x.sharding or x.sharding.is_equivalent_to(x.value.sharding, x.value.ndim)
    }
    return _with_unequal(record, inputs | outputs)


def _causes(record: Record, reading: Reading) -> Record:
    if not (record.compiled and reading.binary and record.mesh.axes and record.values):
        return record
    if shares := element_work(reading.program, record, reading.early, reading.propagation):
        record = _observing(record, ElementWork(flops=round(sum(x.done for x in shares.values()))))
    facts = reading.traffic, reading.early, reading.binary.warnings, reading.propagation, shares
    return _observing(record, *causes(reading.program, record, *facts))


def _ways_to_shrink(record: Record, reading: Reading) -> Record:
    if record.ran or reading.program.is_passing or not (record.compiled and record.values):
        return record
    return _observing(record, *shrinkable(reading.program, record, reading.propagation))


def _arguments(record: Record, reading: Reading) -> Record:
    program = reading.program
    if not record.compiled:
        return record
    trained = Trained(leaves=carried_state.trained(program))
    record = _observing(record, trained, *arguments.whole_constants(program, record))
    if program.sites.attribution.only_in:
        return record  # A cell places its own inputs, and cannot donate them.
    retraces = list(arguments.retraces(program, record))
    unplaced = {seen.name for seen in retraces if seen.cause == "off the mesh"}
    moved = {x.name: layouts.whereabouts(x.value) for x in program.inputs if x.name in unplaced}
    values = (
        replace(value, layout=moved[value.name])
        if value.role == "input" and value.name in moved
        else value
        for value in record.values
    )
    donations = arguments.donations(program, reading.final, reading.text)
    return _observing(replace(record, values=tuple(values)), donations, *retraces)


def priced(record: Record, target: Target) -> Record:
    target = target.for_devices(len(record.mesh.devices))
    estimate = cost.estimate(record, target, torus.placement(record.mesh, target))
    return replace(record, estimate=estimate, memory=capacity.on_target(record, target))


def _estimate(record: Record, reading: Reading) -> Record:
    target = reading.execution.options.target
    return priced(record, target) if target and record.compiled else record


READERS = {
    "the arrays": _values,
    "the activations": _activations,
    "the ragged exchanges": _exchanges,
    "the communication": _communication,
    "the work": _work,
    "the buffers": _buffers,
    "the comparison of replicas": _replicas,
    "the comparison of its inputs' replicas": _replicas_given,
    "the causes of its costs": _causes,
    "what might shrink its memory": _ways_to_shrink,
    "the fate of its arguments": _arguments,
    "the estimate": _estimate,
}
"""Each adds one part to the record, in this order."""
_READERS_OF_TEXT = (_values, _communication, _work, _buffers, _estimate)


def describe(execution: Execution, *, is_traced: bool = True) -> Record:
    backend, failures = execution.backend, list[Observation]()
    record = Record(
        execution.program.title,
        backend.info,
        f"XLA for {backend.name}",
        jax.__version__,
        ran=execution.options.runs,
        memory=execution.memory,
        remarks=tuple(execution.remarks),
        compiled=False,
        has_scopes=True,
        is_traced=is_traced,
        observations=tuple(execution.observations),
    )
    reading = Reading(execution)
    for part, read in READERS.items():
        with attempting(part, failures):
            record = read(record, reading) if is_traced or read in _READERS_OF_TEXT else record
    return _observing(record, *failures)


def preview_readers(execution: Execution, record: Record) -> previews.Readers:
    """A way to preview each input and output."""
    program = execution.program
    arrays = {("input", item.name): item.value for item in program.inputs}
    arrays |= {("output", x.name): array for x, array in zip(program.outputs, execution.outputs)}
    return {
        key: previews.reader(arrays[key], value.layout, value.copies_differ)
        for value in record.values
        if value.layout and (key := (value.role, value.name)) in arrays
    }
