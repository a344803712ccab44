"""Pages on what moves: in one collective, and in a change of sharding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardbook.analysis.moves import Reshard, collective_flow
from shardbook.model.flow import Flow
from shardbook.model.notation import array_type
from shardbook.model.record import Collective
from shardbook.model.units import format_axes, format_bytes, format_ids, plural
from shardbook.views.document import Drawing, Paragraph, Part, Row, Table
from shardbook.views.grid import Grid
from shardbook.views.ribbons import flow_scene
from shardbook.views.scene import shortened
from shardbook.views.traffic import traffic_drawing

_MOST_DEVICES_AS_RIBBONS = 16
_MEANINGS = {
    "all-gather": "Every device ends with all the group's blocks, in order.",
    "all-reduce": "Every device ends with the sum (or maximum, or minimum) of the group's blocks.",
    "reduce-scatter": "The blocks are summed, and each device keeps one part of the sum.",
    "all-to-all": (
        "Each device cuts its block into parts, and sends part j to the group's device j."
    ),
    "collective-permute": (
        "Each device sends its block to one other. One that gets nothing holds zeros."
    ),
}


def operation(collective: Collective) -> str:
    return collective.kind + (f" over {format_axes(collective.axes)}" if collective.axes else "")


def times(collective: Collective) -> str:
    return (
        ""
        if collective.count == 1
        else f" × {'?' if collective.count is None else collective.count}"
    )


def moved(collective: Collective) -> str:
    """The array, and the result on one device."""
    result = array_type(collective.dtype, collective.shape)
    return f"{shortened(collective.name, 32)} → {result}" if collective.name else result


def describe(collective: Collective) -> str:
    return f"{operation(collective)}, {moved(collective)}{times(collective)}"


def _flow_drawing(flow: Flow, *, by_slice: bool = False) -> Drawing:
    def listing() -> str:
        held = {b.device: " ".join(piece.label for piece in b.pieces) for b in flow.senders}
        rows = [
            [
                f"device {b.device}",
                held.get(b.device, ""),
                "→ " + " ".join(p.label for p in b.pieces),
            ]
            for b in flow.receivers
        ]
        if by_slice:
            rows = [[ribbon.tip] for ribbon in flow.ribbons if ribbon.src != ribbon.dst]
        return "\n".join("    " + line for line in Table((), rows).lines())

    return Drawing(lambda: flow_scene(flow), listing)


def _matrix_of(collective: Collective) -> Drawing:
    group = collective.groups[0]
    matrix = 1 - np.eye(len(group), dtype=np.int64)
    if collective.pairs:
        matrix[:] = 0
        for src, dst in (pair for pair in collective.pairs if pair[0] in group):
            matrix[group.index(src), group.index(dst)] = 1
    share = len(group) if collective.kind in ("all-gather", "all-to-all") else 1
    return traffic_drawing(
        matrix * (collective.result_bytes // share), group, "bytes", format_bytes
    )


def collective_document(collective: Collective) -> list[Part]:
    origin = "written" if collective.written else "inserted by the compiler"
    source = collective.source
    parts: list[Part] = [
        Paragraph(
            f"{origin}, {source.where}. Each device sends {format_bytes(collective.bytes_sent)}.",
            lead=describe(collective) + ":",
        )
    ]
    if source.text:
        parts.append(
            Paragraph(source.text + (f"\n  through {source.via}" if source.via else ""), "code")
        )
    if collective.kind not in _MEANINGS or not collective.groups:
        return [*parts, Paragraph(collective.remark or "Its diagram is above.", "muted")]
    flow = (
        collective_flow(collective) if collective.group_size <= _MOST_DEVICES_AS_RIBBONS else None
    )
    others = len(collective.groups) - 1
    scope = (
        f" Shown for devices {format_ids(collective.groups[0])}; "
        f"{plural(others, 'more group')} alike."
    ) * bool(others)
    return [
        *parts,
        _flow_drawing(flow) if flow else _matrix_of(collective),
        Paragraph(_MEANINGS[collective.kind] + scope, "muted"),
    ]


def reshard_document(
    name: str, reshard: Reshard, compiled: Sequence[Collective] | str
) -> list[Part]:
    """``compiled`` is what XLA does, or why that is not known."""
    before, after, traffic = reshard.before, reshard.after, reshard.traffic
    assert after.mesh
    least = (
        f"{format_bytes(traffic.sum())} in all, at most "
        f"{format_bytes(traffic.sum(axis=0).max())} into one device."
    )
    if isinstance(compiled, str):
        actual = compiled
    elif compiled:
        each = sum(collective.total_bytes for collective in compiled)
        senders = [
            sum(a != b for a, b in c.pairs) if c.pairs else len(after.mesh.devices)
            for c in compiled
        ]
        total = sum(collective.total_bytes * count for collective, count in zip(compiled, senders))
        actual = (
            f"{format_bytes(total)} in all, up to {format_bytes(each)} from one "
            f"device: {', then '.join(map(operation, compiled))}."
        )
    else:
        actual = "no communication."
    few = len(reshard.devices) <= _MOST_DEVICES_AS_RIBBONS and before.size
    return [
        Paragraph(after.mesh.describe(), "muted"),
        Row([Grid(name, before, "before").drawing(), Grid(name, after, "after").drawing()]),
        Paragraph(least if traffic.any() else "nothing.", lead="The least that must move:"),
        Paragraph(actual, lead="What XLA does:"),
        _flow_drawing(reshard.flow(), by_slice=True)
        if few
        else traffic_drawing(traffic, sorted(reshard.devices), "bytes", format_bytes),
    ]
