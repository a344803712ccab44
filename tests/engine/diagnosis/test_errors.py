"""JAX's errors: each names the variable and the numbers, and its fix is applied as it is given."""

import re

import jax
import numpy as np
import pytest
from support import code_in, sent, with_fix

import shardbook
from shardbook import ShardbookError

OLD_JAX = jax.__version_info__ < (0, 8)
EXPLICIT = "%mesh x=4 y=2 --explicit"
SETUP = """
import flax.linen as nn
from jax.lax import scan as loop, with_sharding_constraint as wsc
a = np.arange(64, dtype='float32').reshape(8, 8) % 7
b, rows = a.T + 1, np.arange(8)[::-1].copy()
dense = {'params': {'kernel': b, 'bias': b[0]}}
def foreign(v):
    return jax.pure_callback(lambda u: np.asarray(u) * np.float32(2), jax.ShapeDtypeStruct(v.shape, v.dtype), v)
"""

# A cell that makes c; what its error must say; and what c must be after the fix.
ON_EXPLICIT_AXES = {
    "matmul": ("a[x, y] b[y]\nc = a @ b", ["a is float32[8@x,8@y]", "b is float32[8@y,8]", "P('x', None)"], "a @ b"),
    "einsum": ("a[x, y] b[y]\nc = jnp.einsum('ij,jk->ki', a, b) + 1", ["out_sharding=jax.P(None, 'x')"], "(a @ b).T + 1"),
    "one axis twice": ("a[x] b[_, x]\nc = a @ b", ["out_sharding=jax.P('x', None)"], "a @ b"),
    "sum": ("a[x] b[_, x]\nc = a + b", ["b is float32[8,8@x]", "reshard("], "a + b"),
    "sum in place": ("a[x] b[_, x]\nc = a * 2\nc += b", ["line 3", "reshard(b, jax.P('x', None))"], "a * 2 + b"),
    "reshape": ("a[_, x]\nc = a.reshape(64)", ["a is float32[8,8@x]", "out_sharding=jax.P('x')"], "a.reshape(64)"),
    "lookup": ("a[y] rows[x]\nc = a[rows]", ["a.at[rows].get(out_sharding=jax.P('x', None))"], "a[rows]"),
    "update": ("a[y] rows[x] b[x]\nc = a.at[rows].add(b)", ["a is float32[8@y,8]"], "a + b[::-1]"),
    "slice": ("a[x, y]\nc = a[:3]", ["a is float32[8@x,8@y]"], "a[:3]"),
    "sort": ("a[x, y]\nc = jnp.sort(a, axis=1)", ["reshard(a, jax.P('x', None))", "gathers it over y"], "np.sort(a, 1)"),
    "half a spectrum": ("a[_, x]\nc = abs(jnp.fft.rfft(a)).round()", ["reshard(a, jax.P(None, None))"], "abs(np.fft.rfft(a)).round()"),
    "a shift": ("a[x]\nc = jnp.roll(a, 1, 0)", ["auto_axes(", "out_sharding=jax.P('x', None)"], "np.roll(a, 1, 0)"),
    "a stencil": ("a[x]\nc = (a[2:] + a[:-2]).sum(0)", ["lambda a: (a[2:] + a[:-2]).sum(0)"], "(a[2:] + a[:-2]).sum(0)"),
    "a batch of inverses": (
        "a[x]\nc = (1000 * jnp.linalg.inv(a.reshape(8, 2, 4)[..., :2] + 9 * jnp.eye(2))).round()",
        ["auto_axes(", "out_sharding=jax.P('x', None, None)"],
        "(1000 * np.linalg.inv(a.reshape(8, 2, 4)[..., :2] + 9 * np.eye(2))).round()",
    ),
    "both ends": ("a[x]\nc = jnp.concatenate([a[:3], a[-3:]])", ["lambda a: jnp.concatenate("], "a[[0, 1, 2, 5, 6, 7]]"),
    "stack": ("a[x] b[]\nc = jnp.stack([a, b])", ["reshard(b, jax.P('x', None))"], "np.stack([a, b])"),
    "in other words": ("a[x]\nc = jnp.insert(a, 0, 1.0, axis=0)", ["a is float32[8@x,8]"], "np.insert(a, 0, 1, 0)"),
    "concatenate": ("a[x] b[y]\nc = jnp.concatenate([a, b], 1)", ["b is float32[8@y,8]"], "np.hstack([a, b])"),
    "library layer": (
        "a[x, y] dense={'params': {'kernel': P('y'), 'bias': P()}}\nc = nn.Dense(8).apply(dense, a)",
        ["auto_axes(lambda dense, a:", "out_sharding=jax.P('x', None)", "shard_map"],
        "a @ b + b[0]",
    ),
    "under grad": (
        "a[x, y] b[y]\ndef _loss(w):\n    return (a @ w).sum()\nc = jax.grad(_loss)(b)",
        ["line 3", "w is float32[8@y,8]"],
        "a.T @ np.ones((8, 8))",
    ),
    "in a loop": (
        "a[x, y] b[y]\nc = lax.scan(lambda s, _: (s, s @ b), a, length=1)[1][0]",
        ["s is float32[8@x,8@y]"],
        "a @ b",
    ),
    "constraint": ("a[]\nc = lax.with_sharding_constraint(a, P('x'))", ["Explicit", "jax.sharding.reshard(a, P('x'))"], "a"),
    "a constraint by another name": ("a[x]\nc = wsc(a, P(None, 'x'))", ["jax.sharding.reshard(a, P(None, 'x'))"], "a"),
    "a constraint for each leaf": ("a[]\nc, = jax.tree.map(wsc, [a], [P('x')])", ["map(jax.sharding.reshard, [a]"], "a"),
    "carry": (
        "a[x]\nc = lax.scan(lambda s, _: (s + a, None), jnp.zeros((8, 8)), length=2)[0]",
        ["s starts as float32[8,8] and becomes float32[8@x,8]", "reshard(jnp.zeros"],
        "2 * a",
    ),
    "branches": ("a[x]\nc = lax.cond(True, lambda: a, lambda: jnp.zeros((8, 8)))", ["false_fun"], "a"),
    "a loop over the split": ("a[x]\nc = lax.map(lambda row: row * 2, a)", ["a is float32[8@x,8]", "reshard(a, jax.P(None, 'x'))"], "2 * a"),
    "vmap": ("a[x] b[]\nc = jax.vmap(jnp.dot)(a, b)", ["b is float32[8,8]", "reshard(b, jax.P('x', None))"], "(a * b).sum(1)"),
    "a cotangent": ("a[x]\nc, = jax.vjp(lambda v: v * v, a)[1](jnp.ones((8, 8)))", ["result that it belongs to is float32[8@x,8]"], "2 * a"),
    "in_specs": (
        "a[x] b[y]\nc = jax.shard_map(jnp.add, in_specs=P('y'), out_specs=P('y'))(a, b)",
        ["a is float32[8@x,8]", "in_specs asks for P('y', None)"],
        "a + b",
    ),
}  # fmt: skip
NO_ERROR_ON_OLD_JAX = ("sort", "carry", "branches", "a cotangent", "in_specs", "in other words")

