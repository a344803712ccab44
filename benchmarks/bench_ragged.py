"""The CPU ragged all-to-all, against a dense all_to_all with every slice padded to the largest."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from timing import in_new_process, medians, row

import shardbook

WIDTH = 256


def measure(devices, rows, routing):
    mesh = shardbook.mesh(x=devices, platform="cpu")
    weights = 1 / np.arange(1, devices + 1) if routing == "zipf" else np.ones(devices)
    sizes = (
        np.random.default_rng(0).multinomial(rows, weights / weights.sum(), devices).astype("int32")
    )
    largest, room = int(sizes.max()), int(sizes.sum(0).max())

    def ragged(*arrays):
        return lax.ragged_all_to_all(*arrays, axis_name="x")

    def swap(values):
        return lax.all_to_all(values, "x", 0, 0, tiled=True)

    def padded(operand, output, starts, _, landings, received):
        places = jnp.arange(largest)
        arrived = swap(jnp.take(operand, starts[:, None] + places, axis=0, mode="clip"))
        targets = jnp.where(places < received[:, None], swap(landings)[:, None] + places, room)
        return output.at[targets].set(arrived, mode="drop")

    def timed(function, *arrays):
        compiled = (
            jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
            .lower(*arrays)
            .compile()
        )
        return lambda: compiled(*arrays).block_until_ready(), compiled.memory_analysis()

    def ones(length):
        return jnp.ones((devices * length, WIDTH), device=jax.NamedSharding(mesh, P("x")))

    numbers = (sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T)
    arrays = (
        ones(rows),
        ones(room),
        *(
            jax.device_put(n.ravel().astype("int32"), jax.NamedSharding(mesh, P("x")))
            for n in numbers
        ),
    )
    (ours, memory), (whole, _), (bare, _) = (
        timed(ragged, *arrays),
        timed(padded, *arrays),
        timed(swap, ones(devices * largest)),
    )
    times = medians(ours, whole, bare, repeats=15 if devices * rows < 10**5 else 3)
    bar = {"even": 1.5, "zipf": 1.0}[routing] if (devices, rows) == (8, 4096) else None
    label = f"{devices} devices, {rows} rows, {routing}"
    row(f"{label}: pad, all_to_all, unpad", times[0], times[1], bar)
    row(f"{label}: the all_to_all alone", times[0], times[2], bar)
    print(
        f"{label}: scratch {memory.temp_size_in_bytes / (rows * WIDTH * 4):.2f}× the operand",
        flush=True,
    )


if len(sys.argv) > 1:
    shardbook.setup(int(sys.argv[1]))
    measure(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
else:
    for shape in ((8, 4096), (2, 4096), (64, 4096), (8, 40960)):
        for routing in ("even", "zipf"):
            in_new_process(*shape, routing)
