"""Changes a ``reshard`` or a constraint while the Python is traced, as what follows may differ."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from shardbook.engine.interop import internals, layouts
from shardbook.engine.reflect import syntax
from shardbook.engine.trace import trace_cache
from shardbook.engine.trace.program import Program
from shardbook.model.changes import Constrain


@contextmanager
def resharding(program: Program, changes: Sequence[Constrain]) -> Iterator[None]:
    """Meanwhile, the user's Python is traced as if those calls were changed or gone."""
    if not changes:
        yield
        return
    specs, thread = {change.at: change.specs for change in changes}, threading.get_ident()

    def changed(bind: Callable[..., Any], operand: Any, **params: Any) -> Any:
        frame = inspect.currentframe() if threading.get_ident() == thread else None
        while frame := frame and frame.f_back:
            if (new := specs.get(syntax.expression_at(frame.f_code, frame.f_lasti))) is None:
                continue
            if not new:
                return operand
            # A vmap binds it again, with its own dimension added to the new spec.
            if len((old := params["dst_sharding"]).spec) <= len(new[-1]):
                params["dst_sharding"] = old.update(spec=layouts.partition_spec(new[-1]))
            break
        return bind(operand, **params)

    runs = (run for change in changes for run in program.expressions.runs(change.at))
    with trace_cache.apart(), ExitStack() as stack:
        for primitive in {site.equation.primitive for run in runs for site in run}:
            stack.enter_context(internals.intercepting(primitive, changed))
        yield
