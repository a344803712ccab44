"""Checks for the course's exercises. Import it before running any."""

from __future__ import annotations

import re
import symtable
from collections.abc import Callable
from typing import Any, NamedTuple

from shardbook.api import session
from shardbook.api.report import Report
from shardbook.views.widgets import output

__all__ = ["check"]
_NOT_PYTHON = re.compile(r"^[ \t]*[%!].*", re.MULTILINE)


class _Attempt(NamedTuple):
    succeeded: bool
    report: Report | None


_attempts: dict[str, _Attempt] = {}
"""By variable: the last cell that set out to assign it."""


def _assigned(source: str) -> list[str]:
    try:
        table = symtable.symtable(_NOT_PYTHON.sub("", source), "<cell>", "exec")
    except SyntaxError:
        return re.findall(r"(\w+)\s*=(?!=)", source)
    return [symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()]


def _note(result: Any) -> None:
    source = (result.info.raw_cell or "") if result and result.info else ""
    is_magic = bool(re.match(r"\s*%%shard_", source))
    attempt = _Attempt(bool(result and result.success), session.last_report if is_magic else None)
    _attempts.update(dict.fromkeys(_assigned(source), attempt))


def _verdict(name: str, is_right: Callable[[Any, Any], object], hint: str) -> str:
    attempt, namespace = _attempts.get(name), getattr(output.shell(), "user_ns", {})
    if not attempt:
        return f"Not yet: first run a cell that assigns {name}."
    if not attempt.succeeded:
        return "Not yet: your cell raised an error."
    record = attempt.report._record if attempt.report else None
    gave = not record or (
        record.ran and any(v.variable == name for v in record.with_role("output"))
    )
    if not (gave and name in namespace):
        return f"Not yet: your cell must give {name}."
    try:
        return "Right!" if is_right(namespace[name], attempt.report) else f"Not yet: {hint}"
    except Exception as error:
        return f"Not yet: {hint}\nThe check met {type(error).__name__}: {error}"


def check(name: str, is_right: Callable[[Any, Any], object], hint: str) -> None:
    """Print whether the last cell that set out to assign a variable got it right.

    >>> check("total", lambda total, report: total == 6 and not report.collectives, "add less.")

    Args:
        name: The variable. Give each exercise its own.
        is_right: Takes its value, and that cell's report if it was a magic cell.
        hint: What to say otherwise.
    """
    print(_verdict(name, is_right, hint))


if output.shell():
    output.shell().events.register("post_run_cell", _note)
