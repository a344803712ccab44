"""Each way that a fix for hidden-psum or divergent-collective writes is copied, and run."""

import re

import numpy as np
import pytest
from support import code_in, codes, with_fix

MODELS = """
import equinox as eqx
from functools import partial
from types import SimpleNamespace
rng, mesh, args = np.random.default_rng(0), shardbook.mesh(x=4, y=2), SimpleNamespace(scale=1.0)
a, w, v = (rng.normal(size=shape).astype('float32') for shape in [(8, 4), (4, 4), (4, 4)])
def loss(p, a, scale=1.0):
    h = jnp.tanh(a @ p['w'])
    return scale * jnp.tanh(h @ p['v']).mean()
def with_aux(p, a): return loss(p, a), a.sum()
def fsdp(p, a): return loss({**p, 'v': lax.all_gather(p['v'], 'x', tiled=True)}, a)
def tensor(p, a): return jnp.tanh(lax.psum(jnp.tanh(a @ p['w']) @ p['v'], 'y')).mean()
p, specs = {'w': w, 'v': v}, {'w': P(), 'v': P()}
"""
STEP = """@partial(jax.shard_map, mesh=mesh, in_specs=(specs, P('x')), out_specs=specs['w'])
def step(p, a):
    {}
    return lax.pmean(g['w'], 'x')
report = shardbook.explain(step, p, a)"""
# The lines that make g, and the specs that are not whole.
GRADIENTS = {
    "two weights": ("g = jax.grad(loss)(p, a)", ""),
    "by keyword": ("g = jax.jit(jax.grad(loss))(p, a, scale=1.0)", ""),
    "a variable named args": ("g = jax.grad(partial(loss, scale=args.scale))(p, a)", ""),
    "aux": ("f = jax.value_and_grad(with_aux, has_aux=True)\n_, g = f(p, a)", ""),
    "a local function": ("def f(p):\n    return loss(p, a), 0\ng, _ = jax.grad(f, has_aux=True)(p)", ""),
    "a decorator": ("@jax.grad\ndef f(p):\n    return loss(p, a)\ng = f(p)", ""),
    "argnums": ("g = {'w': jax.grad(lambda a, w, v: loss({'w': w, 'v': v}, a), (1, 2))(a, p['w'], p['v'])[0]}", ""),
    "in a loop": ("g = lax.map(lambda row: jax.grad(loss)(p, row), a)\ng = {'w': g['w'].mean(0)}", ""),
    "equinox": ("g = eqx.filter_grad(lambda m: loss(m, a))({**p, 'activation': jnp.tanh})", ""),
    "FSDP": ("g = jax.grad(fsdp)(p, a)", "v=P('x')"),
    "tensor parallel": ("g = jax.grad(tensor)(p, a)", "w=P(None, 'y'), v=P('y')"),
}  # fmt: skip


def step_with(lines):
    return STEP.format(lines.replace("\n", "\n    "))


def ways(finding):
    return re.findall(r"(?m)^\w.*:\n(?:    .*\n?)+", finding.fix)


@pytest.mark.parametrize("name", GRADIENTS)
def test_either_way_gives_the_gradient_of_one_device(bare_nb, name):
    lines, splits = GRADIENTS[name]
    cell = step_with(lines)
    bare_nb.run(MODELS, f"specs.update({splits})", cell)
    expected = bare_nb.run("jax.grad(loss)(p, a)['w']")
    (finding,) = bare_nb["report"].findings
    np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), 4 * expected, atol=1e-5)
    assert finding.code == "hidden-psum" and len(ways(finding)) == 2
    for way in ways(finding):
        bare_nb.run(with_fix(cell, way))
        assert not codes(bare_nb["report"]), way
        np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), expected, atol=1e-5)


def test_the_finding_is_on_the_line_of_grad_and_plain_weights_get_a_plain_cast(bare_nb):
    bare_nb.run(MODELS, step_with("g = jax.grad(loss)(p, a)\ng['w'] += g['v']"))
    (finding,) = bare_nb["report"].findings
    assert "on line 3 of step's cell" in finding.message
    assert re.search(r"jax.grad\(loss\)\(jax.lax.p(cast|vary)\(p, 'x'", finding.fix)


PLAIN_SUM = "g = lax.psum(g, 'x')"


