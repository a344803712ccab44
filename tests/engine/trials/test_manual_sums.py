"""A psum that comes too late, or gives more than is kept."""

import numpy as np
import pytest
from support import with_fix

LAYER = """mesh = shardbook.mesh(m=4)
rand = np.random.default_rng(0).standard_normal
x, w, b = (rand(shape, dtype='float32') for shape in [(8, 16), (16, 8), (8,)])
def layer(x, w, b, total):
    return {}
on_blocks = lambda x, w, b: layer(x, w, b, lambda y: lax.psum(y, 'm'))
f = jax.shard_map(on_blocks, mesh=mesh, in_specs=(P(None, 'm'), P('m'), P()), out_specs=P())"""
ON_BOTH = "f(x, w, b), layer(x, w, b, lambda y: y)"


@pytest.mark.parametrize(
    ("wrong", "right", "said"),
    [
        ("total(x @ w + b)", "total(x @ w) + b", "b is added before the psum, so the sum has it 4 times"),
        ("total(jnp.sin(b) - 2 * jnp.einsum('bd,df->fb', x, w))", "jnp.sin(b) - total(2 * (x @ w).T)", "4 times"),
        ("total(jax.nn.relu(x @ w))", "jax.nn.relu(total(x @ w))", "not linear"),
        ("total(jax.nn.gelu(x @ w).astype('float32').T)", "jax.nn.gelu(total(x @ w)).T", "not linear"),
        ("total(jax.nn.silu(x @ w))", "jax.nn.silu(total(x @ w))", "not linear"),
    ],
)  # fmt: skip
def test_a_step_on_a_partial_sum_is_not_what_one_device_computes(bare_nb, wrong, right, said):
    got, meant = bare_nb.run(LAYER.format(wrong), ON_BOTH)
    assert not np.allclose(got, meant, atol=0.1)
    for function in "f", "jax.value_and_grad(lambda x, w, b: f(x, w, b).sum())":
        (finding,) = bare_nb.run(f"shardbook.explain({function}, x, w, b)").findings
        assert (finding.code, finding.severity, finding.line) == (
            "suspect-collective",
            "warning",
            5,
        )
        assert said in finding.message and "Take the psum of the product" in finding.fix
    np.testing.assert_allclose(bare_nb.run(LAYER.format(right), "f(x, w, b)"), meant, atol=1e-5)
    assert bare_nb.run("shardbook.explain(f, x, w, b)").findings == []


@pytest.mark.parametrize(
    "body",
    [
        "total(x @ w + b / 4)",
        "total(x @ w + jnp.where(lax.axis_index('m') == 0, b, 0))",
        "total(x @ w + x @ (2 * w))",
        "total(jnp.zeros((8, 8)) + x @ w)",
        "total(x[:, :1] * (x @ w + b))",
        "total(x[:, :1] * jnp.tanh(x @ w))",
        "total(jnp.tanh(x @ w)) / 4",
        "total(jax.nn.softmax(x @ x.T) @ x @ w)",
        "total(jax.nn.relu(b[None] @ x) @ w)",
    ],
)
def test_a_share_a_gate_a_mean_or_a_head_of_its_own_is_no_mistake(bare_nb, body):
    assert bare_nb.run(LAYER.format(body), "shardbook.explain(f, x, w, b)").findings == []


def test_a_bias_that_is_divided_outside_is_no_mistake(bare_nb):
    call = "shardbook.explain(lambda x, w, b: f(x, w, b / 4), x, w, b)"
    assert bare_nb.run(LAYER.format("total(x @ w + b)"), call).findings == []


NORM = """mesh = shardbook.mesh(m=4)
leaves = {{'b': np.full(8, 2.0), 'w': np.ones((8, 4))}}
squares = lambda *arrays: sum(jnp.sum(x**2) for x in arrays)
specs = {{'b': P(), 'w': P('m')}}
f = jax.shard_map(lambda p: {}, mesh=mesh, in_specs=(specs,), out_specs=P())"""


