"""A layout as a few rules, and the spec that they give any array."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardbook.model.layout import Spec
from shardbook.model.outline import Form, Outline

Rule = tuple[int, ...]
"""For one mesh axis, groups in order. In each array, the axis splits the first that it can."""
Dims = tuple[tuple[int, ...], ...]
"""A spec with the mesh's axes by number."""
Wishes = tuple[tuple[bool, int], ...]
"""A rule's groups, each with whether an earlier one ever takes its place."""


class Choice(NamedTuple):
    sizes: tuple[int, ...]
    rules: tuple[Rule, ...]


class Splitting:
    def __init__(self, outline: Outline) -> None:
        self._ragged = outline.ragged
        self.beside: dict[int, set[int]] = defaultdict(set)
        """For each group, those that it meets in an operation or an argument."""
        for form in (*outline.inputs, *(x.indices for x in outline.operations if x.flops)):
            for group in form.groups:
                self.beside[group].update(form.groups)

    def wishes(self, rule: Rule) -> Wishes:
        return tuple((not self.beside[g].isdisjoint(rule[:n]), g) for n, g in enumerate(rule))

    def dims(self, form: Form, sizes: Sequence[int], wishes: Sequence[Wishes]) -> Dims:
        """An axis that stays on a dimension is major to one that leaves it, as in a gather."""
        found: list[tuple[int, ...]] = [()] * len(form.shape)
        own = [[wish for wish in each if wish[1] in form.groups] for each in wishes]
        for _, axis in sorted((each[0][0], axis) for axis, each in enumerate(own) if each):
            for _, group in own[axis]:
                dim = form.groups.index(group)
                count, size = math.prod(sizes[a] for a in (*found[dim], axis)), form.shape[dim]
                is_padded = group in self._ragged and not form.is_even and size >= 2 * count
                if size % count == 0 or is_padded:
                    found[dim] += (axis,)
                    break
        return tuple(found)

    def spec(self, form: Form, choice: Choice, axes: Sequence[str]) -> Spec:
        if form.fixed is not None:
            return form.fixed
        dims = self.dims(form, choice.sizes, list(map(self.wishes, choice.rules)))
        return tuple(tuple(axes[axis] for axis in entry) for entry in dims)
