"""Buffers before, buffers after, and the slices that move between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Piece(NamedTuple):
    start: float
    size: float
    label: str = ""
    colours: tuple[int, ...] = ()
    """One for each piece of data that it is made of: several for a sum, none for padding."""


class Buffer(NamedTuple):
    device: int | None
    """None stands for the devices that are left out."""
    length: float
    pieces: tuple[Piece, ...]
    caption: str = ""


class Ribbon(NamedTuple):
    src: int
    dst: int
    src_offset: float
    dst_offset: float
    size: float
    colour: int
    tip: str = ""
    faulty: bool = False


@dataclass(frozen=True)
class Flow:
    senders: tuple[Buffer, ...]
    receivers: tuple[Buffer, ...]
    ribbons: tuple[Ribbon, ...]
    as_lines: bool = False
    """Every ribbon carries a whole buffer, so at full width they would hide each other."""