@pytest.mark.parametrize(
    ("body", "value", "is_wrong"),
    [
        ("lax.psum(squares(p['b'], p['w']), 'm')", 4 * 32 + 32, True),
        ("lax.psum(jnp.sqrt(squares(p['w'], p['b'])) ** 2, 'm')", 4 * 32 + 32, True),
        ("lax.psum(squares(p['w']), 'm') + squares(p['b'])", 64, False),
        ("lax.psum(squares(p['w']) + squares(p['b']) / 4, 'm')", 64, False),
        ("lax.psum(0 + jnp.sum(p['b'] ** 2 / 4) + squares(p['w']), 'm')", 64, False),
        ("lax.psum(abs(squares(p['w']) - squares(p['b'])), 'm')", 4 * 24, False),
        ("lax.pmean(squares(p['w']) + squares(p['b']), 'm')", 8 + 32, False),
    ],
)
def test_a_global_norm_counts_a_whole_leaf_on_every_device(bare_nb, body, value, is_wrong):
    got, report = bare_nb.run(NORM.format(body), "f(leaves), shardbook.explain(f, leaves)")
    np.testing.assert_allclose(got, value, rtol=1e-6)
    said = [(x.severity, "counts 4 times" in x.message) for x in report.findings]
    assert said == [("warning", True)] * is_wrong


SUMMED = """mesh = shardbook.mesh(d=8)
x = jax.device_put(np.arange(2**19, dtype='float32').reshape(4096, 128) % 7, jax.NamedSharding(mesh, P('d')))
on_blocks = lambda body, out: jax.shard_map(body, mesh=mesh, in_specs=P('d'), out_specs=out)
part = lambda y, n=64: lax.dynamic_slice_in_dim(y, lax.axis_index('d') * n, n)
total = on_blocks(lambda b: lax.psum(b, 'd'), P())
split = lambda y: lax.with_sharding_constraint(y, x.sharding)"""


@pytest.mark.parametrize("f", ["on_blocks(lambda b: part(lax.psum(b, 'd')), P('d'))", "lambda x: split(total(x))", "lambda x: split(jnp.maximum(total(x), 0) * 1)"])  # fmt: skip
def test_a_sum_that_is_then_split_sends_twice_what_a_scatter_does(bare_nb, f):
    scatter = "g = on_blocks(lambda b: lax.psum_scatter(b, 'd', tiled=True), P('d'))"
    bare_nb.run(SUMMED, f"f = {f}", scatter)
    before, after = bare_nb.run("shardbook.explain(f, x), shardbook.explain(g, x)")
    (finding,) = before.findings
    assert "keeps 1/8 of what psum" in finding.message and finding.severity == "note"
    assert "psum_scatter" in finding.message and after.findings == []
    assert [r.collectives[0].bytes_sent for r in (before, after)] == [7 * 2**16, 7 * 2**15]
    np.testing.assert_array_equal(*bare_nb.run("jax.jit(f)(x), g(x)"))


@pytest.mark.parametrize(
    "f",
    [
        "on_blocks(lambda b: part(lax.psum(b, 'd'), 32), P('d'))",
        "on_blocks(lambda b: part(y := lax.psum(b, 'd')) / y.max(), P('d'))",
        "lambda x: (split(y := total(x)), y)",
        "lambda x: (split(y := total(x) + 1), y)",
    ],
)
def test_a_sum_that_is_needed_whole_or_cut_otherwise_is_no_scatter(bare_nb, f):
    assert "1/8" not in bare_nb.run(SUMMED, f"shardbook.explain({f}, x)").text()


@pytest.mark.parametrize(
    ("body", "times"),
    [
        ("lax.psum(jnp.mean(x**2), 'm')", 4),
        ("lax.pmean(jnp.mean(x**2), 'm')", 1),
        ("lax.psum(jnp.mean(x**2), 'm') * 0.25", 1),
        ("lax.psum(jnp.sum(x**2) / 128, 'm')", 1),
    ],
)
def test_a_sum_of_the_devices_means(bare_nb, body, times):
    got, report = bare_nb.run(LAYER.format(body), "f(x, w, b), shardbook.explain(f, x, w, b)")
    np.testing.assert_allclose(got, times * np.mean(bare_nb["x"] ** 2), rtol=1e-5)
    said = [(x.severity, "4 times the mean" in x.message) for x in report.findings]
    assert said == [("note", True)] * (times > 1)


