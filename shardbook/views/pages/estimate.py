"""How long a step takes on a target."""

from __future__ import annotations

from shardbook.model.hardware import Estimate
from shardbook.model.record import Record
from shardbook.model.units import format_seconds
from shardbook.views.drawings import costs
from shardbook.views.render.document import Drawing, Fold, Notice, Paragraph, Part

_MOST_UNKNOWN = 5


def expected_time(estimate: Estimate) -> str:
    """And what bounds it. Empty if it is unknown."""
    bound = f"bound by {estimate.bound}" if estimate.bound else "and what bounds it is unknown"
    if not estimate.step and not estimate.complete:
        return ""
    if estimate.expected_seconds is None:
        return f"at least {format_seconds(estimate.step)} a step, {bound}"
    time = format_seconds(estimate.expected_seconds)
    return f"{'about' if estimate.complete else 'at least'} {time} a step, {bound}"


def _headline(estimate: Estimate) -> str:
    text = expected_time(estimate) or "unknown"
    if estimate.utilization:
        share = f"{estimate.utilization:.0%}" if estimate.utilization >= 0.01 else "under 1%"
        text += f", using {share} of the peak arithmetic"
    return f"{text}."


def _at_peak(estimate: Estimate) -> str:
    def at_least(part: str, seconds: float | None) -> str:
        if part not in estimate.may_grow or seconds is None:
            return f"{part} {format_seconds(seconds)}"
        return f"{part} at least {format_seconds(seconds)}" if seconds else f"{part} unknown"

    parts = {
        "communication": estimate.communication,
        "compute": estimate.compute,
        "memory": estimate.memory,
    }
    listed = ", ".join(at_least(part, seconds) for part, seconds in parts.items())
    return f"At peak rates: {listed}; with full overlap, {format_seconds(estimate.step)} a step."


def estimate_lines(record: Record) -> list[Part]:
    estimate = record.estimate
    if not estimate:
        return []
    parts: list[Part] = [Paragraph(_headline(estimate), lead=f"Estimate for {estimate.target}:")]
    if estimate.unknown:
        first, rest = estimate.unknown[:_MOST_UNKNOWN], estimate.unknown[_MOST_UNKNOWN:]
        said = Paragraph(f"{', '.join(first)}{', and more' if rest else ''}.", lead="Unknown:")
        folds = [Fold("Also unknown", list(map(Paragraph, rest)))] if rest else []
        parts.append(Notice("note", [said], folds))
    details = [_at_peak(estimate), *estimate.remarks, "Nothing was timed."]
    return [*parts, Paragraph(" ".join(details), "muted")]


def time_chart(record: Record) -> list[Drawing]:
    expected = record.estimate.expected if record.estimate else None
    if not expected or not expected.total:
        return []

    def describe() -> str:
        parts = (
            f"{name} {format_seconds(seconds)}" for name, seconds in costs.time_parts(expected)
        )
        return f"Where the time goes: {', '.join(parts)}."

    return [Drawing(lambda: costs.time_bars(expected), describe)]
