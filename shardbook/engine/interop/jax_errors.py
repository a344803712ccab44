"""The user's names in JAX's errors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def with_names(title: str, names: Sequence[str]) -> Iterator[None]:
    """Puts the user's names in place of ``shardbook_program`` and its ``shardbook_inputs``."""

    def name(found: re.Match[str]) -> str:
        return names[int(found[1])] if int(found[1]) < len(names) else found[0]

    def renamed(text: object) -> object:
        if not isinstance(text, str):
            return text
        text = re.sub(r"shardbook_inputs\[(\d+)\]", name, text)
        return re.sub(r"(the function )?shardbook_program( at .*?:\d+)?", lambda _: title, text)

    try:
        yield
    except Exception as error:
        error.args = tuple(map(renamed, error.args))
        raise
