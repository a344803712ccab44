"""Ties compiled instructions back to equations, variables and the user's lines.

Each equation gets a numbered name scope. Scopes are only metadata, so the program is unchanged,
and XLA copies them to whatever it derives from the equation. Unlike the line numbers in HLO, they
read the same on every JAX version, and lead to the whole Python stack.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Jaxpr, Var
from shardbook.engine.reflect import code_files
from shardbook.model.source import Source

_MARK = re.compile(r"sb~(\d+)")
# Our marks, JAX's own scopes, and the subscripts that einsum makes a scope of.
_NOT_USERS = re.compile(r"sb~\d|(rematted_computation|checkpoint)$|[\w.]*(,[\w.,]*|->)")


class Attribution(NamedTuple):
    """Which of the user's lines an equation belongs to."""

    only_in: str | None = None
    """A file. A line elsewhere is put down to the line here that led to it."""
    fallback: Source = Source()
    """For whatever no line caused."""


@dataclass(eq=False)
class Site:
    number: int
    parent: Site | None
    attribution: Attribution
    equation: Equation = field(repr=False)

    @property
    def primitive(self) -> str:
        return self.equation.primitive.name

    def lineage(self) -> Iterator[Site]:
        site: Site | None = self
        while site:
            yield site
            site = site.parent

    @cached_property
    def source(self) -> Source:
        """The innermost line of the user's, or in a cell, the innermost line of the cell."""
        innermost = None
        for site in self.lineage():
            for code, offset in internals.frames(site.equation):
                if code_files.is_framework(code.co_filename):
                    continue
                line = internals.line_at(site.equation, code, offset)
                here = code_files.source_at(code, line)
                if self.attribution.only_in is None:
                    return here
                if code.co_filename == self.attribution.only_in:
                    via = f"{innermost.where}: {innermost.text}" if innermost else ""
                    return Source(line, here.text, via=via)
                innermost = innermost or here
        return self.attribution.fallback

    @cached_property
    def scope(self) -> str:
        """The user's named scopes, joined by slashes."""
        own = [name for name in internals.named_scopes(self.equation) if not _NOT_USERS.match(name)]
        return "/".join(filter(None, [self.parent.scope if self.parent else "", *own]))

    @cached_property
    def backward(self) -> bool:
        return any(internals.is_transposed(site.equation) for site in self.lineage())

    @property
    def is_manual(self) -> bool:
        return any(site.primitive == "shard_map" for site in self.lineage())

    @property
    def in_loop(self) -> bool:
        return any(site.primitive in ("scan", "while") for site in self.lineage())


class Sites:
    """A jaxpr with every equation marked, and the way back from the marks."""

    def __init__(self, jaxpr: Jaxpr, attribution: Attribution) -> None:
        self.all: list[Site] = []
        self.producer: dict[Var, Site] = {}
        self.attribution = attribution
        self.jaxpr = self._mark(jaxpr, None)

    def _mark(self, jaxpr: Jaxpr, parent: Site | None) -> Jaxpr:
        equations = []
        for equation in jaxprs.opened(jaxpr).eqns:
            site = Site(len(self.all), parent, self.attribution, equation)
            self.all.append(site)
            # Left unmarked, all calls of one of JAX's functions share one lowering.
            if equation.effects or not internals.is_jax_function(equation):
                equation = jaxprs.map_bodies(equation, lambda body, s=site: self._mark(body, s))  # type: ignore[misc]
            site.equation = internals.with_scope(equation, f"sb~{site.number}")
            equations.append(site.equation)
            self.producer.update(dict.fromkeys(equation.outvars, site))
        return jaxprs.with_equations(jaxpr, equations)

    def named_in(self, op_name: str) -> Site | None:
        """The site of an HLO ``op_name``. Merged instructions join theirs with semicolons."""
        marks = next(filter(None, map(_MARK.findall, op_name.split(";"))), None)
        return self.all[int(marks[-1])] if marks and int(marks[-1]) < len(self.all) else None

    def of(self, equation: Equation) -> Site | None:
        return self.named_in(internals.scopes_of(equation))

    def spread_names(self, given: dict[Var, str]) -> dict[tuple[Site | None, Var], str]:
        """Carries variables' names into inner jaxprs, and through casts and reshapes.

        The calls of one jitted helper share its variables, so a name is kept under the call.
        """
        names: dict[tuple[Site | None, Var], str] = {(None, v): name for v, name in given.items()}
        for site in self.all:
            equation = site.equation
            pairs = [
                pair
                for body in jaxprs.bodies(equation)
                for pair in zip(jaxprs.operands_of(equation, body), body.invars)
            ]
            # A loop's carry is its initial value for one iteration only.
            if site.primitive == "scan":
                constants, carry = internals.scan_arity(equation)
                del pairs[constants : constants + carry]
            elif site.primitive == "while":
                pairs = [
                    pair
                    for pair in pairs
                    if pair[0] not in equation.invars[-len(equation.outvars) :]
                ]
            inside: Site | None = site
            if site.primitive in internals.RELABELLING:
                pairs, inside = list(zip(equation.invars, equation.outvars)), site.parent
            for outer, inner in pairs:
                known = jaxprs.is_variable(outer) and inner not in given
                if known and (name := given.get(outer) or names.get((site.parent, outer))):
                    names.setdefault((inside, inner), name)
        return names