ON_MANUAL_AXES = {
    "carry gains": (
        "c = lax.scan(lambda s, _: (s + a, None), jnp.zeros(a.shape), length=2)[0]",
        ["s starts as float32[2,8] and becomes float32[2,8]{", "first value"],
        "2 * a",
    ),
    "a scan by another name": ("c = loop(lambda s, _: (s + a, None), jnp.zeros(a.shape), length=2)[0]", ["first value"], "2 * a"),
    "one part of a carry": (
        "c = lax.fori_loop(0, 2, lambda i, s: (s[0], {'k': s[1]['k'] + a}), (a, {'k': jnp.zeros(a.shape)}))[1]['k']",
        ["value[1]['k'] starts as"],
        "2 * a",
    ),
    "carry loses": (
        "def _step(s):\n    return s[0] + 1, lax.psum(s[1], 'x')\nc = lax.while_loop(lambda s: s[0] < 1, _step, (0, a))[1]",
        ["the body returns", "line 3 written so"],
        "np.tile(a.reshape(4, 2, 8).sum(0), (4, 1))",
    ),
    "callback": (
        "c, _ = lax.scan(lambda s, _: (foreign(s), None), a, length=2)",
        ["cannot see into pure_callback", "the body returns"],
        "4 * a",
    ),
    "branches": ("c = lax.cond(False, lambda: a, lambda: jnp.ones(a.shape))", ["false_fun returns"], "np.ones((8, 8))"),
    "switch": ("c = lax.switch(0, [lambda: (a, a), lambda: (a, jnp.ones(a.shape))])[1]", ["branch1"], "a"),
    "constraint": ("c = 2 * lax.with_sharding_constraint(a + 1, P('x'))", ["already one block along", "Drop"], "2 * a + 2"),
    "a cotangent": ("c, = jax.vjp(lambda v: v * v, a)[1](jnp.ones(a.shape))", ["vjp is float32[2,8], but"], "2 * a"),
    "not tiled": ("c = lax.psum_scatter(jnp.tile(a, (4, 1)), 'x')", ["block is float32[8,8]", "tiled=True)"], "np.tile(a.reshape(4, 2, 8).sum(0), (4, 1))"),
    "kernel": (
        "from jax.experimental import pallas as _pl\ndef _copy(i, o):\n    o[...] = i[...]\n"
        "_ = jax.eval_shape(lambda v: _pl.pallas_call(_copy, jax.ShapeDtypeStruct(v.shape, v.dtype))(v), a)\nc = a",
        ["out_shape", "frozenset(['x'])"],
        "a",
    ),
}  # fmt: skip


