"""State that comes back from a step sharded otherwise than it went in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardbook.analysis.findings.draft import Draft, grouped, placed
from shardbook.analysis.findings.replicas import whole_leaves
from shardbook.model.changes import Remedy, Respec
from shardbook.model.layout import Layout
from shardbook.model.notation import placement, variable_of
from shardbook.model.observations import Retrace
from shardbook.model.record import Record, Value
from shardbook.model.units import plural


class _Drifted(NamedTuple):
    name: str
    output: Value
    before: Layout
    after: Layout

    @property
    def ends(self) -> tuple[str, str]:
        return placement(self.before), placement(self.after)


def _drifted(record: Record) -> Iterator[_Drifted]:
    explained = {leaf.value.name for leaf in whole_leaves(record)}
    explained |= {seen.name for seen in record.observed(Retrace) if seen.cause == "off the mesh"}
    inputs = {value.name: layout for value, layout in placed(record.with_role("input"))}
    for value, after in placed(record.with_role("output")):
        name = value.state_of or ""
        is_free = name in inputs and name not in explained and value.requested is None
        if is_free and not inputs[name].same_placement(after):
            yield _Drifted(name, value, inputs[name], after)


def _remedies(group: list[_Drifted], first: _Drifted) -> list[Remedy]:
    """Either end may give way. The one that holds less is the likelier to be right."""
    out = tuple(Respec("output", x.output.name, x.before.spec) for x in group if x.before.spec)
    into = tuple(Respec("input", x.name, x.after.spec) for x in group if x.after.spec)
    is_smaller = first.after.bytes_per_device < first.before.bytes_per_device
    return [remedy for remedy in ((into, out) if is_smaller else (out, into)) if remedy]


def drift(record: Record) -> Iterator[Draft]:
    for group in grouped(_drifted(record), lambda each: variable_of(each.name)):
        first = max(group, key=lambda each: each.before.nbytes)
        alike = sum(each.ends == first.ends for each in group) - 1
        unlike = len(group) - 1 - alike
        headline = "{} goes in as {} and comes back as {}.".format(first.name, *first.ends)
        if alike:
            more = plural(alike, "more leaf", "more leaves")
            headline += f" So {'do' if alike > 1 else 'does'} {more}."
        if unlike:
            headline += f" {plural(unlike, 'leaf changes', 'leaves change')} in other ways."
        chooser = "Its type follows from" if record.mesh.explicit else "The compiler chose it from"
        yield Draft(
            first.name,
            first.output.line,
            headline,
            f"No spec asks for the result's sharding. {chooser} what it is computed with. The next "
            "step reshards it or compiles again.",
            cost_bytes=sum(each.before.bytes_per_device for each in group),
            evidence=["{}: {} → {}".format(x.name, *x.ends) for x in group if group[1:]],
            remedies=_remedies(group, first),
        )
