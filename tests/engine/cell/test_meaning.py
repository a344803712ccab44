"""What a cell means."""

import gc
import weakref

import jax
import numpy as np
import pytest
from support import codes, counting_compilations, is_sharded

import shardbook
from shardbook import ShardbookError

MATMUL = {
    "shard_jit": "%%shard_jit a[x, y] b[y, _] -> c[x, _]\nc = a @ b",
    "shard_map": "%%shard_map a[x, y] b[y, _] -> c[x, _]\npartial = a @ b\nc = jax.lax.psum(partial, 'y')",
}


@pytest.mark.parametrize("cell", MATMUL.values(), ids=MATMUL)
def test_matmul(nb, mesh, cell):
    a = nb["a"]
    report = nb.report(cell)
    np.testing.assert_array_equal(nb["c"], a @ nb["b"])
    assert is_sharded(nb["c"], mesh, "x") and nb["a"] is a and "partial" not in nb
    (collective,) = report.collectives
    assert collective.items() >= {
        "kind": "all-reduce", "axes": ["y"], "groups": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "shape": [2, 4], "dtype": "float32", "count": 1, "bytes_sent": 32, "line": cell.count("\n") + 1,
    }.items()  # fmt: skip


@pytest.mark.parametrize("explicit", ["", "--explicit"])
@pytest.mark.parametrize("kind", MATMUL)
def test_pytrees_keys_and_unlisted_arrays(nb, kind, explicit):
    nb.run(f"%mesh x=4 y=2 {explicit}", "p = {'w': a, 'n': 'label'}\nkey = jax.random.key(3)")
    nb.run("%%shard_jit b[y] -> bias[y]\nbias = b[:, 0]")
    nb.run(
        f"%%{kind} p[x] key -> q[x] k2\nq = {{'w': p['w'] + bias, 'n': p['n']}}\nk2 = jax.random.fold_in(key, 1)"
    )
    np.testing.assert_array_equal(nb["q"]["w"], nb["a"] + nb["b"][:, 0])
    assert nb["q"]["n"] == "label"
    expected = jax.random.key_data(jax.random.fold_in(nb["key"], 1))
    np.testing.assert_array_equal(jax.random.key_data(nb["k2"]), expected)


def test_what_leaves_without_an_arrow(nb):
    nb.run("""
        %%shard_jit a[x]
        import math
        n, table = a.shape[0], np.eye(2)
        _hidden = a * 2
        def double(v): return 2 * v
        class Box: pass
        jitted = jax.jit(double)
        squares = [i * i for i in range(3)]
        for i in range(2):
            c = double(_hidden) + i
    """)
    assert (nb["n"], nb["squares"], nb["i"]) == (8, [0, 1, 4], 1)
    assert type(nb["n"]) is int and type(nb["table"]) is np.ndarray
    np.testing.assert_array_equal(nb["c"], nb["a"] * 4 + 1)
    assert not any(name in nb for name in ("_hidden", "double", "Box", "jitted"))


def test_varying_values_stay_and_say_what_to_add(nb):
    nb.run("%%shard_map a[x]\nlocal = a * 2\ntotal = lax.psum(a.sum(), 'x')")
    assert "local" not in nb and nb["total"] == nb["a"].sum()
    assert (
        "-> local[x]" in nb.pictures[0]
        and "device 2 (x=1, y=0): [[16, 18, 20, 22]" in nb.pictures[0]
    )
    with pytest.raises(ShardbookError, match=r"local\[x\]"):
        nb.run("%%shard_map a[x] -> local\nlocal = a * 2")
    nb.run("%%shard_map a[x] --no-check-vma --quiet\nsummed = lax.psum(a, 'x')\nn = 3")
    assert (
        "summed" not in nb and nb["n"] == 3 and "summed" in nb.captured.stderr and not nb.pictures
    )


def test_ragged_result_never_leaves_as_replicated(nb):
    nb.run("""
        %%shard_map a[x]
        inbox = lax.ragged_all_to_all(a, jnp.zeros((4, 4)), *shardbook.ragged_offsets(jnp.array([1, 1, 0, 0]), 'x'), axis_name='x')
    """)
    assert "inbox" not in nb
    assert [v.varying for v in shardbook.last().values if v.name == "inbox"] == [["x"]]