def refusal(nb, *cells):
    with pytest.raises(ShardbookError) as caught:
        nb.run(*cells)
    assert caught.value.__cause__ is not None
    print(caught.value)
    return str(caught.value)


def check(nb, cell, mentions, expected):
    message = refusal(nb, cell)
    assert [words for words in mentions if words not in message] == []
    nb.run(with_fix(cell, message), f"expected = {expected}")
    np.testing.assert_allclose(nb["c"], nb["expected"])


@pytest.mark.parametrize(
    ("cell", "expected", "is_idle"),
    [
        ("a[x]\nc = wsc(a, P(('x', 'y')))", "a", True),
        ("a[x] b[(x, y)]\nc = a + b", "a + b", True),
        ("a[x]\nc = wsc(a, P('y', 'x'))", "a", False),
    ],
)
def test_specs_that_differ_only_in_an_axis_of_size_one(bare_nb, cell, expected, is_idle):
    if OLD_JAX and "+" in cell:
        pytest.skip("this JAX accepts it")
    bare_nb.run(SETUP, "%mesh x=8 y=1 --explicit")
    assert ("differ only in y, of size 1" in refusal(bare_nb, "%%shard_jit " + cell)) == is_idle
    check(bare_nb, "%%shard_jit " + cell, ["jax.sharding.reshard("], expected)


STENCIL = """def smooth(u):
    padded = jnp.pad(u, 1, mode='wrap')
    return padded[2:, 1:-1] + padded[:-2, 1:-1]
def f(u):
    return 2 * smooth(u)"""


def test_a_margin_is_left_to_the_compiler_until_the_length_divides_again(bare_nb):
    values = np.arange(2048.0 * 64).reshape(2048, 64)
    bare_nb["values"] = values
    with jax.set_mesh(shardbook.mesh(x=8, explicit=True)):
        bare_nb.run(STENCIL, "u = jax.device_put(values, P('x'))")
        message = refusal(bare_nb, "shardbook.explain(f, u)")
        assert "A length of 2,050 does not divide over x" in message
        got, report = bare_nb.run(with_fix(STENCIL, message), "f(u), shardbook.explain(f, u)")
    np.testing.assert_array_equal(got, 2 * (np.roll(values, 1, 0) + np.roll(values, -1, 0)))
    assert sent(report) < values.size * 4 / 8  # Less than a block.


def test_with_no_call_around_it_the_answer_says_what_a_margin_costs(bare_nb):
    cell = "%%shard_jit a[x]\nc = a[1:]"
    bare_nb.run(SETUP, EXPLICIT)
    check(bare_nb, cell, ["each device would hold all of that dimension", "jnp.roll"], "a[1:]")


def test_an_out_sharding_that_does_not_divide_names_its_call(bare_nb):
    cell = "%%shard_jit a[] b[]\nc = jnp.dot(a[:6], b, out_sharding=P('x'))"
    assert "The result of dot has 6 rows" in refusal(bare_nb, SETUP, EXPLICIT, cell)


@pytest.mark.parametrize("name", ON_EXPLICIT_AXES)
def test_on_explicit_axes(bare_nb, name):
    if OLD_JAX and name in NO_ERROR_ON_OLD_JAX:
        pytest.skip("this JAX accepts it")
    cell, *rest = ON_EXPLICIT_AXES[name]
    bare_nb.run(SETUP, EXPLICIT)
    check(bare_nb, "%%shard_jit " + cell, *rest)


@pytest.mark.parametrize("name", ON_MANUAL_AXES)
def test_on_manual_axes(bare_nb, name):
    cell, *rest = ON_MANUAL_AXES[name]
    bare_nb.run(SETUP, "%mesh x=4")
    check(bare_nb, "%%shard_map a[x] -> c[x]\n" + cell, *rest)


