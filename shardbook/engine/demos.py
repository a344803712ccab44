"""Small real runs for the playground."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from shardbook.engine import pipeline
from shardbook.engine.execute.execution import execute
from shardbook.engine.execute.options import Options
from shardbook.engine.functions import trace_function
from shardbook.engine.interop import layouts
from shardbook.engine.interop.aliases import Array
from shardbook.model.layout import Layout
from shardbook.model.notation import spec_as_python
from shardbook.model.record import Record

COLLECTIVES = {
    "all_gather": "jax.lax.all_gather(block, {axis!r}, tiled=True)",
    "psum": "jax.lax.psum(block, {axis!r})",
    "psum_scatter": "jax.lax.psum_scatter(block, {axis!r}, tiled=True)",
    "all_to_all": "jax.lax.all_to_all(block, {axis!r}, 0, 0, tiled=True)",
    "ppermute": "jax.lax.ppermute(block, {axis!r}, [(i, (i + 1) % {size}) for i in range({size})])",
}


def _preamble(sizes: Mapping[str, int]) -> list[str]:
    """JAX's own way to simulate devices works only in a new process."""
    made = f"mesh = shardbook.mesh({dict(sizes)})  # A jax.sharding.Mesh, simulated if need be."
    return ["import jax", "import numpy as np", "import shardbook", "", made]


def _run_source(
    lines: list[str], mesh: Mesh, setup: tuple[str, ...] = ()
) -> tuple[Record, np.ndarray, str]:
    """Runs the very code that is shown. The lines define ``f`` and its ``arguments``."""
    preamble = [*_preamble(mesh.shape), *setup]
    scope: dict[str, Any] = {"jax": jax, "np": np, "mesh": mesh}
    exec(compile("\n" * len(preamble) + "\n".join(lines), "<playground>", "exec"), scope)
    with pipeline.engaged(), jax.set_mesh(mesh):
        execution = execute(trace_function(scope["f"], scope["arguments"], {}), Options())
        record = pipeline.account(execution).record
    code = "\n".join([*preamble, *lines, "result = jax.jit(f)(*arguments)"])
    record = replace(
        record,
        collectives=tuple(map(_in_shown_code, record.collectives)),
        exchanges=tuple(replace(_in_shown_code(x), name="") for x in record.exchanges),
    )
    return record, np.asarray(execution.outputs[0]).reshape(mesh.size, -1), code


def _in_shown_code(item: Any) -> Any:
    return replace(item, source=replace(item.source, file="the code below"))


def run_collective(mesh: Mesh, name: str, axis: str) -> tuple[Record, np.ndarray, np.ndarray, str]:
    """The record, each device's block before and after, and the code."""
    size, spec = mesh.shape[axis], f"jax.P({mesh.axis_names!r})"
    length = size if name in ("psum_scatter", "all_to_all") else 1
    lines = [
        "",
        f"@jax.shard_map(mesh=mesh, in_specs={spec}, out_specs={spec})",
        "def f(block):",
        "    return " + COLLECTIVES[name].format(axis=axis, size=size),
        "",
        f"arguments = [jax.device_put(np.arange({mesh.size * length}, dtype='int32'), "
        f"jax.NamedSharding(mesh, {spec}))]",
    ]
    record, after, code = _run_source(lines, mesh)
    return record, np.arange(mesh.size * length).reshape(mesh.size, length), after, code


def run_exchange(mesh: Mesh, counts: np.ndarray) -> tuple[Record, str]:
    """A packed exchange on a mesh with the one axis ``x``; ``counts`` is ``[sender, receiver]``."""
    rows, room = (max(int(counts.sum(axis).max()), 1) for axis in (1, 0))
    lines = [
        f"counts = np.array({counts.tolist()}, 'int32')  # [sender, receiver]",
        "input_offsets = counts.cumsum(1, dtype='int32') - counts",
        "output_offsets = counts.cumsum(0, dtype='int32') - counts  # on the receiver",
        "",
        "@jax.shard_map(mesh=mesh, in_specs=jax.P('x'), out_specs=jax.P('x'))",
        "def f(rows, *numbers):",
        f"    output = jax.numpy.zeros_like(rows, shape=({room},))",
        "    return jax.lax.ragged_all_to_all(rows, output, *numbers, axis_name='x')",
        "",
        f"rows = np.arange(1, {mesh.size * rows + 1}, dtype='int32')",
        "arguments = [rows, input_offsets.ravel(), counts.ravel(), output_offsets.ravel(), "
        "counts.T.ravel()]",
    ]
    record, _, code = _run_source(
        lines, mesh, ("shardbook.setup()  # Lets ragged_all_to_all run on CPU.",)
    )
    return record, code


def placement_code(*steps: Layout) -> str:
    mesh = steps[0].mesh
    assert mesh
    lines = [*_preamble(mesh.shape), f"x = np.zeros({steps[0].shape}, {steps[0].dtype!r})"]
    specs = (spec_as_python(layout.spec or ()) for layout in steps)
    return "\n".join(
        lines + [f"x = jax.device_put(x, jax.NamedSharding(mesh, jax.{s}))" for s in specs]
    )


def plan_reshard(array: Array, source: Sharding | None, destination: NamedSharding) -> Record:
    """What XLA compiles for this change of sharding."""
    typed = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=source)
    assert isinstance(destination.mesh, Mesh)
    with pipeline.engaged(), jax.set_mesh(destination.mesh):
        program = trace_function(jax.jit(_same, out_shardings=destination), [typed], {})
        return pipeline.run(program, Options(plan=True)).record


def _same(x: Array) -> Array:
    return x


def named_sharding(mesh: Mesh, layout: Layout) -> NamedSharding:
    return NamedSharding(mesh, layouts.partition_spec(layout.spec or ()))