@pytest.mark.parametrize(
    "setup",
    [
        "def f(v): return v @ w",
        "def g(v): return v @ w\ndef f(v): return g(v)",
        "@jax.jit\ndef f(v): return v @ w",
        "f = (lambda held: lambda v: v @ held)(w)",
        "class M:\n    def __call__(self, v): return v @ w\nf = M()",
        "class M:\n    def __call__(self, v): return v @ self.w\nf = M(); f.w = w",
        "import functools\nf = functools.partial(lambda held, v: v @ held, w)",
    ],
)
def test_arrays_that_helpers_read_are_arguments(nb, setup):
    nb.run("%%shard_jit b[_, y] -> w[_, y]\nw = b", setup)
    for _ in range(2):
        report = nb.report("%%shard_jit a[x]\nc = f(a)")
        assert report.memory.arguments == 2 * 4 * 4 + 4 * 2 * 4
    np.testing.assert_array_equal(nb["c"], nb["a"] @ nb["b"])
    np.testing.assert_array_equal(nb["f"](nb["a"]), nb["c"])


def test_unlisted_python_and_numpy_stay_static(nb):
    report = nb.report(
        "n = 2\nold = jnp.ones(3)", "%%shard_jit a[x]\nold = a[:, :n] * float(b[0, 1])\nc = old"
    )
    assert [value.name for value in report.values if value.role == "input"] == ["a"]


@pytest.mark.parametrize(
    ("setup", "use"),
    [
        ("", "a * k"),
        ("", "a * table[0]"),
        ("", "a * jnp.asarray(big)[-1]"),
        ("nested = {'big': big}", "a * jnp.asarray(nested['big'])[-1]"),
        (
            "def step(c, _): return c * jnp.asarray(big)[-1], None",
            "lax.scan(step, a, None, length=1)[0]",
        ),
        ("", "a * scale"),
        ("def step(c, _): return c * k, None", "lax.scan(step, a, None, length=1)[0]"),
        ("def step(c, _): return c * scale, None", "lax.scan(step, a, None, length=1)[0]"),
        ("def step(c, _): return c * table[0], None", "lax.scan(step, a, None, length=1)[0]"),
        (
            "def step(i, c): return c * cfg.k\nsteps = {'f': step}",
            "lax.fori_loop(0, 1, steps['f'], a)",
        ),
        ("@jax.checkpoint\ndef f(v): return v * k", "f(a)"),
        ("def f(v): return v * k", "lax.cond(a.sum() > 0, f, f, a)"),
    ],
)
def test_a_rerun_is_never_stale(nb, setup, use):
    nb.run(
        "import types\ncfg = types.SimpleNamespace()\ntable = np.ones(1)\nbig = np.ones(5000)",
        setup or "pass",
    )
    for k in (2, 3, 3, -1, -2):
        nb.run(
            f"k = cfg.k = table[0] = big[-1] = {k}\nscale = jnp.float32({k})",
            f"%%shard_jit a[x] --quiet\nc = {use}",
        )
        np.testing.assert_array_equal(nb["c"], nb["a"] * k)


def test_a_changed_mesh_or_helper_changes_the_result(nb):
    cell = "%%shard_map a[x]\nc = f(lax.psum(1, 'x'))"
    nb.run("f = lambda n: n", cell)
    assert nb["c"] == 4
    nb.run("%mesh x=2", "f = lambda n: -n", cell)
    assert nb["c"] == -2


@pytest.mark.parametrize(
    "cell",
    [
        *MATMUL.values(),
        "%%shard_jit a[x]\njax.debug.print('{}', a.sum())\nc = lax.scan(step, a, None, length=2)[0]",
        "%%shard_map a[x] -> c[x]\nc = shardbook.show(a + 1)\njax.debug.callback(lambda: None)",
    ],
)
def test_an_unchanged_rerun_does_not_compile(nb, cell):
    nb.run("def step(c, _): return c * 2, None", cell)
    with counting_compilations() as count:
        nb.run(cell)
    assert count() == 0


def test_a_cached_cell_calls_todays_callback(nb):
    cell = "%%shard_jit a[x]\njax.debug.callback(lambda v: log.append(float(v)), a.sum())"
    nb.run("log = []", cell, "first, log = log, []", cell)
    assert nb["first"] == nb["log"] == [496.0]


def test_a_jitted_helper_keeps_its_caching(nb):
    nb.run(
        "@jax.jit\ndef f(v):\n    print('traced')\n    return v", "f(a)", "%%shard_jit a\nc = f(a)"
    )
    nb.run("%%shard_jit a\nc = f(a)")
    assert "traced" not in nb.captured.stdout
    with counting_compilations() as count:
        nb["f"](nb["a"])
    assert count() == 0