def test_a_constraint_keeps_the_axes_that_are_not_manual(nb):
    cell = "%%shard_map a[x] -> c[x] --manual x\nc = lax.with_sharding_constraint(a, P('x', 'y'))"
    check(nb, cell, ["Drop" if OLD_JAX else "P(None, 'y')"], "a")  # It refuses that too.


FUNCTIONS = {
    "inside shard_map": (
        "mesh = shardbook.mesh(x=4)",
        """@jax.shard_map(mesh=mesh, in_specs=P('x'), out_specs=P('x'))
def f(a):
    def step(s, _):
        return s + a, None
    return lax.scan(step, jnp.zeros(a.shape), length=2)[0]""",
        "2 * a",
    ),
    "a NamedSharding inside shard_map": (
        "mesh = shardbook.mesh(x=4)",
        """@jax.shard_map(mesh=mesh, in_specs=P('x'), out_specs=P('x'))
def f(a):
    a = lax.with_sharding_constraint(a, jax.NamedSharding(mesh, P('x')))
    return a + 1""",
        "a + 1",
    ),
    "inside a module": (
        "mesh = shardbook.mesh(x=4, explicit=True)",
        """class Gram(nn.Module):
    @nn.compact
    def __call__(self, v):
        return v.T @ v
def f(a):
    return Gram().apply({}, a)""",
        "a.T @ a",
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_a_function(bare_nb, name):
    mesh, source, expected = FUNCTIONS[name]
    bare_nb.run(SETUP, mesh, source, "v = jax.device_put(a, jax.NamedSharding(mesh, P('x')))")
    message = refusal(bare_nb, "shardbook.explain(f, v)")
    if OLD_JAX and "NamedSharding" in name:  # It objects only once the trace is over.
        assert "Drop the constraint" in message
        return
    call = (
        "with jax.set_mesh(mesh):\n    c = jax.jit(f)(v)"
        if "set_mesh" in message
        else "c = jax.jit(f)(v)"
    )
    bare_nb.run(with_fix(source, message), call, f"expected = {expected}")
    np.testing.assert_allclose(bare_nb["c"], bare_nb["expected"])


@pytest.mark.parametrize(
    ("other", "mentions"),
    [
        ("jax.devices()[3]", ["p['b'] is committed to CPU device 3", "w is on CPU devices 0-7"]),
        ("on(jax.devices()[::-1])", ["another order", "7, 6, 5, 4, 3, 2, 1, 0", "P('x')"]),
        ("on(jax.devices()[4:])", ["p['b'] is on CPU devices 4-7"]),
    ],
)
@pytest.mark.parametrize("wrap", ["", "jax.jit"])
def test_incompatible_devices(bare_nb, other, mentions, wrap):
    bare_nb.run(
        "on = lambda devices: jax.NamedSharding(jax.sharding.Mesh(np.array(devices), 'x'), P('x'))",
        "w = jax.device_put(np.ones(8), on(jax.devices()))",
        f"p = {{k: jax.device_put(np.ones(8), {other}) for k in 'bc'}}",
        f"f = {wrap}(lambda w, p: w + p['b'] + p['c'])",
    )
    message = refusal(bare_nb, "shardbook.explain(f, w, p)")
    assert [words for words in mentions if words not in message] == []
    np.testing.assert_array_equal(bare_nb.run(code_in(message), "jax.jit(f)(w, p)"), [3] * 8)


@pytest.mark.parametrize(
    ("there", "split"), [("jax.devices()[3]", False), ("on(jax.devices()[::-1])", True)]
)
def test_a_whole_model_on_other_devices_is_moved_in_one_line(bare_nb, there, split):
    bare_nb.run(f"""import collections, equinox as eqx
on = lambda devices: jax.NamedSharding(jax.sharding.Mesh(np.array(devices), 'x'), P('x'))
batch = collections.namedtuple('Batch', 'v')(jax.device_put(np.ones(8, 'f'), on(jax.devices())))
first = eqx.nn.MLP(8, 8, 8, 4, key=jax.random.key(0))
model = jax.tree.map(lambda a: jax.device_put(a, {there}) if eqx.is_array(a) else a, first)
f = eqx.filter_jit(lambda batch, model: model(batch.v))""")
    (line,) = code_in(refusal(bare_nb, "shardbook.explain(f, batch, model)")).strip().splitlines()
    got, expected = bare_nb.run(line, "f(batch, model), first(np.ones(8, 'f'))")
    np.testing.assert_allclose(got, expected, atol=1e-6)
    assert bare_nb["model"].layers[-1].weight.is_fully_replicated != split


def test_a_constraint_on_a_mesh_in_another_order(nb):
    nb.run("other = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ('x', 'y'))")
    cell = "%%shard_jit a[x]\nc = lax.with_sharding_constraint(a, jax.NamedSharding(other, P()))"
    message = refusal(nb, cell)
    assert re.search("sharding_constraint.*another order", message) and "bare spec" in message


def test_trying_a_fix_changes_nothing_and_prints_nothing(bare_nb):
    bare_nb.run(
        SETUP,
        EXPLICIT,
        "seen = []\ndef noisy(v):\n    print('once')\n    seen.append(1)\n    return v",
    )
    refusal(bare_nb, "%%shard_jit a[x, y] b[y]\nc = noisy(a) @ b")
    assert (
        bare_nb.captured.stdout.count("once") == 1 and bare_nb["seen"] == [] and "c" not in bare_nb
    )


def test_a_carry_of_another_shape_keeps_jaxs_own_error(nb):
    with pytest.raises(TypeError, match="carry"):
        nb.run("%%shard_map a[x]\nc = lax.scan(lambda s, _: (a, None), 0.0, length=2)[0]")


@pytest.mark.parametrize(
    "call", ["jax.sharding.reshard(a, P('x'))", "jnp.matmul(a, np.eye(8), out_sharding=P('x'))"]
)
def test_a_typed_spec_on_auto_axes(bare_nb, call):
    bare_nb.run(SETUP, "%mesh x=4")
    check(bare_nb, f"%%shard_jit a[]\nc = {call}", ["x, which is an Auto axis"], "a")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("jax.jit(jnp.sin, out_shardings=on('x'))(a[:5])", "has 5 rows, which do not divide over x = 4 devices.\nPad dimension 0 to 8"),
        ("jax.jit(lambda v: v, in_shardings=on(None, ('x', 'y')))(a)", "has 4 columns, which do not divide over (x, y) = 8 devices"),
        ("lax.with_sharding_constraint(a[0], on(None, 'x'))", "a[0] has 1 dimension, but its spec P(None, 'x') has 2 entries"),
        ("lax.with_sharding_constraint(a, on('x', ('x', 'y')))", "The spec P('x', ('x', 'y')) uses axis x twice"),
        ("(wsc := lax.with_sharding_constraint)(a, P('x', 'x'))", "The spec P('x', 'x') uses axis x twice"),
        ("lax.with_sharding_constraint({'w': a, 'b': a[0]}, P(None, 'x'))", "a[0]}['b'] has 1 dimension, but its spec P(None, 'x') has 2 entries"),
        ("lax.with_sharding_constraint(a, P('yy'))", "names axis yy, but the mesh has no such axis. Did you mean y?"),
        ("jax.vmap(jax.shard_map(jnp.sin, in_specs=P('x'), out_specs=P('x')), spmd_axis_name='x')(a)", "Drop spmd_axis_name"),
        ("jax.shard_map(jnp.sin, mesh=flat, in_specs=P('i'), out_specs=P('i'))(a)", "set is x=4 y=2 (Auto), but shard_map is given i=8 (Auto)"),
    ],
)  # fmt: skip
def test_a_spec_or_a_mesh_that_does_not_fit(nb, call, said):
    nb.run(
        "mesh, flat = shardbook.mesh(x=4, y=2), shardbook.mesh(i=8)",
        "on = lambda *spec: jax.NamedSharding(mesh, P(*spec))",
    )
    message = refusal(nb, f"%%shard_jit a[]\nc = {call}")
    assert said in message and "Explicit" not in message


