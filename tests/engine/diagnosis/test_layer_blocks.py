"""Layers that hold their own weights, under shard_map. The call on whole arrays has the values."""

import numpy as np
import pytest
from support import code_in, with_fix

SETUP = """import equinox as eqx
x = np.random.default_rng(0).normal(size=(32, 16)).astype('f')
up, down = (eqx.nn.Linear(*sizes, key=jax.random.key(0)) for sizes in [(16, 32), (32, 8)])
"""


@pytest.fixture
def nb(bare_nb):
    pytest.importorskip("equinox")
    bare_nb.run("%mesh d=4", SETUP)
    return bare_nb


@pytest.mark.parametrize("code", ["jax.vmap(up)(x)", "jax.vmap(lambda r: up(abs(r)))(x)"])
def test_a_block_of_features_is_gathered(nb, code):
    meant, cell = nb.run(code), f"%%shard_map up[] x[_, d] -> y[d]\ny = {code}"
    nb.run(with_fix(cell, nb.refusal(cell)))
    np.testing.assert_allclose(nb["y"], np.tile(meant, (4, 1)), atol=1e-5)


def test_a_layer_that_holds_blocks_is_named(nb):
    code = "jax.vmap(lambda r: down(up(r)))(x)"
    meant, cell = nb.run(code), f"%%shard_map up[d] down[] x[d] -> y[d]\ny = {code}"
    text = nb.refusal(cell)
    assert "up.weight is split as P('d', None), but this call needs up whole" in text
    gathered = f"up = jax.tree.map(lambda w: {code_in(text).replace('…', 'w')}, up)"
    for mended in (cell.replace("up[d]", "up[]"), cell.replace("\n", f"\n_{gathered}\n")):
        nb.run(mended.replace("(up(", "(_up(") if "_up" in mended else mended)
        np.testing.assert_allclose(nb["y"], meant, atol=1e-5)


def test_an_nnx_layer_too(nb, nnx):
    nb["layer"] = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
    assert "needs layer whole" in nb.refusal("%%shard_map layer[d] x[d] -> y[d]\ny = layer(x)")


def test_shapes_that_would_not_fit_whole_keep_jaxs_error(nb):
    """Its block of 8 rows and its 32 in all are only a coincidence."""
    with pytest.raises(TypeError, match="^dot_general requires"):
        nb.run("%%shard_map down[] x[d] -> y[d]\ny = jax.vmap(down)(x)")
