"""A report's JSON as a record. A key that the first release did not write is optional."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from shardbook.analysis.journeys import returns
from shardbook.hlo.devices import parse_sharding
from shardbook.model.changes import Figures, Tried
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.model.exchange import ARRAY_NAMES, Exchange
from shardbook.model.fields import Fields
from shardbook.model.hardware import Breakdown, Estimate, Hardware, SavedEstimate, Target
from shardbook.model.layout import Layout, Tiling, axes_in
from shardbook.model.mesh import MeshInfo
from shardbook.model.notation import itemsize_of, placement
from shardbook.model.record import (
    CATEGORIES,
    Activation,
    Blocks,
    Buffer,
    Collective,
    Finding,
    Memory,
    Record,
    Value,
)
from shardbook.model.source import Source
from shardbook.model.work import Work

_MOST_DEVICES = 2**16
_MOST_DIMENSIONS = 64
_ROWS_UNKNOWN = (
    "The file does not say how long an exchange's operand is, so unsent rows are not drawn."
)


def _mesh(saved: Fields, drawing: Fields) -> MeshInfo:
    shape = saved.get("mesh", Fields)
    axes = drawing.get("axes", [str], tuple(shape.data))  # A formatter may have sorted the keys.
    drawing.require(sorted(axes) == sorted(shape.data), "axes are not the mesh's")
    sizes = tuple(shape.get(axis, int) for axis in axes)
    count = math.prod(sizes)
    is_usable = min(sizes, default=1) > 0 and count <= _MOST_DEVICES and len(sizes) < 32
    saved.require(is_usable, f"mesh must have 1 to {_MOST_DEVICES:,} devices")
    devices = drawing.get("devices", [int], None)
    if devices is None:
        return MeshInfo(axes, sizes, tuple(range(count)), platform="", is_outline=True)
    processes = drawing.get("processes", [int], ())
    drawing.require(len(set(devices)) == len(devices) == count, "devices do not fill the mesh")
    drawing.require(len(processes) in (0, count), "processes do not fill the mesh")
    explicit, platform = drawing.get("explicit", [str], ()), drawing.get("platform", str, "")
    return MeshInfo(axes, sizes, devices, explicit, platform, processes)


def _shape(saved: Fields, key: str) -> Any:
    shape = saved.get(key, [int], None)
    is_usable = len(shape or ()) <= _MOST_DIMENSIONS and min(shape or [0]) >= 0
    saved.require(is_usable and math.prod(shape or ()) < 1e60, f"{key} is no shape")
    return shape


def _layout(saved: Fields, mesh: MeshInfo, unplaced: Layout) -> Layout | None:
    spec, unreduced = saved.get("spec", [[str]], None), saved.get("unreduced", [str], ())
    used = [*axes_in(spec), *unreduced]
    if spec is not None and set(used) <= set(mesh.axes):
        saved.require(
            len(spec) == len(unplaced.shape) and len(set(used)) == len(used), "spec is wrong"
        )
        layout = replace(unplaced.with_spec(spec, mesh), unreduced=unreduced)
        if layout.shard_shape == _shape(saved, "shard_shape"):
            return layout
    text, said = saved.get("xla", str, ""), saved.get("placement", str, "")
    tiling = (
        parse_sharding(text, len(unplaced.shape), len(mesh.devices)) if "devices" in text else None
    )
    if tiling and spec is None:
        devices = tuple(mesh.devices[place] for place in tiling.devices)
        return replace(unplaced, mesh=mesh, unnamed=Tiling(tiling.counts, devices))
    alone = replace(unplaced, mesh=mesh, unnamed=Tiling((1,) * len(unplaced.shape), mesh.devices))
    if len(mesh.devices) == 1 and placement(alone) == said:
        return alone
    is_whole = _shape(saved, "shard_shape") == unplaced.shape
    return replace(unplaced, whereabouts=said or "not on the mesh") if is_whole else None


def _value(saved: Fields, mesh: MeshInfo) -> Value:
    dtype, shape, block = (
        saved.get("dtype", str),
        _shape(saved, "shape"),
        _shape(saved, "shard_shape"),
    )
    saved.require(shape is not None or block is not None, "shape is missing")
    return Value(
        saved.get("name", str),
        saved.get("role", str),
        saved.get("line", int, None),
        dtype,
        block if shape is None else shape,
        None if shape is None else _layout(saved, mesh, Layout(shape, dtype, itemsize_of(dtype))),
        Blocks(mesh, mesh.axes) if shape is None else None,
        varying=_axes(saved, "varying", mesh),
        removed=saved.get("removed", bool, False),
        remark=saved.get("remark", str, ""),
        tied=saved.get("tied", [str], ()),
        state_of=saved.get("state_of", str, None),
        copies_differ=saved.get("copies_differ", bool, False),
    )


def _axes(saved: Fields, key: str, mesh: MeshInfo) -> Any:
    axes = saved.get(key, [str], None)
    saved.require(set(axes or ()) <= set(mesh.axes), f"{key} names no axis of the mesh")
    return axes


def _frame(saved: Fields) -> Source:
    place = saved.get("line", int, None), saved.get("code", str, ""), saved.get("file", str, "")
    return Source(*place, function=saved.get("function", str, ""))


def _whereabouts(saved: Fields) -> dict[str, Any]:
    stack, own = tuple(map(_frame, saved.get("stack", [Fields], ()))), _frame(saved)
    return {
        "source": next((x for x in stack[::-1] if (x.file, x.line) == (own.file, own.line)), own),
        "scope": saved.get("scope", str, ""),
        "stack": stack,
        "recomputed": saved.get("recomputed", bool, False),
    }


def _activation(saved: Fields, mesh: MeshInfo) -> Activation:
    where = _whereabouts(saved)
    saved.require(where["stack"], "stack is missing")
    return Activation(
        _value(saved, mesh), where["stack"], where["scope"], saved.count("count", int, None)
    )


def _site(saved: Fields) -> int:
    """Pairs a ragged all-to-all with its exchanges."""
    return 2 * saved.get("line", int, 0) + saved.get("backward", bool, False)


def _collective(saved: Fields) -> Collective:
    kind, dtype, shape = saved.get("kind", str), saved.get("dtype", str), _shape(saved, "shape")
    groups, pairs = saved.get("groups", [[int]]), saved.get("pairs", [[int]], ())
    saved.require(shape is not None, "shape is missing")
    saved.require(all(groups) and all(len(pair) == 2 for pair in pairs), "groups are wrong")
    group_of = {device: number for number, group in enumerate(groups) for device in group}
    saved.require(
        all(group_of.get(a) == group_of.get(b) for a, b in pairs), "pairs leave their groups"
    )
    return Collective(
        kind,
        saved.get("axes", [str]),
        groups,
        shape,
        dtype,
        itemsize_of(dtype),
        saved.count("count", int, None),
        name=saved.get("name", str, ""),
        written=saved.get("origin", str) == "written",
        backward=saved.get("backward", bool),
        pairs=pairs,
        remark=saved.get("remark", str, ""),
        site=_site(saved) if kind == "ragged-all-to-all" else None,
        inserted=saved.get("by_jax", bool, False),
        reduction=saved.get("reduction", str, ""),
        saved_bytes=saved.count("bytes_sent", int, None),
        **_whereabouts(saved),
    )


def _exchange(saved: Fields, collectives: tuple[Collective, ...]) -> Exchange:
    """The first release left its groups and sizes to its collective."""
    devices, arrays = (
        saved.get("devices", [int]),
        [saved.get(name, [[int]]) for name in ARRAY_NAMES],
    )
    slots = {len(row) for array in arrays for row in array}
    is_regular = devices and len(slots) == 1 and all(len(array) == len(devices) for array in arrays)
    saved.require(
        is_regular and len(set(devices)) == len(devices), "devices do not match its arrays"
    )
    arguments = np.array(arrays, np.int64).transpose(1, 0, 2)
    own = next((c for c in collectives if c.site == _site(saved) and c.shape), None)
    size = own.group_size if own else 1
    saved.require(
        size and not (len(devices) % size or min(slots) % size), "devices do not match its groups"
    )
    read, written = ((arguments[:, n] + arguments[:, 1]).max(initial=0) for n in (0, 2))
    row_bytes = round(math.prod(own.shape[1:]) * own.itemsize) if own else 0
    return Exchange(
        own.source if own else _frame(saved),
        saved.get("axes", [str], own.axes if own else ()),
        tuple(devices[start : start + size] for start in range(0, len(devices), size)),
        arguments,
        saved.count("operand_rows", int, int(read)),
        saved.count("output_rows", int, own.shape[0] if own else int(written)),
        saved.count("row_bytes", int, row_bytes),
        site=_site(saved),
        backward=saved.get("backward", bool),
        iteration=saved.get("iteration", int, None),
        name=saved.get("name", str, ""),
        recomputed=saved.get("recomputed", bool, False),
        answers=saved.count("answers", int, None),
    )


def _exchanges(
    saved: tuple[Fields, ...], collectives: tuple[Collective, ...]
) -> tuple[Exchange, ...]:
    found = tuple(_exchange(each, collectives) for each in saved)
    for fields, exchange in zip(saved, found):
        if (number := exchange.answers) is not None:
            is_right = number < len(found) and returns(found[number], exchange)
            fields.require(is_right, "answers names no dispatch")
    return found


def _tried(saved: Fields) -> Tried:
    pairs = [saved.get(key, list) for key in Figures._fields]
    saved.require(
        all(len(pair) == 2 for pair in pairs), "bytes_sent, memory and flops must be pairs"
    )
    sides = (Fields(dict(zip(Figures._fields, side)), saved.path) for side in zip(*pairs))
    return Tried(*(Figures(*(side.count(key, float, None) for key in side.data)) for side in sides))


def _finding(saved: Fields) -> Finding:
    severity, tried = saved.get("severity", str), saved.get("tried", Fields, None)
    saved.require(severity in ("error", "warning", "note"), "severity is unknown")
    return Finding(
        saved.get("code", str),
        saved.get("name", str, ""),
        saved.get("line", int, None),
        saved.get("message", str),
        saved.get("fix", str, ""),
        saved.get("cost_bytes", float, None),
        severity,
        saved.get("evidence", [str], ()),
        tried=tried and _tried(tried),
        fixed_cell=saved.get("fixed_cell", str, None),
    )


def _buffer(saved: Fields) -> Buffer:
    category = saved.get("category", str)
    saved.require(category in CATEGORIES, "category is unknown")
    facts = saved.get("name", str, ""), _shape(saved, "shape"), saved.get("dtype", str, "")
    return Buffer(category, saved.count("bytes"), *facts, **_whereabouts(saved))


def _memory(saved: Fields, drawing: Fields) -> Memory:
    course = drawing.get("course", [[int]], ())
    drawing.require(all(len(row) == len(CATEGORIES) - 1 for row in course), "course is wrong")
    memory = Memory(
        **{key: saved.count(key) for key in ("arguments", "outputs", "temporaries", "aliased")},
        capacity=saved.count("capacity", int, None),
        host=saved.count("host", int, 0),
        fits=saved.get("fits", bool, None),
        peak=tuple(map(_buffer, saved.get("peak", [Fields], ()))),
        course=course,
        is_narrowed=drawing.get("is_narrowed", bool, False),
    )
    saved.require(saved.count("total") == memory.total, "total is not the sum of its parts")
    return memory


def _target(saved: Fields) -> Target:
    text = saved.get("target", str)
    try:
        return parse_target(text)
    except ShardbookError:
        # Hardware that its author added. Nothing is priced again, so only the name matters.
        found = re.fullmatch(r"(?:(\d{1,9})\*)?(.*):(\d{1,9}(?:x\d{1,9})*)", text, re.DOTALL)
        saved.require(found, "target is no target")
        assert found
        hardware = Hardware(name=found[2], memory_bytes=1, flops=1, link_bandwidth=1, source="")
        return Target(hardware, tuple(map(int, found[3].split("x"))), int(found[1] or 1))


def _estimate(saved: Fields, drawing: Fields, collectives: tuple[Fields, ...]) -> Estimate:
    busy, waits = drawing.get("busy_seconds", [float], ()), drawing.get("waits", [Fields], ())
    exposed = tuple((wait.get("axes", [str]), wait.count("seconds", float)) for wait in waits)
    return SavedEstimate(
        _target(saved),
        tuple(each.count("estimated_seconds", float, None) for each in collectives),
        saved.count("communication_seconds", float),
        saved.count("compute_seconds", float, None),
        saved.get("complete", bool),
        saved.count("memory_seconds", float, None),
        expected=Breakdown(busy[0], busy[1], exposed) if len(busy) == 2 else None,
        utilization=saved.count("utilization", float, None),
        unknown=saved.get("unknown", [str], ()),
        may_grow=frozenset(drawing.get("may_grow", [str], ())),
        remarks=drawing.get("estimate_remarks", [str], ()),
        step=saved.count("step_seconds", float),
        expected_seconds=saved.count("expected_seconds", float, None),
        bound=saved.get("bound", str, None),
    )


def restored(saved: Fields) -> Record:
    drawing = saved.get("drawing", Fields, Fields({}))
    mesh, listed = _mesh(saved, drawing), saved.get("collectives", [Fields])
    collectives, exchanges = tuple(map(_collective, listed)), saved.get("exchanges", [Fields])
    findings = tuple(map(_finding, saved.get("findings", [Fields])))
    memory, estimate = saved.get("memory", Fields, None), saved.get("estimate", Fields, None)
    compiler, _, version = saved.get("compiler", str).partition(", JAX ")
    is_read = memory is not None and all(finding.code != "unreadable-hlo" for finding in findings)
    doubts = [_ROWS_UNKNOWN] if any("operand_rows" not in each.data for each in exchanges) else []
    return Record(
        drawing.get("title", str, ""),
        mesh,
        compiler,
        version,
        saved.get("ran", bool),
        tuple(_value(each, mesh) for each in saved.get("values", [Fields])),
        collectives,
        _exchanges(exchanges, collectives),
        findings,
        memory and _memory(memory, drawing),
        estimate=estimate and _estimate(estimate, drawing, listed),
        lines=drawing.get("lines", [str], ()),
        code=drawing.get("code", str, ""),
        remarks=(*drawing.get("remarks", [str], ()), *doubts),
        compiled=drawing.get("compiled", bool, is_read),
        work=Work((), 0, largest_temporary=drawing.count("largest_temporary", float, 0)),
        activations=tuple(_activation(x, mesh) for x in saved.get("activations", [Fields], ())),
        is_traced=drawing.get("is_traced", bool, True),
        has_scopes=drawing.get("has_scopes", bool, False),
    )