def test_a_reshard_with_too_many_entries_for_one_leaf(bare_nb):
    bare_nb.run(SETUP, EXPLICIT)
    cell = "%%shard_jit a[]\np = {'w': a, 'b': a[0]}\nc = jax.sharding.reshard(p, P(None, 'x'))"
    assert "p['b'] has 1 dimension, but its spec P(None, 'x') has 2" in refusal(bare_nb, cell)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="its pmap is not a shard_map")
def test_a_pmap_under_a_mesh(bare_nb):
    bare_nb.run(SETUP, "%mesh x=8")
    assert "Use jax.vmap" in refusal(bare_nb, "%%shard_jit a[x]\nc = jax.pmap(jnp.sin)(a)")
    np.testing.assert_allclose(
        *bare_nb.run("%%shard_jit a[x]\nc = jax.vmap(jnp.sin)(a)", "c, np.sin(a)"), atol=1e-6
    )


def test_arrays_on_meshes_of_two_kinds(bare_nb):
    bare_nb.run(
        "mesh, auto = shardbook.mesh(x=8, explicit=True), shardbook.mesh(x=8)",
        "a, b = (jax.device_put(np.ones(8), jax.NamedSharding(m, P('x'))) for m in (mesh, auto))",
        "def f(a, b):\n    return a + b",
    )
    message = refusal(bare_nb, "shardbook.explain(f, a, b)")
    assert "a is on x=8 (Explicit), but b is on x=8 (Auto)" in message
    moved = code_in(message).replace("…", "'x'")
    np.testing.assert_array_equal(bare_nb.run(f"jax.jit(f)(a, {moved})"), [2] * 8)


