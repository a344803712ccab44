"""A psum or a pmean, where a number happens to equal a block's count. NumPy has the values."""

import numpy as np
import pytest
from support import codes, with_fix

# Each of four devices has 2 rows and 8 elements.
SETUP = """N, own = 8, 2
a, u, v = (np.random.default_rng(0).normal(size=s).astype('f') for s in [(8, 4), (4, 8), (8, 4)])
"""
TOTALS = [
    "c = 0.5 * (a**2).sum()",
    "c = a.T @ a / 2",
    "c = a.sum() / N",
    "c = a.sum() / 8",
    "c = a[:, :2].sum(0).mean()",
    "b = a[:, :2]\nc = b.sum(0) / b.shape[1]",
    "n, d = a[:, :2].shape\nc = a.sum(0) / d",
    "n, d = a.shape\nc = a.sum() / (n * d)",
    "c = (a**2).sum() / (2 * len(a))",
    "c = jnp.divide(a.sum(0), a.shape[-2])",
]


@pytest.fixture
def nb(bare_nb):
    bare_nb.run("%mesh x=4", SETUP)
    return bare_nb


def check(nb, cell, meant):
    assert codes(nb.report(cell)) == []
    np.testing.assert_allclose(nb["c"], meant, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("code", TOTALS)
def test_an_error_gives_the_line_that_means_the_same(nb, code):
    meant, cell = nb.run(f"{code}\nc"), f"%%shard_map a[x] -> c[]\n{code}"
    check(nb, with_fix(cell, nb.refusal(cell)), meant)


@pytest.mark.parametrize("divisor", ["2", "len(a)", "(2 * len(a))"])
def test_a_note_gives_it_too(nb, divisor):
    code = f"c = a - a.sum(0) / {divisor}"
    meant, cell = nb.run(f"{code}\nc"), f"%%shard_map a[x] -> c[x]\n{code}"
    (finding,) = nb.report(cell).findings
    check(nb, with_fix(cell, finding.fix), meant)


def test_a_variable_that_holds_the_blocks_count(nb):
    cell = "%%shard_map a[x] -> c[]\nc = a.sum(0) / own"
    check(nb, with_fix(cell, nb.refusal(cell)), nb["a"].mean(0))


def test_a_count_that_no_pmean_can_mend_is_named(nb):
    cell = "%%shard_map a[x] -> c[]\nc = a.sum(0) / (len(a) - 1)"
    text = nb.refusal(cell)
    assert "len(a) - 1 is the block's too, so multiply it by jax.lax.axis_size('x')" in text
    cell = with_fix(cell, text).replace("len(a)", "len(a) * jax.lax.axis_size('x')")
    check(nb, cell, nb["a"].sum(0) / 7)


@pytest.mark.parametrize("options", ["", ", approximate=False"])
def test_a_gelu_does_not_make_a_layer_a_mean(nb, options):
    code = f"c = jax.nn.gelu(jnp.tanh(a @ u) @ v{options})"
    meant, cell = nb.run(f"{code}\nc"), f"%%shard_map a[] u[_, x] v[x] -> c[]\n{code}"
    check(nb, with_fix(cell, nb.refusal(cell)), meant)


@pytest.mark.parametrize(
    "code",
    [
        "lax.psum(a.sum() / N, 'x')",
        "lax.psum(a[:, 0].sum() / 2, 'x')",
        "jax.grad(lambda v: ((a @ lax.all_gather(v, 'x', tiled=True)) ** 2).sum() / N)(v)",
        "jax.grad(lambda v: 0.5 * ((a @ lax.all_gather(v[:, 0], 'x', tiled=True)) ** 2).sum())(v)",
    ],
)
def test_a_total_is_not_called_a_sum_of_means(nb, code):
    nb.run("v = v[:4]")
    assert codes(nb.report(f"%%shard_map a[x] v[x]\nc = {code}")) == []
