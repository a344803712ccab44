"""Saves the installed JAX's HLO for one small program, as a sample for the parser's tests.

Usage: python scripts/save_hlo_sample.py [TPU topology of 8 chips, such as v5e:2x4]
"""

import os
import re
import sys
from pathlib import Path

os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import topologies

jax.config.update("jax_num_cpu_devices", 8)
topology = sys.argv[1] if len(sys.argv) > 1 else None
devices = topologies.get_topology_desc(topology, "tpu").devices if topology else jax.devices("cpu")
mesh = jax.sharding.Mesh(np.reshape(devices, (4, 2)), ("x", "y"))


@jax.shard_map(mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"))
def written(v):
    v = lax.scan(lambda c, _: (c * lax.psum(c, "y"), None), v, None, length=3)[0]
    return lax.all_to_all(lax.ppermute(v, "y", [(0, 1), (1, 0)]), "x", 0, 1, tiled=True)


def program(v):
    return written(v), lax.with_sharding_constraint(
        jnp.sin(v), jax.NamedSharding(mesh, P(None, "y"))
    )


argument = jax.ShapeDtypeStruct(
    (128, 256), "float32", sharding=jax.NamedSharding(mesh, P("x", "y"))
)
text = jax.jit(program).lower(argument).compile().as_text()
text = re.sub(r'"/[^"]*/([^"/]+\.py)"', r'"\1"', text)
name = f"{'tpu' if topology else 'cpu'}-{jax.__version__}.txt"
(Path(__file__).parents[1] / "tests" / "hlo" / "samples" / name).write_text(text)
