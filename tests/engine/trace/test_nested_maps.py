"""A shard_map inside another, in a loop, or before other steps."""

import jax
import numpy as np
import pytest
from support import loud

SETUP = """
rng = np.random.default_rng(0)
x, up, down = (rng.standard_normal(s, dtype='float32') / 8 for s in [(8, 16), (16, 32), (32, 16)])
expected = jax.grad(lambda up: jnp.square(jnp.tanh(x @ up) @ down).sum())(up)
"""
CELL = """%%shard_jit x[d] up[_, m] down[m] -> y
def f(x, up, down):
    return {body}
def rows(*given):
    specs = dict(in_specs=(P(), P(None, 'm'), P('m')), out_specs=P())
    return jax.shard_map({inner}, axis_names={{'m'}}, check_vma={checked}, **specs)(*given)
g = jax.shard_map(rows, axis_names={{'d'}}, in_specs=(P('d'), P(), P()), out_specs=P('d'), check_vma={checked})
y = {use}"""
PART, GRADIENT = "jnp.tanh(x @ up) @ down", "jax.grad(lambda up: (g(x, up, down) ** 2).sum())(up)"
SUMMED = f"lax.psum({PART}, 'm')"


@pytest.mark.parametrize("use", ["g(x, up, down)", GRADIENT])
def test_a_missing_sum_in_the_inner_one_is_found(bare_nb, use):
    cell = CELL.format(body=PART, inner="f", checked=False, use=use)
    (finding,) = loud(bare_nb.report(SETUP, "%mesh d=2 m=4", cell))
    assert finding.code == "replicas-differ" and "jax.lax.psum(" in finding.fix


def test_with_its_sum_there_is_no_finding(bare_nb):
    cell = CELL.format(body=SUMMED, inner="f", checked=False, use="g(x, up, down)")
    assert bare_nb.report(SETUP, "%mesh d=2 m=4", cell).findings == []


def test_the_gradient_that_jax_refuses_is_had_with_a_checkpoint(bare_nb):
    plain, fixed = (
        CELL.format(body=SUMMED, inner=inner, checked=True, use=GRADIENT)
        for inner in ("f", "jax.checkpoint(f)")
    )
    said = bare_nb.refusal(SETUP, "%mesh d=2 m=4", plain)
    assert "is inside another" in said and "jax.checkpoint(f)" in said
    assert loud(bare_nb.report(fixed)) == []
    np.testing.assert_allclose(bare_nb["y"], bare_nb["expected"], atol=1e-6)


LAYERS = {
    "scan": "lax.scan(lambda h, _: (layer(h, up, down), None), x, length=2)[0]",
    "while": "lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], up, down)), (0, x))[1]",
    "two calls": "layer(x, up, down) + layer(2 * x, up, down)",
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_lack_their_sum_are_told_by_their_line(bare_nb, name):
    cell = f"""%%shard_jit x[d] up[_, m] down[m] -> y
@jax.shard_map(in_specs=(P('d'), P(None, 'm'), P('m')), out_specs=P('d'), check_vma=False)
def layer(x, up, down):
    return {PART}
y = {LAYERS[name]}"""
    (finding,) = loud(bare_nb.report(SETUP, "%mesh d=2 m=4", cell))
    assert finding.fix == f"Write line 4 so:\n    return jax.{SUMMED}"


@pytest.mark.parametrize(
    "later",
    [
        "jax.shard_map(jnp.negative, in_specs=P('d'), out_specs=P('d'))(h)",
        "lax.with_sharding_constraint(h, P('d', 'm'))",
    ],
)
def test_a_later_step_does_not_hide_the_missing_sum(bare_nb, later):
    cell = f"""%%shard_jit x[d] up[_, m] down[m] -> y
@jax.shard_map(in_specs=(P('d'), P(None, 'm'), P('m')), out_specs=P('d'), check_vma=False)
def layer(x, up, down):
    return {{}}
h = layer(x, up, down)
y = {later}"""
    (finding,) = loud(bare_nb.report(SETUP, "%mesh d=2 m=4", cell.format(PART)))
    assert finding.code == "replicas-differ" and "jax.lax.psum(" in finding.fix
    assert bare_nb.report(cell.format(SUMMED)).findings == []


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="older versions accept it")
def test_a_ref_that_varies_along_one_axis_is_told_the_other(bare_nb):
    cell = f"%%shard_map x[d] up[_, m] down[m] -> y[d, m]\n_r = jax.new_ref(x)\n_r[...] = {PART}\ny = _r[...]"
    assert "pcast(…, 'm', to='varying')" in bare_nb.refusal(SETUP, "%mesh d=2 m=4", cell)
