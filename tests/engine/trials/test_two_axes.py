"""On a mesh of two axes, a split often comes from a constraint or a result, and not an input."""

import jax
import numpy as np
import pytest
from support import codes, loud, sent

SETUP = """
rng = np.random.default_rng(0)
a, w, v = (rng.standard_normal((512, 512), dtype='float32') / 16 for _ in range(3))
table, tokens = rng.standard_normal((1024, 256), dtype='float32'), rng.integers(0, 1024, (16, 64), dtype='int32')
up, down = np.tile(w[:256], 4), np.tile(v[:256], 4).T
i = rng.permutation(512).astype('int32')
pin = lax.with_sharding_constraint
"""
SINE = "h = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((512, 512), 'float32'), a)"
NEWEST = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="their XLA finds a direct way")
TIED = """tokens[x] table[y] up[_, y] down[y] -> out[y]
def loss(table):
    h = {}
    h = h + jnp.tanh(h @ up) @ down
    return jax.nn.log_softmax(h @ table.T)[..., 0].mean()
out = jax.grad(loss)(table)"""
# A cell; what its finding says; and how many times less its fix sends, at least.
CELLS = {
    "a plane's FFT": ("a[x, y]\nout = abs(jnp.fft.fft2(a))", "fft works along", 2),
    "a real one": ("a[x, y]\nout = abs(jnp.fft.rfft2(a))", "fft works along", 1.1),
    "an inverse one": ("a[x, y]\nout = jnp.fft.irfft2(a, (512, 512 * 2 - 2))", "fft works along", 1.1),
    "one that its result splits again": ("a[_, x] -> out[y, x]\nout = jnp.fft.fft2(a).real", "fft works along dimension 1", 1.5),
    "an FFT along a constraint's split": ("a[]\nh = pin(a[::-1], P('x', 'y'))\nout = abs(jnp.fft.fft(h, axis=0))", "fft works along dimension 0", 2),
    "rows for a product's columns": (
        "tokens[x] table[y] up[] down[y]\nh = pin(table[tokens], P('x', 'y'))\nh = h + jax.nn.gelu(h @ up) @ down\nout = jax.nn.logsumexp(h @ table.T, -1).mean()",
        "is split over y too, by the constraint on line 2",
        1.3,
    ),
    "indices for a table's rows": (
        "tokens[x] table[y]\nids = pin(tokens, P('x', 'y'))\nout = table[ids].sum((0, 1))",
        "of the indices is split over y too, by the constraint on line 2",
        1.1,
    ),
    "a later constraint for a table's rows": (
        "tokens[x] table[y]\nh = table[tokens] * 2\nout = pin(h, P('x', 'y')).sum((0, 1))",
        "of the indices is split over y too, by the constraint on line 3",
        1.1,
    ),
    "a table's gradient": (
        "tokens[x] table[(x, y)] -> out[(x, y)]\ndef loss(table):\n    h = pin(table[tokens], P('x'))\n    return jnp.sin(h).sum()\nout = jax.grad(loss)(table)",
        "gathers the gradient of table[tokens] whole over x",
        1,
    ),
}  # fmt: skip
COPIES = {
    "of a table's gradient": (TIED.format("pin(table[tokens], P('x', None, 'y'))"), "all of an array (f32[1024,256]) to every device on line 3", 1.1),
    "of a transpose": ("a[_, y] v[(x, y)] -> out[x]\nh = a * a.T\nout = h @ v.T", "all of v.T (f32[512,512]) to every device on line 3", 2),
    "for a scan": ("a[(x, y)] -> out[y, x]\nout = jnp.tanh(lax.scan(lambda c, row: (c / 2 + row, c), jnp.zeros(512), a)[1])", "all of a (f32[512,512]) to every device on line 2", 2),
    "for a median": ("a[(x, y)] -> out[x]\nh = a.T\nout = h - jnp.median(h, 0)", "all of h (f32[512,512]) to every device on line 3", 2),
}  # fmt: skip


def check_the_fix(nb, cell, words):
    before = nb.report("%%shard_jit " + cell).try_fixes()
    (finding,), expected = [x for x in before.findings if words in x.message], np.asarray(nb["out"])
    after = nb.report(finding.fixed_cell)
    assert [sent(before), sent(after)] == finding.tried["bytes_sent"]
    np.testing.assert_allclose(nb["out"], expected, atol=1e-3 * abs(expected).max())
    return sent(before) / max(sent(after), 1)


@pytest.mark.parametrize("name", [*CELLS, *(pytest.param(name, marks=NEWEST) for name in COPIES)])
def test_the_fix_sends_less_for_the_same_values(bare_nb, name):
    cell, words, gain = {**CELLS, **COPIES}[name]
    bare_nb.run(SETUP, "%mesh x=4 y=2")
    assert check_the_fix(bare_nb, cell, words) > gain


def test_a_constraint_that_repeats_an_inputs_split_is_not_blamed(bare_nb):
    cell = "%%shard_jit a[(x, y)] w[_, y]\nout = pin(a, P(('x', 'y'))) @ w"
    report = bare_nb.report(SETUP, "%mesh x=4 y=2", cell)
    assert "gathers" in report.text() and "by the constraint" not in report.text()


def test_indices_that_are_gathered_for_a_split_table_are_no_warning(bare_nb):
    cell = "%%shard_jit a[] i[x] -> out[x]\nout = pin(a, P(('x', 'y')))[:, i]"
    report = bare_nb.report(SETUP, "%mesh x=4 y=2", cell)
    assert loud(report) == [] and "do not meet" in report.text()


def test_a_dimension_is_that_of_the_array_that_is_named(bare_nb):
    cell = "%%shard_jit a[x] -> out[]\nh = a[::-1]\nout = h.reshape(4, 128, 512).transpose(1, 0, 2).reshape(512, 512)[:, i]"
    (finding,) = loud(bare_nb.report(SETUP, "%mesh x=4 y=2", cell))
    assert "gathers h whole" in finding.message and "along dimension 0" in finding.message


def test_a_change_that_cannot_be_written_does_not_end_the_trials(bare_nb):
    cell = """%%shard_jit a[] w[_, y] v[_, x] -> out[y, x]
h = jax.vmap(lambda row: jnp.tanh(row @ w))(a)
for _ in range(2):
    h = jnp.tanh(h @ w) @ v @ v.T
out = h"""
    report = bare_nb.report(SETUP, "%mesh x=4 y=2", cell).try_fixes()
    assert "incomplete-report" not in codes(report) and loud(report)[0].tried


def test_on_explicit_axes_a_call_on_blocks_changes_the_types_that_follow(bare_nb):
    bare_nb.run(SETUP, "%mesh x=4 y=2 --explicit")
    cell = f"a[_, x] -> out[_, y]\n{SINE}\nout = jnp.repeat(jnp.roll(h, 100, 0)[::2], 2, 0)"
    assert check_the_fix(bare_nb, cell, "opaque call") > 2
    # Once h is split, JAX refuses the next line.
    report = bare_nb.report(f"%%shard_jit a[_, x]\n{SINE}\nout = jnp.cumsum(h, 1)").try_fixes()
    for finding in filter(lambda x: x.fixed_cell, report.findings):
        bare_nb.run(finding.fixed_cell)
    assert "opaque call" in report.text()
