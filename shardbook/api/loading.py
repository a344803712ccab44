"""``load``."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from shardbook.api.report import Report
from shardbook.api.restoring import restored
from shardbook.model.errors import ShardbookError
from shardbook.model.fields import Damage, Fields
from shardbook.model.serialize import FORMAT, record_to_dict
from shardbook.model.units import format_bytes

_MOST_BYTES = 128 * 2**20
_HOW = "Write one with report.save('name.json')."


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ShardbookError(f"There is no file {path}.\n{_HOW}")
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ShardbookError(
            f"{path.name} has {format_bytes(size)}.\nThe most is {format_bytes(_MOST_BYTES)}."
        )
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ShardbookError(f"{path.name} cannot be read as JSON: {error}.\n{_HOW}") from None


def _with_new_keys(saved: Any, today: Any) -> Any:
    """All that was saved, and the keys that its release did not have."""
    if isinstance(saved, dict) and isinstance(today, dict):
        return today | {key: _with_new_keys(item, today.get(key)) for key, item in saved.items()}
    if isinstance(saved, list) and isinstance(today, list) and len(saved) == len(today):
        return (
            list(map(_with_new_keys, saved, today))
            if saved and isinstance(saved[0], dict)
            else saved
        )
    return saved


def load(path: str | os.PathLike[str]) -> Report:
    """A report that ``save("name.json")`` wrote, in this release or an earlier one.

    >>> shardbook.compare(before=shardbook.load("baseline.json"), now=report)

    Args:
        path: A file of up to 128 MiB.

    Returns:
        The ``Report``. It draws and compares, and cannot be compiled or priced again.
    """
    if not isinstance(path, str | os.PathLike):
        raise ShardbookError(f"load needs a file's name, not {path!r}.\nWrite load('name.json').")
    file = Path(path).expanduser()
    saved = _read(file)
    version = saved.get("format", 0) if isinstance(saved, dict) else 0
    is_number = isinstance(version, int | float) and not isinstance(version, bool)
    if is_number and version > FORMAT:
        raise ShardbookError(
            f"{file.name} has format {version}, and this release reads format {FORMAT}.\n"
            "Install a newer shardbook."
        )
    if not (is_number and version >= 1):
        raise ShardbookError(f"{file.name} is not a shardbook report: it has no format.\n{_HOW}")
    try:
        record = restored(Fields(saved))
    except (Damage, OverflowError) as error:
        raise ShardbookError(f"{file.name} is damaged: {error}.\n{_HOW}") from None
    report, today = Report(record), record_to_dict(record)
    if record.mesh.is_outline:
        del today["drawing"]  # Saved again, it must not pass off its guesses as facts.
        today["exchanges"] = saved["exchanges"]
    report._saved = json.dumps(_with_new_keys(saved, today))
    return report
