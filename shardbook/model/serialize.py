"""A record as JSON. These keys are released: add to them, never change them."""

from __future__ import annotations

from typing import Any

from shardbook.model import notation
from shardbook.model.changes import Figures
from shardbook.model.exchange import ARRAY_NAMES, Exchange
from shardbook.model.hardware import Estimate
from shardbook.model.record import Activation, Buffer, Collective, Finding, Memory, Record, Value

FORMAT = 1
Json = dict[str, Any]


def value_to_dict(value: Value) -> Json:
    layout = value.layout
    per_device = value.blocks is not None and layout is None
    shard_shape = layout.shard_shape if layout else value.shape if per_device else None
    named = layout is not None and layout.spec is not None
    return {
        "name": value.name,
        "role": value.role,
        "line": value.line,
        "shape": None if per_device else list(value.shape),
        "dtype": value.dtype,
        "spec": [list(axes) for axes in layout.spec or ()] if layout and named else None,
        "shard_shape": None if shard_shape is None else list(shard_shape),
        "varying": None if value.varying is None else list(value.varying),
        "unreduced": list(layout.unreduced) if layout else [],
        "type": notation.jax_type(layout) if layout and named else None,
        "xla": notation.xla_annotation(layout) if layout and layout.mesh else None,
        "removed": value.removed,
        "tied": list(value.tied),
        "state_of": value.state_of,
        "copies_differ": value.copies_differ,
        "placement": notation.placement(layout) if layout else None,
        "remark": value.remark or None,
    }


def whereabouts_to_dict(item: Collective | Buffer | Activation) -> Json:
    frames = [
        {"function": x.function or None, "file": x.file or None, "line": x.line, "code": x.text}
        for x in item.stack
    ]
    return {"scope": item.scope or None, "stack": frames}


def activation_to_dict(activation: Activation) -> Json:
    where = whereabouts_to_dict(activation)
    return {**value_to_dict(activation.value), **where, "count": activation.count}


def collective_to_dict(collective: Collective, seconds: float | None) -> Json:
    entry = {
        "kind": collective.kind,
        "axes": list(collective.axes),
        "groups": [list(group) for group in collective.groups],
        "shape": list(collective.shape),
        "dtype": collective.dtype,
        "count": collective.count,
        "bytes_sent": collective.bytes_sent,
        "line": collective.source.line,
        "file": collective.source.file or None,
        "name": collective.name or None,
        "origin": "written" if collective.written else "compiler",
        "backward": collective.backward,
        "estimated_seconds": seconds,
        **whereabouts_to_dict(collective),
        "recomputed": collective.recomputed,
        "by_jax": collective.inserted,
        "reduction": collective.reduction or None,
        "remark": collective.remark or None,
    }
    if collective.kind == "collective-permute":
        entry["pairs"] = [list(pair) for pair in collective.pairs]
    return entry


def exchange_to_dict(exchange: Exchange) -> Json:
    keys = ("src", "dst", "src_offset", "dst_offset", "size")
    return {
        "line": exchange.source.line,
        "transfers": [dict(zip(keys, transfer)) for transfer in exchange.transfers],
        "backward": exchange.backward,
        "recomputed": exchange.recomputed,
        "iteration": exchange.iteration,
        "answers": exchange.answers,
        "devices": list(exchange.devices),
        "name": exchange.name or None,
        "file": exchange.source.file or None,
        "axes": list(exchange.axes),
        **{key: getattr(exchange, key) for key in ("operand_rows", "output_rows", "row_bytes")},
        **{name: exchange.arguments[:, i].tolist() for i, name in enumerate(ARRAY_NAMES)},
    }


def buffer_to_dict(buffer: Buffer) -> Json:
    return {
        "name": buffer.name or None,
        "category": buffer.category,
        "bytes": buffer.nbytes,
        "shape": None if buffer.shape is None else list(buffer.shape),
        "dtype": buffer.dtype or None,
        "line": buffer.source.line,
        "file": buffer.source.file or None,
        **whereabouts_to_dict(buffer),
        "recomputed": buffer.recomputed,
    }


def memory_to_dict(memory: Memory) -> Json:
    keys = ("arguments", "outputs", "temporaries", "aliased", "total", "capacity", "host", "fits")
    peak = list(map(buffer_to_dict, memory.peak))
    return {**{key: getattr(memory, key) for key in keys}, "peak": peak}


def estimate_to_dict(estimate: Estimate) -> Json:
    return {
        "target": str(estimate.target),
        "communication_seconds": estimate.communication,
        "compute_seconds": estimate.compute,
        "memory_seconds": estimate.memory,
        "exposed_seconds": estimate.at_peak and float(estimate.at_peak.waiting),
        "step_seconds": estimate.step,
        "expected_seconds": estimate.expected_seconds,
        "utilization": estimate.utilization,
        "bound": estimate.bound,
        "complete": estimate.complete,
        "unknown": list(estimate.unknown),
        "source": estimate.target.hardware.source,
    }


def finding_to_dict(finding: Finding) -> Json:
    keys = ("code", "name", "line", "message", "fix", "cost_bytes", "severity", "fixed_cell")
    tried = finding.tried and dict(zip(Figures._fields, map(list, zip(*finding.tried))))
    facts = {key: getattr(finding, key) for key in keys}
    return {**facts, "tried": tried, "evidence": list(finding.evidence)}


def drawing_to_dict(record: Record) -> Json:
    """What only the pictures need."""
    mesh, memory, estimate = record.mesh, record.memory, record.estimate
    expected = estimate and estimate.expected
    return {
        "title": record.title,
        "axes": list(mesh.axes),
        "devices": list(mesh.devices),
        "explicit": list(mesh.explicit),
        "platform": mesh.platform,
        "processes": list(mesh.processes),
        "compiled": record.compiled,
        "is_traced": record.is_traced,
        "has_scopes": record.has_scopes,
        "lines": list(record.lines),
        "code": record.code,
        "remarks": list(record.remarks),
        "course": list(map(list, memory.course)) if memory else [],
        "is_narrowed": bool(memory and memory.is_narrowed),
        "largest_temporary": record.work.largest_temporary if record.work else 0,
        "estimate_remarks": list(estimate.remarks) if estimate else [],
        "may_grow": sorted(estimate.may_grow) if estimate else [],
        "busy_seconds": [expected.compute, expected.memory] if expected else [],
        "waits": [{"axes": list(a), "seconds": s} for a, s in expected.exposed] if expected else [],
    }


def record_to_dict(record: Record) -> Json:
    memory, estimate = record.memory, record.estimate
    seconds = estimate.each if estimate else (None,) * len(record.collectives)
    return {
        "format": FORMAT,
        "mesh": record.mesh.shape,
        "compiler": f"{record.compiler}, JAX {record.jax_version}",
        "ran": record.ran,
        "values": list(map(value_to_dict, record.values)),
        "collectives": list(map(collective_to_dict, record.collectives, seconds)),
        "exchanges": list(map(exchange_to_dict, record.exchanges)),
        "findings": list(map(finding_to_dict, record.findings)),
        "memory": memory and memory_to_dict(memory),
        "estimate": estimate and estimate_to_dict(estimate),
        "activations": [activation_to_dict(a) for a in record.activations if not a.is_alias],
        "drawing": drawing_to_dict(record),
    }
