"""A statistic or positions of one block, where one device would have the whole array's."""

import numpy as np
import pytest
from support import with_fix

PROGRAM = """mesh = shardbook.mesh(d=2, m=4)
x = np.random.default_rng(0).standard_normal((8, 32), dtype='float32')
def body(x):
{}
f = jax.shard_map(body, mesh=mesh, in_specs=P({spec}), out_specs=P({spec}))"""


def program(line, spec="'d', 'm'"):
    return PROGRAM.format(f"    {line.strip()}", spec=spec)


def findings_of(nb, line, function="f"):
    return nb.run(program(line), f"shardbook.explain({function}, x)").findings


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ("x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)", "1/4 of a dimension that m"),
        ("(x - x.mean(0)) / x.std(axis=0)", "1/2 of a dimension that d"),
        ("x / jnp.var(x) + x.max(1).sum()", "1/8 of a dimension that (d, m)"),
        ("(x - x.min(1)[:, None]) / jnp.linalg.norm(x, axis=1)[:, None]", "min on line 4"),
        ("x - x.sum(0) / len(x)", "sum on line 4"),
        (
            "x * (jnp.sum(x**2, 1, keepdims=True) / x.shape[1]) + x.sum(1)[:, None] / 32",
            "sum on line 4",
        ),
        ("x * 99 / jnp.vdot(x, x)", "1/8 of a dimension that (d, m)"),
        ("(x.ravel() - x.ravel().mean()).reshape(x.shape)", "1/8 of a dimension that (d, m)"),
        ("2 / jax.nn.softmax(x / 9)", "softmax on line 4"),
        ("jax.nn.log_softmax(x, axis=0)", "that d splits"),
        ("x - jax.nn.logsumexp(x, 1, keepdims=True)", "logsumexp on line 4"),
        ("x * jnp.cos(jnp.arange(x.shape[1]) / 7)", "each of the 4 blocks"),
        ("x + jnp.eye(32)[lax.iota(int, len(x)), 5:6]", "each of the 2 blocks"),
        ("x * lax.broadcasted_iota(float, x.shape, 1)", "broadcasted_iota on line 4"),
        ("x * jax.nn.one_hot(4 + 7, x.shape[1])", "one_hot on line 4"),
        ("x - (x * (x > 0)).sum(0) / (x > 0).sum(0).clip(1)", "sum on line 4"),
        ("x / jnp.var(x + 1j * x**2, 1)[:, None]", "var on line 4"),
        ("x - x.sum(0).reshape(-1, 4).mean(1).repeat(4) - x.sum(0) * x", "sum on line 4"),
        ("(lambda z: jax.nn.softmax(x, z))(1)", "softmax on line 4"),
    ],
)
def test_the_rewritten_line_gives_what_one_device_computes(bare_nb, result, said):
    got, meant = bare_nb.run(program(f"return {result}"), "jax.jit(f)(x), body(jnp.array(x))")
    assert not np.allclose(got, meant, atol=0.01)
    findings = bare_nb.run("shardbook.explain(f, x)").findings
    assert {(x.code, x.severity, x.line) for x in findings} == {("block-local", "note", 4)}
    assert said in findings[0].message
    for _ in range(3):
        line = findings[0].fix.splitlines()[-1]
        if not (findings := findings_of(bare_nb, line)):
            break
    assert findings == []
    np.testing.assert_allclose(bare_nb.run("jax.jit(f)(x)"), meant, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "result",
    [
        "x / lax.pmean((x**2).mean(1, keepdims=True), 'm')",
        "x / (top := abs(x).max()) * lax.pmax(top, ('d', 'm'))",
        "x * jax.nn.softmax(lax.all_gather(x, 'm', axis=1, tiled=True))[:, :8]",
        "jax.nn.softmax(x.reshape(4, 2, 4)).reshape(4, 8)",
        "jax.nn.softmax(x.reshape(4, -1, 8))[:, 0]",
        "jax.nn.softmax(x + lax.ppermute(x, 'm', [(n, (n + 1) % 4) for n in range(4)]))",
        "x - jnp.stack([x * n for n in range(4)]).mean(0)",
        "x - lax.all_gather(x, 'm').mean(0)",
        "x + lax.pmean((x * (abs(x) / abs(x).sum())).sum(), ('d', 'm'))",
        "(x.ravel() * jnp.arange(x.size)).reshape(x.shape)",
        "x / (x > 0).sum(1, keepdims=True)",
        "x.at[jnp.arange(len(x)), x.argmax(1)].set(0)",
        "jnp.where(jnp.arange(8) < (x[0, 0] > 0) + 3, x, 0)",
    ],
)
def test_what_is_combined_or_a_devices_own_is_not_noted(bare_nb, result):
    assert findings_of(bare_nb, f"return {result}") == []


def test_a_solvers_dot_products(bare_nb):
    source = program("return x * jnp.vdot(x, x) / x[:, 0].dot(x[:, 1])", "'m'")
    meant, report = bare_nb.run(source, "body(x), shardbook.explain(f, x)")
    (finding,) = report.findings
    got = bare_nb.run(program(finding.fix.splitlines()[-1], "'m'"), "jax.jit(f)(x)")
    np.testing.assert_allclose(got, meant, rtol=1e-4)


