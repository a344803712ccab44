"""How a value is split, or why it differs between devices, while its body is still traced."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardbook.analysis.findings.draft import grouped, with_code
from shardbook.analysis.findings.manual import dropped_in_words
from shardbook.engine.interop import internals, jaxprs, unfinished, versions
from shardbook.engine.interop.aliases import Array, Equation, Jaxpr, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import syntax
from shardbook.engine.trace import whole_forms
from shardbook.engine.trace.blocks import REDUCTIONS, Axes, parts_of, reduced_axes, splits_in
from shardbook.engine.trace.dataflow import NOTHING, Facts, Scope
from shardbook.engine.trace.dropped import dropped_collectives, unused_calls
from shardbook.engine.trace.misaligned import CUTTING, Misalignments
from shardbook.engine.trace.sites import Attribution, Site, Sites
from shardbook.model.notation import axes_as_python
from shardbook.model.source import Expression
from shardbook.model.units import format_axes

_MOST_LINES = 4
_WITHOUT_A_SUM = ("argmax", "argmin", "reduce_and", "reduce_or", "reduce_prod")


class _Origin(NamedTuple):
    """Since this step a value varies along the axis, though that splits none of its dimensions."""

    site: Site
    axis: str
    kind: str
    """A "reduction", a "product", a "gather", or any "other"."""


def _split_axes(*facts: Facts) -> set[str]:
    return {axis for each in facts for axes in splits_in(each).values() for axis in axes}


def unsplit(facts: Facts, axes: Sequence[str]) -> list[str]:
    return [axis for axis in axes if axis not in _split_axes(facts)]


class BodySoFar(Misalignments):
    def __init__(self, body: unfinished.Body, cell_file: str | None) -> None:
        self.sizes, self._attribution = body.sizes, Attribution(cell_file)
        self._scope = Scope(manual=frozenset(body.sizes))
        self._reduced: dict[Expression, set[frozenset[str]]] = defaultdict(set)
        """The axes along which each call reduces. A helper may take unlike arrays."""
        self._order: dict[Site, int] = {}
        self._means: set[Site] = set()
        first, *inner = body.levels
        self._unused = unused_calls(first.jaxpr, self._attribution)
        super().__init__(Sites(first.jaxpr.replace(eqns=[], outvars=[]), self._attribution))
        specs = [None] * (len(first.jaxpr.invars) - len(body.in_specs)) + list(body.in_specs)
        blocks = zip(specs, first.jaxpr.invars)
        self._follow(first.jaxpr, [self.placed(*pair, self._scope.manual) for pair in blocks])
        for jaxpr, outer in inner:
            self._follow(jaxpr, [self._known(outer.get(v)) for v in jaxpr.invars])

    def _follow(self, jaxpr: Jaxpr, operands: Sequence[Facts]) -> list[Facts]:
        self.sites = Sites(jaxpr, self._attribution)
        return self._jaxpr(self.sites.jaxpr, operands, self._scope)

    def _known(self, variable: Var | None) -> Facts:
        return NOTHING if variable is None else self.of(variable)

    def of_value(self, value: Array) -> Facts:
        return self._known(unfinished.variable_of(value))

    def of_result(self, closed: Jaxpr, arguments: Sequence[Array]) -> Facts:
        """Of an expression that was traced again, on stand-ins for these values."""
        return self._follow(closed.jaxpr, list(map(self.of_value, arguments)))[0]

    def step(self, equation: Equation, operands: Sequence[Facts], scope: Scope) -> Facts:
        facts, name = super().step(equation, operands, scope), equation.primitive.name
        if not scope.site:
            return facts
        site, kind = scope.site.on_a_line, "other"
        is_written = site.calls and not site.backward
        self._order.setdefault(site, len(self._order))
        axes = (_split_axes(*operands) - _split_axes(facts)) & facts
        if name in internals.COLLECTIVE_KINDS or name == "axis_index":
            axes = set(jaxprs.collective_axes(equation))
            kind = "gather" if name == "all_gather" and is_written else kind
        elif name in (*REDUCTIONS, *_WITHOUT_A_SUM, "dot_general") and is_written:
            kind = "product" if name == "dot_general" else "reduction"
            self._reduced[site.calls[0]].add(frozenset(axes))
        elif name == "div" and (count := self.magnitude_of(equation.invars[1])):
            sums = (x.site for x in operands[0] if isinstance(x, _Origin) and x.kind == "reduction")
            self._means.update(x for x in sums if self._is_the_blocks_count(x, count))
        kept = {x for x in facts if not (isinstance(x, _Origin) and x.axis in axes)}
        varying = axes if kind == "gather" else axes & facts
        maker = self.sites.maker(equation.invars[0]) if name in CUTTING else None
        if maker and maker.primitive in internals.COLLECTIVE_KINDS:
            kept.discard(self._found.get((maker, None)))
        elif name in internals.COLLECTIVE_KINDS and (seen := self._found.get((site, None))):
            kept |= {seen} if math.prod(self.sizes[axis] for axis in seen.axes) > 1 else set()
        return frozenset(kept | {_Origin(site, axis, kind) for axis in varying})

    def _is_the_blocks_count(self, total: Site, count: float) -> bool:
        """Of its terms, or of its rows."""
        if total.primitive != "reduce_sum":
            return False
        equation = total.equation
        shape, facts = shape_of(equation.invars[0]), [self.of(equation.invars[0])]
        reduced = set(reduced_axes(equation, facts))
        rows = (shape[dim] for dim, axes in parts_of(equation, facts) if reduced & set(axes))
        return count in (math.prod(shape[dim] for dim in equation.params["axes"]), math.prod(rows))

    def why(self, facts: Facts, axes: Sequence[str]) -> str:
        """The steps since which it varies along these, and their fix. Empty if not known."""
        for call in dropped_collectives(self._unused):
            if set(axes) & set(jaxprs.collective_axes(call.site.equation)):
                headline, cause, fix = dropped_in_words(
                    call.site.collective, call.source, call.assigned
                )
                return f"{headline} {cause}\n{fix}"
        origins = [x for x in facts if isinstance(x, _Origin) and x.axis in axes]
        is_known = origins and all(x.kind != "other" for x in origins)
        if not is_known or {x.axis for x in origins} != set(axes):
            return ""
        origins.sort(key=lambda x: (self._order[x.site], axes.index(x.axis)))
        calls = grouped(origins, lambda x: x.site.calls[0])
        causes = list(dict.fromkeys(map(_in_words, calls)))
        changes = ((call[0].site, self._edits(call)) for call in calls)
        lines = whole_forms.statements(changes) if len(causes) <= _MOST_LINES else ()
        ways = [with_code(f"Write {where} so:", code) for where, code in lines]
        return "\n".join([*causes[:_MOST_LINES], *(ways or [self._advice(calls[0])])])

    def _is_mixed(self, site: Site) -> bool:
        return len(self._reduced[site.calls[0]]) > 1

    def _edits(self, call: Sequence[_Origin]) -> list[syntax.Edit]:
        (site, _, kind), axes = call[0], _axes_of(call)
        if kind == "gather":
            return whole_forms.typed_as_equal(site)
        if self._is_mixed(site):
            return []
        if kind == "product":
            return whole_forms.psum_around(site, axes)
        return whole_forms.edits_of(site, axes, is_mean=site in self._means)

    def _advice(self, call: Sequence[_Origin]) -> str:
        along = format_axes(_axes_of(call))
        if call[0].kind == "gather":
            return f"Use {versions.spell_invariant_gather(axes_as_python(_axes_of(call)))}."
        if self._is_mixed(call[0].site):
            return (
                "The same code also takes arrays that are split otherwise. Give each a collective "
                "over only the axes that split it."
            )
        if whole_forms.is_flax_norm(call[0].site):
            return f"Give the layer an axis_name, for {along}."
        if call[0].kind == "product":
            return f"Take jax.lax.psum of the product over {along}, before any bias."
        return f"Make the call outside shard_map, or first all_gather its operands over {along}."


def _axes_of(call: Sequence[_Origin]) -> Axes:
    return tuple(dict.fromkeys(x.axis for x in call))


def _in_words(call: Sequence[_Origin]) -> str:
    (site, _, kind), along = call[0], format_axes(_axes_of(call))
    if kind == "gather":
        return (
            f"all_gather on {site.source.where} gives equal values, but JAX types them as varying."
        )
    if kind == "product":
        return (
            f"A product on {site.source.where} sums over a dimension that {along} splits, so each "
            "device has only a part of it."
        )
    name = whole_forms.called(site) or "A reduction"
    return f"{name} on {site.source.where} covers only each device's block, along {along}."
