"""A pytree's specs as Python that stays readable, however many leaves there are."""

from __future__ import annotations

import pprint
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardbook.analysis.rules import rules_for
from shardbook.engine.cell import snippets
from shardbook.engine.interop import layouts
from shardbook.engine.interop.trees import HOLE, Leaf, Skeleton

_LONGEST_INLINE = 100
_MOST_SPELLED = 4


class Code(str):
    __repr__ = str.__str__


def is_plain(skeleton: Skeleton, name: str) -> bool:
    return all(x.kind in (dict, list, tuple) for x in skeleton.nodes if x.variable == name)


def _rules(leaves: Sequence[Leaf], items: Sequence[str]) -> str:
    steps = (tuple(jax.tree_util.keystr((key,)) for key in leaf.path) for leaf in leaves)
    rules = rules_for(dict(zip(steps, items)))
    return "{\n" + "".join(f"    {end!r}: {item},\n" for end, item in rules.items()) + "}"


class SpecCode:
    """What is too long for its place gets a variable, which ``definitions`` then assigns."""

    def __init__(
        self,
        given: Skeleton,
        arguments: Sequence[str],
        unique: Callable[[str], str],
        *,
        has_refs: bool,
    ) -> None:
        self._given, self._arguments, self._unique = given, arguments, unique
        self._has_refs = has_refs
        self._variables: dict[str, str] = {}
        self._helpers: dict[str, None] = {}

    def template(self, skeleton: Skeleton, name: str) -> str | None:
        """An argument with the same structure, since an output does not exist beforehand."""

        def structure(its: Skeleton, variable: str) -> list[Any]:
            return [node.structure for node in its.nodes if node.variable == variable]

        own, candidates = structure(skeleton, name), sorted(self._arguments, key=name.__ne__)
        return next((other for other in candidates if structure(self._given, other) == own), None)

    def _named(self, name: str, code: str) -> str:
        if code not in self._variables:
            self._variables[code] = self._unique(name)
        return self._variables[code]

    def literal(self, name: str, value: Any) -> str:
        if len(repr(value)) <= _LONGEST_INLINE:
            return repr(value)
        return self._named(
            name,
            f"(\n{textwrap.indent(pprint.pformat(value, width=96, sort_dicts=False), '    ')}\n)",
        )

    def tree(self, skeleton: Skeleton, leaves: Sequence[Leaf], items: Sequence[str]) -> str:
        """One item if all leaves agree, else a pytree of them."""
        if len(set(items)) == 1:
            return items[0]
        name = leaves[0].variable
        template = self.template(skeleton, name)
        if is_plain(skeleton, name):
            spelled = skeleton.only([name]).fill(map(Code, items))[name]
            if not template or len(repr(spelled)) <= _LONGEST_INLINE:
                return self.literal(f"{name}_specs", spelled)
        self.needs(snippets.FIRST_RULE, snippets.BY_PATH)
        return self._named(f"{name}_specs", f"by_path({template}, {_rules(leaves, items)})")

    def _are_all_arrays(self, skeleton: Skeleton, name: str | None) -> bool:
        """Whether JAX's own walk of the variable finds the traced arrays, and no others."""
        kept = [leaf.value for leaf in skeleton.kept if leaf.variable == name]
        is_regular = not (skeleton.is_cyclic or self._has_refs) and jax.tree_util.all_leaves(kept)
        return is_regular and not any(map(layouts.is_array, kept))

    def arrays(self, skeleton: Skeleton, leaves: Sequence[Leaf], variable: str) -> str:
        """A dict of one variable's arrays, by name."""
        name, names = leaves[0].variable, [leaf.name for leaf in leaves]
        if len(repr(names)) > _LONGEST_INLINE and self._are_all_arrays(skeleton, name):
            self.needs(snippets.ALL_ARRAYS)
            return f"all_arrays({variable}, {name!r})"
        self.needs(snippets.ARRAYS_OF)
        return f"arrays_of({variable}, {name!r}, {self.literal(f'{variable}_arrays', names)})"

    def by_name(self, skeleton: Skeleton, leaves: Sequence[Leaf], items: Sequence[str]) -> str:
        """A dict of one variable's items, by name."""
        name, spelled = leaves[0].variable, {x.name: Code(item) for x, item in zip(leaves, items)}
        template = self.template(skeleton, name)
        theirs = [x for x in self._given.leaves if x.variable == template and x.value is HOLE]
        is_alike = [x.path for x in theirs] == [x.path for x in leaves]
        if len(leaves) <= _MOST_SPELLED or not (
            is_alike and self._are_all_arrays(self._given, template)
        ):
            return self.literal(f"{name}_specs", spelled)
        self.needs(snippets.ALL_ARRAYS, snippets.FIRST_RULE, snippets.BY_NAME)
        return self._named(
            f"{name}_specs", f"by_name({template}, {name!r}, {_rules(leaves, items)})"
        )

    def needs(self, *helpers: str) -> None:
        self._helpers.update(dict.fromkeys(helpers))

    def definitions(self) -> list[str]:
        helpers = [line for helper in self._helpers for line in ("", "", helper.rstrip())]
        variables = [f"{name} = {code}" for code, name in self._variables.items()]
        return [*helpers, *(["", ""] if helpers and variables else []), *variables]
