"""Errors from code that the user cannot change. Each answer is followed."""

import sys

import jax
import numpy as np
import pytest
from support import code_in, with_fix

PACKAGE = """import jax, jax.numpy as jnp
def lookup(table, rows):
    return table[rows]
def total(rows):
    return jax.lax.scan(lambda c, row: (c + row, None), jnp.zeros(rows.shape[1:]), rows)[0]
def iterated(step, x):
    return jax.lax.scan(lambda c, _: (c + step(x), None), jnp.zeros(x.shape), length=2)[0]
def layer(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        raise type(error)(f'In a layer:\\n\\n{error}').with_traceback(error.__traceback__) from None
def added(numbers):
    return jax.lax.scan(lambda c, number: (c + number, None), 0.0, numbers)[0]
def gathered(x, w):
    x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P()))
    return jnp.tanh(x @ w).sum()
def checked(x):
    raise ValueError('x must be prime.')
class Categorical:
    def __init__(self, logits):
        self.logits = logits
    def sample(self, *, seed):
        return jax.random.categorical(seed, self.logits)
"""
SETUP = """import toolkit
a = np.arange(64, dtype='float32').reshape(8, 8) % 7
w, rows = a.T + 1, np.arange(8)[::-1].copy()
def put(x, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))
"""


@pytest.fixture
def nb(bare_nb, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "toolkit").mkdir(parents=True)
    (folder / "__init__.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder.parent)
    bare_nb.run(SETUP, "mesh = shardbook.mesh(x=4, y=2, explicit=True)", "%mesh mesh")
    yield bare_nb
    del sys.modules["toolkit"]


@pytest.mark.parametrize(
    "call", ["toolkit.lookup(a, rows)", "toolkit.layer(toolkit.lookup, a, rows)"]
)
def test_the_fix_is_on_the_users_own_line(nb, call):
    cell = f"%%shard_jit a[y] rows[x]\nc = {call}"
    message = nb.refusal(cell)
    assert "On line 3 of __init__.py: return table[rows]" in message
    assert "JAX says: Use `.at[" in message
    assert "With line 2 written so" in message
    nb.run(with_fix(cell, message))
    np.testing.assert_array_equal(nb["c"], nb["a"][::-1])


def test_a_packages_own_error_is_left_as_it_is(nb):
    with pytest.raises(ValueError, match=r"^x must be prime\.$"):
        nb.run("%%shard_jit a[x]\nc = toolkit.checked(a)")


def test_a_fix_that_only_the_package_can_take_names_it(nb):
    cell = "%%shard_map a[x] -> c[x] {}\nc = toolkit.total(a)[None]"
    message = nb.refusal("%mesh x=4", cell.format(""))
    assert "line 5 of __init__.py (in the installed package toolkit) written so" in message
    assert "check_vma=False" in message
    nb.run(cell.format("--no-check-vma"))
    np.testing.assert_array_equal(nb["c"], nb["a"].reshape(4, 2, 8).sum(1))


def test_helpers_that_close_over_arrays_are_left_to_the_compiler_whole(nb):
    if jax.__version_info__ < (0, 8):
        pytest.skip("this JAX accepts it")
    source = "def f(w, *, a):\n    step = lambda v: v @ w\n    return toolkit.iterated(step, a)"
    nb.run(source, "expected = 2 * a @ w", "w, a = put(w), put(a, 'x')")
    message = nb.refusal("with jax.set_mesh(mesh): shardbook.explain(f, w, kwargs={'a': a})")
    assert "With the call written so" in message
    nb.run(f"with jax.set_mesh(mesh): c = jax.jit(lambda w, a: {code_in(message)})(w, a)")
    np.testing.assert_array_equal(nb["c"], nb["expected"])
    assert nb["c"].sharding.spec[0] == "x"


@pytest.mark.parametrize(
    "source",
    [
        "def f(w, a):\n    row = lambda v: toolkit.added(v @ w)\n    return jax.vmap(row)(a)",
        "def f(w, a):\n    layer = lambda v: v @ w\n    row = lambda v: toolkit.added(layer(v))\n    return jax.vmap(row)(a)",
        "f = jax.vmap(lambda w, a: jax.lax.while_loop(*(lambda c: c < 1, lambda c: c + (a @ w).sum(), 0.0)), (None, 0))",
    ],
)  # fmt: skip
def test_a_loop_under_a_vmap_is_left_to_the_compiler_there(nb, source):
    nb.run(source, "expected = (a @ w).sum(1)", "w, a = put(w), put(a, 'x')")
    nb.run(with_fix(source, nb.refusal("with jax.set_mesh(mesh): shardbook.explain(f, w, a)")))
    nb.run("with jax.set_mesh(mesh): c = jax.jit(f)(w, a)")
    np.testing.assert_array_equal(nb["c"], nb["expected"])
    assert nb["c"].sharding.spec[0] == "x"


def test_a_split_that_is_in_a_pytree_is_named(nb):
    nb.run("f = lambda w, batch: jax.tree.reduce(jnp.dot, batch, w)")
    call = "shardbook.explain(f, put(w), [put(a, 'x', 'y'), put(a, 'y')])"
    assert "batch[0] is float32[8@x,8@y]" in nb.refusal(f"with jax.set_mesh(mesh): {call}")


@pytest.mark.parametrize(
    ("spec", "loop", "expected"),
    [
        ("", "lax.scan(lambda s, u: (s + u, None), 0.0, v @ w)[0]", "(a @ w).sum(1)"),
        ("", "lax.fori_loop(0, 2, lambda _, s: s + v @ w[0], 0.0)", "2 * a @ w[0]"),
        ("", "lax.while_loop(lambda s: s[0] < 1, lambda s: (1, s[1] + v @ w[0]), (0, 0.0))[1]", "a @ w[0]"),
        ("_, y", "lax.scan(lambda s, u: ((s[0] + u, 2 * s[1]), None), (0.0, v @ w), v)[0][1]", "256 * a @ w"),
    ],
)  # fmt: skip
def test_a_carry_that_starts_as_a_constant_under_vmap(nb, spec, loop, expected):
    cell = f"%%shard_jit a[x] w[{spec}]\ndef _row(v):\n    return {loop}\nc = jax.vmap(_row)(a)"
    message = nb.refusal(cell)
    assert "Put the carry's first value on the mesh" in message
    report = nb.report(with_fix(cell, message), f"expected = {expected}")
    np.testing.assert_array_equal(nb["c"], nb["expected"])
    assert not report.collectives


def test_a_carry_of_which_some_leaves_vary_already(nb):
    cell = """%%shard_map a[x] -> c[x]
_reset = lambda v: {'at': v, 'gain': jnp.zeros(v.shape), 'best': jnp.zeros(v.shape)}
_step = lambda _, s: {'at': s['at'], 'gain': s['gain'] + s['at'], 'best': s['gain']}
c = lax.fori_loop(0, 3, _step, _reset(a))['best']"""
    nb.run(with_fix(cell, nb.refusal("%mesh x=4", cell)))
    np.testing.assert_array_equal(nb["c"], 2 * nb["a"])


def test_a_key_that_is_passed_to_a_distribution(nb):
    if jax.__version_info__ < (0, 11):
        pytest.skip("this JAX accepts it")
    cell = "%%shard_map a[x] -> c[x]\nc = toolkit.Categorical(0 * a).sample(seed=jax.random.key(0))"
    nb.run(with_fix(cell, nb.refusal("%mesh x=4", cell)))
    keys = [jax.random.fold_in(jax.random.key(0), device) for device in range(4)]
    expected = [jax.random.categorical(key, np.zeros((2, 8), "float32")) for key in keys]
    np.testing.assert_array_equal(nb["c"], np.concatenate(expected))


def test_a_constant_that_is_computed_during_the_trace(nb):
    nb.run(
        """def f(v):
    with jax.ensure_compile_time_eval():
        scale = jnp.arange(8.0) + 1
    return v * scale
mesh = shardbook.mesh(x=4)
mapped = jax.shard_map(f, mesh=mesh, in_specs=P('x'), out_specs=P('x'))"""
    )
    in_a_cell = nb.refusal("%mesh x=4", "%%shard_map a[x] -> c[x]\nc = f(a)")
    assert "A cell always sets its mesh" in in_a_cell
    call = "shardbook.explain(mapped, put(a, 'x'))"
    assert "With no jax.set_mesh in force" in nb.refusal(f"with jax.set_mesh(mesh): {call}")
    assert not nb.run(call).findings
    np.testing.assert_array_equal(nb.run("jax.jit(mapped)(a)"), nb["a"] * np.arange(1, 9))


def test_a_findings_fix_names_the_package_that_it_would_change(nb):
    nb.run("mesh = shardbook.mesh(x=8)", "big = put(np.ones((1024, 128), 'float32'), 'x')")
    (finding,) = nb.run("shardbook.explain(toolkit.gathered, big, put(big[:128]))").findings
    assert "of __init__.py (in the installed package toolkit):" in finding.fix


def test_a_cell_whose_helpers_close_over_an_input_has_two_ways_out(nb):
    if jax.__version_info__ < (0, 8):
        pytest.skip("this JAX accepts it")
    cell, expected = "%%shard_jit a[x] w[]\n_layer = lambda v: v @ w\nc = ", "2 * a @ w"
    call, passing = "toolkit.iterated(_layer, a)", "toolkit.iterated(lambda v: v @ w, a)"
    assert "also one that a helper closes over. Or use a mesh of Auto" in nb.refusal(cell + call)
    nb.run(cell + f"jax.sharding.auto_axes(lambda a, w: {passing})(a, w, out_sharding=P('x'))")
    np.testing.assert_array_equal(nb["c"], nb.run(expected))
    nb.run("del c", "%mesh x=4 y=2", cell + call)
    np.testing.assert_array_equal(nb["c"], nb.run(expected))


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
@pytest.mark.parametrize("operator", ["lambda v: 4 * v", "4 * np.eye(8, dtype='f')"])
def test_an_iterative_solvers_result_keeps_its_split(nb, solver, operator):
    nb.run(f"b, operator = w[0], {operator}")
    cell = f"%%shard_jit b[x]\nc = jax.scipy.sparse.linalg.{solver}(operator, b)[0]"
    nb.run(with_fix(cell, nb.refusal(cell)))
    np.testing.assert_allclose(nb["c"], nb["b"] / 4, rtol=1e-5)
    assert nb["c"].sharding.spec == jax.P("x")
