"""A user's ``psum`` or ``pmean``, written as the other one, or over other axes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from shardbook.engine.interop import jaxprs
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.blocks import Axes
from shardbook.engine.trace.sites import Site
from shardbook.model.notation import axes_as_python

SumName = Literal["psum", "pmean"]


class Meant(NamedTuple):
    name: SumName
    axes: Axes


def edits_of(total: Site, meant: Mapping[Site, Meant], sites: Iterable[Site]) -> list[Edit]:
    """Empty unless the same is meant for every leaf and layer that the call takes."""
    call, own = total.call, meant.get(total)
    if not (call and own and syntax.name_called(call) == total.collective):
        return []
    alike = (x for x in sites if x.is_psum and not x.backward and x.calls[:1] == total.calls[:1])
    if any(meant.get(x) != own for x in alike) or not (
        given := syntax.argument(call, 1, "axis_name")
    ):
        return []
    function, axes = ast.unparse(call.func), axes_as_python(own.axes)
    if own.name != total.collective:
        function = f"{function.rpartition('.')[0] or 'jax.lax'}.{own.name}"
    is_kept = {*own.axes} == {*jaxprs.collective_axes(total.equation)}
    ending = syntax.after(call, "") if is_kept else Edit(syntax.span_of(given), axes)
    return [Edit(syntax.span_of(call.func), function), ending]
