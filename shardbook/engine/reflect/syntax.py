"""From an instruction of the user's code to its expression, and edits to the text around it."""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from shardbook.engine.reflect import code_files
from shardbook.model.source import Expression, Span

_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute)


@lru_cache(maxsize=2**14)
def _span_at(code: CodeType, _filename: str, offset: int) -> Span:
    """Code objects from two files can be equal."""
    line, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return line or 0, start or 0, last or 0, end or 0


def expression_at(code: CodeType, offset: int) -> Expression:
    span = _span_at(code, code.co_filename, max(offset, 0))
    return Expression(code.co_filename, span, code_files.source_at(code, span[0]))


def text_of(filename: str) -> str:
    return "".join(linecache.getlines(filename))


@lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def span_of(node: ast.stmt | ast.expr) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def _around(expression: Expression) -> list[ast.stmt | ast.expr]:
    """The nodes that hold it, outermost first."""
    start, end = expression.span[:2], expression.span[2:]
    return [
        node
        for node in ast.walk(_parsed(text_of(expression.filename)))
        if isinstance(node, ast.stmt | ast.expr)
        and span_of(node)[:2] <= start
        and end <= span_of(node)[2:]
    ]


def node_of(expression: Expression) -> ast.expr | ast.AugAssign | None:
    """None without its source. A method call's instruction may start later than its node."""
    ending = [node for node in _around(expression) if span_of(node)[2:] == expression.span[2:]]
    return next((n for n in reversed(ending) if isinstance(n, (*_OPERATIONS, ast.AugAssign))), None)


def statements_around(expression: Expression) -> list[ast.stmt]:
    return [node for node in _around(expression) if isinstance(node, ast.stmt)]


def parameters_around(expression: Expression) -> set[str]:
    """Those of the innermost function that holds it."""
    functions = [n for n in _around(expression) if isinstance(n, ast.FunctionDef | ast.Lambda)]
    return {n.arg for f in functions[-1:] for n in ast.walk(f.args) if isinstance(n, ast.arg)}


def assigned_name(expression: Expression) -> str:
    """The variable that takes its value as it is."""
    node, statements = node_of(expression), statements_around(expression)
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target)
    last = statements[-1] if statements else None
    if isinstance(last, ast.Assign) and last.value is node:
        return last.targets[0].id if isinstance(last.targets[0], ast.Name) else ""
    return ""


def lines_around(expression: Expression) -> tuple[int, int]:
    """The first and last of its statement, or its own where that holds other statements."""
    statement = statements_around(expression)[-1]
    first, _, last, _ = expression.span if hasattr(statement, "body") else span_of(statement)
    return first, last


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def definition_at(filename: str, line: int) -> ast.FunctionDef | None:
    """``line`` is that of its first decorator, if it has any."""
    nodes = (n for n in ast.walk(_parsed(text_of(filename))) if isinstance(n, ast.FunctionDef))
    return next((n for n in nodes if first_line(n) == line), None)


class Edit(NamedTuple):
    span: Span
    text: str


def before(node: ast.stmt | ast.expr, text: str) -> Edit:
    return Edit(span_of(node)[:2] * 2, text)


def after(node: ast.stmt | ast.expr, text: str) -> Edit:
    return Edit(span_of(node)[2:] * 2, text)


def edited(filename: str, edits: Iterable[Edit], first: int = 1, last: int | None = None) -> str:
    """The lines from ``first`` to ``last``, with the edits that fall among them."""
    lines = [line.encode() for line in linecache.getlines(filename)[first - 1 : last]]
    starts = [0, *itertools.accumulate(map(len, lines))]
    text = b"".join(lines)
    for (line, start, end_line, end), new in sorted(edits, key=lambda edit: edit.span)[::-1]:
        if first <= line and end_line < first + len(lines):
            head, tail = starts[line - first] + start, starts[end_line - first] + end
            text = text[:head] + new.encode() + text[tail:]
    return text.decode().rstrip("\n")


def code_of(filename: str, node: ast.stmt | ast.expr, edits: Iterable[Edit] = ()) -> str:
    first, start, last, end = span_of(node)
    tail = len(linecache.getline(filename, last).rstrip("\n").encode()) - end
    inside = [x for x in edits if (first, start) <= x.span[:2] and x.span[2:] <= (last, end)]
    text = edited(filename, inside, first, last).encode()
    return text[start : len(text) - tail].decode()
