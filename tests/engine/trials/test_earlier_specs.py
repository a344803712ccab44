"""Explicit splits that clash on one line because of a spec on another. Each answer is followed."""

import pickle
import textwrap

import numpy as np
import pytest
from support import code_in, sent, with_fix

from shardbook import ShardbookError

SETUP = """
mesh = shardbook.mesh(data=2, model=4, explicit=True)
reshard, rng = jax.sharding.reshard, np.random.default_rng(0)
def placed(shape, *spec):
    values = rng.standard_normal(shape, dtype='float32') / 4
    return jax.device_put(values, jax.NamedSharding(mesh, P(*spec)))
def shard(value, spec):
    return reshard(value, spec)
x, wq, wk = placed((8, 8, 16), 'data'), placed((16, 4, 4), None, 'model'), placed((16, 4, 4))
"""
HEADS, SCORES = "jnp.einsum('btd,dhk->bthk', x, {})", "jnp.einsum('bthk,bshk->bhts', q, k)"
Q, K = HEADS.format("wq"), HEADS.format("wk")
BY_NUMPY = "np.einsum('btd,dhk,bse,ehk->bhts', x, wq, x, {})"
PROVED = "JAX then traces all of it."


def typed(spec):
    return f"{Q[:-1]}, out_sharding={spec})"


def refusal(nb, call):
    return nb.refusal(f"with jax.set_mesh(mesh):\n    shardbook.explain({call})")


def earlier_fix(text):
    assert PROVED in text
    return text.partition(PROVED)[0]


def skip_if_jax_traces(nb, source):
    """Older versions let a whole dimension meet a split one, and move a shard_map's arguments."""
    try:
        nb.run(f"with jax.set_mesh(mesh):\n{textwrap.indent(source, '    ')}")
    except Exception:
        return
    pytest.skip("This JAX does not refuse it.")


@pytest.fixture
def nb(bare_nb):
    bare_nb.run(SETUP, "%mesh mesh")
    return bare_nb


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (typed("P('data')"), "out_sharding on line 3, whose spec P('data', None, None, None) leaves dimension 2 whole"),
        (typed("P(None, 'data', 'model')"), "has data on dimension 1 and not on 0"),
        (typed("P('model', None, 'data')"), "has data on dimension 2 and not on 0"),
        (f"reshard({Q}, P())", "reshard on line 3"),
        (f"shard({Q}, P('data', 'model'))", "has model on dimension 1 and not on 2"),
    ],
)  # fmt: skip
def test_a_spec_on_an_earlier_line(nb, keys, said):
    cell = f"%%shard_jit x wq -> s\nq = {Q}\nk = {keys}\nk = k * 1\ns = {SCORES}"
    skip_if_jax_traces(nb, cell.partition("\n")[2])
    text = nb.refusal(cell)
    assert text.startswith("On line 5") and "k has its type from the" in text and said in text
    assert sent(nb.report(with_fix(cell, earlier_fix(text)))) == 0
    assert np.allclose(nb["s"], nb.run(BY_NUMPY.format("wq")), atol=1e-4)
    # So does the fix that keeps the spec.
    nb.run("del s", with_fix(cell, text.partition(PROVED)[2]))
    assert np.allclose(nb["s"], nb.run(BY_NUMPY.format("wq")), atol=1e-4)


def test_an_input_on_the_magic_line(nb):
    body = f"\nq = {Q}\nk = {K}\ns = {SCORES}"
    skip_if_jax_traces(nb, body)
    text = earlier_fix(nb.refusal("%%shard_jit x wq wk[] -> s" + body))
    assert "k has its type from wk" in text and "leaves dimension 1 whole, unlike wq" in text
    assert code_in(text) == "%%shard_jit x wq wk[_, model, _] -> s"
    assert sent(nb.report(code_in(text) + body)) == 0
    assert np.allclose(nb["s"], nb.run(BY_NUMPY.format("wk")), atol=1e-4)


LAYER = f"""
def layer(x, w):
    q, k = {HEADS.format("w['q']")}, {HEADS.format("w['k']")}
    return x + jnp.sum(q * k, (2, 3))[..., None]
"""


@pytest.mark.parametrize(
    "body",
    [
        "layer(layer(x, p[0]), p[1])",
        "jax.grad(lambda x: jax.checkpoint(layer)(layer(x, p[1]), p[0]).sum())(x)",
        "lax.scan(lambda x, _: (jax.jit(layer)(layer(x, p[1]), p[0]), None), x, length=2)[0]",
        "lax.fori_loop(0, 2, lambda _, x: layer(layer(x, p[0]), p[1]), x)",
    ],
)
def test_a_weight_is_mended_in_every_layer(nb, body):
    nb.run(
        LAYER,
        "wk = placed((16, 4, 4), None, None, 'model')",
        f"f = jax.jit(lambda p, x: {body})\np = [dict(q=wq, k=wk), dict(q=wq * 2, k=wk * 2)]",
    )
    whole = nb.run("np.asarray(f(*jax.tree.map(np.asarray, (p, x))))")
    text = earlier_fix(refusal(nb, "f, p, x"))
    assert "]['k'], whose spec P(None, None, 'model') has model on dimension 2 and not on 1" in text
    nb.run(code_in(text), "with jax.set_mesh(mesh):\n    out = f(p, x)")
    assert all(layer["k"].sharding.spec[1] == "model" for layer in nb["p"])
    assert np.allclose(nb["out"], whole, atol=1e-3)


