"""Where a product's ``psum`` goes, if a helper makes it for layers that are split in other ways."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable

from shardbook.engine.interop import internals
from shardbook.engine.reflect import code_files, syntax
from shardbook.engine.trace.blocks import Axes
from shardbook.engine.trace.sites import Site
from shardbook.model.notation import axes_as_python
from shardbook.model.source import Expression


def _is_bare(product: Site) -> bool:
    """Not a call that does more, as a layer's may add a bias."""
    node = syntax.node_of(product.calls[0])
    return syntax.is_a_product(node) and internals.calls_jax_directly(product.equation)


def _is_returned(at: Expression) -> bool:
    node, function = syntax.node_of(at), syntax.function_around(at)
    if isinstance(function, ast.Lambda):
        return function.body is node
    ends = [x.value for x in ast.walk(function) if isinstance(x, ast.Return)] if function else []
    return ends == [node]


def _gives_it_as_it_is(at: Expression, product: Site) -> bool:
    """A transformation in between, such as ``grad``, would give something else."""
    inner = product.calls[: product.calls.index(at)]
    files = (code.co_filename for code, _ in internals.frames(product.equation))
    outward = [*itertools.dropwhile(code_files.is_framework, files)][: len(inner) + 1]
    is_direct = not any(map(code_files.is_framework, outward))
    return is_direct and _is_bare(product) and all(map(_is_returned, inner))


class SharedSums:
    def __init__(self) -> None:
        self._axes: dict[Expression, dict[Site, set[str]]] = defaultdict(dict)

    def note(self, site: Site, axes: Iterable[str]) -> None:
        """Those that split what one of its steps sums over."""
        for at in site.calls:
            self._axes[at].setdefault(site, set()).update(axes)

    def own_call(self, site: Site) -> Expression | None:
        """The innermost around it that always sums over the same axes."""
        kinds = ((at, set(map(frozenset, self._axes[at].values()))) for at in site.calls)
        return next((at for at, each in kinds if len(each) == 1), None)

    def is_shared(self, site: Site) -> bool:
        return self.own_call(site) != site.calls[0]

    def psum_around(
        self, product: Site, axes: Axes, *, is_mean: bool = False
    ) -> tuple[Site, list[syntax.Edit]]:
        """Its own call, and no edits unless that gives the product as it is."""
        at = self.own_call(product)
        if not (at and (node := syntax.node_of(at)) and _gives_it_as_it_is(at, product)):
            return product, []
        form = f"jax.lax.{'pmean' if is_mean else 'psum'}(…, {axes_as_python(axes)})"
        return product.as_made_by(at), syntax.around(node, form)

    def only_in(self, site: Site) -> str:
        """A sentence, if other calls of its helper must go without."""
        if not (site.calls and self.is_shared(site)):
            return ""
        at, start = self.own_call(site), "The same code also takes arrays that are split otherwise."
        if not (at and (node := syntax.node_of(at))):
            return f"{start} Give each a collective over only the axes that split it."
        called = syntax.code_of(at.filename, getattr(node, "func", node))
        where = site.as_made_by(at).stack[-1].where
        return f"{start} The call of {called} on {where} needs the collective, so pass the axis in."
