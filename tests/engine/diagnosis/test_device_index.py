"""Python that wants the number of a device. Each fix is applied, and checked against NumPy."""

import ast
import threading

import jax
import numpy as np
import pytest
from support import with_fix

from shardbook import ShardbookError

SETUP = """
a = np.arange(96, dtype='float32').reshape(8, 12) % 7
w, cube = a[::-1] + 1, np.arange(192, dtype='float32').reshape(2, 12, 8)
scales, host = [3, 1, 4, 5], a * 2
"""
HEAD = "%%shard_map a[x] w[] cube[] -> c[x]\ni = lax.axis_index('x')\n"

FIXED = {
    "products": ("c = a + w[i * 2 : (i + 1) * 2]", "a + w"),
    "a named start": ("start = i * a.shape[0]\nc = a + w[start : start + a.shape[0]]", "a + w"),
    "both named": ("lo, n = i * 2, 2\nhi = lo + n\nc = a + w[lo:hi, ::-1]", "a + w[:, ::-1]"),
    "the axis's size": ("n = 8 // lax.axis_size('x')\nc = w[i * n : i * n + n]", "w"),
    "two in a formula": ("s = 2 * i\nc = w[s : s + 2] * host[s : s + 2]", "w * host"),
    "after an index": ("s = 2 * i\nc = cube[1, :, s : s + 2].T", "cube[1].T"),
    "after an ellipsis": ("s = 2 * i\nc = cube[None, ..., s : s + 2][0].T", "cube.T"),
    "an update": ("s = 2 * i\nc = w.at[s : s + 2].add(a)", "np.vstack([w + a * (np.arange(8) // 2 == d)[:, None] for d in range(4)])"),
    "in a helper": ("def _rows(v, k):\n    return v[k * 2 : k * 2 + 2]\nc = _rows(w, (i + 1) % 4)", "np.roll(w, -2, 0)"),
    "a list": ("c = a * scales[lax.axis_index('x')]", "a * np.repeat(scales, 2)[:, None]"),
    "a NumPy table": ("c = host[i][None]", "host[:4]"),
    "positions": ("c = 2 * jnp.arange(i * 2, (i + 1) * 2)", "2 * np.arange(8)"),
    "int": ("c = a * int(i + 1)", "a * np.repeat([1, 2, 3, 4], 2)[:, None]"),
}  # fmt: skip


def refusal(nb, cell):
    return nb.refusal(SETUP, "%mesh x=4 y=2", cell)


@pytest.mark.parametrize("name", FIXED)
def test_the_device_works_it_out(bare_nb, name):
    body, expected = FIXED[name]
    text = refusal(bare_nb, HEAD + body)
    assert "Python has no number for" in text and "JAX traces it" in text
    bare_nb.run(with_fix(HEAD + body, text))
    np.testing.assert_array_equal(bare_nb["c"], bare_nb.run(expected))


@pytest.mark.parametrize(
    "body",
    [
        "c = w[: i + 1]",
        "c = w[i : 2 * i + 2]",
        "c = w[i : i + 4 : 2]",
        "c = w.at[i : i + 2, [0, 1]].set(0)",
        "hi = i + 2\nhi = hi + i\nc = w[i:hi]",
        "def _rows(lo, hi):\n    return w[lo:hi]\nc = _rows(i, 2 * i + 1)",
        "c = sum(a for _ in range(i))",
    ],
)
def test_no_fix_where_the_length_may_differ_or_the_meaning_would(bare_nb, body):
    text = refusal(bare_nb, HEAD + body)
    assert "must have the same shape" in text and "JAX traces it" not in text


def test_what_a_traceback_hangs_on_the_syntax_trees_shared_nodes_is_not_copied(
    bare_nb, monkeypatch
):
    shared = ast.parse("name").body[0].value.ctx
    monkeypatch.setattr(shared, "parent", threading.Lock(), raising=False)
    assert "JAX traces it" in refusal(bare_nb, HEAD + FIXED["a named start"][0])


def test_a_branch_on_a_variable_that_holds_the_index(bare_nb):
    text = refusal(bare_nb, HEAD + "c = a\nif i == 0:\n    c = -a")
    assert "cannot branch on i, which comes from axis_index" in text


def test_a_loops_counter_is_no_device_and_keeps_jaxs_error(bare_nb):
    with pytest.raises(IndexError) as caught:
        body = "c = lax.fori_loop(0, 2, lambda k, v: v + w[k : k + 2], a)"
        bare_nb.run(SETUP, "%mesh x=4 y=2", HEAD + body)
    assert not isinstance(caught.value, ShardbookError)


COUNTED = "%%shard_map a[x] -> c[x]\nids = a.argmax(1)\ncounts = jnp.bincount(ids, length=4)\nc = "


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("jnp.zeros((counts.sum(), 4))", "counts"),
        ("a[: counts[0]]", "counts"),
        ("a[ids == lax.axis_index('x')]", "ids"),
        ("a[a[:, 0] > 0]", "a"),
        ("jnp.split(a, counts)[0]", "counts"),
    ],
)
def test_a_size_that_comes_from_values(nb, code, name):
    text = nb.refusal(COUNTED + code)
    assert f"size cannot come from the values of {name}, which differ along x" in text


def test_a_missing_size_is_not_blamed_on_the_devices_number(nb):
    with pytest.raises(jax.errors.ConcretizationTypeError, match="size argument") as caught:
        nb.run(COUNTED + "a[jnp.nonzero(ids == lax.axis_index('x'))]")
    assert "axis_index" not in str(caught.value)