def test_a_product_whose_sum_is_missing_beside_one_that_has_it(bare_nb):
    source = LAYER.format("{} + total(jnp.sin(x) @ w)")
    source = source.replace("out_specs=P()", "out_specs=P(), check_vma=False")
    (finding,) = bare_nb.run(source.format("x @ w"), "shardbook.explain(f, x, w, b)").findings
    assert finding.code == "replicas-differ" and "A product on line 5" in finding.message
    got = bare_nb.run(with_fix(source.format("x @ w"), finding.fix), "f(x, w, b)")
    np.testing.assert_allclose(got, bare_nb.run("(x + np.sin(x)) @ w"), atol=1e-5)


WIDE = """mesh = shardbook.mesh(m=4)
rand = np.random.default_rng(0).standard_normal
x, w, gate = (rand(shape, dtype='float32') for shape in [(512, 16), (16, 256), (512, 1)])
total = lambda y: lax.psum(y, 'm')
def layer(x, w, gate):
    return {}
f = jax.shard_map(layer, mesh=mesh, in_specs=(P(None, 'm'), P('m'), P()), out_specs=P())"""
ONE_SUM = 2 * 512 * 256 * 4 * 3 // 4


@pytest.mark.parametrize(
    ("early", "late", "said", "sent"),
    [
        ("total(x @ w) * gate + total(x**2 @ w)", "total(x @ w * gate + x**2 @ w)", "another psum's", ONE_SUM),
        ("(total(x @ w) * gate).reshape(-1, 4, 256).sum(1)", "total((x @ w * gate).reshape(-1, 4, 256).sum(1))", "a smaller array", ONE_SUM // 4),
    ],
)  # fmt: skip
def test_a_sum_that_could_come_after_linear_steps(bare_nb, early, late, said, sent):
    both = "f(x, w, gate), shardbook.explain(f, x, w, gate)"
    meant, report = bare_nb.run(WIDE.format(early), both)
    (finding,) = report.findings
    assert finding.severity == "note" and said in finding.message
    got, after = bare_nb.run(WIDE.format(late), both)
    np.testing.assert_allclose(got, meant, atol=1e-3)
    assert after.findings == [] and sum(c.bytes_sent for c in after.collectives) == sent


@pytest.mark.parametrize(
    "body",
    [
        "jnp.tanh(total(x @ w)) + total(x**2 @ w)",
        "gate / total(x @ w) + total(x**2 @ w)",
        "((y := total(x @ w)) * y).sum(1)",
        "total((total(x @ w) * x[:, :1]).sum(1))",
        "total(x @ w) + gate",
    ],
)
def test_a_sum_that_must_come_where_it_is(bare_nb, body):
    assert bare_nb.run(WIDE.format(body), "shardbook.explain(f, x, w, gate)").findings == []


TOKENS = """mesh = shardbook.mesh(b=2, s=4)
w = np.random.default_rng(0).standard_normal((128, 512), dtype='float32')
h = jax.device_put(np.resize(w, (2, 512, 128)), jax.NamedSharding(mesh, P('b', 's')))
def loss(h, w):
    return lax.pmean(jnp.tanh(h @ w).mean(), {axes})
def f(h, w):
    return jax.shard_map(loss, mesh=mesh, in_specs=({rows}, {weight}), out_specs=P())(h, w)"""


def test_in_specs_that_give_up_the_split_of_the_tokens(bare_nb):
    both = "jax.jit(f)(h, w), shardbook.explain(f, h, w)"
    meant, report = bare_nb.run(TOKENS.format(axes="'b'", rows="P('b')", weight="P()"), both)
    (finding,) = report.findings
    assert (finding.code, finding.line) == ("repeated-work", 7)
    assert finding.message.startswith("Groups of 4 devices do the same work on line 5")
    for rows, weight in ("P('b', 's')", "P()"), ("P('b')", "P(None, 's')"):
        got, after = bare_nb.run(TOKENS.format(axes=("b", "s"), rows=rows, weight=weight), both)
        np.testing.assert_allclose(got, meant, atol=1e-5)
        assert after.findings == []