@pytest.mark.parametrize("error", ["RuntimeError", "KeyboardInterrupt"])
def test_a_failed_cell_changes_nothing(nb, error):
    nb.run(
        "log = [1]\nd = {'w': jnp.ones(2)}\nn = 0\nc = 'old'\ndef bump():\n    global n\n    n += 1"
    )
    w = nb["d"]["w"]
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        nb.run(
            f"%%shard_jit a[x]\nc = a\nlog.append(2)\nd['w'] += 1\nb[0, 0] = 99\nbump()\nraise {error}"
        )
    assert (nb["log"], nb["n"], nb["c"], nb["b"][0, 0]) == ([1], 0, "old", 0) and nb["d"]["w"] is w


@pytest.mark.parametrize(
    ("setup", "line", "check"),
    [
        ("history = []", "history.append(loss)", "history == []"),
        ("history = [jnp.ones(())]", "history.append(loss)", "len(history) == 1"),
        (
            "history = {'runs': []}",
            "history['runs'].append({'l': loss})",
            "history == {'runs': []}",
        ),
        ("class H: pass\nhistory = H()", "history.last = loss", "not vars(history)"),
        ("class history: last = 0", "history.last = loss", "history.last == 0"),
        ("history = []\ndef log(v): history.append(v)", "log(loss)", "history == []"),
        (
            "history = 0\ndef log(v):\n    global history\n    history = v",
            "log(loss)",
            "history == 0",
        ),
        (
            "history = jnp.ones(())\ndef log(v):\n    global history\n    history += v",
            "log(loss)",
            "history == 1",
        ),
    ],
)
def test_tracers_do_not_leak(nb, setup, line, check):
    with pytest.raises(ShardbookError, match="(?s)history.*next cell"):
        nb.run(setup, f"%%shard_jit a[x]\nloss = a.sum()\n{line}")
    assert eval(check, nb.shell.user_ns) and "loss" not in nb


NNX = """
from flax import nnx
import optax
class Tied(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.second = nnx.Linear(4, 4, rngs=nnx.Rngs(1))
        self.second.kernel = self.first.kernel
    def __call__(self, v):
        return self.second(jnp.tanh(self.first(v)))
def make():
    model = Tied()
    return model, nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
def step(model, opt, batch):
    loss, grads = nnx.value_and_grad(lambda m: (m(batch / 32) ** 2).mean())(model)
    opt.update(model, grads)
    return loss
model, opt = make()
"""


@pytest.mark.parametrize(
    "signature", ["model opt a[x]", "a[x]", "model opt a[x] -> model opt loss"]
)
def test_rerunning_a_cell_trains_an_nnx_model(nb, nnx, signature):
    nb.run(NNX)
    reference = nb["make"]()
    for _ in range(3):
        report = nb.report(f"%%shard_jit {signature}\nloss = step(model, opt, a)")
        np.testing.assert_allclose(nb["loss"], nb["step"](*reference, nb["a"]), rtol=1e-4)
    assert nb["model"].second.kernel is nb["model"].first.kernel and codes(report) == []


def test_an_arrow_must_list_what_changed_in_place(nb, nnx):
    with pytest.raises(ShardbookError, match="changes opt in place"):
        nb.run(NNX, "%%shard_jit model opt a[x] -> model loss\nloss = step(model, opt, a)")
    assert nb["opt"].step[...] == 0


def test_a_last_expression_is_shown(nb):
    run = nb.shell.run_cell_magic
    assert run("shard_jit", "a[x] --quiet", "c = a + 1\nc.sum()") == 496 + 32
    assert run("shard_jit", "a[x] --quiet", "c = a + 1\nc") is nb["c"]
    assert run("shard_map", "a[x] --quiet", "a.shape") == (2, 4)
    assert run("shard_jit", "a[x] --quiet", "a.sum();") is None
    nb.run("%%shard_map a[x]\na.sum()")
    assert "device 7 (x=3, y=1): 220" in nb.pictures[0]