def test_a_shard_map_that_closes_over_a_split_array(bare_nb):
    bare_nb.run(SETUP, EXPLICIT)
    cell = """%%shard_jit a[x] b[x]
w = b * 1
def _scaled(block{}):
    return block * w.sum()
c = jax.shard_map(_scaled, in_specs=(P('x'), {}), out_specs=P('x'))(a, {})"""
    message = refusal(bare_nb, cell.format("", "", ""))
    assert "closes over w" in message and "P('x', None) in in_specs" in message
    bare_nb.run(cell.format(", w", "P()", re.search(r"as (jax.*) with P\(\)", message)[1]))
    np.testing.assert_allclose(bare_nb["c"], bare_nb["a"] * bare_nb["b"].sum())


def test_a_bare_spec_without_a_mesh(bare_nb):
    source = "def f(v):\n    return lax.with_sharding_constraint(v, P('x'))"
    bare_nb.run(SETUP, "mesh = shardbook.mesh(x=4)", source)
    written = re.search(r"or write (.*)\.", refusal(bare_nb, "shardbook.explain(f, a)"))[1]
    result = bare_nb.run(source.replace("P('x')", written), "jax.jit(f)(a)")
    assert result.sharding.shard_shape((8, 8)) == (2, 8)


def test_a_constraint_on_one_device_is_what_should_change(bare_nb):
    bare_nb.run(
        "state = jax.device_put(np.ones(8), jax.NamedSharding(shardbook.mesh(x=8), P()))",
        "alone = jax.device_put(0, jax.devices()[0]).sharding",
        "f = lambda state: lax.with_sharding_constraint(state, alone)",
    )
    assert "NamedSharding on state's mesh" in refusal(bare_nb, "shardbook.explain(f, state)")


def test_a_keyword_of_auto_axes(bare_nb):
    bare_nb.run(SETUP, EXPLICIT)
    cell = "%%shard_jit a[x] b[x]\nc = jax.sharding.auto_axes(lambda a, b: a[:3] + b[:3])(a, {}, out_sharding=P())"
    assert "b is still on x=4 y=2 (Explicit)" in refusal(bare_nb, cell.format("b=b"))
    bare_nb.run(cell.format("b"))
    np.testing.assert_array_equal(bare_nb["c"], (bare_nb["a"] + bare_nb["b"])[:3])


def test_a_key_that_varies_less_than_its_logits(bare_nb):
    if jax.__version_info__ < (0, 11):
        pytest.skip("this JAX accepts it")
    cell = "%%shard_map a[x] -> c[x]\nc = jax.random.categorical(jax.random.key(0), 0 * a)"
    bare_nb.run(SETUP, "%mesh x=4")
    message = refusal(bare_nb, cell)
    assert "0 * a differs along x" in message
    bare_nb.run(with_fix(cell, message))
    keys = [jax.random.fold_in(jax.random.key(0), n) for n in range(4)]
    expected = [jax.random.categorical(key, np.zeros((2, 8))) for key in keys]
    np.testing.assert_array_equal(bare_nb["c"], np.concatenate(expected))


UNSET = """
mesh = jax.make_mesh((4,), ('x',), axis_types=(jax.sharding.AxisType.Explicit,))
def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, 'float32', sharding=jax.NamedSharding(mesh, P('x')))
"""


