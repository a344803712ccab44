"""A trace, a ``shard_map`` or a ``vmap`` that has not returned, read from JAX's own frames.

``test_differing.py`` and ``test_earlier_specs.py`` fail when JAX changes those.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardbook.engine.interop import internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Array, Jaxpr, Var
from shardbook.engine.interop.dimensions import shape_of
from shardbook.engine.reflect import code_files
from shardbook.model.layout import Spec

_STAGING = "_shard_map_staging"


class Level(NamedTuple):
    """The steps of one trace: the body's own, or those of a loop or a ``jit`` in it."""

    jaxpr: Jaxpr
    outer: dict[Var, Var | None]
    """For its inputs, the variables of the levels before."""


class Body(NamedTuple):
    sizes: dict[str, int]
    """Of the manual axes."""
    in_specs: Sequence[PartitionSpec]
    out_specs: Sequence[PartitionSpec]
    """Empty if it has not returned."""
    levels: Sequence[Level]
    vmaps: int = 0
    """Each around it may have added a dimension to its results, and to their specs."""


def variable_of(value: Array) -> Var | None:
    """None for a constant, and under a ``vmap`` that has moved its dimensions."""
    while isinstance(value, jax.core.Tracer) and not getattr(value, "batch_dim", None):
        inner = value.primal if hasattr(value, "primal") else value.val
        if type(value).__name__ == "DynamicJaxprTracer":
            return inner if jaxprs.is_variable(inner) else None
        value = inner
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def mapped_axes(frame: FrameType | None) -> list[str]:
    """The Explicit axes that split what the ``vmap``s around it map."""
    vmaps = (x for x in _outwards(frame) if internals.is_vmap(x.f_code))
    return sorted({*jax.tree.leaves([x.f_locals.get("explicit_mesh_axis") for x in vmaps])})


def is_mapped(value: Array) -> bool:
    while isinstance(value, jax.core.Tracer) and getattr(value, "batch_dim", None) is None:
        value = getattr(value, "primal", getattr(value, "val", None))
    return isinstance(value, jax.core.Tracer)


def _is_not_the_users(frame: FrameType) -> bool:
    return code_files.is_framework(frame.f_code.co_filename)


def _starts_a_trace(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("trace_to_jaxpr") and "trace" in frame.f_locals


def _passed(call: FrameType, inputs: Sequence[Var]) -> dict[Var, Var | None]:
    """They end the arrays of the call, which a ``scan`` gives a row at a time."""
    names, rest, keywords, values = inspect.getargvalues(call)
    given = [values.get(name or "") for name in (*names, rest, keywords)]
    with contextlib.suppress(ValueError, TypeError):  # Not every dict can be flattened.
        arrays = [x for x in jax.tree.leaves(given) if isinstance(x, jax.Array | np.ndarray)]
        pairs = list(zip(reversed(inputs), reversed(arrays)))
        if all(shape_of(inner) in (x.shape, x.shape[1:]) for inner, x in pairs):
            return {inner: variable_of(x) for inner, x in pairs}
    return {}


def _given(start: FrameType, inputs: Sequence[Var]) -> dict[Var, Var | None]:
    """By the nearest of the calls that led to the trace, among those that have the most."""
    own = itertools.takewhile(_is_not_the_users, _outwards(start.f_back))
    return max((_passed(call, inputs) for call in own), key=len, default={})


def _blank() -> Jaxpr:
    return jax.make_jaxpr(lambda: ())().jaxpr


def _level(start: FrameType, *, is_inner: bool) -> Level:
    steps: Any = start.f_locals["trace"].frame
    closed = {v: getattr(x, "canonical", x) for v, x in steps.constvar_to_val.items()}
    jaxpr = _blank().replace(invars=[*closed, *steps.invars], eqns=steps.get_eqns())
    outer = {inner: variable_of(x) for inner, x in closed.items()}
    return Level(jaxpr, outer | _given(start, steps.invars) if is_inner else {})


def _levels(starts: Sequence[FrameType]) -> list[Level]:
    return [_level(start, is_inner=start is not starts[0]) for start in starts]


def levels_around(frame: FrameType | None) -> list[Level]:
    """Of all the traces that were under way, outermost first."""
    return _levels([*filter(_starts_a_trace, _outwards(frame))][::-1])


def body_around(frame: FrameType | None) -> Body:
    """Of the innermost ``shard_map``, as far as it was traced. Empty if JAX has no such frame."""
    starts: list[FrameType] = []
    for each in _outwards(frame):
        if each.f_code.co_name == _STAGING:
            break
        if _starts_a_trace(each):
            starts.insert(0, each)
    else:
        return Body({}, (), (), [Level(_blank(), {})])
    known = each.f_locals
    manual = known.get("newly_manual_axes", known.get("manual_axes", ()))
    sizes = {axis: size for axis, size in known["mesh"].shape.items() if axis in manual}
    if starts:
        return Body(sizes, known["in_specs"], (), _levels(starts))
    out_specs = known["out_specs"] if "out_specs" in known else known["out_specs_thunk"]()
    around = itertools.takewhile(_is_not_the_users, _outwards(each))
    vmaps = sum(x.f_code.co_name == "_shard_map_batch" for x in around)
    return Body(
        sizes, known["in_specs"], out_specs, [Level(jaxprs.opened(known["jaxpr"]), {})], vmaps
    )


def refused_body(error: BaseException, *, for_a_rank: bool = False) -> Body | None:
    """If its ``out_specs`` are not proved, or too long. Under ``grad``, JAX fails to say which."""
    refusal = error.__context__
    if not refusal or type(refusal).__name__ != ("_SpecError" if for_a_rank else "_RepError"):
        return None
    *_, (frame, _) = traceback.walk_tb(refusal.__traceback__)
    return body_around(frame)


def as_written(body: Body, result: Var, spec: PartitionSpec) -> tuple[int, Spec]:
    """A result's rank and spec, without what the ``vmap``s have put in front."""
    entries = layouts.plain_spec(spec)
    added = sum(1 for _ in itertools.takewhile(operator.not_, entries[: body.vmaps]))
    return len(shape_of(result)) - added, entries[added:]