@pytest.mark.parametrize(
    "lines",
    [
        PLAIN_SUM,
        "g = {'w': lax.all_gather(lax.psum_scatter(g['w'], 'x', tiled=True), 'x', tiled=True)}",
        "g = {'w': lax.psum(jnp.concatenate([g['w'], g['v']]).ravel() * 2, 'x')[:16].reshape(4, 4) * 0.5}",
        "g = {'w': lax.psum(jnp.clip(g['w'], -99, 99), 'x')}",
    ],
    ids=["psum", "scattered", "in one bucket", "clipped"],
)
def test_a_sum_of_the_users_own_is_part_of_the_one_finding(bare_nb, lines):
    cell = step_with(f"g = jax.grad(loss)(p, a)\n{lines}")
    bare_nb.run(MODELS, cell)
    (finding,), expected = bare_nb["report"].findings, bare_nb.run("4 * jax.grad(loss)(p, a)['w']")
    np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), 4 * expected, atol=1e-5)
    assert finding.code == "hidden-psum" and "your sum on line 4 " in finding.message
    assert codes(bare_nb.run("shardbook.explain(step, p, a, ignore='hidden-psum')")) == [
        "suspect-collective"
    ]
    (way,) = ways(finding)
    bare_nb.run(with_fix(cell, way))
    left = [
        (x.severity, "adds up 4 gradients of means" in x.message)
        for x in bare_nb["report"].findings
    ]
    assert left == [("note", True)] * (lines == PLAIN_SUM)
    np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), expected, atol=1e-5)


@pytest.mark.parametrize("summed", ["(g['w'] ** 2).sum()", "p['w'] - g['w']"])
def test_a_sum_of_its_norm_or_of_the_next_weights_is_another_mistake(bare_nb, summed):
    bare_nb.run(MODELS, step_with(f"g = jax.grad(loss)(p, a)\ng['w'] *= lax.psum({summed}, 'x')"))
    assert sorted(codes(bare_nb["report"])) == ["hidden-psum", "suspect-collective"]


SLOPE = "jax.grad(lambda row: loss(p, row))"
# Each has a gradient inside it, and is a mean over the rows of a.
NESTED = {
    "a penalty": f"(jax.vmap({SLOPE})(a) ** 2).mean()",
    "in a loop": f"(lax.map({SLOPE}, a) ** 2).mean()",
    "under jit": f"(jax.jit(jax.vmap({SLOPE}))(a) ** 2).mean()",
    "a Laplacian": "jax.vmap(jax.hessian(lambda row: loss(p, row)))(a).trace(0, 1, 2).mean()",
    "adversarial rows": f"loss(p, a + lax.stop_gradient(jax.vmap({SLOPE})(a)))",
}


@pytest.mark.parametrize("name", NESTED)
def test_a_gradient_inside_a_loss_is_not_blamed_for_the_outer_sum(bare_nb, name):
    cell = step_with("g = jax.grad(outer)(p, a)")
    bare_nb.run(MODELS, f"def outer(p, a): return {NESTED[name]}", cell)
    (finding,) = bare_nb["report"].findings
    assert "on line 3 of step's cell" in finding.message
    bare_nb.run(with_fix(cell, ways(finding)[0]))
    assert not codes(bare_nb["report"])
    got, expected = bare_nb.run("jax.jit(step)(p, a), jax.jit(jax.grad(outer))(p, a)['w']")
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_batch_norm_across_devices_is_not_blamed_once_the_weights_vary(bare_nb):
    normed = """def normed(p, a, mean=lambda v: lax.pmean(v, 'x')):
    h = a @ p['w']
    return jnp.tanh((h - mean(h.mean(0))) @ p['v'] + 1).mean()"""
    bare_nb.run(MODELS, normed, cell := step_with("g = jax.grad(normed)(p, a)"))
    expected = bare_nb.run("jax.grad(normed)(p, a, lambda v: v)['w']")
    (finding,) = bare_nb["report"].findings
    assert finding.cost_bytes == 4 * 4 * 4
    for way in ways(finding):
        bare_nb.run(with_fix(cell, way))
        assert not codes(bare_nb["report"]), way
        np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), expected, atol=1e-5)


def test_a_hessian_is_rewritten_too(bare_nb):
    cell = step_with("g = {'w': jax.hessian(lambda b, a: loss(p, a + b))(p['w'][0], a)}")
    bare_nb.run(MODELS, cell)
    expected = bare_nb.run("jax.hessian(lambda b: loss(p, a + b))(w[0])")
    own, mean = ways(bare_nb["report"].findings[0])
    for way in (own, mean):
        bare_nb.run(with_fix(cell, way))
        np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), expected, atol=1e-5)


