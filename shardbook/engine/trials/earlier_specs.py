"""For Explicit splits that clash: the earlier spec that is at odds, and what it should be."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardbook.engine.diagnosis.scene import Answer, Meeting, Side
from shardbook.engine.interop.dimensions import bytes_of, shape_of
from shardbook.engine.read.causes import constraints
from shardbook.engine.trace.program import Program
from shardbook.engine.trials.spec_origins import SpecOrigin, SpecOrigins
from shardbook.model.changes import Constrain, Remedy, Respec
from shardbook.model.layout import Spec, axes_in, with_axes
from shardbook.model.notation import path_of, spec_as_python
from shardbook.model.units import format_axes


class Suspect(NamedTuple):
    cause: str
    remedy: Remedy
    program: Program | None
    """The part that was traced, with the line to change."""


def _mended(origin: SpecOrigin, wanted: Mapping[int, tuple[str, ...]]) -> Spec:
    """A dimension that gives up its axes takes those that came in, or else those it displaced."""
    old = spec = origin.spec
    for dim, axes in wanted.items():
        spec = with_axes(with_axes(spec, None, spec[dim]), dim, axes)
    for dim in (dim for dim, axes in enumerate(old) if axes and not spec[dim]):
        choices = [*origin.incoming[dim : dim + 1], *old]
        free = (axes for axes in choices if axes and set(axes).isdisjoint(axes_in(spec)))
        spec = with_axes(spec, dim, next(free, ()))
    return spec


def _kind(leaf: str) -> list[str]:
    """Its path, whatever the layer."""
    return [re.sub(r"\d+", "", key) for key in path_of(leaf)[1:]]


def _like(leaf: SpecOrigin, inputs: Sequence[SpecOrigin]) -> list[SpecOrigin]:
    """The same weight in other layers, and its optimizer state."""
    kind, aval = _kind(leaf.name), leaf.variable.aval
    alike = (x for x in inputs if (x.variable.aval.shape, x.spec) == (aval.shape, leaf.spec))
    return [x for x in alike if x is leaf or (any(kind) and _kind(x.name)[-len(kind) :] == kind)]


def _peers(leaf: SpecOrigin, inputs: Sequence[SpecOrigin]) -> list[SpecOrigin]:
    """The others of its shape."""
    own, shape = _like(leaf, inputs), shape_of(leaf.variable)
    return [x for x in inputs if shape_of(x.variable) == shape and x not in own]


def _first_new_split(old: Spec, new: Spec) -> int:
    return next(dim for dim, axes in enumerate(new) if axes not in ((), old[dim]))


def _what_it_does(old: Spec, new: Spec) -> str:
    axes = new[dim := _first_new_split(old, new)]
    places = (place for place, own in enumerate(old) if set(own) & set(axes))
    if (elsewhere := next(places, dim)) != dim:
        return f"has {format_axes(axes)} on dimension {elsewhere} and not on {dim}"
    if old[dim]:
        return f"splits dimension {dim} over {format_axes(old[dim])} and not {format_axes(axes)}"
    return f"leaves dimension {dim} whole"


class _Lead:
    """An origin, with what the refused expression makes of it."""

    def __init__(self, origin: SpecOrigin, origins: SpecOrigins, side: Side) -> None:
        self.origin, self._inputs, self._name = origin, origins.inputs, side.name or "An operand"
        self._is_direct = origins.is_an_input(side)
        self._needed_whole = {dim for dim in origins.worked_along(origin) if not origin.spec[dim]}
        self._peers = [] if origin.written else _peers(origin, self._inputs)
        self.wanted: dict[int, tuple[str, ...]] = {}
        """For a dimension, the other split that it meets."""
        self.matched: set[int] = set()
        """The dimensions that meet the split that they have."""

    def support(self, spec: Spec) -> int:
        """The splits that come in and stay in place; for an input, its peers with this spec."""
        kept = sum(1 for axes, own in zip(self.origin.incoming, spec) if axes and axes == own)
        return kept + sum(x.spec == spec for x in self._peers)

    def _is_better(self, new: Spec) -> bool:
        old, origin = self.origin.spec, self.origin
        if new == old or not set(axes_in(old)) <= set(axes_in(new)):
            return False
        if origin.written and any(new[dim] for dim in self._needed_whole):
            return False
        # An input that the line itself names needs no tracing back, unless it is one of many.
        if self._is_direct and not _kind(self.origin.name):
            return False
        # The second weight of a pair is split otherwise than its peers, to suit what it meets.
        if not self.origin.written and any(old[dim] != new[dim] for dim in self.matched):
            return False
        only_adds = all(before in ((), after) for before, after in zip(old, new))
        return self.support(new) > self.support(old) or (only_adds and not self._is_direct)

    def specs(self) -> list[Spec]:
        """None gives up an axis, or moves one away from where others have it."""
        old, origin = self.origin.spec, self.origin
        moved = ((dim, x) for dim, x in enumerate(origin.incoming) if set(x) & set(axes_in(old)))
        usual = (x.spec for x in self._peers if {*axes_in(x.spec)} == {*axes_in(old)})
        choices = [_mended(origin, self.wanted), _mended(origin, dict(moved)), *usual]
        return list(filter(self._is_better, dict.fromkeys(choices)))

    def rank(self, spec: Spec) -> tuple[bool, int, int, int]:
        """Between equals, the outer split stays: that of a batch's rows, or of heads."""
        origin = self.origin
        gain = self.support(spec) - self.support(origin.spec)
        outermost = _first_new_split(origin.spec, spec)
        return not origin.written, -gain, outermost, -bytes_of(origin.variable)

    def suspect(self, spec: Spec) -> Suspect | None:
        origin = self.origin
        fault = f"whose spec {spec_as_python(origin.spec)} {_what_it_does(origin.spec, spec)}"
        if not origin.written:
            peer = next((f", unlike {x.name}" for x in self._peers if x.spec == spec), "")
            remedy = tuple(Respec("input", x.name, spec) for x in _like(origin, self._inputs))
            how = "is" if self._is_direct else "has its type from"
            start = (
                "The odd one is the input" if self._name == origin.name else f"{self._name} {how}"
            )
            return Suspect(f"{start} {origin.name}, {fault}{peer}.", remedy, None)
        program, site = origin.written
        change = constraints.rewritten(program, site, origin.variable, spec, is_typed=True)
        if not change:
            return None
        what = "reshard" if isinstance(change, Constrain) else "out_sharding"
        is_here = change.at.filename == program.sites.attribution.only_in
        where = f"line {change.at.source.line}" if is_here else change.at.source.where
        cause = f"{self._name} has its type from the {what} on {where}, {fault}."
        return Suspect(cause, (change,), program)


def _leads(meetings: Sequence[Meeting], origins: SpecOrigins) -> list[_Lead]:
    leads: dict[SpecOrigin, _Lead] = {}
    for sides in meetings:
        for side in (x for x in sides if x.array is not None):
            others = [x.axes for x in sides if x.axes and x is not side]
            for origin, dim in origins.of(side):
                lead = leads[origin] = leads.get(origin) or _Lead(origin, origins, side)
                if side.axes in others:
                    lead.matched.add(dim)
                if axes := next((x for x in others if x != side.axes), ()):
                    lead.wanted[dim] = axes
    return list(leads.values())


def suspects(answer: Answer, inputs: Sequence[str], cell: str | None) -> Iterator[Suspect]:
    """The likeliest first."""
    if arrays := [x.array for sides in answer.meetings for x in sides if x.array is not None]:
        leads = _leads(answer.meetings, SpecOrigins(answer.frame, arrays, inputs, cell))
        choices = [(lead, spec) for lead in leads for spec in lead.specs()]
        choices.sort(key=lambda choice: choice[0].rank(choice[1]))
        yield from filter(None, (lead.suspect(spec) for lead, spec in choices))
