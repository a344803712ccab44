"""A pytree's specs as Python that stays readable, however many leaves there are."""

from __future__ import annotations

import pprint
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from shardbook.analysis.rules import rules_for
from shardbook.engine.cell import snippets
from shardbook.engine.interop import specs
from shardbook.engine.interop.trees import Leaf, Skeleton

_LONGEST_INLINE = 100


class Code(str):
    __repr__ = str.__str__


def is_plain(skeleton: Skeleton, name: str) -> bool:
    return all(x.kind in (dict, list, tuple) for x in skeleton.nodes if x.variable == name)


class SpecCode:
    """What is too long for its place gets a variable, which ``definitions`` then assigns."""

    def __init__(
        self, given: Skeleton, arguments: Sequence[str], unique: Callable[[str], str]
    ) -> None:
        self._given, self._arguments, self._unique = given, arguments, unique
        self._variables: dict[str, str] = {}
        self._has_rules = False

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
        paths = (specs.dotted(leaf._replace(variable=template)) for leaf in leaves)  # type: ignore[arg-type]
        rules = "".join(
            f"    {end!r}: {item},\n" for end, item in rules_for(dict(zip(paths, items))).items()
        )
        self._has_rules = True
        return self._named(f"{name}_specs", f"by_path({template}, {template!r}, {{\n{rules}}})")

    def definitions(self) -> list[str]:
        helper = ["", "", snippets.BY_PATH, ""] if self._has_rules else []
        return [*helper, *(f"{name} = {code}" for code, name in self._variables.items())]