def test_weights_that_vary_after_the_first_local_step_are_not_marked_twice(bare_nb):
    steps = "for row in a:\n    p = jax.tree.map(jnp.subtract, p, jax.grad(loss)(p, row))\ng = p"
    bare_nb.run(MODELS, cell := step_with(steps))
    bare_nb.run(with_fix(cell, ways(bare_nb["report"].findings[0])[1]))
    local = "def local(p, a):\n    " + f"{steps}\nreturn g['w']".replace("\n", "\n    ")
    expected = bare_nb.run(local, "np.mean([local(p, x) for x in a.reshape(4, 2, 4)], 0)")
    np.testing.assert_allclose(bare_nb.run("jax.jit(step)(p, a)"), expected, atol=1e-5)


@pytest.mark.parametrize("collective", ["psum", "all_gather"])
def test_a_pytree_of_copies_is_one_finding(bare_nb, collective):
    cell = f"%%shard_map p[] -> c[] --no-check-vma\nc = lax.{collective}(p, 'x')"
    (finding,) = bare_nb.report(MODELS, "%mesh x=4", cell).findings
    assert "p['v']" in finding.message and "p['w']" in finding.message
    assert finding.cost_bytes == 2 * 4 * 4 * 4


def test_per_example_gradients_get_their_own_way_first(bare_nb):
    cell = (
        "%%shard_map p[] a[x] -> g[x]\n_one = jax.grad(loss)\ng = jax.vmap(_one, (None, 0))(p, a)"
    )
    (finding,) = bare_nb.report(MODELS, "%mesh x=4", cell).findings
    assert not bare_nb.report(with_fix(cell, ways(finding)[0])).findings
    expected = bare_nb.run("jax.vmap(jax.grad(loss), (None, 0))(p, a)")
    np.testing.assert_allclose(bare_nb["g"]["v"], expected["v"], atol=1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        "def f(p): return loss(p, a)\nf = jax.grad(f)\ng = f(p)",
        "@jax.grad\ndef f(p): return loss(p, a)\nf = jax.jit(f)\ng = f(p)",
        "g = jax.grad(loss, **{'has_aux': False})(p, a)",
        "g = elsewhere(p, a)",
    ],
)
def test_a_function_that_the_line_does_not_show_is_not_rewritten(bare_nb, lines):
    bare_nb.run(MODELS, "elsewhere = jax.grad(loss)", step_with(lines))
    (finding,) = bare_nb["report"].findings
    assert code_in(ways(finding)[0]) == "jax.lax.pmean(loss, 'x')"


def test_a_function_with_another_caller_keeps_its_result(bare_nb):
    cell = step_with("def f(p): return loss(p, a)\ng = jax.grad(f)(p)\nown = f(p)")
    bare_nb.run(MODELS, cell)
    assert "write line 4 " in ways(bare_nb["report"].findings[0])[0]


def test_an_nnx_module_is_not_copied(bare_nb, nnx):
    bare_nb["nnx"] = nnx
    lines = """m = nnx.merge(graph, jax.tree.unflatten(tree, [p['w']]))
g = {'w': jax.tree.leaves(nnx.grad(lambda m: loss({**p, 'w': m.kernel[...]}, a))(m))[0]}"""
    made = "graph, state = nnx.split(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)))"
    bare_nb.run(MODELS, made, "tree = jax.tree.structure(state)", step_with(lines))
    mean, own = ways(bare_nb["report"].findings[0])
    assert "(…, 'x'" in own
    bare_nb.run(with_fix(step_with(lines), mean))
    got, expected = bare_nb.run("jax.jit(step)(p, a), jax.grad(loss)(p, a)['w']")
    np.testing.assert_allclose(got, expected, atol=1e-5)


