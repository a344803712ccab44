"""A wrong or missing sum in a training step, whose fix is the user's line.

The model is in one cell, and another runs it. Plain JAX on whole arrays has the values.
"""

import jax
import numpy as np
import pytest
from support import code_in, codes, with_fix

import shardbook

SETUP = """r = np.random.default_rng(0)
x, y, u, v = (r.normal(size=s).astype('f') / 2 for s in [(12, 6), (12, 5), (6, 28), (28, 5)])
"""
TENSOR_PARALLEL = """def loss(u, v, x, y):
    o = {layer}
    return {mean}(((o - y) ** 2).mean(), 'd')
specs = P(None, 'm'), P('m')
@jax.shard_map(in_specs=(*specs, P('d'), P('d')), out_specs=specs)
def step(u, v, x, y):
    return jax.grad(loss, (0, 1))(u, v, x, y)"""
DATA_PARALLEL = """def loss(p, x, y):
    e = jax.nn.relu(x @ p[0]) @ p[1] - y
    return {loss}
def body(u, v, x, y):
    {gradient}
    return g
specs = P(), P(), P('d'), P('d')
step = jax.shard_map(body, in_specs=specs, out_specs=P(), check_vma=False)"""
RUN = "%%shard_jit x[d] y[d]\ngu, gv = step(u, v, x, y)"
PRODUCT, GRAD = "jax.numpy.tanh(x @ u) @ v", "jax.grad(loss)((u, v), x, y)"
WITH_AUX = "(lambda p: (loss(p, x, y), x), has_aux=True)((u, v))"


@pytest.fixture
def nb(bare_nb):
    bare_nb.run("%mesh d=4 m=2", SETUP)
    return bare_nb


def answer_to(nb, model):
    try:
        (finding,) = nb.report(model, RUN).findings
    except shardbook.ShardbookError as error:
        return str(error)
    return f"{finding.message}\n{finding.fix}"


def check(nb, model, meant):
    assert codes(nb.report(model, RUN)) == []
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), (nb["gu"], nb["gv"]), meant
    )


@pytest.mark.parametrize(
    ("layer", "mean"),
    [
        (PRODUCT, "lax.pmean"),
        (f"lax.psum({PRODUCT}, 'd')", "lax.pmean"),
        (f"lax.psum({PRODUCT}, axis_name=('d', 'm'))", "lax.pmean"),
        (f"lax.pmean({PRODUCT}, 'm')", "lax.pmean"),
        (f"lax.psum({PRODUCT}, 'm')", "lax.psum"),
    ],
)
def test_one_line_mends_a_tensor_parallel_step(nb, layer, mean):
    meant = nb.run(f"jax.grad(lambda u, v: (({PRODUCT} - y) ** 2).mean(), (0, 1))(u, v)")
    model = TENSOR_PARALLEL.format(layer=layer, mean=mean)
    if mean == "lax.psum":  # The sum of means is judged where it is computed.
        model = model.replace("return jax.grad", "return jax.value_and_grad") + "[1]"
    text = answer_to(nb, model)
    assert f"on line {3 if mean == 'lax.psum' else 2} of loss's cell" in text
    check(nb, with_fix(model, text), meant)


@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        ("(e**2).mean()", f"g = {GRAD}"),
        ("-(-(e**2)).sum(1).mean()", f"g = {GRAD}"),
        ("0.5 * (e**2).mean() + (p[0] ** 2).sum()", f"g = {GRAD}"),
        ("(e**2).mean() + abs(e).mean()", f"g = {GRAD}"),
        ("(e**2).mean()", "_, g = jax.value_and_grad(loss)((u, v), x, y)"),
        ("(e**2).mean()", f"(_, aux), g = jax.value_and_grad{WITH_AUX}"),
        ("(e**2).mean()", f"g, aux = jax.grad{WITH_AUX}"),
        ("(e**2).mean()", f"g = lax.psum({GRAD}, 'd')"),
        ("-(-0.5 * e**2).mean()", f"g = jax.tree.map(lambda g: lax.psum(g, 'd'), {GRAD})"),
    ],
)
def test_one_line_mends_a_data_parallel_step(nb, loss, gradient):
    model = DATA_PARALLEL.format(loss=loss, gradient=gradient)
    meant = nb.run(model, GRAD)
    check(nb, with_fix(model, answer_to(nb, model)), meant)


def test_a_loss_that_is_averaged_still_leaves_each_device_its_own_gradient(nb):
    meant = nb.run(DATA_PARALLEL.format(loss="(e**2).mean()", gradient="pass"), GRAD)
    model = DATA_PARALLEL.format(loss="lax.pmean((e**2).mean(), 'd')", gradient=f"g = {GRAD}")
    check(nb, with_fix(model, answer_to(nb, model)), meant)


