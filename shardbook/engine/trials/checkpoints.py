"""``jax.checkpoint`` acts before differentiation, so trying one needs a new trace."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.recompiling import Recompile, recompiled
from shardbook.engine.trace import trace_cache
from shardbook.model.changes import Checkpoint

_JAX = "__import__('jax')"
"""The user's code may know it by any name, or by none."""


def wrapper(change: Checkpoint, jax: str = "jax") -> tuple[str, str]:
    """A lambda takes no arguments, so flags and strings stay static."""
    opening = f"{jax}.checkpoint("
    return (opening, ")") if change.is_function else (f"{opening}lambda: ", ")()")


class _Wrapping(ast.NodeTransformer):
    """Every node keeps its place, by which other changes find it."""

    def __init__(self, changes: Sequence[Checkpoint]) -> None:
        self._changes = {change.at.span: change for change in changes}

    def visit(self, node: ast.AST) -> ast.AST:
        if not (isinstance(node, ast.expr) and syntax.span_of(node) in self._changes):
            return self.generic_visit(node)
        change = self._changes.pop(syntax.span_of(node))
        line, column, *_ = change.at.span
        place = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}
        wrapped = ast.parse("...".join(wrapper(change, _JAX)), mode="eval").body
        for part in ast.walk(wrapped):
            vars(part).update(place if isinstance(part, ast.expr) else {})
        self.generic_visit(node)
        match wrapped:
            case ast.Call(ast.Call(args=[ast.Lambda() as delayed])):
                delayed.body = node
            case ast.Call():
                wrapped.args = [node]
        return wrapped


@contextmanager
def checkpointing(changes: Sequence[Checkpoint], *, wraps: bool = True) -> Iterator[Recompile]:
    """Meanwhile, the user's Python is traced from its source, with these or as it stands."""

    def edit(filename: str, tree: ast.Module) -> ast.Module:
        _Wrapping([x for x in changes if wraps and x.at.filename == filename]).visit(tree)
        return tree

    if not changes:
        yield lambda code: code
        return
    with trace_cache.apart(), recompiled([change.at for change in changes], edit) as recompile:
        yield recompile
