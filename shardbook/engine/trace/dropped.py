"""Placings and collectives that are called as if they worked in place."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Jaxpr
from shardbook.engine.reflect import handed_on, syntax
from shardbook.engine.trace.sites import Attribution, Site
from shardbook.model.notation import is_assignable
from shardbook.model.observations import Rewritten
from shardbook.model.source import Expression, Source

_IN_PLACE = {*internals.PLACING, *internals.COLLECTIVE_KINDS}


class Dropped(NamedTuple):
    site: Site
    at: Expression
    """The statement's call."""
    name: str
    """Of its array, if that can be assigned."""

    @property
    def source(self) -> Source:
        cell = self.site.attribution.only_in
        if self.at.filename == cell:
            return replace(self.at.source, file="")
        return self.site.source if cell else self.at.source

    @property
    def is_direct(self) -> bool:
        """Not through a transformation, which may leave a result unused, as grad does the loss."""
        call, place = syntax.node_of(self.at), self.site.calls.index(self.at)
        if not place or handed_on.of_each_leaf(call):
            return True
        helper = self.site.calls[place - 1].source.function
        return syntax.name_called(call) == helper.rpartition(".")[2]

    @property
    def assigned(self) -> Rewritten | None:
        if not (self.name and (call := syntax.node_of(self.at))):
            return None
        edit = syntax.before(call, f"{self.name} = ")
        return self.site.as_made_by(self.at).statement_with([edit])


def unused_calls(jaxpr: Jaxpr, attribution: Attribution) -> list[Site]:
    """From before dead code is removed, and so with no place among a program's sites."""
    equations = list(jaxprs.walk(jaxpr))
    calls = [x for x in equations if x.primitive.name in _IN_PLACE]
    if not calls:
        return []
    ends = [jaxpr.outvars, *(body.outvars for x in equations for body in jaxprs.bodies(x))]

    def unused(among: Iterable[Equation], users: Iterable[Equation]) -> list[Equation]:
        taken = {id(v) for each in (*ends, *(x.invars for x in users)) for v in each}
        return [x for x in among if taken.isdisjoint(map(id, x.outvars))]

    # A pmean divides its sum.
    idle = set(map(id, unused((x for x in equations if x.primitive.name == "div"), equations)))
    users = (x for x in equations if id(x) not in idle)
    return [Site(-1, None, attribution, equation, {}) for equation in unused(calls, users)]


def statements_of(unused: Iterable[Site]) -> Iterator[Dropped]:
    """Those whose value a statement drops, if every call inside that only hands it on."""
    for site in unused:
        handing = itertools.takewhile(
            lambda x: syntax.taker_of(x) in ("", syntax.RETURN), site.calls
        )
        at = next(filter(syntax.is_a_statement, handing), None)
        if at and isinstance(syntax.node_of(at), ast.Call):
            array = handed_on.array_in(site.calls[: site.calls.index(at) + 1])
            name = ast.unparse(array) if array else ""
            yield Dropped(site, at, name if is_assignable(name) else "")


def dropped_collectives(unused: Iterable[Site]) -> list[Dropped]:
    """One for each statement."""
    own = (x for x in unused if x.primitive in internals.COLLECTIVE_KINDS and not x.backward)
    return list({x.at: x for x in statements_of(own) if x.is_direct}.values())
