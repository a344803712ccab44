"""What a rule yields. The table gives it a code and a severity."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from shardbook.model.changes import Remedy
from shardbook.model.layout import Layout
from shardbook.model.record import CODE_INDENT, Collective, Record, Value
from shardbook.model.source import Source
from shardbook.model.units import format_axes, format_bytes

T = TypeVar("T")
LEAST_BYTES = 2**18
"""Less traffic than this is not worth a finding."""
_NEGLIGIBLE_SHARE, _SLIGHT_SHARE = 0.01, 0.1
SLIGHT_COPY = " The copy is under a tenth of the traffic and of the memory."
_LEAST_FLOPS = 2**20
_NOTICEABLE_SHARE_OF_WORK, _SIZEABLE_SHARE_OF_WORK = 0.1, 0.2


class Draft(NamedTuple):
    name: str
    line: int | None
    headline: str
    cause: str = ""
    fix: str = ""
    """Its indented lines are code. A finding about cost has ``remedies`` to try in its place."""
    cost_bytes: int | None = None
    evidence: Sequence[str] = ()
    remedies: Sequence[Remedy] = ()
    deliberate: bool = False
    """It is often done on purpose, and so is only a note."""
    in_doubt: bool = False
    """It may not be so on the target, and so is only a warning."""
    is_suspicion: bool = False
    has_rivals: bool = False

    @property
    def message(self) -> str:
        """Its own line is shown beside it, so a helper's need not say where it was called."""
        return f"{self.headline}\n{self.cause}".rstrip().replace(f" (from line {self.line})", "")


def with_code(sentence: str, *code: str) -> str:
    return "\n".join([sentence, *(textwrap.indent(lines, CODE_INDENT) for lines in code)])


def counting_mapped(why: str, source: Source) -> str:
    """Code under a ``vmap`` numbers its dimensions otherwise than the compiler does."""
    is_affected = source.is_mapped and re.search(r"imension \d", why)
    return f"{why} Dimensions here include those that vmap maps." if is_affected else why


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def placed(values: Iterable[Value]) -> list[tuple[Value, Layout]]:
    return [(value, value.layout) for value in values if value.layout and value.layout.mesh]


def sent_by(collectives: Iterable[Collective]) -> int:
    return sum(collective.total_bytes for collective in collectives)


def is_negligible(nbytes: int, total: int) -> bool:
    """As the tokens that a lookup gathers are, beside the rest of the traffic."""
    return nbytes < min(LEAST_BYTES, _NEGLIGIBLE_SHARE * total)


def is_a_slight_copy(nbytes: int, gathers: Sequence[Collective], record: Record) -> bool:
    is_little_sent = max(nbytes, sent_by(gathers)) < _SLIGHT_SHARE * sent_by(record.collectives)
    is_little_held = nbytes < _SLIGHT_SHARE * (record.figures.memory or 0)
    return is_little_sent and is_little_held and all(c.count for c in gathers)


def is_noticeable(flops: float, record: Record) -> bool:
    return flops >= max(_LEAST_FLOPS, _NOTICEABLE_SHARE_OF_WORK * record.counted_flops)


def is_sizeable(flops: float, record: Record) -> bool:
    return flops >= max(_LEAST_FLOPS, _SIZEABLE_SHARE_OF_WORK * record.counted_flops)


def listed(collectives: Iterable[Collective]) -> list[str]:
    """As evidence, the costliest first."""
    lines = Counter(
        f"{c.kind} of {c.name or 'an array'} over {format_axes(c.axes)} on {c.source.where}: "
        f"{format_bytes(c.total_bytes)} sent"
        for c in sorted(collectives, key=lambda c: (-c.total_bytes, c.source.line or 0, c.name))
    )
    return [f"{line}, {count} times" if count > 1 else line for line, count in lines.items()]


def why_drawn(operation: str, source: Source) -> str:
    """It follows the mention of a dimension that is split."""
    return (
        f"{operation} on {source.where} may take from any device. So each fills in what it has, "
        "and a sum gives all of the result to all. If any rows will do, as in sampling, each "
        "device can take its own under shard_map, and nothing moves."
    )


def why_merged(operation: str, source: Source) -> str:
    """It follows the mention of a dimension that is split."""
    return (
        f"{operation} on {source.where} merges it behind another. A device's elements would then "
        "lie apart, which no spec describes. If their order does not matter, move the split "
        "dimension in front of the other first."
    )


def why_uneven(operation: str, source: Source, length: int, devices: int) -> str:
    """It follows the mention of a dimension that is split."""
    return (
        f"{operation} on {source.where} leaves it {length} long, which does not divide over "
        f"{devices} devices. So the result cannot keep that split. At "
        f"{-(-length // devices) * devices}, it could."
    )
