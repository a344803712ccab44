"""Constraints on weights, gradients and updates are compared with how those are stored."""

import jax
import numpy as np
import pytest
from support import counting_compilations, loud, sent

SETUP = """
rng = np.random.default_rng(0)
x = rng.standard_normal((64, 256), dtype='float32')
shapes = {'up': (256, 1024), 'down': (1024, 256), 'bias': (256,)}
w = {name: rng.standard_normal(shape, dtype='float32') / 16 for name, shape in shapes.items()}
stack = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), w)
stored = {'up': P('d', 'm'), 'down': P('m', 'd'), 'bias': P()}
stacked = {name: P(None, *spec) for name, spec in stored.items()}
pin = lax.with_sharding_constraint
"""
CELL = """%%shard_jit x[d] w=stored -> w=stored
def loss(w):
    up, down = {weights}
    h = pin(x + jnp.tanh(pin(x, P('d')) @ up) @ down + w['bias'], P('d'))
    return jnp.square(h).mean()
w = jax.tree.map(lambda leaf, step: leaf - {step}, w, {gradients})"""
USUAL = {"weights": "w['up'], w['down']", "gradients": "jax.grad(loss)(w)", "step": "step / 8"}
# What differs from the usual cell, the line that is blamed, and how its fix starts.
STRAYS = {
    "both gathered whole": ({"weights": "pin((w['up'], w['down']), P())"}, 3, "Remove"),
    "one gathered whole": ({"weights": "pin(w['up'], P()), w['down']"}, 3, "Change"),
    "one gathered crosswise": ({"weights": "pin(w['up'], P('m')), w['down']"}, 3, "Change"),
    "gradients made whole": ({"gradients": "pin(jax.grad(loss)(w), P())"}, 6, "Remove"),
    "one gradient's spec": (
        {"gradients": "pin(jax.grad(loss)(w), stored | {'up': P()})"},
        6,
        "Remove",
    ),
    "updates made whole": ({"step": "pin(step / 8, P())"}, 6, "Remove"),
}
DESIGNS = {
    "gathered for FSDP": {"weights": "pin(w['up'], P(None, 'm')), pin(w['down'], P('m'))"},
    "cast, then gathered": {"weights": "pin(w['up'].astype('bfloat16'), P(None, 'm')), w['down']"},
    "transposed": {"weights": "pin(w['up'].T, P('m')).T, w['down']"},
    "gradients as stored": {"gradients": "pin(jax.grad(loss)(w), stored)"},
}


def updated(nb):
    def loss(w, x):
        return ((x + jax.numpy.tanh(x @ w["up"]) @ w["down"] + w["bias"]) ** 2).mean()

    return nb["w"]["up"] - jax.grad(loss)(nb["w"], nb["x"])["up"] / 8


@pytest.mark.parametrize("name", STRAYS)
def test_the_fix_sends_no_more_than_the_usual_program(bare_nb, name):
    odd, line, verb = STRAYS[name]
    usual = bare_nb.report(SETUP, "%mesh d=2 m=4", CELL.format(**USUAL))
    before = bare_nb.report(CELL.format(**USUAL | odd))
    (finding,) = loud(before)
    assert finding.line == line and finding.fix.startswith(f"{verb} the constraint")
    bare_nb.run(SETUP)
    expected, after = updated(bare_nb), bare_nb.report(finding.fixed_cell)
    assert finding.tried["bytes_sent"] == [sent(before), sent(after)] and loud(after) == []
    assert sent(after) <= sent(usual) < sent(before)
    np.testing.assert_allclose(bare_nb["w"]["up"], expected, atol=1e-5)


def test_it_names_the_leaf_that_a_gradient_goes_on_to_update(bare_nb):
    cell = CELL.format(**USUAL | STRAYS["one gradient's spec"][0])
    (finding,) = loud(bare_nb.report(SETUP, "%mesh d=2 m=4", cell))
    assert finding.code == "conflicting-specs"
    assert "w['up'] comes in as P('d', 'm'), but its gradient or update is made" in finding.message


@pytest.mark.parametrize("name", DESIGNS)
def test_a_usual_constraint_costs_no_trial(bare_nb, name):
    bare_nb.run(SETUP, "%mesh d=2 m=4", CELL.format(**USUAL), SETUP)
    with counting_compilations() as count:
        report = bare_nb.report(CELL.format(**USUAL | DESIGNS[name]))
    assert (loud(report), count()) == ([], 1)


def test_a_scan_saves_less_without_the_constraint_and_the_trial_knows(bare_nb):
    cell = """%%shard_jit x[d] stack=stacked -> stack=stacked
def layer(h, w):
    w = pin(w, P())
    return pin(h + jnp.tanh(h @ w['up']) @ w['down'] + w['bias'], P('d')), None
def loss(stack):
    return jnp.square(lax.scan(layer, x, stack)[0]).mean()
stack = jax.tree.map(jnp.subtract, stack, jax.grad(loss)(stack))"""
    report = bare_nb.report(SETUP, "%mesh d=2 m=4", cell)
    (finding,) = loud(report.try_fixes())
    assert finding.fix == "Remove the constraint of w on line 3, which leaves:\n    w = w"
    after = bare_nb.report(SETUP, finding.fixed_cell)._record.figures
    assert {key: pair[1] for key, pair in finding.tried.items()} == after._asdict()


def test_a_reshard_of_all_weights_is_removed_on_explicit_axes(bare_nb):
    cell = """%%shard_jit x[d] w=stored -> y
up, down = jax.sharding.reshard((w['up'], w['down']), P())
y = jnp.tanh(x @ up) @ down"""
    report = bare_nb.report(SETUP, "%mesh d=2 m=4 --explicit", cell)
    expected = np.asarray(bare_nb["y"])
    (finding,) = loud(report)
    assert "up, down = (w['up'], w['down'])" in finding.fix
    after = bare_nb.report(finding.fixed_cell)
    assert loud(after) == [] and after._record.flops == 2 * (2 * 64 * 256 * 1024) // 8
    np.testing.assert_allclose(bare_nb["y"], expected, atol=1e-4)


def test_a_gradient_that_is_returned_crosswise_is_given_its_weights_spec(bare_nb):
    cell = CELL.format(**USUAL).replace("-> w=stored", "-> grads={}").rpartition("\n")[0]
    cell += "\ngrads = jax.grad(loss)(w)"
    usual = bare_nb.report(
        SETUP, "%mesh d=2 m=4", "x = np.tile(x, (8, 1))", cell.replace("{}", "stored")
    )
    bare_nb.run("crossed = stored | {'down': P(None, ('d', 'm'))}")
    (finding,) = loud(bare_nb.report(cell.replace("{}", "crossed")))
    assert finding.message.startswith("grads['down'] is split otherwise than its weight.")
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_a_tensor_axis_leaves_the_dimension_that_it_shares_with_the_batchs(bare_nb):
    cell = """%%shard_jit x[d] w=specs -> grads=specs
def loss(w):
    rows = lambda total, h: (total + jnp.square(jnp.tanh(h @ w['up']) @ w['down']).mean(), None)
    return lax.scan(rows, 0.0, jnp.stack([x, -x]))[0] + w['bias'].sum()
grads = jax.grad(loss)(w)"""
    usual = bare_nb.report(SETUP, "%mesh d=2 m=4", "x, specs = np.tile(x, (8, 1)), stored", cell)
    (finding,) = loud(bare_nb.report("specs = stored | {'up': P(('m', 'd'))}", cell))
    assert "the output grads['up'] the spec P('d', 'm')" in finding.fix
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)
