"""Doing what a mistake's fix says ends the finding, and gives the value that NumPy does."""

import jax
import numpy as np
import pytest
from support import codes

VARY = "lax.pcast(b, 'x', to='varying')" if hasattr(jax.lax, "pcast") else "lax.pvary(b, 'x')"
SETUP = """
a = np.arange(32, dtype='float32').reshape(8, 4)
b, key = np.ones(4, 'float32'), jax.random.key(0)
blocks, ones = a.reshape(4, 2, 4), np.ones(4, 'int32')
def send(rows, room, starts, sizes, landings, expected):
    return lax.ragged_all_to_all(rows, jnp.zeros((room, 4)), starts, sizes, landings, expected, axis_name='x')
"""
GRADIENT = "a[x] b[] -> c[x]\nc = jax.grad(lambda w: {})({})"
UNCHECKED = "a[x] -> c[{}] --no-check-vma\nc = {}"
BRANCH = "a[x] -> c[x] {}\nc = lax.cond({}, lambda v: v + {}, lambda v: v, a)"
# Each device sends its first row to every device.
SEND = "a[x] -> c[x]\n_me = lax.axis_index('x')\nc = send(a, {}, 0 * ones, {})"
FIRSTS = "np.tile(blocks[:, 0], (4, 1))"
RIGHT = "ones, _me * ones, ones"

# The code, the wrong cell, words of its fix, the cell that follows them, and what c must then be.
FIXES = {
    "the mean's gradient": (
        "hidden-psum", GRADIENT.format("(a @ w).sum()", "b"), "jax.lax.pmean((a @ w).sum(), 'x')",
        GRADIENT.format("lax.pmean((a @ w).sum(), 'x')", "b"), "np.tile(a.sum(0) / 4, 4)",
    ),
    "each device's gradient": (
        "hidden-psum", GRADIENT.format("(a @ w).sum()", "b"), VARY,
        GRADIENT.format("(a @ w).sum()", VARY), "blocks.sum(1).ravel()",
    ),
    "a key for each": (
        "same-key", "a[x] key -> c[x]\nc = a + jax.random.normal(key, a.shape)", "fold_in(key, jax.lax.axis_index('x'))",
        "a[x] key -> c[x]\nc = a + jax.random.normal(jax.random.fold_in(key, jax.lax.axis_index('x')), a.shape)",
        "a + np.vstack([jax.random.normal(jax.random.fold_in(key, n), (2, 4)) for n in range(4)])",
    ),
    "split it": ("replicas-differ", UNCHECKED.format("", "a"), "Split it over x", UNCHECKED.format("x", "a"), "a"),
    "sum it": ("replicas-differ", UNCHECKED.format("", "a"), "psum", UNCHECKED.format("", "lax.psum(a, 'x')"), "blocks.sum(0)"),
    "average it": ("replicas-differ", UNCHECKED.format("", "a"), "pmean", UNCHECKED.format("", "lax.pmean(a, 'x')"), "blocks.mean(0)"),
    "move it out": (
        "divergent-collective", BRANCH.format("--plan", "a.sum() > 99", "lax.psum(v, 'x')"), "keep each device's own choice",
        "a[x] -> c[x]\n_all = lax.psum(a, 'x')\nc = lax.cond(a.sum() > 99, lambda v: v + _all, lambda v: v, a)",
        "(blocks + (blocks.sum((1, 2), keepdims=True) > 99) * blocks.sum(0)).reshape(8, 4)",
    ),
    "make it agree": (
        "divergent-collective", BRANCH.format("--plan", "a.sum() > 99", "lax.psum(v, 'x')"), "pmax(jax.numpy.int32(a.sum() > 99), 'x') > 0",
        BRANCH.format("", "lax.pmax(a.sum(), 'x') > 99", "lax.psum(v, 'x')"), "(blocks + blocks.sum(0)).reshape(8, 4)",
    ),
    "exchange the sizes": (
        "ragged-size-mismatch", SEND.format(4, "ones, _me * ones, 0 * ones"), "all_to_all",
        SEND.format(4, "ones, _me * ones, lax.all_to_all(ones + 0 * _me, 'x', 0, 0, tiled=True)"), FIRSTS,
    ),
    "a longer buffer": ("ragged-bounds", SEND.format(3, RIGHT), "4 rows", SEND.format(4, RIGHT), FIRSTS),
    "capped sizes": (
        "ragged-bounds", SEND.format(3, RIGHT), "cap",
        SEND.format(3, "ones * (_me < 3), _me * ones, ones * (np.arange(4) < 3)"), "np.tile(blocks[:3, 0], (4, 1))",
    ),
    "tell the senders": (
        "ragged-overlap", SEND.format(4, "ones, jnp.arange(4), ones"), "all_to_all(landings, 'x', 0, 0, tiled=True)",
        SEND.format(4, "ones, lax.all_to_all(jnp.arange(4), 'x', 0, 0, tiled=True), ones"), FIRSTS,
    ),
    "ragged_offsets": (
        "ragged-overlap", SEND.format(4, "ones, 0 * ones, ones"), "ragged_offsets",
        SEND.format(4, "*shardbook.ragged_offsets(jnp.array(ones), 'x')[1:]"), FIRSTS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FIXES)
def test_following_the_fix(bare_nb, name):
    code, wrong, words, corrected, expected = FIXES[name]
    bare_nb.run(SETUP, "%mesh x=4")
    (finding,) = bare_nb.report("%%shard_map " + wrong).findings
    assert finding.code == code and words in finding.fix, finding.fix
    assert codes(bare_nb.report("%%shard_map " + corrected)) == []
    np.testing.assert_allclose(bare_nb["c"], bare_nb.run(expected), rtol=1e-5, atol=1e-6)


def test_adding_the_missing_psum(nb):
    cell = "%%shard_jit a[x] --check\nc = jax.shard_map(lambda v: v / {}, in_specs=P('x'), out_specs=P('x'))(a)"
    (finding,) = nb.report(cell.format("v.sum()")).findings
    assert finding.code == "mismatch" and "psum" in finding.fix
    assert "sum on line 2 covers only" in finding.message and "psum(v.sum(), 'x')" in finding.fix
    assert nb.report(cell.format("lax.psum(v.sum(), 'x')")).findings == []
    np.testing.assert_allclose(nb["c"], nb["a"] / nb["a"].sum(), rtol=1e-6)
