"""A ragged exchange's buffer: row by row where it holds few, else slice by slice."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from shardbook.model.flow import Buffer, Piece
from shardbook.views.drawings.blocks import format_array, format_number

_MOST_ROWS_DRAWN_SINGLY = 64
_MOST_VALUES_LISTED = 8
Span = tuple[int, int, int]
"""A slice's start, size and colour."""


def clipped(start: int, size: int, length: int) -> tuple[int, int]:
    first = min(max(start, 0), length)
    return first, max(min(start + size, length) - first, 0)


def values_text(values: np.ndarray | None, start: int, size: int) -> str:
    if values is None:
        return ""
    start, size = clipped(start, size, len(values))
    text = format_array(values[start : start + min(size, _MOST_VALUES_LISTED)])
    return f"{text}…" if size > _MOST_VALUES_LISTED else text


def row_text(values: np.ndarray | None, device: int, row: int) -> str:
    value = (
        "" if values is None or not 0 <= row < len(values) else f" ({format_number(values[row])})"
    )
    return f"device {device}, row {row}{value}"


def are_few(moves: Iterable[tuple[int, int, int]]) -> bool:
    """Whether no device sends or gets too many rows. A move is a sender, a receiver and a size."""
    sent, got = Counter[int](), Counter[int]()
    for sender, receiver, size in moves:
        sent[sender] += max(size, 0)
        got[receiver] += max(size, 0)
    return max([0, *sent.values(), *got.values()]) <= _MOST_ROWS_DRAWN_SINGLY


def row_buffer(
    device: int,
    length: int,
    slices: Sequence[Span],
    values: np.ndarray | None,
    *,
    singly: bool,
    shows_unused: bool = True,
) -> Buffer:
    spans = [(*clipped(start, size, length), number) for start, size, number in slices]
    if not singly:
        return Buffer(device, length, tuple(Piece(a, n, str(n), (c,)) for a, n, c in spans if n))
    owners: dict[int, dict[int, None]] = defaultdict(dict)
    for start, size, number in spans:
        for row in range(start, start + size):
            owners[row][number] = None

    def label(row: int) -> str:
        if values is None or not (shows_unused or owners[row]):
            return "" if owners[row] else "·"
        return "?" if len(owners[row]) > 1 else format_number(values[row], digits=2)

    rows = range(length) if length <= _MOST_ROWS_DRAWN_SINGLY else sorted(owners)
    return Buffer(device, length, tuple(Piece(r, 1, label(r), tuple(owners[r])) for r in rows))
