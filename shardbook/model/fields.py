"""JSON from a file, checked as it is read."""

from __future__ import annotations

from typing import Any

_REQUIRED: Any = object()
_LARGEST_NUMBER = 1e60


class Damage(Exception):
    """Says which field is wrong."""


def _checked(value: Any, kind: Any, path: str) -> Any:
    if isinstance(kind, list):
        items = _checked(value, list, path)
        return tuple(_checked(item, kind[0], f"{path}[{n}]") for n, item in enumerate(items))
    if kind is Fields:
        return Fields(_checked(value, dict, path), path)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    is_its_kind = type(value) is kind or (kind is float and type(value) is int)
    if not is_its_kind or (kind in (int, float) and not abs(value) < _LARGEST_NUMBER):
        raise Damage(f"{path} is {repr(value)[:40]}, where a {kind.__name__} belongs")
    if kind is str and not value.isascii():
        return value.encode(errors="replace").decode()  # JSON can spell half a character.
    return value


class Fields:
    def __init__(self, data: dict[str, Any], path: str = "") -> None:
        self.data, self.path = data, path

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """``kind`` is a type, ``Fields``, or a list of one kind, which gives a tuple.

        With a default, the key may be absent or null.
        """
        path = f"{self.path}.{key}".removeprefix(".")
        if self.data.get(key) is not None:
            return _checked(self.data[key], kind, path)
        if default is _REQUIRED:
            raise Damage(f"{path} is missing")
        return default

    def count(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        number = self.get(key, kind, default)
        self.require(number is None or number >= 0, f"{key} is negative")
        return number

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise Damage(f"{self.path}.{problem}".removeprefix("."))
