"""What is probably wrong with a program, judged from its record."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from shardbook.analysis import compiler_messages
from shardbook.model.errors import ShardbookError, did_you_mean
from shardbook.model.layout import Layout
from shardbook.model.notation import placement, spec_as_python, spec_as_signature, variable_of
from shardbook.model.record import FINDING_CODES, Collective, Finding, Record, Value
from shardbook.model.units import format_axes, format_bytes, plural, some_of

T = TypeVar("T")
_SEVERITIES = ("error", "warning", "note")
_ASKS = ("output", "sharding_constraint", "reshard", "device_put")
_MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_ALWAYS_LARGE_BYTES = 2**20
_NEVER_LARGE_ELEMENTS = 256


def checked_codes(codes: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset(codes.replace(",", " ").split() if isinstance(codes, str) else codes)
    for code in sorted(chosen - set(FINDING_CODES), key=str):
        raise ShardbookError(
            f"There is no finding called {code}.{did_you_mean(str(code), FINDING_CODES)}\n"
            f"The codes are {', '.join(FINDING_CODES)}."
        )
    return chosen


def attach(record: Record, findings: Iterable[Finding], ignore: frozenset[str]) -> Record:
    kept = [finding for finding in dict.fromkeys(findings) if finding.code not in ignore]
    return replace(
        record, findings=tuple(sorted(kept, key=lambda f: _SEVERITIES.index(f.severity)))
    )


def derive(record: Record) -> Iterator[Finding]:
    yield from _full_gathers(record)
    yield from _loops(record)
    drifted = list(_drifted(record))
    yield from _drift(drifted)
    unhonoured = [value for value in record.values if _is_unhonoured(value)]
    yield from map(_unhonoured, unhonoured)
    yield from _replicated_outputs(record, {value.name for value, _ in drifted})
    yield from _replicated_leaves(record)
    memory = record.memory
    if record.estimate and memory and memory.capacity and memory.total > memory.capacity:
        yield compiler_messages.does_not_fit(memory.total, record.estimate.target)


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _total(collectives: Iterable[Collective]) -> int:
    return sum(collective.total_bytes for collective in collectives)


def _fsdp_gathers(record: Record, gathers: list[Collective]) -> list[Collective]:
    """Those that follow from sharded weights. The compiler may gather activations instead."""
    inputs = {value.name: (value, layout) for value, layout in _placed(record.with_role("input"))}
    weights = [c for c in gathers if c.name in inputs and c.consumer in _MATMULS]
    several = len({c.name for c in weights}) > 1
    repeated = any(c.in_loop or c.name != variable_of(c.name) for c in weights)
    # The plainest sign: one axis splits both a pytree's matrices and another argument's rows.
    in_trees = {
        (value.variable, axis)
        for value, layout in inputs.values()
        if value.name != value.variable and len(layout.shape) > 1
        for axes in layout.spec or ()
        for axis in axes
    }
    rows = {(v.variable, axis) for v, x in inputs.values() for axis in (x.spec or [()])[0]}
    shared = any(
        axis == other and tree != batch for tree, axis in in_trees for batch, other in rows
    )
    if not (several or repeated or (shared and record.flops)):
        return []
    return [
        c
        for c in gathers
        if c.consumer in _MATMULS or c.backward or not c.name or c.name != variable_of(c.name)
    ]


def _full_gathers(record: Record) -> Iterator[Finding]:
    gathers = [
        c for c in record.collectives if c.kind == "all-gather" and c.whole and not c.written
    ]
    # The gather behind a constraint that was not honoured is that finding's to explain.
    explained = {value.line for value in record.values if _is_unhonoured(value)}
    gathers = [c for c in gathers if not (c.consumer in _ASKS and c.source.line in explained)]
    noted = _fsdp_gathers(record, gathers)
    gathers = [c for c in gathers if c not in noted]
    if noted:
        first = next((c for c in noted if c.name), noted[0])
        yield Finding(
            "full-gather",
            variable_of(first.name),
            first.source.line,
            f"{some_of(c.name for c in noted if c.name) or 'Arrays'}: gathered whole where used, "
            f"as FSDP does on purpose ({plural(len(noted), 'all-gather')}, "
            f"{format_bytes(_total(noted))} sent per device).",
            "If this is not FSDP, split the weights along a dimension that their matmul keeps.",
            _total(noted),
            "note",
        )
    for group in _grouped(gathers, lambda c: (variable_of(c.name), c.consumer in _ASKS)):
        first = max(group, key=lambda c: c.total_bytes)
        asked = first.consumer in _ASKS
        what = some_of(c.name for c in group) if first.name else plural(len(group), "unnamed array")
        fix = (
            "Split it along a dimension that this line leaves alone, or rewrite the line in a "
            "form that works block by block, such as jnp.where with a mask."
        )
        if asked:
            fix = f"Keep {format_axes(first.axes)} in that spec if no device needs all of it."
        elif first.consumer == "shard_map":
            fix = (
                "Give it a spec in the signature (or in_specs), so that each device sees its block."
            )
        yield Finding(
            "full-gather",
            first.name,
            first.source.line,
            f"The compiler gathers {what} whole over {format_axes(first.axes)} for "
            f"{first.source.where}{', as its spec asks' * asked}: every device holds all "
            f"{format_bytes(first.result_bytes)}, and sends {format_bytes(_total(group))}.",
            fix,
            _total(group),
            "note" if asked else "warning",
        )


def _loops(record: Record) -> Iterator[Finding]:
    inside = [c for c in record.collectives if c.in_loop and not c.written and c.count != 1]
    for group in _grouped(inside, lambda c: c.count is None):
        first, each = group[0], sum(c.bytes_sent or 0 for c in group)
        open_ended = first.count is None
        what = some_of(f"{c.kind} over {format_axes(c.axes)}" for c in group)
        yield Finding(
            "collective-in-loop",
            first.name,
            first.source.line,
            f"The compiler communicates on every iteration of a loop: {what} "
            f"({some_of(c.source.where for c in group)}), {format_bytes(each)} per device "
            "each time."
            + (
                " All devices wait for the slowest."
                if open_ended
                else " That is usual for scanned layers."
            ),
            "Run the loop inside shard_map, so that each device loops on its own."
            if open_ended
            else "Reshard once before the loop, or keep partial results and combine them after it.",
            _total(group),
            "warning" if open_ended else "note",
        )


def _placed(values: Iterable[Value]) -> list[tuple[Value, Layout]]:
    return [(value, value.layout) for value in values if value.layout and value.layout.mesh]


def _drifted(record: Record) -> Iterator[tuple[Value, Layout]]:
    inputs = {value.name: layout for value, layout in _placed(record.with_role("input"))}
    for value, after in _placed(record.with_role("output")):
        before = inputs.get(value.state_of or "")
        if before and value.requested is None and not before.same_placement(after):
            yield value, before


def _how_to_ask(value: Value, layout: Layout) -> str:
    spec = layout.spec or ()
    if (
        value.name == value.variable
        and value.line is not None
        and value.name not in ("out", "result")
    ):
        return f"-> {value.name}{spec_as_signature(spec)}"
    return f"out_shardings, or with_sharding_constraint(…, {spec_as_python(spec)})"


def _drift(drifted: Sequence[tuple[Value, Layout]]) -> Iterator[Finding]:
    for group in _grouped(drifted, lambda pair: variable_of(pair[0].state_of or "")):
        value, before = max(group, key=lambda pair: pair[1].nbytes)
        assert value.layout
        others = f" So do {plural(len(group) - 1, 'more leaf', 'more leaves')}." * (len(group) > 1)
        yield Finding(
            "layout-drift",
            value.state_of or value.name,
            value.line,
            f"{value.state_of} goes in as {placement(before)} and comes back as "
            f"{placement(value.layout)}.{others} The next step reshards it or compiles again.",
            f"Ask for the same sharding on the way out: {_how_to_ask(value, before)}.",
            sum(layout.bytes_per_device for _, layout in group),
        )


def _is_unhonoured(value: Value) -> bool:
    layout = value.layout
    if not (layout and layout.mesh and value.requested):
        return False
    if not {axis for axes in value.requested for axis in axes} <= set(layout.mesh.axes):
        return False
    return any(have < layout.mesh.size(axes) for have, axes in zip(layout.counts, value.requested))


def _unhonoured(value: Value) -> Finding:
    assert value.layout and value.layout.mesh and value.requested
    layout, wanted = value.layout, value.layout.with_spec(value.requested, value.layout.mesh)
    reason, fix = "", "Put the constraint on the value that is returned, or give it an output spec."
    for dim, (size, count) in enumerate(zip(layout.shape, wanted.counts)):
        if size % count:
            unit = "rows" if dim == 0 else f"elements of dimension {dim}"
            reason = (
                f": {size} {unit} do not divide over "
                f"{format_axes(value.requested[dim])} = {count} devices"
            )
            fix = f"Pad dimension {dim} to {-(-size // count) * count}, or split another dimension."
    return Finding(
        "replicated",
        value.name,
        value.line,
        f"{value.name} is {'replicated' if layout.is_replicated else placement(layout)} despite "
        f"its constraint {placement(wanted)}{reason}.",
        fix,
        layout.bytes_per_device - wanted.bytes_per_device,
    )


def _replicated_outputs(record: Record, skip: set[str]) -> Iterator[Finding]:
    sharded: dict[tuple[int, ...], tuple[Value, Layout]] = {}
    whole = set()
    for value, layout in _placed(record.with_role("input")):
        if layout.is_split:
            sharded.setdefault(layout.shape, (value, layout))
        else:
            whole.add(layout.shape)
    found = [
        (value, layout)
        for value, layout in _placed(record.with_role("output"))
        if not layout.is_split
        and not layout.unreduced
        and value.requested is None
        and value.name not in skip
        # A result shaped like a replicated input, such as an updated weight, may well follow that.
        and layout.shape in sharded
        and not (layout.shape in whole and value.reads_inputs)
    ]
    for group in _grouped(found, lambda pair: pair[0].variable):
        value, layout = max(group, key=lambda pair: pair[1].nbytes)
        model, its_layout = sharded[layout.shape]
        where = "on every device" if layout.copies > 1 else "on one device"
        yield Finding(
            "replicated",
            value.name,
            value.line,
            f"{some_of(v.name for v, _ in group)}: whole {where} "
            f"({format_bytes(sum(x.nbytes for _, x in group))}), though nothing asked for that and "
            f"{model.name}, of the same shape, is {placement(its_layout)}.",
            f"Ask for the sharding: {_how_to_ask(value, its_layout)}. Or tie it to "
            f"{model.variable} with shardbook.shard_alike.",
            sum(x.nbytes - sharded[x.shape][1].bytes_per_device for _, x in group),
        )


def _replicated_leaves(record: Record) -> Iterator[Finding]:
    leaves = [
        pair for pair in _placed(record.with_role("input")) if pair[0].name != pair[0].variable
    ]
    split = [(value, layout) for value, layout in leaves if layout.is_split]
    twins = defaultdict(list)
    for value, layout in split:
        twins[layout.shape].append(value)
    for group in _grouped(leaves, lambda pair: pair[0].variable):
        matrices = [layout for _, layout in group if layout.is_split and len(layout.shape) > 1]
        # Large: as big as the smallest sharded matrix, or as any block of one.
        large = min(
            min((m.size for m in matrices), default=0),
            max((math.prod(m.shard_shape) for m in matrices), default=0),
        )
        found = []
        for value, layout in group:
            if not layout.is_replicated or layout.size < _NEVER_LARGE_ELEMENTS:
                continue
            among = any(x.is_split for _, x in group) and (
                layout.nbytes >= _ALWAYS_LARGE_BYTES
                or (len(layout.shape) > 1 and 0 < large <= layout.size)
            )
            mirrors = any(
                value.name.endswith(t.name.removeprefix(t.variable)) for t in twins[layout.shape]
            )
            if among or mirrors:
                found.append((value, layout))
        if found:
            value, layout = max(found, key=lambda pair: pair[1].nbytes)
            total = sum(x.nbytes for _, x in found)
            yield Finding(
                "replicated",
                value.name,
                value.line,
                f"{some_of(v.name for v, _ in found)}: whole on every device "
                f"({format_bytes(total)}), "
                "while leaves like it are sharded.",
                "Check that a sharding rule matches it. For optimizer state, pass out_shardings "
                "to the jit of its init.",
                total - total // layout.copies,
            )