HELPERS = """
a = np.float32([1, 2, 3, 4])
def summed(v): return v + lax.psum(v, 'x')
def halved(v): return v / 2 + 0 * lax.pmax(v, 'x')
def above(limit, v): return v[0] > limit
from functools import partial
carry = 1
"""
# The formula, and what each way gives.
BRANCHES = {
    "cond": ("lax.cond(a[0] > 2, summed, jnp.negative, a)", [-1, -2, 13, 14], [11, 12, 13, 14]),
    "no operand": ("lax.cond(lax.axis_index('x') == 0, lambda: summed(a), lambda: a)", [11, 2, 3, 4], [11, 12, 13, 14]),
    "a pytree": ("lax.cond(a[0] > 3, lambda u, v: (summed(u), v), lambda u, v: (v, u), a, 2 * a)[0]", [2, 4, 6, 14], [11, 12, 13, 14]),
    "operand=": ("lax.cond(a[0] > 2, lambda a: summed(a), abs, operand=a)", [1, 2, 13, 14], [11, 12, 13, 14]),
    "switch": ("lax.switch(lax.axis_index('x') - 1, [jnp.negative, summed], a)", [-1, -2, 13, 14], [11, 12, 13, 14]),
    "while_loop": ("lax.while_loop(lambda v: v[0] > 1, halved, a)", [0.25, 0.5, 0.75, 1]),
    "by keyword": ("lax.while_loop(body_fun=halved, cond_fun=partial(above, carry), init_val=a)", [0.25, 0.5, 0.75, 1]),
    "fori_loop": ("lax.fori_loop(0, lax.axis_index('x'), lambda _, v: halved(v), a)", [0.125, 0.25, 0.375, 0.5]),
    "both bounds": ("lax.fori_loop(lax.axis_index('x'), len(a) + 1, lambda _, v: halved(v), a)", [0.25, 0.5, 0.75, 1]),
}  # fmt: skip


@pytest.mark.parametrize("name", BRANCHES)
def test_every_way_lets_all_devices_reach_the_collective(bare_nb, name):
    formula, *results = BRANCHES[name]
    cell = f"%%shard_map a[x] -> c[x] --quiet\nc = {formula}"
    (finding,) = bare_nb.report(HELPERS, "%mesh x=4", cell.replace("--quiet", "--plan")).findings
    for way, expected in zip(ways(finding), results, strict=True):
        assert not bare_nb.report(with_fix(cell, way)).findings
        assert bare_nb["c"].tolist() == expected


def test_a_loop_is_one_finding_whose_fix_covers_the_axes_of_all_its_collectives(nb):
    cell = """%%shard_map a[x, y] -> c[x, y] --plan
def _step(v):
    v = v + lax.psum(v, 'x')
    return v + lax.pmax(v, 'y')
c = lax.while_loop(lambda v: v.sum() < 99, _step, a)"""
    (finding,) = nb.report(cell).findings
    assert "a while_loop (line 5) whose predicate can differ along (x, y)" in finding.message
    assert not nb.report(with_fix(cell, finding.fix)).findings


@pytest.mark.parametrize(
    "formula",
    [
        "lax.cond(a[0] > 2, lambda: jax.debug.print('{}', summed(a)) or a, lambda: a)",
        "lax.cond(a[0] > 2, summed, abs, summed(a))",
    ],
)
def test_what_must_not_happen_twice_is_not_written_twice(bare_nb, formula):
    cell = f"%%shard_map a[x] -> c[x] --plan\nc = {formula}"
    (finding,) = bare_nb.report(HELPERS, "%mesh x=4", cell).findings
    assert len(ways(finding)) == 1 and "take the psum before the branch" in finding.fix


SCALED = """@partial(jax.shard_map, mesh=mesh, in_specs=(P(), P('x')), out_specs=P(), check_vma={checks})
def step(p, a):
    p = jax.tree.map(lambda leaf: leaf + 0 * a[0, 0], p)
    g = jax.grad(lambda p: {loss})(p)['w']
    return {combined}"""


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize(
    "combined", ["lax.psum(g, 'x')", "lax.pmean(g, 'x')", "lax.psum(g / 4, 'x')"]
)
@pytest.mark.parametrize("loss", ["loss(p, a)", "lax.pmean(loss(p, a), 'x')", "loss(p, a) / 4"])
def test_a_gradient_that_is_combined_to_another_scale_is_told(bare_nb, checks, loss, combined):
    bare_nb.run(MODELS, SCALED.format(checks=checks, loss=loss, combined=combined))
    got, meant = bare_nb.run("jax.jit(step)(p, a), jax.grad(loss)(p, a)['w']")
    factor = round(float(np.abs(got).sum() / np.abs(meant).sum()), 2)
    said = [x.message for x in bare_nb.run("shardbook.explain(step, p, a)").findings]
    if factor == 1 or "/ 4" in loss + combined:  # A scale of the user's own may be meant.
        assert said == []
    else:
        assert len(said) == 1 and {4: "4 times", 0.25: "1/4 of the gradient"}[factor] in said[0]
