"""Who sends what to whom: in a collective, and in a change of sharding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardbook.model.flow import Buffer, Flow, Piece, Ribbon
from shardbook.model.layout import Block, Layout
from shardbook.model.record import Collective

_MOST_DEVICES_IN_FULL = 8


def _shown_ranks(collective: Collective) -> list[int | None]:
    """A large group is its first three and its last, with None for the others."""
    size = len(collective.groups[0])
    if size <= _MOST_DEVICES_IN_FULL or collective.kind == "collective-permute":
        return list(range(size))
    return [0, 1, 2, None, size - 1]


def collective_flow(collective: Collective) -> Flow | None:
    """What it means for the first group. Every group does the same."""
    if not collective.groups or collective.kind in ("unknown", "ragged-all-to-all"):
        return None
    group, kind, ranks = collective.groups[0], collective.kind, _shown_ranks(collective)
    devices = [None if rank is None else group[rank] for rank in ranks]
    known = {at: device for at, device in enumerate(devices) if device is not None}
    is_cut = len(known) < len(ranks)
    parts = len(ranks) if kind in ("reduce-scatter", "all-to-all") else 1
    places = len(ranks) if kind in ("all-gather", "all-to-all") else 1
    # (sender, its part, receiver, its place), all as positions in the diagram
    if kind == "collective-permute":
        routes = [(group.index(a), 0, group.index(b), 0) for a, b in collective.pairs if a in group]
    else:
        routes = [(i, j % parts, j, i % places) for i in known for j in known]

    def label(sender: int, part: int) -> str:
        letter = "Z" if is_cut and sender == len(ranks) - 1 else chr(ord("A") + sender % 26)
        return letter + (str(ranks[part]) if parts > 1 else "")

    def held(sender: int, part: int) -> Piece:
        if part not in known:
            return Piece(part, 1, "…")
        return Piece(part, 1, label(sender, part), (sender,))

    landed = defaultdict(list)
    for sender, part, receiver, place in routes:
        landed[receiver, place].append((sender, part))

    def arrival(receiver: int, place: int) -> Piece:
        sources = landed[receiver, place]
        names = [label(*source) for source in sources]
        if len(names) > 4 or (is_cut and len(names) > 1):
            names = [names[0], "…", names[-1]]
        joined = "+".join(names)
        if names[1:] and collective.reduction in ("maximum", "minimum"):
            joined = f"{collective.reduction[:3]}({','.join(names)})"
        text = joined or ("…" if is_cut else "0")
        return Piece(place, 1, text, tuple(sender for sender, _ in sources))

    def side(length: int, piece: Callable[[int, int], Piece]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(device, length, tuple(piece(at, n) for n in range(length) if at in known))
            for at, device in enumerate(devices)
        )

    def tip(sender: int, part: int, receiver: int) -> str:
        return f"{label(sender, part)}: device {known[sender]} → device {known[receiver]}"

    ribbons = tuple(
        Ribbon(known[i], known[j], part, place, 1, i, tip(i, part, j))
        for i, part, j, place in routes
    )
    return Flow(side(parts, held), side(places, arrival), ribbons, as_lines=kind == "all-reduce")


@dataclass(frozen=True)
class Reshard:
    """The least that must move: each device receives only what it lacks, once."""

    before: Layout
    after: Layout

    @cached_property
    def devices(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.before.block_number, *self.after.block_number)))

    @cached_property
    def _overlap(self) -> np.ndarray:
        """Elements in common, as ``[old block, new block]``."""
        shared = np.ones((1, 1), np.int64)
        for dim in range(len(self.before.shape)):
            old, new = np.array(self.before.edges(dim)), np.array(self.after.edges(dim))
            along = np.minimum(old[:, 1:], new[:, 1]) - np.maximum(old[:, :1], new[:, 0])
            shared = np.kron(shared, along.clip(0))
        return shared

    @cached_property
    def routes(self) -> np.ndarray:
        """Rows of ``(src, dst, old block, elements)``, with ``src == dst`` for what stays."""
        owners = np.array([block.devices for block in self.before.blocks])
        found = [np.zeros((0, 4), np.int64)]
        turns = np.zeros(len(owners), np.int64)
        for device, new in sorted(self.after.block_number.items()):
            (needed,) = self._overlap[:, new].nonzero()
            # A block's copies take turns, so that no one device sends everything.
            sources = owners[needed, turns[needed] % owners.shape[1]]
            own = needed == self.before.block_number.get(device, -1)
            sources[own] = device
            turns[needed[~own]] += 1
            found.append(
                np.stack(
                    [sources, np.full_like(needed, device), needed, self._overlap[needed, new]], 1
                )
            )
        return np.concatenate(found)

    @cached_property
    def traffic(self) -> np.ndarray:
        """Bytes, as ``[sender, receiver]`` over the sorted devices."""
        order = np.sort(self.devices)
        matrix = np.zeros((len(order), len(order)), np.int64)
        src, dst, _, elements = self.routes[self.routes[:, 0] != self.routes[:, 1]].T
        size = np.ceil(elements * self.before.itemsize).astype(np.int64)
        np.add.at(matrix, (np.searchsorted(order, src), np.searchsorted(order, dst)), size)
        return matrix

    def flow(self) -> Flow:
        """Each block as a strip, cut into the parts that go to different places."""
        starts_old = self._overlap.cumsum(1) - self._overlap
        starts_new = self._overlap.cumsum(0) - self._overlap
        ribbons: list[Ribbon] = []
        pieces: dict[int, list[Piece]] = {device: [] for device in sorted(self.after.block_number)}
        for src, dst, old, size in self.routes.tolist():
            new = self.after.block_number[dst]
            pairs = zip(self.before.blocks[old].ranges, self.after.blocks[new].ranges)
            part = Block(tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in pairs), ()).index
            tip = (
                f"{part} stays on device {src}"
                if src == dst
                else f"{part}: device {src} → device {dst}"
            )
            ribbons.append(
                Ribbon(
                    src, dst, int(starts_old[old, new]), int(starts_new[old, new]), size, old, tip
                )
            )
            pieces[dst].append(Piece(int(starts_new[old, new]), size, part, (old,)))
        old_size, new_size = int(self._overlap[0].sum()), int(self._overlap[:, 0].sum())
        return Flow(
            tuple(
                Buffer(
                    device, old_size, (Piece(0, old_size, self.before.blocks[old].index, (old,)),)
                )
                for device, old in sorted(self.before.block_number.items())
            ),
            tuple(
                Buffer(device, new_size, tuple(got), self.after.block_on(device).index)
                for device, got in pieces.items()
            ),
            tuple(ribbons),
        )
