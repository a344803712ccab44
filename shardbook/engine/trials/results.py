"""Under ``shard_map`` the specs are part of the meaning. Do other ones give the same result?"""

from __future__ import annotations

import math
from dataclasses import replace

import jax
import numpy as np

from shardbook.engine.execute.execution import execute
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import layouts, versions
from shardbook.engine.interop.aliases import Array
from shardbook.engine.trace.program import Program
from shardbook.model.errors import ShardbookError
from shardbook.model.record import Finding, Record
from shardbook.model.units import format_shape

_MOST_ELEMENTS = 2**26
_MOST_DEVICES = 64
_UNKNOWN = "Under shard_map, other specs can change the result. Whether these do is unknown: {}."
_HOW = "Each device's block is now another part of the array, so the body means something else."


def _obstacle(program: Program) -> str:
    sites, devices = program.sites.all, program.mesh.size if program.mesh else 1
    sizes = (getattr(v.aval, "size", 0) for site in sites for v in site.equation.outvars)
    inputs = [variable.aval for variable in program.input_variables]
    if (
        devices > _MOST_DEVICES
        or devices * sum([*sizes, *(x.size for x in inputs)]) > _MOST_ELEMENTS
    ):
        return "it is too large to try"
    if any(
        site.primitive == "while" or "callback" in site.primitive or "print" in site.primitive
        for site in sites
    ):
        return "it has a while loop or a callback, which made-up values could upset"
    if program.has_shows:
        return "show would display the made-up values"
    if any(site.primitive == "ragged_all_to_all" for site in sites):
        return "it needs real offsets"
    if any(x.ref is not None for x in program.outputs) or any(
        map(versions.typed_unreduced, inputs)
    ):
        return "it has a Ref or an unreduced array"
    return "it spans several processes" if program.mesh and program.mesh.is_multi_process else ""


def _made_up(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if layouts.is_key(dtype):
        return jax.numpy.zeros(shape, dtype)
    chance = np.random.default_rng(list(name.encode()))
    # Positive, so that a logarithm or a root has a value.
    is_float = jax.numpy.issubdtype(dtype, np.inexact)
    return np.asarray(
        chance.uniform(0.25, 1, shape) if is_float else chance.integers(2, size=shape)
    ).astype(dtype)


def _results(program: Program) -> dict[str, np.ndarray]:
    inputs = [
        replace(item, value=_made_up(item.name, item.value.shape, item.value.dtype))
        if isinstance(item.value, jax.ShapeDtypeStruct)
        else item
        for item in program.inputs
    ]
    outputs = execute(replace(program, inputs=inputs), Options(previews=False)).outputs
    plain = (jax.random.key_data(x) if layouts.is_key(x.dtype) else x for x in outputs)
    return {item.name: np.asarray(x) for item, x in zip(program.outputs, plain)}


def _shapes(program: Program) -> dict[str, tuple[int, ...]]:
    return {x.name: tuple(v.aval.shape) for x, v in zip(program.outputs, program.jaxpr.outvars)}


def _difference(name: str, old: np.ndarray, new: np.ndarray) -> str:
    is_float = jax.numpy.issubdtype(old.dtype, np.inexact)
    # A sum in another order rounds differently.
    share = math.sqrt(jax.numpy.finfo(old.dtype).eps) if is_float else 0
    old, new = (
        np.nan_to_num(x.astype(complex if np.iscomplexobj(x) else float)) for x in (old, new)
    )
    scale = np.abs(old).max(initial=0)
    if np.allclose(new, old, rtol=0, atol=share * scale):
        return ""
    factor = float(np.abs(new).max() / (scale or 1))
    is_multiple = (
        scale and factor and np.allclose(new, factor * old, rtol=0, atol=share * scale * factor)
    )
    return (
        f"{name} becomes {factor:.3g} times what it was"
        if is_multiple
        else f"{name} gets other values"
    )


def _warned(record: Record, name: str, change: str) -> Record:
    message = f"These specs change the result: {change}.\n{_HOW}"
    return replace(
        record,
        findings=(Finding("mismatch", name, None, message, "", None, "warning"), *record.findings),
    )


def with_verdict(record: Record, original: Program, changed: Program) -> Record:
    """Runs both on the same made-up values, if that is quick and safe."""
    before, after = _shapes(original), _shapes(changed)
    for name in filter(after.__contains__, before):
        if before[name] != after[name]:
            shapes = f"{format_shape(after[name])}, not {format_shape(before[name])}"
            return _warned(record, name, f"{name} has the shape {shapes}")
    if not (obstacle := _obstacle(original) or _obstacle(changed)):
        try:
            old, new = _results(original), _results(changed)
        except ShardbookError as refusal:
            obstacle = str(refusal).splitlines()[0].rstrip(".")
    if obstacle:
        return replace(record, remarks=(*record.remarks, _UNKNOWN.format(obstacle)))
    for name in filter(new.__contains__, old):
        if change := _difference(name, old[name], new[name]):
            return _warned(record, name, f"on random inputs, {change}")
    return replace(record, remarks=(*record.remarks, "On random inputs, the result is the same."))
