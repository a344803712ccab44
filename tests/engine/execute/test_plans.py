import jax
import jax.numpy as jnp
from support import arange, put, shaped

import shardbook


def loss(w, x):
    return jnp.sort(jax.nn.softmax(x @ w), axis=0)[:3].sum()


def test_only_a_plan_skips_optimizing_the_machine_code_and_no_figure_shows_it(mesh, monkeypatch):
    levels, compile = [], jax.stages.Lowered.compile

    def watched(lowered, compiler_options=None):
        levels.append((compiler_options or {}).get("xla_backend_optimization_level"))
        return compile(lowered, compiler_options)

    arrays = put(arange(24, 16), mesh, None, "y"), put(arange(40, 24), mesh, "x")
    shapes = [shaped(mesh, x.shape, *x.sharding.spec, dtype=x.dtype) for x in arrays]
    fully = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    plain = jax.jit(loss).lower(*arrays).compile(fully)
    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    plan = shardbook.explain(loss, *shapes, trials=False)
    shardbook.explain(loss, *arrays, trials=False)
    assert levels[:2] == [0, None]
    run = shardbook.explain(loss, *arrays, trials=False, compiler_options=fully)
    assert plan.memory.temporaries == plain.memory_analysis().temp_size_in_bytes
    assert plan.collectives == run.collectives != ()