def test_a_stacked_weight_that_is_swapped(nb):
    nb.run(
        "def f(p, x):\n    return lax.scan(lambda c, w: (c, (x @ w['a']) * (x @ w['b'])), 0, p)[1]",
        "p = dict(a=placed((2, 16, 8), None, 'data', 'model'))",
        "p['b'] = placed((2, 16, 8), None, 'model', 'data')",
    )
    text = refusal(nb, "f, p, x")
    assert "w['b'] is p['b'], whose spec" in text and "may have its axes" not in text
    nb.run(code_in(earlier_fix(text)))
    assert nb["p"]["b"].sharding == nb["p"]["a"].sharding


@pytest.mark.parametrize(
    "last",
    [
        "x + h",
        "lax.scan(lambda h, _: (h * 2, None), h * 1, length=2)[0] + x",
        "jnp.sort(h, 1)",
        "jax.shard_map(jnp.sin, in_specs=P('data'), out_specs=P('data'))(h)",
    ],
)
def test_a_batchs_split_that_was_moved_for_nothing(nb, last):
    source = f"def f(x):\n    h = reshard(x * 2, P(None, 'data'))\n    return {last}"
    nb.run(source)
    skip_if_jax_traces(nb, "f(x)")
    text = earlier_fix(refusal(nb, "f, x"))
    assert code_in(text) == "h = jax.sharding.reshard(x * 2, jax.P('data', None, None))"
    nb.run(with_fix(source, text))
    assert sent(nb.run("with jax.set_mesh(mesh):\n    r = shardbook.explain(f, x)", "r")) == 0


def test_a_carry_that_starts_whole(nb):
    cell = """%%shard_jit x -> y
h = reshard(x * 2, P())
y, _ = lax.scan(lambda h, _: (h + x, None), h, length=2)"""
    assert sent(nb.report(with_fix(cell, earlier_fix(nb.refusal(cell))))) == 0
    assert np.allclose(nb["y"], 4 * np.asarray(nb["x"]), atol=1e-5)


def test_the_errors_of_later_lines_are_mended_with_it(nb):
    cell = f"""%%shard_jit x wq -> y
q = {Q}
k = {typed("P(None, 'data', 'model')")}
s = {SCORES}
y = jnp.einsum('bhts,bshk->btk', s, q)"""
    nb.run(with_fix(cell, earlier_fix(nb.refusal(cell))))
    meant = f"np.einsum('bhts,bsd,dhk->btk', {BY_NUMPY.format('wq')}, x, wq)"
    assert np.allclose(nb["y"], nb.run(meant), atol=1e-3)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        # The pair's second weight differs from the others on purpose.
        ("((x @ p['a']) * (x @ p['b'])) @ p['o']", "Say how the result is to be split"),
        # The rows were made whole for a step along them.
        ("x + jnp.sort(h, 0)", "Reshard jnp.sort(h, 0) first"),
        ("x + sorted_rows", "Reshard sorted_rows first"),
        ("x + (h - h.mean(0))", "Reshard h - h.mean(0) first"),
    ],
)
def test_a_spec_with_a_purpose_is_left_alone(nb, body, said):
    nb.run(
        "p = {name: placed((16, 16), None, 'model') for name in 'ab'}",
        "p['o'] = placed((16, 16), 'model')",
        f"""def f(p, x):
            h = reshard(x, P(None, 'data'))
            sorted_rows = {"jnp.sort(h, 0)" if "sorted" in body else "None"}
            return {body}""",
    )
    text = refusal(nb, "f, p, x")
    assert said in text and PROVED not in text


@pytest.mark.parametrize(("option", "effect"), [("", "next(calls)"), (" --no-trials", "")])
def test_a_cell_is_not_run_again_if_that_could_show(nb, option, effect):
    nb.run("import itertools\ncalls = itertools.count()")
    text = nb.refusal(f"%%shard_jit x{option}\n{effect}\nh = reshard(x, P(None, 'data'))\nx + h")
    assert "Reshard h first" in text and PROVED not in text
    assert next(nb["calls"]) == bool(effect)


def test_the_function_is_as_it_was_and_the_error_can_be_pickled(nb):
    keys = typed("P(None, 'data')")
    nb.run(f"@jax.jit\ndef f(x, wq):\n    q, k = {Q}, {keys}\n    return q * k")
    with pytest.raises(ShardbookError) as caught:
        nb.run("with jax.set_mesh(mesh):\n    shardbook.explain(f, x, wq)")
    assert PROVED in str(pickle.loads(pickle.dumps(caught.value)))
    with pytest.raises(Exception, match="mul "):
        nb.run("with jax.set_mesh(mesh):\n    f(x, wq)")
