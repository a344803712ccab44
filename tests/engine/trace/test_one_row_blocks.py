"""As many rows as devices, which leaves each a block of one. NumPy has the values."""

import numpy as np
import pytest
from support import codes, with_fix


@pytest.fixture
def nb(bare_nb):
    bare_nb.run("%mesh x=4", "a, w = np.random.default_rng(0).normal(size=(2, 4, 4)).astype('f')")
    return bare_nb


@pytest.mark.parametrize(
    ("specs", "code"),
    [
        ("a[x] -> c[x]", "a - a.mean(0)"),
        ("a[x] -> c[x]", "a / jnp.linalg.norm(a)"),
        ("a[_, x] -> c[_, x]", "a - a.mean(1, keepdims=True)"),
        ("a[] w[_, x] -> c[_, x]", "jax.nn.softmax(a @ w)"),
        ("a[x] w[_, x] -> c[x]", "a @ w"),
    ],
)
def test_the_fix_gives_the_whole_arrays_result(nb, specs, code):
    meant, cell = nb.run(code), f"%%shard_map {specs}\nc = {code}"
    (finding,) = nb.report(cell).findings
    assert codes(nb.report(with_fix(cell, finding.fix))) == []
    np.testing.assert_allclose(nb["c"], meant, rtol=1e-4, atol=1e-5)


def test_a_running_sum_of_one_row_is_noted(nb):
    assert codes(nb.report("%%shard_map a[x] -> c[x]\nc = jnp.cumsum(a, 0)")) == ["block-local"]
    np.testing.assert_array_equal(nb["c"], nb["a"])


@pytest.mark.parametrize(
    "code",
    [
        "a - a.mean(1, keepdims=True)",
        "(a[0] - a[0].mean())[None]",
        "jax.vmap(lambda row: row / row.max())(a)",
        "a * a[:, 0].sum()",
        "a - lax.pmean(a.mean(0), 'x')",
    ],
)
def test_what_is_each_rows_own_is_not(nb, code):
    assert codes(nb.report(f"%%shard_map a[x] -> c[x]\nc = {code}")) == []
