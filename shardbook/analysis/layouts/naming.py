"""A layout in plain words, from the names of the arguments that have each group."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from shardbook.analysis.layouts.ranking import Ranking
from shardbook.analysis.layouts.splitting import Choice
from shardbook.model.notation import variable_of
from shardbook.model.outline import Form, Outline

BATCH = "batch"
_NOTHING = "the same work"
_SAY_NOTHING = frozenset({"kernel", "weight", "w", "value", "params", "embedding"})
_MOST = 2 / 3
_LONGEST_PARENT = 12
_WORTH_A_WORD = 0.1
"""The least share of what an axis splits."""


def _keys(name: str) -> list[str]:
    """The words of a path."""
    variable, *words = re.findall(r"[^\W\d]\w*", name) or [name]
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
        self._matrices = [(_keys(name), x) for name, x in zip(names, outline.inputs) if x.shape[1:]]
        forms = (*ranking.live, *ranking.work)
        self._sizes = {
            group: size for form in forms for group, size in zip(form.groups, form.shape)
        }
        self._working = {group for form in ranking.work for group in form.groups}
        data = [x for name, x in zip(names, outline.inputs) if x.shape and name not in state]
        inner = {group for form in outline.inputs for group in form.groups[1:]}
        shares = {
            group: sum(share for x, share in ranking.work.items() if group in x.groups)
            for group in (form.groups[0] for form in data)
            if group not in inner and group not in outline.ragged
        }
        has_products = any(x.flops for x in outline.operations)
        most = max(shares, key=lambda group: round(shares[group], 6), default=None)
        self._batch = most if has_products and most is not None and shares[most] > 0.5 else None
        homes = {group: self._home(group) for group in self._working & self._holders.keys()}
        claims = Counter(homes.values())
        self._homes = {group: home for group, home in homes.items() if home and claims[home] == 1}

    def _home(self, group: int) -> str:
        """The last key that its arrays' paths share, if they are several, and most under it."""
        paths = [_keys(name)[1:] for name, _ in self._holders[group]]
        if len({tuple(path[-1:]) for path in paths}) < 2:
            return ""
        home = next((key for key in paths[0][::-1] if all(key in path for path in paths)), "")
        under = [group in form.groups for keys, form in self._matrices if home in keys]
        return home if sum(under) > _MOST * len(under) else ""

    def _largest(self, group: int) -> tuple[str, Form]:
        """A weight, if any has the group."""
        return max(
            self._holders[group],
            key=lambda pair: (self._batch not in pair[1].groups, math.prod(pair[1].shape)),
        )

    def name(self, group: int) -> str:
        if group == self._batch:
            return BATCH
        if group in self._homes or not self._holders.get(group):
            return self._homes.get(group) or f"an inner dimension of {self._sizes.get(group, 1):,}"
        name, form = self._largest(group)
        dims, keys = [g for g in form.groups if g in self._working], _keys(name)
        leaf = ".".join(keys[-2:] if keys[2:] and len(keys[-2]) <= _LONGEST_PARENT else keys[-1:])
        leaf += name[len(re.sub(r"(\[\d+\])+$", "", name)) :]
        dims = list(form.groups) if len(form.groups) == 2 else dims
        if len(dims) == 2 and group in dims:
            return f"{('rows', 'columns')[dims.index(group)]} of {leaf}"
        return f"dimension {form.groups.index(group)} of {leaf}" if form.shape[1:] else leaf

    def _work(self, shares: dict[int, float]) -> str:
        """What an axis splits most, and what it splits in the operations that lack that."""
        if not shares:
            return _NOTHING
        first, *rest = (g for n, g in enumerate(shares) if not n or shares[g] >= _WORTH_A_WORD)
        named = (group for group in rest if self._holders.get(group))
        if (second := next(named, None)) is None or self.name(second) == self.name(first):
            return self.name(first)
        if second in self._ranking.splitting.beside[first]:
            return f"{self.name(first)} (elsewhere {self.name(second)})"
        return f"{self.name(first)} and {self.name(second)}"

    def words(self, choice: Choice) -> str:
        """How the work is split, and then what else is."""
        ranking = self._ranking
        ways, asides = (defaultdict[str, int](lambda: 1) for _ in range(2))
        each = (ranking.splits(choice, x) for x in (ranking.work, ranking.stored, ranking.live))
        for size, work, stored, live in zip(choice.sizes, *each):
            ways[self._work(work)] *= size
            only_stored = [g for g in stored if work.get(g, 0) < _WORTH_A_WORD / 10]
            if (share := sum(map(stored.__getitem__, only_stored))) >= _WORTH_A_WORD:
                whose = variable_of(self._largest(only_stored[0])[0])
                asides[f"{whose} {'' if share > _MOST else 'partly '}stored split"] *= size
            only_live = (g for g in live if g not in (*work, *stored) and live[g] >= _WORTH_A_WORD)
            for group in itertools.islice(only_live, 1):
                asides[f"activations split by {self.name(group)}"] *= size
        if set(ways) == {_NOTHING} and not asides:
            return "nothing split"
        by_size = sorted(ways.items(), key=lambda pair: (pair[0] != BATCH, -pair[1], pair[0]))
        main = ", ".join(f"{what} over {n}" for what, n in by_size if n > 1)
        rest = (f"{what} {n} ways" for what, n in asides.items() if n > 1)
        return "; ".join([main or "nothing split", *rest])

    def axes(self, choice: Choice) -> tuple[str, ...]:
        """Names for a new mesh's axes."""
        seen, names = Counter[str](), []
        for groups in self._ranking.splits(choice, self._ranking.work):
            kind = "data" if next(iter(groups), None) == self._batch is not None else "model"
            seen[kind] += 1
            names.append(f"{kind}{seen[kind]}" if seen[kind] > 1 else kind)
        return tuple(names)
