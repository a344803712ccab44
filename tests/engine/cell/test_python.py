"""A cell is ordinary Python, and its plain JAX and its named function compute what it did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import codes, is_sharded

import shardbook
from shardbook import ShardbookError

LAYERS = "layers = {f'layer{n}': jnp.full(4, float(n)) for n in range(12)}"
DATACLASS = """
import dataclasses
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class S:
    w: object
    n: int
"""
EQUINOX = """
import equinox as eqx
m = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Dropout(.5, inference=True)])
"""
# Setup, the inputs listed beside a, the body, and an expression for all that should result.
CASES = {
    "dict order": (LAYERS, "", "c = a\nfor w in layers.values(): c = c / 2 + w", "c"),
    "listed dict order": (LAYERS, "layers", "c = a\nfor w in layers.values(): c = c / 2 + w", "c"),
    "nested dict order": (
        LAYERS + "\nnet = {'z': layers}\ndel layers",
        "net",
        "c = a\nfor w in net['z'].values(): c = c / 2 + w",
        "c",
    ),
    "order of a result": ("", "", "c = a\nq = {'z': a[0] * 0, 'b': 1}", "list(q)"),
    "keys that do not sort": ("p = {1: jnp.ones(4), 'k': 2}", "", "c = a * p[1] * p['k']", "c"),
    "alias": (
        "p = {'w': jnp.ones(4)}\nstate = {'p': p}",
        "",
        "p['w'] = p['w'] + 1\nc = a * state['p']['w']",
        "c, p['w'], state['p'] is p",
    ),
    "alias through an object": (
        "import types\np = {'w': jnp.ones(4)}\nbox = types.SimpleNamespace(p=p)",
        "",
        "p['w'] = p['w'] + 1\nc = a * box.p['w']",
        "c, p['w'], box.p is p",
    ),
    "alias in a list": (
        "p = [jnp.ones(4)]\nboth = [p, p]",
        "both",
        "both[0][0] += 1\nc = a * both[1][0]",
        "c, p, both[0] is both[1]",
    ),
    "is": ("u = jnp.ones(4)\nv = u", "", "c = a * (2 if u is v else 3)", "c"),
    "helper sets a global": (
        "n = 0\ndef bump():\n    global n\n    n += 1",
        "",
        "bump()\nc = a * n",
        "c, n",
    ),
    "helper reads what the body set": (
        "n = 0\ndef f(v): return v * n",
        "",
        "n = 3\nc = f(a)",
        "c, n",
    ),
    "helper reads a traced variable": ("def f(): return t + 1", "", "t = a * 2\nc = f()", "c"),
    "cycle": ("d = {'k': 2}\nd['me'] = d", "", "c = a * d['me']['k']", "c"),
    "cycle with an array": ("d = {'w': jnp.ones(4)}\nd['me'] = d", "", "c = a + d['me']['w']", "c"),
    "cyclic list": ("r = [2]\nr.append(r)", "", "c = a * r[1][1][0]", "c"),
    "settings": (
        "m = {'w': np.ones(4, 'f'), 'on': True, 'n': np.int64(2), 'label': 's'}",
        "m",
        "c = (a * m['w'])[:, : m['n']] if m['on'] else a",
        "c",
    ),
    "dataclass": (DATACLASS + "s = S(jnp.ones(4), 2)", "s", "c = (a * s.w)[:, : s.n]", "c"),
    "equinox": (EQUINOX, "m", "c = jax.vmap(m)(a)", "c"),
    "blank lines of a string": ("", "", "s = '''a\n   \n  b'''\nc = a", "s"),
    "match": (
        "",
        "",
        "match {'k': a, 'z': 2}:\n    case {'k': c, **rest}: pass",
        "c, rest",
    ),
    "del": ("t = 1", "", "c = a * t\ndel t", "c, 't' in globals()"),
    "del of a temporary": ("", "", "t = a\nc = t\ndel t", "c, 't' in globals()"),
    "dtype": ("dt = jnp.float32", "", "dt = jnp.bfloat16\nc = a.astype(dt)", "c, str(dt)"),
    "library function": ("", "", "act = jnp.tanh\nc = act(a)", "c, act is jnp.tanh"),
    "__future__": (
        "",
        "",
        "from __future__ import annotations\ndef f(v: Later): return v\nc = f(a)",
        "c",
    ),
    "star import": ("", "", "from math import *\nc = a * pi", "c"),
    "walrus": ("", "", "c = a * [n := i for i in range(3)][1]", "c, n"),
    "a variable called result": ("result = 5", "", "c = a * result\nc + 1", "c, result"),
    "a variable called mesh": ("mesh, cell = 5, 2", "", "c = a * mesh * cell", "c, mesh, cell"),
    "iterator": ("it = iter([2, 3, 4])", "", "c = a * next(it)", "c, next(it)"),
    "NumPy's generator": ("g = np.random.default_rng(0)", "", "c = a * g.random()", "c, g.random()"),
}  # fmt: skip


def results_of(nb, setup, code, results):
    nb.shell.reset()
    nb.run("import jax, jax.numpy as jnp, numpy as np\na = np.arange(32, dtype='f').reshape(8, 4)")
    nb.run(setup or "pass", code)
    return jax.tree.map(np.asarray, eval(results, nb.shell.user_ns))


def assert_alike(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for first, second in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        if first.dtype.kind == "f":
            np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("case", CASES)
def test_a_cell_and_its_code_match_an_ordinary_cell(nb, case):
    setup, listed, body, results = CASES[case]
    expected = results_of(nb, setup, body, results)
    cell = f"%%shard_jit a[x] {listed} --check\n{body}"
    assert_alike(results_of(nb, setup, cell, results), expected)
    assert "mismatch" not in codes(shardbook.last())
    assert_alike(results_of(nb, setup, shardbook.last().code, results), expected)


@pytest.mark.parametrize(
    "case", ["listed dict order", "settings", "equinox", "alias", "cycle with an array", "is"]
)
def test_the_same_under_shard_map_and_by_name(nb, case):
    setup, listed, body, _ = CASES[case]
    expected = results_of(nb, setup, body, "c")
    leaving = "c[x] p state" if case == "alias" else "c[x]"
    cell = f"%%shard_map a[x] {listed} -> {leaving} --name f\n{body}"
    assert_alike(results_of(nb, setup, cell, "c"), expected)
    again = nb["f"](nb["a"], *(nb[name] for name in listed.split()))
    assert_alike(np.asarray(again[0] if case == "alias" else again), expected)
    assert_alike(results_of(nb, setup, shardbook.last().code, "c"), expected)


def test_a_change_in_place_reaches_every_alias(nb):
    nb.run("p = {'w': jnp.ones(4)}\nother = p", "%%shard_jit p\np['w'] += 1")
    assert nb["other"] is nb["p"] and nb["p"]["w"].tolist() == [2] * 4


def test_a_named_cell_follows_a_changed_setting(nb):
    nb.run(
        "m = {'w': b, 'on': True}", "%%shard_jit a[x] m --name f\nc = a @ m['w'] if m['on'] else a"
    )
    a, b, f = nb["a"], nb["b"], nb["f"]
    np.testing.assert_array_equal(f(a, {"w": b, "on": False}), a)
    np.testing.assert_array_equal(f(a, nb["m"]), a @ b)
    np.testing.assert_array_equal(f.lower(a, {"w": b, "on": True}).out_info.shape, (8, 4))


def test_a_named_cell_of_arrays_compiles_ahead_of_time(nb):
    nb.run("p = {'z': b, 'w': b}", "%%shard_jit a[x] p --name f\nc = a @ p['w']")
    compiled = nb["f"].lower(nb["a"], nb["p"]).compile()
    np.testing.assert_array_equal(compiled(nb["a"], nb["p"]), nb["a"] @ nb["b"])


def test_a_future_import_of_an_earlier_cell_holds(nb):
    flags = nb.shell.compile.flags
    try:
        nb.run("from __future__ import annotations", "%%shard_jit a\ndef f(v: Later): pass\nc = a")
    finally:
        nb.shell.compile.flags = flags
    assert nb["c"].shape == (8, 4)


@pytest.mark.parametrize("line", ["%time c = a @ b", "!ls", "names = !ls", "if True:\n    %who"])
def test_ipython_syntax_gets_a_clear_message(nb, line):
    with pytest.raises(ShardbookError, match="cannot hold magics or shell commands"):
        nb.run(f"%%shard_jit a[x]\n{line}")


@pytest.mark.parametrize("explicit", ["", "--explicit"])
@pytest.mark.parametrize(
    "body",
    [
        "c = jax.shard_map(lambda v: lax.psum(v, 'x'), in_specs=P('x'), out_specs=P())(a)",
        "c = jax.shard_map(lambda v: v + lax.axis_index('x'), in_specs=P('x'), out_specs=P('x'))(a)",
        "c = jax.shard_map(lambda v: v * 2, in_specs=P('x'), out_specs=P('x'))(a)",
        "c = jax.shard_map(lambda v: v.sum(0, keepdims=True), in_specs=P('x'), out_specs=P('x'))(a)",
        "c = jax.grad(lambda u: jax.shard_map(lambda v: lax.pmean(v**2, 'x'), in_specs=P('x'), out_specs=P())(u).sum())(a)",
        "c = jax.shard_map(lambda v: v / lax.axis_size('x'), in_specs=P('x'), out_specs=P('x'))(a)",
        "c = lax.scan(lambda s, _: (s * 2, s.sum()), a, None, length=3)",
        "c = lax.cond(a.sum() > 0, jax.jit(jnp.sin), jax.checkpoint(jnp.cos), a)",
        "c = lax.while_loop(lambda s: s.sum() < 1e4, lambda s: s * 2, a)",
        "c = jax.grad(lambda v: jax.nn.relu(v @ b).mean())(a)",
        "c = jax.random.normal(jax.random.key(0), (8, 4)) + a",
        "r = jax.new_ref(a)\nr[...] += 1\nc = r[...]\ndel r",
    ],
)
def test_check_agrees_with_a_correct_cell(nb, body, explicit):
    report = nb.report(f"%mesh x=4 y=2 {explicit}", f"%%shard_jit a[x] --check\n{body}")
    assert "mismatch" not in codes(report) and "every output matches" in report.text()


def test_check_runs_the_python_once(nb):
    body = "c = jax.shard_map(lambda v: v * next(it), in_specs=P('x'), out_specs=P('x'))(a)"
    report = nb.report("it = iter([2, 3, 4])", f"%%shard_jit a[x] --check\n{body}")
    assert next(nb["it"]) == 3 and codes(report) == []


def test_the_plain_jax_keeps_an_alias_that_the_cell_never_reads(nb):
    setup = "p = {'w': a}\nother = p"
    nb.run(setup, nb.report(setup, "%%shard_jit p[x]\np['w'] = p['w'] + 1").code)
    assert nb["other"] is nb["p"]
    np.testing.assert_array_equal(nb["other"]["w"], nb["a"] + 1)


@pytest.mark.parametrize("is_on_the_mesh", [True, False])
@pytest.mark.parametrize("listed", ["", "r[x]"])
def test_a_ref_is_updated_once(nb, mesh, listed, is_on_the_mesh):
    place = jax.NamedSharding(mesh, jax.P("x")) if is_on_the_mesh else None
    nb["r"] = ref = jax.new_ref(jax.device_put(jnp.ones((8, 4)), place))
    report = nb.report(f"%%shard_jit a[x] {listed} --check\nr[...] += a\nc = r[...] * 2")
    assert nb["r"] is ref and is_sharded(ref[...], mesh, "x") == is_on_the_mesh
    np.testing.assert_array_equal(ref[...], nb["a"] + 1)
    np.testing.assert_array_equal(nb["c"], 2 * (nb["a"] + 1))
    nb.run(report.code)
    np.testing.assert_array_equal(ref[...], 2 * nb["a"] + 1)


def test_a_ref_in_blocks(nb, mesh):
    nb["r"] = jax.new_ref(jax.device_put(jnp.ones((8, 4)), jax.NamedSharding(mesh, jax.P("x"))))
    nb.run("%%shard_map a[x] r[x]\nr[...] += a * lax.axis_index('x')")
    np.testing.assert_array_equal(nb["r"][...], 1 + nb["a"] * np.arange(4).repeat(2)[:, None])


@pytest.mark.parametrize("kind", ["shard_jit", "shard_map"])
def test_a_float0_gradient_leaves(nb, kind):
    nb.run("p = {'w': jnp.ones(8), 'step': jnp.int32(3)}")
    nb.run(f"%%{kind} p\ng = jax.grad(lambda p: (p['w'] * p['step']).sum(), allow_int=True)(p)")
    assert nb["g"]["step"].dtype == jax.dtypes.float0 and nb["g"]["w"].tolist() == [3] * 8
    nb.run("%%shard_jit g\nc = g['w'] + 1")
    assert nb["c"].tolist() == [4] * 8


def test_a_constraint_may_leave_a_dimension_open(nb, mesh):
    nb.run("%%shard_jit a[x]\nc = lax.with_sharding_constraint(a + 1, P(P.UNCONSTRAINED, 'y'))")
    assert is_sharded(nb["c"], mesh, "x", "y")


def test_an_unreduced_array_leaves_and_enters(nb):
    nb.run("%mesh x=4 y=2 --explicit")
    made = nb.report(
        "%%shard_jit a[_, y] b[y]\nu = jnp.matmul(a, b, out_sharding=P(unreduced={'y'}))"
    )
    assert made.collectives == [] and nb["u"].sharding.spec.unreduced == {"y"}
    partial_sum = made._readers["output", "u"](1)
    np.testing.assert_array_equal(partial_sum[:2], (nb["a"][:, 2:] @ nb["b"][2:])[:2])
    summed = nb.report("%%shard_jit u --check\nc = jax.sharding.reshard(u, P())")
    assert "--check was skipped" in summed.text()
    assert [(c.kind, c.axes) for c in summed.collectives] == [("all-reduce", ["y"])]
    np.testing.assert_array_equal(nb["c"], nb["a"] @ nb["b"])
    assert "unreduced" in shardbook.draw(nb["u"]).text()
