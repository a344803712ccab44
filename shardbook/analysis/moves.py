"""Who sends what to whom: in a collective, and in a change of sharding."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardbook.model.flow import Buffer, Flow, Piece, Ribbon
from shardbook.model.layout import Block, Layout
from shardbook.model.record import Collective


def _letter(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else f"#{number}"


def collective_flow(collective: Collective) -> Flow | None:
    """What it means for the first group. Every group does the same."""
    if not collective.groups or collective.kind in ("unknown", "ragged-all-to-all"):
        return None
    group, kind = collective.groups[0], collective.kind
    n, ranks = len(group), range(len(group))
    parts = n if kind in ("reduce-scatter", "all-to-all") else 1
    # (sender, its part, receiver, its part)
    if kind == "collective-permute":
        routes = [(group.index(a), 0, group.index(b), 0) for a, b in collective.pairs if a in group]
    else:
        lands_in_order = kind in ("all-gather", "all-to-all")
        routes = [(i, j % parts, j, i * lands_in_order) for i in ranks for j in ranks]

    def label(sender: int, part: int) -> str:
        return _letter(sender) + (str(part) if parts > 1 else "")

    landed: list[dict[int, list[tuple[int, int]]]] = [{} for _ in ranks]
    for sender, part, receiver, place in routes:
        landed[receiver].setdefault(place, []).append((sender, part))

    def arrival(place: int, sources: list[tuple[int, int]]) -> Piece:
        names = [label(*source) for source in sources]
        text = "+".join(names if len(names) <= 4 else [names[0], "…", names[-1]])
        return Piece(place, 1, text, tuple(sender for sender, _ in sources))

    return Flow(
        tuple(
            Buffer(group[i], parts, tuple(Piece(p, 1, label(i, p), (i,)) for p in range(parts)))
            for i in ranks
        ),
        tuple(
            Buffer(
                device,
                max(len(got), 1),
                tuple(arrival(*item) for item in got.items()) or (Piece(0, 1, "0"),),
            )
            for device, got in zip(group, landed)
        ),
        tuple(
            Ribbon(
                group[i],
                group[j],
                part,
                place,
                1,
                i,
                f"{label(i, part)}: device {group[i]} → device {group[j]}",
            )
            for i, part, j, place in routes
        ),
    )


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
        for turn, (device, new) in enumerate(sorted(self.after.block_number.items())):
            (needed,) = self._overlap[:, new].nonzero()
            # Copies take turns, so that no one device sends everything.
            sources = owners[needed, turn % owners.shape[1]]
            sources[needed == self.before.block_number.get(device, -1)] = device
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
            tuple(Buffer(device, new_size, tuple(got)) for device, got in pieces.items()),
            tuple(ribbons),
        )
