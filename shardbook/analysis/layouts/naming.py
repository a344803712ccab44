"""A layout in plain words, from the names of the arguments that have each group."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from shardbook.analysis.layouts.ranking import Ranking
from shardbook.analysis.layouts.splitting import Choice
from shardbook.model.notation import variable_of
from shardbook.model.outline import Form, Outline

BATCH = "batch"
_SAY_NOTHING = frozenset({"kernel", "weight", "w", "value", "params", "embedding"})
_WORTH_A_WORD = 0.1
"""The least share of what an axis splits."""


def _keys(name: str) -> list[str]:
    """The words of a path, without the numbers of layers."""
    variable, *words = re.findall(r"[^\W\d]\w*", name) or [name]
    words = [re.sub(r"_\d+$", "_*", word) for word in words]
    return [variable, *([word for word in words if word not in _SAY_NOTHING] or words[-1:])]


class Naming:
    def __init__(
        self, outline: Outline, ranking: Ranking, names: Sequence[str], state: Container[str]
    ) -> None:
        """``names`` are those of the outline's inputs. ``state`` has those that come back."""
        self._ranking = ranking
        self._holders: dict[int, list[tuple[str, Form]]] = defaultdict(list)
        for name, form in zip(names, outline.inputs):
            for group in form.groups:
                self._holders[group].append((name, form))
        forms = (*ranking.live, *ranking.work)
        self._sizes = {
            group: size for form in forms for group, size in zip(form.groups, form.shape)
        }
        self._working = {group for form in ranking.work for group in form.groups}
        data = [x for name, x in zip(names, outline.inputs) if x.shape and name not in state]
        inner = {group for form in outline.inputs for group in form.groups[1:]}
        self._batch = next(
            (
                group
                for group in (form.groups[0] for form in data)
                if group not in inner and group not in outline.ragged
                if any(x.flops for x in outline.operations)
                and sum(share for x, share in ranking.work.items() if group in x.groups) > 0.5
            ),
            None,
        )
        homes = {group: self._home(group) for group in self._working & self._holders.keys()}
        claims = Counter(homes.values())
        self._homes = {group: home for group, home in homes.items() if home and claims[home] == 1}

    def _home(self, group: int) -> str:
        """The last key that its arrays' paths share, if they are several."""
        paths = [_keys(name)[1:] for name, _ in self._holders[group]]
        if len({tuple(path[-1:]) for path in paths}) < 2:
            return ""
        return next((key for key in paths[0][::-1] if all(key in path for path in paths)), "")

    def _largest(self, group: int) -> tuple[str, Form]:
        return max(self._holders[group], key=lambda pair: math.prod(pair[1].shape))

    def name(self, group: int) -> str:
        if group == self._batch:
            return BATCH
        if group in self._homes or not self._holders.get(group):
            return self._homes.get(group) or f"an inner dimension of {self._sizes.get(group, 1):,}"
        name, form = self._largest(group)
        dims, leaf = [g for g in form.groups if g in self._working], _keys(name)[-1]
        dims = list(form.groups) if len(form.groups) == 2 else dims
        if len(dims) == 2 and group in dims:
            return f"{('rows', 'columns')[dims.index(group)]} of {leaf}"
        return f"dimension {form.groups.index(group)} of {leaf}" if form.shape[1:] else leaf

    def _parts(self, choice: Choice) -> list[tuple[str, str]]:
        """For each axis, what work it splits, and what else."""
        ranking, parts = self._ranking, []
        each = (ranking.splits(choice, x) for x in (ranking.work, ranking.stored, ranking.live))
        for shares in zip(*each):
            work, stored, live = ([g for g in x if x[g] >= _WORTH_A_WORD] for x in shares)
            stored = [group for group in stored if shares[0].get(group, 0) < _WORTH_A_WORD / 10]
            live = [group for group in live if group not in (*shares[0], *shares[1])]
            asides = [f"{variable_of(self._largest(g)[0])} stored split" for g in stored[:1]]
            asides += [f"activations by {self.name(group)}" for group in live[:1]]
            main = " and ".join(dict.fromkeys(map(self.name, work[:2] or list(shares[0])[:1])))
            parts.append((main or "the same work", f" ({', '.join(asides)})" if asides else ""))
        return parts

    def words(self, choice: Choice) -> str:
        ways: dict[tuple[str, str], int] = defaultdict(lambda: 1)
        for part, size in zip(self._parts(choice), choice.sizes):
            ways[part] *= size
        each = (f"{main} over {n}{aside}" for (main, aside), n in ways.items() if n > 1)
        return ", ".join(each) or "all on one device"

    def axes(self, choice: Choice) -> tuple[str, ...]:
        """Names for a new mesh's axes."""
        seen, names = Counter[str](), []
        for groups in self._ranking.splits(choice, self._ranking.work):
            kind = "data" if next(iter(groups), None) == self._batch is not None else "model"
            seen[kind] += 1
            names.append(f"{kind}{seen[kind]}" if seen[kind] > 1 else kind)
        return tuple(names)
