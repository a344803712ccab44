"""Code that looks like what a fix rewrites, and means something else. No fix may change a value."""

import jax
import numpy as np
import pytest

SETUP = """from functools import partial
rng = np.random.default_rng(0)
x, t, v, w, im, xs = (
    jnp.asarray(rng.standard_normal(shape, dtype='float32') / 4)
    for shape in [(1024, 256), (1024, 256), (31, 4096), (256, 256), (1, 128, 128, 16), (4, 64, 256)]
)
i = rng.integers(0, 256, 1024)
loss = lambda w, x, t: ((jnp.tanh(x @ w) - t) ** 2).mean()"""
ROWS, STEPS = "x[d]", "x[d] t[d] w[]"
SLICED = """cut = lambda a, start: lax.dynamic_slice_in_dim(a, start, 256)
y = lax.fori_loop(0, 4, lambda k, c: c + jax.grad(loss)(w, cut(x, {}), cut(t, {})), 0 * w)"""
WEIGHED = """weighed = lambda w, x: (jnp.tanh(x @ w) * {}.linspace(0, 1, len(x))[:, None]).mean()
y = lax.scan(lambda c, x: (c + jax.grad(weighed)(w, x), None), 0 * w, xs)[0]"""
# The magic line's inputs, the body, and what a fix for the plain form would have in it.
LOOKALIKES = {
    "a partial with a norm": (ROWS, "fft2 = partial(jnp.fft.fft2, norm='ortho')\ny = fft2(x)", "_of_blocks"),
    "a partial that is reversed": ("v[_,d]", "cumsum = partial(lax.cumsum, reverse=True)\ny = cumsum(v, 1)", "_of_blocks"),
    "a partial that descends": ("v[_,d]", "argsort = partial(jnp.argsort, descending=True)\ny = argsort(v)[:, :4]", "_of_blocks"),
    "a name for two functions": (ROWS, "y = [fft2(x) for fft2 in (jnp.fft.fft2, jnp.fft.ifft2)]", "_of_blocks"),
    "unpacked axes": (ROWS, "y = jnp.fft.fftn(x[:, :256].reshape(512, 512), **dict(axes=(1, 0), norm='ortho'))", "_of_blocks"),
    "two axes": ("v[_,d]", "f = lambda axis: jnp.cumsum(v, axis)\ny = f(1) + f(0)", "_of_blocks"),
    "two methods": ("im[_,d]", "y = [jax.image.resize(im, (1, 256, 256, 16), m) for m in ('nearest', 'linear')]", "by_repeat"),
    "clipped row numbers": ("x[d] i[d]", "y = x.at[jnp.arange(1024).clip(9), i].add(1)", "vmap"),
    "row numbers in a formula": ("x[d] i[d]", "y = x.at[jnp.arange(1024) % len('abc'), i].add(1)", "vmap"),
    "slices from an offset": (STEPS, SLICED.format("k * 256 + 8", "k * 256 + 8"), "in_turn"),
    "labels from the other end": (STEPS, SLICED.format("k * 256", "(3 - k) * 256"), "in_turn"),
    "half of the rows, twice": (STEPS, SLICED.format("k // 2 * 256", "k // 2 * 256"), "in_turn"),
    "rows weighed by their place": ("xs[_,d] w[]", WEIGHED.format("jnp"), "per_device"),
    "by a constant": ("xs[_,d] w[]", WEIGHED.format("np"), "per_device"),
    "a block of a declared shape": (ROWS, "y = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((1024, x.shape[1]), 'f'), x)", "shard_map"),
}  # fmt: skip
SPELLINGS = {
    "an imported name": (ROWS, "from jax.numpy.fft import fft2\ny = fft2(x)", "fft2_of_blocks"),
    "one helper, alike": ("v[_,d]", "f = lambda a: jnp.cumsum(a, 1)\ny = f(v) + f(v * v)", "cumsum_of_blocks"),
    "an ellipsis": ("v[_,d]", "y = v.at[..., 100:3000].set(7)", "set_by_mask"),
    "a formula that is added to": ("v[_,d]", "y = (v + 2).at[:, 100:3000].add(1)", "set_by_mask"),
    "slices in order": (STEPS, SLICED.format("k * 256", "256 * k"), "slice_in_turn"),
    "a partial of a callback": (ROWS, "y = partial(jax.pure_callback, np.sin, x)(x)", "shard_map"),
    "unpacked arguments": (ROWS, "y = jax.pure_callback(*(np.sin, x, x))", "shard_map"),
    "a row of the same array": (ROWS, "y = jax.pure_callback(np.multiply, x, x[0] * 2, x)", "shard_map"),
}  # fmt: skip


def fixes_that_keep_the_values(nb, inputs, body):
    meant = jax.tree.leaves(nb.run("%mesh d=8", SETUP, body, "y"))
    findings = nb.report(f"%%shard_jit {inputs} -> y\n{body}").try_fixes().findings
    assert findings
    for cell in filter(None, (finding.fixed_cell for finding in findings)):
        for got, wanted in zip(jax.tree.leaves(nb.run(cell, "y")), meant, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
    return "".join(finding.fix or "" for finding in findings)


@pytest.mark.parametrize("case", LOOKALIKES)
def test_a_lookalike_is_not_rewritten(bare_nb, case):
    inputs, body, rewrite = LOOKALIKES[case]
    assert rewrite not in fixes_that_keep_the_values(bare_nb, inputs, body)


@pytest.mark.parametrize("case", SPELLINGS)
def test_another_spelling_is(bare_nb, case):
    inputs, body, rewrite = SPELLINGS[case]
    assert rewrite in fixes_that_keep_the_values(bare_nb, inputs, body)