def test_attention_along_a_split_needs_its_keys_and_no_sum(bare_nb):
    line = "return jax.nn.softmax(x @ (k := {}).T / 4) @ k"
    source = program(line.format("x"), "'m'")
    meant, report = bare_nb.run(source, "body(x), shardbook.explain(f, x)")
    (finding,) = report.findings
    assert "only the pairs within each device's block, 1/4" in finding.message
    gather = finding.fix.splitlines()[-1].replace("…", "x", 1).replace("…", "0")
    source = program(line.format(gather), "'m'")
    got, report = bare_nb.run(source, "jax.jit(f)(x), shardbook.explain(f, x)")
    np.testing.assert_allclose(got, meant, atol=1e-5)
    assert report.findings == []


def test_a_scale_that_is_returned_for_each_block_is_its_own(bare_nb):
    assert findings_of(bare_nb, "return x / (s := abs(x).max(1, keepdims=True)), s") == []


def test_a_residual_is_not_returned_in_that_sense(bare_nb):
    step = "jax.grad(lambda x: jnp.sin(f(x)).sum())"
    (finding,) = findings_of(bare_nb, "return x / x.std(1, keepdims=True)", step)
    assert "std on line 4" in finding.message


@pytest.mark.parametrize(
    "result",
    [
        "x / x.std(1, keepdims=True, ddof=1)",
        "lax.while_loop(lambda y: y.max() > 1, lambda y: y / abs(y).sum(), x)",
        "x / jnp.inner(x[:, 0], x[:, 0])",
        "x / (lambda y: y + 1)(x).std()",
        "x / jnp.linalg.norm(x, 1, axis=1, keepdims=True)",
        "x * jnp.linspace(0, 1, x.shape[1], endpoint=False)",
        "(ramp := lambda y: y * jnp.arange(8))(x) + ramp(np.ones(8)).sum()",
    ],
)  # fmt: skip
def test_a_call_that_no_form_suits_is_not_rewritten(bare_nb, result):
    (finding,) = findings_of(bare_nb, f"return {result}")
    assert "outside shard_map" in finding.fix and "\n" not in finding.fix


def test_clipping_in_a_library_over_split_and_whole_leaves(bare_nb):
    pytest.importorskip("optax")
    clip = "optax.clip_by_global_norm(1.0).update([x[0], jnp.ones(3)], None)[0][0] + x"
    bare_nb.run("import optax")
    (finding,) = findings_of(bare_nb, f"return {clip}")
    assert "A sum inside update on line 4" in finding.message
    assert "also takes arrays that m does not split" in finding.fix


@pytest.mark.parametrize(
    ("layer", "axis"), [("BatchNorm(False, {})", "'d'"), ("RMSNorm({})", "'m'")]
)
def test_a_norm_layer_of_flax_is_given_its_axis(bare_nb, layer, axis):
    pytest.importorskip("flax.linen")
    bare_nb.run("import flax.linen as nn")
    line = f"return nn.{layer}.apply(dict(), x, mutable=True, rngs=jax.random.key(0))[0]"
    (finding,) = findings_of(bare_nb, line.format(""))
    assert finding.fix.endswith(f"give the layer axis_name={axis}.")
    meant = bare_nb.run("body(x)")
    assert findings_of(bare_nb, line.format(f"axis_name={axis}")) == []
    np.testing.assert_allclose(bare_nb.run("jax.jit(f)(x)"), meant, atol=1e-4)


def test_in_a_cell_and_in_a_loop(nb):
    nb.run("%mesh m=4", "x = jnp.arange(64.0).reshape(4, 16)")
    cell = """%%shard_map x[_, m] -> y[_, m]
def row(_, r):
    return None, r / r.sum()
y = lax.scan(row, None, x)[1]"""
    nb.run(cell)
    (finding,) = nb.run("shardbook.last()").findings
    assert finding.fix.startswith("For the whole dimension, write line 3 so:")
    assert finding.fix.endswith("return None, r / jax.lax.psum(r.sum(), 'm')")


CONTRASTIVE = """mesh = shardbook.mesh(d=4)
x = np.random.default_rng(0).standard_normal((16, 8), dtype='float32')
def body(x):
    labels = {labels}
    logits = jax.nn.log_softmax(x @ lax.all_gather(x, 'd', tiled=True).T)
    return jnp.take_along_axis(logits[:, {columns}], labels[:, None], 1)[:, 0]
f = jax.shard_map(body, mesh=mesh, in_specs=P('d'), out_specs=P('d'))"""


def test_labels_among_every_devices_rows_need_an_offset(bare_nb):
    source = CONTRASTIVE.format(labels="jnp.arange(len(x))", columns=":")
    (finding,) = bare_nb.run(source, "shardbook.explain(f, x)").findings
    assert (finding.code, finding.line) == ("block-local", 4)
    got, after = bare_nb.run(with_fix(source, finding.fix), "f(x), shardbook.explain(f, x)")
    meant = bare_nb.run("jnp.diag(jax.nn.log_softmax(x @ x.T))")
    np.testing.assert_allclose(got, meant, atol=1e-5)
    assert after.findings == []


@pytest.mark.parametrize(("labels", "columns"), [("x.argmax(1)", ":"), ("jnp.arange(4)", ":4")])
def test_other_labels_need_none(bare_nb, labels, columns):
    source = CONTRASTIVE.format(labels=labels, columns=columns)
    assert bare_nb.run(source, "shardbook.explain(f, x)").findings == []
