"""The first screen of a program with many arrays."""

from __future__ import annotations

from shardbook.analysis.folding import like_leaves
from shardbook.analysis.totals import Priced, Traffic, priced, traffic_by_axes
from shardbook.model.record import Record
from shardbook.model.units import format_bytes, format_seconds, plural
from shardbook.views.drawings import costs
from shardbook.views.drawings.bars import Bar, Piece, bar_chart
from shardbook.views.drawings.model_map import Leaves, bytes_by_split, model_map
from shardbook.views.pages import communication
from shardbook.views.pages.estimate import expected_time
from shardbook.views.render.document import Drawing, Paragraph, Part, Row

_MOST_ARRAYS_LISTED = 10
_MOST_AXES = 6
_MOST_ROWS = 6
_SLATE = "#8A9BB0"
"""The bars have labels, and colour is left to the map."""


def has_many_arrays(record: Record) -> bool:
    return sum(value.role != "intermediate" for value in record.values) > _MOST_ARRAYS_LISTED


def _costs(record: Record) -> str:
    memory, estimate = record.memory, record.estimate
    if not record.compiled:
        refused = any(finding.code == "does-not-fit" for finding in record.findings)
        return "It does not fit" if refused else "Its costs are unknown"
    held = format_bytes(memory.total) if memory else "an unknown amount"
    if not estimate:
        return (
            f"Each device holds {held} and sends {communication.sent(Traffic.of(priced(record)))}"
        )
    fits = {True: "It fits", False: "It does not fit", None: "It may not fit"}[
        memory.fits if memory else None
    ]
    room = f" of {format_bytes(memory.capacity)}" if memory and memory.capacity else ""
    time = expected_time(estimate)
    takes = f"takes {time}" if time else "its time is unknown"
    return f"{fits} {estimate.target} ({held}{room}), and {takes}"


def verdict(record: Record) -> list[Part]:
    """One sentence."""
    loud = [finding for finding in record.findings if finding.severity != "note"]
    if not loud:
        notes = f", only {plural(len(record.findings), 'note')}" if record.findings else ""
        return [Paragraph(f"there is no warning{notes}.", lead=f"{_costs(record)};")]
    worst = loud[0]
    which = f"the worst of {len(loud)} findings" if loud[1:] else f"the one {worst.severity}"
    text = f"{which} is {worst.code}: {worst.headline}"
    return [Paragraph(text, worst.severity, f"{_costs(record)};")]


def _chart(title: str, bars: list[Bar]) -> Drawing:
    listed = ", ".join(f"{bar.label} {bar.text}" for bar in bars)
    return Drawing(lambda: bar_chart(title, bars), lambda: f"{title}: {listed}.")


def _axis_bars(record: Record) -> list[Bar]:
    ranked = sorted(traffic_by_axes(record).items(), key=lambda pair: pair[1].cost, reverse=True)
    named = [(communication.axes_label(axes), traffic) for axes, traffic in ranked]
    if len(named) > _MOST_AXES:
        others = {axes for axes, _ in ranked[_MOST_AXES - 1 :]}
        rest: list[Priced] = [item for item in priced(record) if item.collective.axes in others]
        named[_MOST_AXES - 1 :] = [(f"{len(others)} more", Traffic.of(rest))]
    return [
        Bar(
            label,
            [Piece(traffic.seconds or 0 if record.estimate else traffic.sent, _SLATE)],
            communication.sent(traffic)
            + (f" in {format_seconds(traffic.seconds)}" if record.estimate else ""),
        )
        for label, traffic in named
    ]


def charts(record: Record) -> list[Part]:
    made = []
    if record.memory:
        bars = [
            Bar(costs.WORDS[category], [Piece(size, _SLATE)], format_bytes(size))
            for category, size in costs.by_category(record.memory).items()
            if size
        ]
        made.append(_chart("Memory on a device", bars))
    if record.collectives:
        made.append(_chart("Communication by mesh axis", _axis_bars(record)))
    return [Row(made)]


def picks(record: Record) -> dict[int, str]:
    """By a value's identity: what stands for it in a click."""
    return {id(value): str(number) for number, value in enumerate(record.values)}


def map_of_model(record: Record) -> list[Part]:
    """State is drawn once: as it goes in."""
    inputs, pick = record.with_role("input"), picks(record)
    names = {value.name for value in inputs}
    new = [v for v in record.with_role("output") if not v.state_of and v.name not in names]
    new = new if record.is_traced else []  # The text does not say which outputs are state.
    everything = [
        Leaves(group.name, first.layout, len(group.items), pick[id(first)], first.copies_differ)
        for group in like_leaves([*inputs, *new])
        if (first := group.first).layout and first.layout.bytes_per_device
    ]

    def describe() -> str:
        each = (f"{format_bytes(n)} {split}" for split, n in bytes_by_split(everything).items())
        return f"The model on a device: {', '.join(each)}."

    return [Drawing(lambda: model_map(everything), describe)] if everything else []


def costliest(record: Record) -> list[Part]:
    return communication.by_scope(record, _MOST_ROWS)