@pytest.mark.parametrize("explicit", ["", "--explicit"])
@pytest.mark.parametrize("kind", MATMUL)
def test_a_named_cell_takes_grad_and_vmap(nb, kind, explicit):
    nb.run(
        f"%mesh x=4 y=2 {explicit}",
        "k = jnp.float32(2)\ncfg = {'n': 1}\ndef h(v): return v * k * cfg['n']",
    )
    nb.run(
        f"%%{kind} a[x, _] b[_, y] -> c[x, y] --name f\nc = h(a @ b)",
        "k = jnp.float32(5)\ncfg['n'] = 7",
    )
    a, b, f, mesh = nb["a"], nb["b"], nb["f"], nb["c"].sharding.mesh
    np.testing.assert_array_equal(f(a[:4], b=b), 2 * a[:4] @ b)
    assert nb["cfg"] == {"n": 7} and nb["k"] == 5
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda b: f(a, b).sum())(b)
    np.testing.assert_array_equal(gradient, 2 * a.T @ np.ones((8, 4)))
    batched = jax.vmap(f, in_axes=(0, None))(np.stack([a, 3 * a]), b)
    np.testing.assert_array_equal(batched, np.stack([2 * a @ b, 6 * a @ b]))
    assert is_sharded(batched, mesh, None, "x", "y") and is_sharded(f(a, b), mesh, "x", "y")
    with pytest.raises(ShardbookError, match="takes 2 inputs"):
        f(a)


@pytest.mark.parametrize("explicit", ["", "--explicit"])
@pytest.mark.parametrize(
    "cell",
    [
        *(cell for cell in MATMUL.values() if "map" in cell),
        "%%shard_jit a[x] p={'u': P('x'), 'v': P()} -> q={'u': P('y'), 'v': P()} c\nq = p\nc = a * w\ns = '''x\ny'''",
        "%%shard_map a[x, y] -> c[x, y] --manual x\nc = a * lax.axis_index('x') * w",
        "%%shard_map a[x] -> c[] --no-check-vma\nc = lax.all_gather(a, 'x', tiled=True)",
        "%%shard_jit a[x]\nn = n + 1\nc = a * n\nc.sum()",
    ],
)
def test_the_code_is_the_same_program(nb, cell, explicit):
    nb.run(f"%mesh x=4 y=2 {explicit}", "p = {'u': a, 'v': b}\nw = jnp.float32(3)\nn = 1")
    pasted = dict(nb.shell.user_ns)
    exec(nb.report(cell).code, pasted)
    np.testing.assert_array_equal(pasted["c"], nb["c"])
    assert pasted["c"].sharding.is_equivalent_to(nb["c"].sharding, 2) and pasted["n"] == nb["n"]


def test_check_compares_with_one_device(nb):
    assert (
        codes(
            nb.report(
                "%%shard_jit a[x, y] --check\nc = (a / 7 - a.mean() / 7).sum()\nprint('once')"
            )
        )
        == []
    )
    assert nb.captured.stdout.count("once") == 1
    report = nb.report("""
        %%shard_jit a[x] --check
        c = jax.shard_map(lambda v: v - v.mean(), in_specs=P('x'), out_specs=P('x'))(a)
    """)
    assert [(f.code, f.name, f.line) for f in report.findings] == [("mismatch", "c", 2)]
    assert report.findings[0].severity == "warning" and "depends on how" in report.text()


def test_plan_runs_and_assigns_nothing(nb):
    nb.run("log = []\nbig = jax.ShapeDtypeStruct((2**20, 2**20), 'float32')")
    report = nb.report("%%shard_jit big[x, y] --plan --name f\nlog.append(1)\ntotal = big.sum(0)")
    assert report.memory.arguments == 4 * 2**40 // 8 and report.collectives[0].axes == ["x"]
    assert "total" not in nb and "f" not in nb and nb["log"] == []
    with pytest.raises(ShardbookError, match="--plan"):
        nb.run("%%shard_jit big[x, y]\ntotal = big.sum(0)")


def test_what_cannot_fit_is_refused_before_it_runs(nb):
    with pytest.raises(ShardbookError, match=r"(?s)TiB.*huge.*--plan"):
        nb.run("%%shard_jit -> huge[x, y]\nhuge = jnp.zeros((2**20, 2**20))")


def test_old_reports_and_widgets_keep_no_arrays(nb):
    nb.run(
        "p = {'w': jnp.ones((8, 4))}\nw = jnp.ones(4)\ndef f(v): return v * w",
        "%%shard_map p[x] -> c[x]\nc = f(p['w'])",
    )
    report, references = (
        shardbook.last(),
        [weakref.ref(x) for x in (nb["p"]["w"], nb["w"], nb["c"])],
    )
    nb.run("del p, w, c")
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3 and report.values


def test_a_named_cell_knows_its_mesh(nb, mesh):
    nb.run("%%shard_jit a --name f\nc = lax.with_sharding_constraint(a * 2, P('y'))")
    assert is_sharded(nb["f"](nb["a"]), mesh, "y")
    assert (jax.grad(lambda v: nb["f"](v).sum())(nb["a"]) == 2).all()