@pytest.mark.parametrize(
    ("body", "call", "words"),
    [
        (
            "lax.scan(lambda s, r: (s + r, s), jnp.zeros(8), a)[1]",
            "f, shaped(8, 8)",
            "a is float32[8@x,8]",
        ),
        (
            "jnp.linalg.solve(jnp.eye(8) + 1, a.T)",
            "f, shaped(8, 8)",
            "P(None, 'x')" if OLD_JAX else "No mesh is set",
        ),
        ("jnp.linalg.det(a).sum()", "jax.grad(f), shaped(8, 5, 5)", "auto_axes("),
    ],
    ids=["an array without a mesh", "a spec without a mesh", "only under grad"],
)
def test_on_explicit_axes_with_no_mesh_set(bare_nb, body, call, words):
    function, call = f"def f(a):\n    return {body}", f"shardbook.explain({call})"
    message = refusal(bare_nb, UNSET, function, call)
    assert words in message and "jax.set_mesh(mesh)" in message
    bare_nb.run(with_fix(function, message), f"with jax.set_mesh(mesh):\n    report = {call}")
    assert "output out:" in bare_nb["report"].text()


def test_an_error_in_the_backward_pass_names_its_line(bare_nb):
    function = "def f(a):\n    b = lax.reduce_window(a, 0.0, lax.add, (2, 2), (2, 2), 'VALID')\n    return b.sum()"
    message = refusal(bare_nb, UNSET, function, "shardbook.explain(jax.grad(f), shaped(8, 8))")
    assert "On line 2 of f's cell: b = lax.reduce_window" in message


LINEN = """import flax.linen as nn
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return {}
given = shaped(8, 4, 2)
weights = Model().init(jax.random.key(0), np.ones(given.shape, 'float32'))
def f(weights, x):
    return Model().apply(weights, x)"""


@pytest.mark.parametrize(
    "body", ["nn.Embed(9, 2)(x[..., 0].astype(int))", "nn.RNN(nn.GRUCell(2))(x)"]
)
def test_the_fix_for_a_layer_keeps_the_batch_split(bare_nb, body):
    if OLD_JAX:
        pytest.skip("this JAX accepts it")
    source = LINEN.format(body)
    call = "with jax.set_mesh(mesh):\n    report = shardbook.explain(f, weights, given)"
    message = refusal(bare_nb, UNSET, source, call)
    bare_nb.run(with_fix(source, message), call)
    assert "out_sharding=jax.P('x', None, None)" in message and bare_nb["report"].collectives == []


def test_an_optimizers_state_keeps_its_split(bare_nb):
    source = """import optax
tx, p = optax.contrib.muon(0.1), {'w': shaped(8, 8)}
def like(leaf):
    return shaped(*leaf.shape) if leaf.shape == (8, 8) else leaf
state = jax.tree.map(like, jax.eval_shape(tx.init, p))
def f(p, state):
    return tx.update(p, state, p)"""
    call = "with jax.set_mesh(mesh):\n    report = shardbook.explain(f, p, state)"
    message = refusal(bare_nb, UNSET, source, call)
    traced = "with jax.set_mesh(mesh):\n    made = jax.jit(f).eval_shape(p, state)"
    bare_nb.run(with_fix(source, message), traced)
    matrices = [x for x in jax.tree.leaves(bare_nb["made"]) if x.shape == (8, 8)]
    assert [x.sharding.spec[0] for x in matrices] == ["x", "x"]


def test_an_argument_on_more_devices_than_the_mesh_that_is_set(bare_nb):
    setup = """wide = jax.device_put(np.ones(8), jax.NamedSharding(shardbook.mesh(x=4), P('x')))
mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ('y',))"""
    call = "with jax.set_mesh(mesh):\n    report = shardbook.explain(lambda wide: wide + 1, wide)"
    message = refusal(bare_nb, setup, call)
    assert "Or set wide's mesh" in message
    bare_nb.run(code_in(message), call)
    assert bare_nb["wide"].devices() == {jax.devices()[0]}


def test_a_loop_along_an_explicit_axis_beside_a_manual_one(bare_nb):
    bare_nb.run(SETUP, EXPLICIT)
    cell = "%%shard_map a[y, x] -> c[_, x] --manual x\nc = lax.map(lambda row: row * 2, a)"
    check(bare_nb, cell, ["Take the split off"], "2 * a")


def test_an_out_sharding_that_does_not_divide(bare_nb):
    cell = "%%shard_jit a[x]\nc = a * jax.random.normal(jax.random.key(0), (1, 8), out_sharding=P('x'))"
    message = refusal(bare_nb, SETUP, EXPLICIT, cell)
    assert "divide" in message and "JAX says" not in message