@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        ("(e**2).mean() + (e**2).sum()", f"g = {GRAD}"),
        ("(e**2).mean() / 4", f"g = {GRAD}"),
        (
            "(e**2).mean()",
            "g, _ = jax.grad(loss, (0, 1))((u, v), x, y); g = (g[0] + 0 * _.sum(), g[1])",
        ),
    ],
    ids=["a mean and a sum", "perhaps a share", "a gradient that is split"],
)
def test_no_line_is_written_where_it_could_be_wrong(nb, loss, gradient):
    findings = nb.report(DATA_PARALLEL.format(loss=loss, gradient=gradient), RUN).findings
    assert {x.code for x in findings} == {"replicas-differ"}
    assert "of the gradient" in findings[-1].fix
    assert not any(code_in(x.fix) for x in findings)


def test_a_sum_that_also_takes_a_count_is_not_renamed(nb):
    gradient = f"g, n = lax.psum(({GRAD}, (x > 0).sum()), 'd'); g = (g[0], g[1] + 0 * n)"
    text = answer_to(nb, DATA_PARALLEL.format(loss="(e**2).mean()", gradient=gradient))
    assert "use jax.lax.pmean" in text
    assert code_in(text) == ""


def test_a_finding_names_the_helpers_line_and_the_cells(nb):
    model = TENSOR_PARALLEL.format(layer=f"lax.pmean({PRODUCT}, 'm')", mean="lax.pmean")
    (finding,) = nb.report(model, RUN.replace("\n", "\n\n")).findings
    assert finding.message.startswith("pmean on line 2 of loss's cell gives 1/2")
    assert finding.line == 3


def test_a_helper_that_another_line_calls_is_named_with_that(nb):
    helpers = "def center(x):\n    return x.mean(0)", "def less(x, y):\n    return x - y"
    cell = "%%shard_map x[d] -> c[d]\nmean = center(x)\nc = less(x, mean)"
    (finding,) = nb.report(*helpers, cell).findings
    assert "mean on line 2 of center's cell covers" in finding.message
    assert "before line 2 of less's cell (from line 3) applies" in finding.message


def test_a_helper_that_drops_its_sum_gets_its_line(nb):
    helper = "def total(x):\n    x = x.sum(0)\n    lax.psum(x, 'd')\n    return x"
    cell = "%%shard_map x[d] -> c[]\nc = total(x)"
    nb.run(with_fix(helper, nb.refusal(helper, cell)), cell)
    np.testing.assert_allclose(nb["c"], nb["x"].sum(0), atol=1e-5)


@pytest.mark.parametrize(
    "gradient",
    [
        f"g = {GRAD}",
        f"g = lax.pmean({GRAD}, 'd')",
        "_, g = jax.value_and_grad(loss)((u, v), x, y)",
    ],
)
@pytest.mark.parametrize("devices", ["lax.axis_size('d')", "lax.psum(1, ('d',))"])
def test_shares_of_a_gradient_are_summed(nb, gradient, devices):
    meant = nb.run(DATA_PARALLEL.format(loss="(e**2).mean()", gradient="pass"), GRAD)
    model = DATA_PARALLEL.format(loss=f"(e**2).mean() / {devices}", gradient=gradient)
    text = answer_to(nb, model)
    assert "lax.psum(" in code_in(text)
    check(nb, with_fix(model, text), meant)


@pytest.mark.parametrize(
    ("loss", "total"),
    [
        ("(e**2).mean() / lax.axis_size('d')", "lax.psum({}, 'd')"),
        ("lax.psum((e**2).mean(), 'd') / lax.axis_size('d')", "lax.pmean({}, 'd')"),
        ("(e**2).mean() / lax.axis_size('m')", "lax.psum(lax.pmean({}, 'd'), 'm')"),
        ("lax.psum((e**2).mean(), 'm') / lax.axis_size('m')", "lax.pmean({}, 'd')"),
        ("(e**2).mean() / lax.axis_size(('d', 'm'))", "lax.psum({}, ('d', 'm'))"),
        ("(e**2).mean() / lax.axis_size(('d', 'm'))", "lax.psum(lax.psum({}, 'm'), 'd')"),
    ],
)
def test_a_loss_that_is_rightly_divided_by_the_devices_is_left_alone(nb, loss, total):
    nb.run("%mesh d=2 m=2")
    meant = nb.run(DATA_PARALLEL.format(loss="(e**2).mean()", gradient="pass"), GRAD)
    check(nb, DATA_PARALLEL.format(loss=loss, gradient=f"g = {total.format(GRAD)}"), meant)


@pytest.mark.parametrize(
    ("total", "factor"),
    [
        ("lax.psum(x / lax.axis_size('m'), 'm')", 1),
        ("lax.psum(x / lax.axis_size('d'), 'm')", 1 / 2),
        ("lax.psum(lax.psum(x / lax.axis_size('m'), 'm'), 'm')", 2),
    ],
)
def test_copies_that_are_divided_first_may_be_summed_once(nb, total, factor):
    report = nb.report(f"%%shard_map x[d] -> c[d]\nc = {total}")
    np.testing.assert_allclose(nb["c"], nb["x"] * factor)
    assert codes(report) == ([] if factor == 1 else ["suspect-collective"])
