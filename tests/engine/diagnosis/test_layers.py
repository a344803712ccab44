"""Errors that come from inside a library's layer. Each answer is followed."""

import numpy as np
import pytest
from support import with_fix

from shardbook import ShardbookError
from shardbook.engine.interop.versions import VERSION

SETUP = """
a = np.random.default_rng(0).standard_normal((8, 4), dtype='float32')
key, normed = jax.random.key(0), (a - a.mean(0)) / np.sqrt(a.var(0) + 1e-5)
"""
FLAX = """import flax.linen as nn
stats = nn.BatchNorm(False).init(key, a)
dense = nn.Dense(8, use_bias=False).init(key, a)
w = dense['params']['kernel']
boxed = {'params': {'kernel': nn.Partitioned(w, (None, 'x'))}}
unboxed = nn.meta.unbox(boxed)
"""
EQUINOX = """import equinox as eqx
norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, 'batch', mode='batch')
mlp, mesh = eqx.nn.MLP(4, 4, 8, 1, key=key), shardbook.mesh(x=4)
def mapped(spec):
    return jax.shard_map(lambda m, v: jax.vmap(m)(v), in_specs=(spec, P('x')), out_specs=P('x'))
"""
MAP, JIT = "%%shard_map a[x] -> c[x]\n", "%%shard_jit a[x] -> c[x]\n"
NORM = "c = nn.BatchNorm(False, axis_name='{}').apply(stats, a, mutable=['batch_stats'])[0]"
# The library; the cell; what its error must say; what following that replaces; and what c then is.
LAYERS = {
    "a norm under jit": ("flax", JIT + NORM.format("x"), "Give the layer no axis_name", {", axis_name='x'": ""}, "normed"),
    "a norm's axis": ("flax", MAP + NORM.format("batch"), "A layer's pmean names axis batch, but the mesh", {"'batch'": "'x'"}, "normed"),
    "a block of weights": ("flax", "%%shard_map a[] w[_, x] -> c[_, x]\nc = nn.Dense(8, use_bias=False).apply({'params': {'kernel': w}}, a)", "(4, 8) on one side and (4, 2) on the other, and x has 4", {"Dense(8": "Dense(2"}, "a @ w"),
    "boxes": ("flax", MAP + "c = nn.Dense(8, use_bias=False).apply(boxed, a)", "Before the shard_map, write boxed = flax.linen.meta.unbox(boxed)", {"boxed": "unboxed"}, "a @ w"),
    "logical names": ("flax", JIT + "c = lax.with_sharding_constraint(a, P('rows'))", "logical_to_mesh_sharding", {"P('rows')": "nn.logical_to_mesh_sharding(P('rows'), mesh, [('rows', 'x')])"}, "a"),
    "a spec inside a layer": ("flax", JIT + "c = nn.Dense(4, bias_init=nn.with_partitioning(nn.initializers.ones, (None, 'x'))).init_with_output(key, a * 0)[0]", "An array has 1 dimension", {"None, 'x'": "'x',"}, "np.ones((8, 4))"),
    "a model's functions": ("equinox", JIT + "_f = mapped(P())\nc = _f(mlp, a)", "mlp.activation is a function, but shard_map", {"P()": "None"}, "jax.vmap(mlp)(a)"),
    "a model under a constraint": ("equinox", JIT + "c = jax.vmap(lax.with_sharding_constraint(mlp, P()))(a)", "equinox.filter_shard", {"lax.with_sharding_constraint(mlp, P())": "eqx.filter_shard(mlp, jax.NamedSharding(mesh, P()))"}, "jax.vmap(mlp)(a)"),
    "a model's bias": ("equinox", JIT + "c = jax.vmap(eqx.filter_shard(mlp, jax.NamedSharding(mesh, P(None, 'x'))))(a)", "A leaf of mlp has 1 dimension", {"None, 'x'": "'x'"}, "jax.vmap(mlp)(a)"),
    "a vmap's axis": ("equinox", MAP + "c = jax.vmap(lambda v: norm(v, jax.tree.map(jnp.copy, state))[0], axis_name='batch')(a)", "batch is a vmap's axis", {"c[x]": "c[x] --no-check-vma"}, "np.vstack([(b - b.mean(0)) / np.sqrt(b.var(0) + 1e-5) for b in np.split(a, 4)])"),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_following_the_answer(bare_nb, name):
    library, cell, said, changes, expected = LAYERS[name]
    pytest.importorskip({"flax": "flax.linen"}.get(library, library), exc_type=ImportError)
    bare_nb.run(SETUP, FLAX if library == "flax" else EQUINOX, "mesh = shardbook.mesh(x=4)")
    with pytest.raises(ShardbookError) as caught:
        bare_nb.run("%mesh x=4", cell)
    assert said in str(caught.value)
    for old, new in changes.items():
        cell = cell.replace(old, new)
    bare_nb.run(cell)
    np.testing.assert_allclose(bare_nb["c"], bare_nb.run(expected), atol=1e-4)


def test_an_nnx_module_that_is_closed_over_and_changes(bare_nb):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    source = """from flax import nnx
mesh = shardbook.mesh(x=4)
def f(a):
    norm = nnx.BatchNorm(4, axis_name='x', rngs=nnx.Rngs(0))
    return {}.shard_map({}, mesh=mesh, in_specs=(P(), P('x')), out_specs=P('x'))({}, a)"""
    with pytest.raises(ShardbookError, match=r"flax\.nnx\.shard_map"):
        closed = source.format("jax", "lambda _, v: norm(v)", "0")
        bare_nb.run(SETUP, closed, "shardbook.explain(f, a)")
    bare_nb.run(source.format("nnx", "lambda m, v: m(v)", "norm"))
    np.testing.assert_allclose(*bare_nb.run("jax.jit(f)(a), normed"), atol=1e-4)


@pytest.mark.skipif(VERSION < (0, 10, 2), reason="JAX 0.7.2 does not refuse it.")
def test_gathering_an_nnx_module_for_a_vmap_says_that_it_is_copied(bare_nb, nnx):
    source = """from flax import nnx
mesh = shardbook.mesh(x=4, explicit=True)
put = lambda array: jax.device_put(array, jax.NamedSharding(mesh, P('x')))
layer = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
layer.kernel.value, rows = put(layer.kernel.value), put(np.ones((4, 8), 'float32'))
def f(layer, rows):
    return jax.vmap(lambda layer, row: layer(row), (None, 0))(layer, rows)"""
    call = "with jax.set_mesh(mesh): shardbook.explain(f, layer, rows)"
    text = bare_nb.refusal(source, call)
    assert "Gather layer over x" in text and "That copies the module" in text
    got = bare_nb.run(
        with_fix(source, text), call, "with jax.set_mesh(mesh): c = f(layer, rows)", "c"
    )
    np.testing.assert_allclose(
        got, np.ones((4, 8)) @ np.asarray(bare_nb["layer"].kernel.value), atol=1e-5
    )