@pytest.mark.parametrize(
    ("value", "body", "expected"),
    [
        ("3", "v[:, :given]", "v[:, :3]"),
        ("3", "v + jnp.zeros((1, given)).sum()", "v"),
        ("True", "-v if given else v", "-v"),
        ("{'sign': 'minus'}", "-v if given['sign'] == 'minus' else v", "-v"),
        ("eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))", "jax.vmap(given)(v)", "jax.vmap(given)(v)"),
    ],
)  # fmt: skip
def test_a_python_value_under_a_spec(bare_nb, value, body, expected):
    source = f"""import equinox as eqx
mesh = shardbook.mesh(x=4)
given, v = {value}, jax.device_put(np.arange(32, dtype='f').reshape(8, 4), jax.NamedSharding(mesh, P('x')))
def f(given, scale, v):
    return jax.shard_map(lambda given, scale, v: scale * ({body}), mesh=mesh, in_specs=(P(), P(), P('x')), out_specs=P('x'))(given, scale, v)"""
    bare_nb.run(source)
    message = refusal(bare_nb, "shardbook.explain(f, given, 2.0, v)")
    assert "Python values in given." in message and "(None, P(), P('x'))" in message
    got, wanted = bare_nb.run(with_fix(source, message), f"f(given, 2.0, v), 2 * {expected}")
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


UNDER_ONE_SPEC = """mesh = jax.make_mesh((4,), ('x',), axis_types=(jax.sharding.AxisType.Explicit,))
p = jax.device_put({'b': np.ones(8, 'f'), 'w': np.ones((8, 8), 'f')}, jax.NamedSharding(mesh, P('x')))
total = jax.shard_map(lambda p: p['w'] @ p['b'], mesh=mesh, in_specs=P(), out_specs=P())
def f(p):
    return total(p)"""


@pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="it moves the argument itself")
def test_a_pytree_that_differs_from_in_specs(bare_nb):
    bare_nb.run(UNDER_ONE_SPEC)
    assert "p['b'] is float32[8@x]" in refusal(bare_nb, "shardbook.explain(total, p)")
    message = refusal(bare_nb, "shardbook.explain(f, p)")
    assert "p['b'] is float32[8@x]" in message
    call = "with jax.set_mesh(mesh):\n    c = jax.jit(f)(p)"
    np.testing.assert_array_equal(
        bare_nb.run(with_fix(UNDER_ONE_SPEC, message), call, "c"), [8] * 8
    )


def test_the_out_spec_that_cannot_be_proved_is_named(bare_nb):
    source = "f = jax.shard_map(lambda v: (v, v.sum()), mesh=shardbook.mesh(x=4), in_specs=P('x'), out_specs=(P('x'), P()))"
    bare_nb.run(source)
    assert "at out_specs[1], but" in refusal(bare_nb, "shardbook.explain(f, np.ones(8))")


def test_a_constraint_with_none_for_some_leaves(bare_nb):
    source = """rows = jax.NamedSharding(shardbook.mesh(x=4), P('x'))
def f(state):
    return lax.with_sharding_constraint(state, {'w': rows, 'more': None})
state = {'w': np.arange(8.0), 'more': [jax.device_put(np.ones(4), rows), np.zeros(())]}"""
    bare_nb.run(source)
    message = refusal(bare_nb, "shardbook.explain(f, state)")
    got = bare_nb.run(with_fix(source, message), "jax.jit(f)(state)")
    assert "None for a sharding" in message and got["w"].sharding.spec == jax.P("x")
    jax.tree.map(np.testing.assert_array_equal, got, bare_nb["state"])
    with jax.set_mesh(bare_nb["rows"].mesh):
        whole = jax.jit(lambda x: jax.lax.with_sharding_constraint(x, None))(got["more"][0])
    assert whole.is_fully_replicated and not got["more"][0].is_fully_replicated


@pytest.mark.skipif(OLD_JAX, reason="this JAX accepts it")
def test_a_broadcast_whose_out_sharding_lacks_its_operands_split(bare_nb):
    source = """mesh = jax.make_mesh((4, 2), ('x', 'y'), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
def f(r):
    return jnp.broadcast_to(r, (8, 2, 3), out_sharding=P(None, 'y', None))
r = jax.device_put(np.arange(24.0).reshape(8, 1, 3), jax.NamedSharding(mesh, P('x')))"""
    bare_nb.run(source)
    with jax.set_mesh(bare_nb["mesh"]):
        message = refusal(bare_nb, "shardbook.explain(f, r)")
        got = bare_nb.run(with_fix(source, message), "jax.jit(f)(r)")
    assert "A broadcast does not move its operand, which is float32[8@x,1,3]" in message
    assert got.sharding.spec == jax.P("x", "y", None)
    np.testing.assert_array_equal(got, np.arange(24.0).reshape(8, 1, 3).repeat(2, 1))
