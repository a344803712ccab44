"""Pages on what moves: in one collective, and in a change of sharding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardbook.analysis.moves import Reshard, collective_flow
from shardbook.model.flow import Buffer, Flow
from shardbook.model.notation import array_type, short_name
from shardbook.model.record import Collective
from shardbook.model.units import format_axes, format_bytes, format_ids, plural
from shardbook.views.drawings.grid import Grid
from shardbook.views.drawings.ribbons import flow_scene
from shardbook.views.drawings.traffic import Traffic
from shardbook.views.render.document import Drawing, Paragraph, Part, Row, Table

_MOST_DEVICES_AS_RIBBONS = 16
_MEANINGS = {
    "all-gather": "Every device ends with all the group's blocks, in order.",
    "all-reduce": "Every device ends with the {} of the group's blocks.",
    "reduce-scatter": "Each device keeps one part of the {} of the group's blocks.",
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
    return f"{short_name(collective.name, 32)} → {result}" if collective.name else result


def describe(collective: Collective) -> str:
    return f"{operation(collective)}, {moved(collective)}{times(collective)}"


def _labels(buffer: Buffer) -> str:
    return " ".join(piece.label for piece in buffer.pieces)


def _flow_drawing(flow: Flow, *, by_slice: bool = False) -> Drawing:
    def listing() -> str:
        if by_slice:
            rows = [[ribbon.tip] for ribbon in flow.ribbons if ribbon.src != ribbon.dst]
        else:
            rows = [
                [f"device {after.device}", _labels(before), "→ " + _labels(after)]
                if after.device is not None
                else ["…", "", ""]
                for before, after in zip(flow.senders, flow.receivers)
            ]
        return "\n".join("    " + line for line in Table((), rows).lines())

    return Drawing(lambda: flow_scene(flow), listing)


def _pairs_matrix(permute: Collective) -> Drawing:
    group = permute.groups[0]
    matrix = np.zeros((len(group), len(group)), np.int64)
    for src, dst in (pair for pair in permute.pairs if pair[0] in group):
        matrix[group.index(src), group.index(dst)] = permute.result_bytes
    return Traffic(matrix, group, "bytes", format_bytes).drawing()


def _scope(collective: Collective, flow: Flow | None) -> str:
    """Which devices the diagram shows."""
    group, others = collective.groups[0], len(collective.groups) - 1
    alike = f"; {plural(others, 'more group')} alike" if others else ""
    if flow and len(flow.senders) < len(group):
        return f" Shown for {len(flow.senders) - 1} of a group's {len(group):,} devices{alike}."
    return f" Shown for devices {format_ids(group)}{alike}." if others else ""


def collective_document(collective: Collective) -> list[Part]:
    maker = "JAX, for the gradient" if collective.inserted else "the compiler"
    origin = "written in your code" if collective.written else f"inserted by {maker}"
    source = collective.source
    parts: list[Part] = [
        Paragraph(
            f"{origin}, {source.label}. Each device sends {format_bytes(collective.bytes_sent)}.",
            lead=describe(collective) + ":",
        )
    ]
    if source.text:
        parts.append(
            Paragraph(source.text + (f"\n  through {source.via}" if source.via else ""), "code")
        )
    if collective.kind not in _MEANINGS or not collective.groups:
        return [*parts, Paragraph(collective.remark or "Its diagram is above.", "muted")]
    too_many = bool(collective.pairs) and collective.group_size > _MOST_DEVICES_AS_RIBBONS
    flow = None if too_many else collective_flow(collective)
    return [
        *parts,
        _flow_drawing(flow) if flow else _pairs_matrix(collective),
        Paragraph(
            _MEANINGS[collective.kind].format(collective.reduction or "combination")
            + _scope(collective, flow),
            "muted",
        ),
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
    moves = []
    if len(reshard.devices) <= _MOST_DEVICES_AS_RIBBONS and before.size:
        moves.append(_flow_drawing(reshard.flow(), by_slice=True))
    elif traffic.any():
        moves.append(Traffic(traffic, sorted(reshard.devices), "bytes", format_bytes).drawing())
    return [
        Paragraph(after.mesh.describe(), "muted"),
        Row(
            [
                Grid(name, layout, when, compact=True).drawing()
                for when, layout in (("before", before), ("after", after))
            ]
        ),
        Paragraph(least if traffic.any() else "nothing.", lead="The least that must move:"),
        Paragraph(actual, lead="What XLA does:"),
        *moves,
    ]
