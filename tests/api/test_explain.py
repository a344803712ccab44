import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import ROOT, arange, codes, put, shaped

import shardbook
from shardbook import ShardbookError, explain, testing
from shardbook.engine.read import stage


def text_at(collective):
    return (ROOT / "tests" / "api" / collective.file).read_text().split("\n")[collective.line - 1]


def test_written_collectives_by_hand(mesh):
    def body(v):
        gathered = lax.all_gather(v, "x", tiled=True)
        summed = lax.psum(v, ("x", "y"))
        scattered = lax.psum_scatter(v, "y", tiled=True)
        swapped = lax.all_to_all(v, "x", 0, 1, tiled=True)
        passed = lax.ppermute(v, "y", [(0, 1)])
        return gathered, summed, scattered, swapped, passed

    function = jax.shard_map(body, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"))
    found = {c.kind: c for c in explain(function, put(arange(16, 6), mesh, "x", "y")).collectives}
    # Each block is f32[4,3], or 48 bytes.
    assert {
        k: (c.axes, c.shape, c.bytes_sent, text_at(c).split()[0]) for k, c in found.items()
    } == {
        "all-gather": (["x"], [16, 3], 144, "gathered"),
        "all-reduce": (["x", "y"], [4, 3], 84, "summed"),
        "reduce-scatter": (["y"], [2, 3], 24, "scattered"),
        "all-to-all": (["x"], [1, 12], 36, "swapped"),
        "collective-permute": (["y"], [4, 3], 48, "passed"),
    }
    assert {c.origin for c in found.values()} == {"written"}
    assert found["collective-permute"].pairs == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_merged_all_reduces_keep_their_lines_and_dtypes(mesh):
    def body(u, v):
        first = lax.psum(u, "x")
        second = lax.psum(v, "x")
        return first, second

    function = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P())
    report = explain(
        function, put(arange(8), mesh, "x"), put(arange(8).astype(jnp.bfloat16), mesh, "x")
    )
    seen = sorted(
        (text_at(c).split()[0], c.name, c.dtype, c.bytes_sent) for c in report.collectives
    )
    assert seen == [("first", "u", "float32", 12), ("second", "v", "bfloat16", 6)]


def test_the_consumer_is_the_cause(nb):
    report = nb.report(
        "%%shard_jit a[x] -> c[x]\nt = jnp.tanh(a)\n\nc = jnp.sort(t, axis=0) + t.at[2:7].set(0)"
    )
    assert report.collectives and {c.line for c in report.collectives} == {4}
    report = nb.report(
        "%%shard_jit a[x] -> c\nt = lax.with_sharding_constraint(a * 2, P('x'))\nu = lax.with_sharding_constraint(t, P(None, 'x'))\nc = u + 1"
    )
    assert [(c.kind, c.line, c.name, c.shape) for c in report.collectives] == [
        ("all-to-all", 3, "t", [8, 1])
    ]


def test_counts_go_through_nested_loops_and_branches(mesh):
    def body(v):
        step = lambda c, _: (c + lax.psum(c, "x"), None)
        v = lax.scan(lambda c, _: lax.scan(step, c, None, length=5), v, None, length=3)[0]
        return lax.cond(lax.pmax(v[0], "x") > 0, lambda u: u * lax.pmin(u, "x"), lambda u: u, v)

    function = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert [c.count for c in explain(function, put(arange(8), mesh, "x")).collectives] == [
        15,
        1,
        None,
    ]


def test_groups_are_device_ids():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[[7, 1], [4, 2]]], ("x", "y"))
    (collective,) = explain(lambda v: v.sum(0), put(arange(4, 4), mesh, "x", "y")).collectives
    assert (collective.axes, collective.groups) == (["x"], [[7, 4], [1, 2]])


def test_a_jitted_function_keeps_its_options_and_the_user_keeps_the_arrays(mesh):
    def step(w, scale, *, shift):
        return w * scale + shift

    sharding = jax.NamedSharding(mesh, P("x"))
    jitted = jax.jit(step, static_argnums=1, donate_argnums=0, out_shardings=sharding)
    w = put(arange(8, 4), mesh, "x")
    report = explain(jitted, w, 3, kwargs={"shift": np.float32(1)})
    plain = jitted.lower(w, 3, shift=np.float32(1)).compile().memory_analysis()
    assert (report.memory.arguments, report.memory.aliased) == (plain.argument_size_in_bytes, 32)
    assert not w.is_deleted() and [v.name for v in report.values] == ["w", "shift", "out"]
    report = explain(jax.jit(lambda v: v.sum(), in_shardings=sharding), arange(8, 4))
    assert report.values[0].spec == [["x"], []] and report.collectives[0].kind == "all-reduce"


def test_other_kinds_of_function(mesh):
    assert explain(lambda v: v + 1, np.ones(3)).to_dict()["mesh"] == {}
    assert explain(lambda: None).values == []
    table, x = np.arange(4000.0).reshape(4, 1000), put(arange(8, 4), mesh, "x")
    assert [v.spec for v in explain(lambda v: v @ table, x).values] == [[["x"], []]] * 2
    abstract = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("d",)), P("d"))
    report = explain(jnp.sum, jax.ShapeDtypeStruct((2**16, 2**16), "int8", sharding=abstract))
    assert report.memory.arguments == 2**29 and not report.to_dict()["ran"]
    with pytest.raises(ShardbookError, match="function"):
        explain(x)


def model(mesh, w1, w2, batch):
    params = {"w1": put(arange(32, 64), mesh, *w1), "w2": put(arange(64, 32), mesh, *w2)}
    return params, put(arange(128, 32), mesh, *batch)


def sgd(params, batch):
    grads = jax.grad(lambda p: (jnp.tanh(batch @ p["w1"]) @ p["w2"]).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


def test_correct_programs_stay_quiet(mesh):
    data_parallel = explain(sgd, *model(mesh, (), (), ("x",)))
    assert codes(data_parallel) == [] and all(c.backward for c in data_parallel.collectives)
    assert codes(explain(sgd, *model(mesh, (None, "y"), ("y",), ("x",)))) == []
    fsdp = explain(sgd, *model(mesh, ("x",), ("x",), ("x",)))
    assert {(f.code, f.severity) for f in fsdp.findings} == {("full-gather", "note")}
    assert [f.name for f in fsdp.findings if "on purpose" in f.message] == ["params"]


def test_layout_drift(nb):
    cell = "%%shard_jit b[] a[x] {}\nb = b + a[:4] * a[4:]"
    assert [(f.code, f.name) for f in nb.report(cell.format("")).findings] == [
        ("layout-drift", "b")
    ]
    assert "layout-drift" not in codes(nb.report(cell.format("-> b[_, _]")))
    mesh = shardbook.mesh(x=4)
    step = lambda state, g: ({"m": state["m"] + g}, g.sum())
    arguments = {"m": put(arange(8), mesh)}, put(arange(8), mesh, "x")
    assert [(f.code, f.name) for f in explain(step, *arguments).findings] == [
        ("layout-drift", "state['m']")
    ]
    assert codes(explain(step, *arguments, ignore="layout-drift")) == []


def test_unreadable_hlo_does_not_cost_the_result(nb, monkeypatch):
    monkeypatch.setattr(stage, "parse_module", lambda text: 1 / 0)
    report = nb.report("%%shard_jit a[x]\nc = a.sum()")
    assert (
        nb["c"] == 496
        and codes(report) == ["unreadable-hlo"]
        and "No communication" not in report.text()
    )


def test_assert_collectives(mesh):
    arguments = model(mesh, (), (), ("x",))
    budget = 2 * 32 * 64 * 4 * 3 // 2
    report = testing.assert_collectives(
        sgd, *arguments, kinds="all-reduce", axes=["x"], max_bytes=budget
    )
    for wrong in ({"kinds": []}, {"axes": "y"}, {"counts": {"all-reduce": 9}}, {"max_bytes": 100}):
        with pytest.raises(AssertionError, match=r"(?s)expected +found.*all-reduce over x"):
            testing.assert_collectives(report, **wrong)
    with pytest.raises(ShardbookError, match="all-reduce"):
        testing.assert_collectives(report, kinds=["allreduce"])


def test_assert_sharding(mesh):
    params, batch = model(mesh, (None, "y"), ("y",), (("x", "y"),))
    testing.assert_sharding(params, {"w1": P(None, "y"), "w2": P("y")})
    for wrong in (
        P(("y", "x")),
        P(),
        P("z"),
        jax.NamedSharding(shardbook.mesh(x=2, y=2), P(("x", "y"))),
    ):
        with pytest.raises(AssertionError, match=re.escape("P(('x', 'y'), None)")):
            testing.assert_sharding(batch, wrong)
    with pytest.raises(AssertionError, match="host"):
        testing.assert_sharding(np.ones(2), P())


def test_compare_gives_the_same_axes_one_row_in_any_order():
    def summed(**sizes):
        x = shaped(shardbook.mesh(**sizes), (8, 1024), ("x", "y"), dtype="float32")
        return explain(lambda v: v.sum(0), x).estimate("v5e:2x4")

    picture = shardbook.compare(summed(x=4, y=2), summed(y=2, x=4))
    # A ring sends 2 × 7/8 of the 4 KiB.
    assert re.search(r"sent over \(x, y\) +7 KiB +7 KiB", picture.text())
    assert "sent over (y, x)" not in picture.text() and "waiting on (y, x)" not in picture.svg()


def test_compare(mesh):
    first, second = (
        explain(sgd, *model(mesh, *specs), target="h100:8")
        for specs in [((), (), ("x",)), (("y",), ("y",), ())]
    )
    picture = shardbook.compare(first, split=second)
    for row in (
        "memory per device",
        "sent over x",
        "sent over y",
        "estimated step",
        "findings",
        "XLA for",
    ):
        assert row in picture.text()
    assert "estimated step" in picture.svg()
    with pytest.raises(ShardbookError, match="reports"):
        shardbook.compare(first, 3)


def test_a_permute_charges_only_for_pairs_that_move(mesh):
    def sent(pairs):
        body = lambda v: lax.ppermute(v, "x", pairs)
        mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        report = explain(mapped, put(arange(8), mesh, "x"))
        return sum(c.bytes_sent for c in report.collectives)

    assert (sent([(n, n) for n in range(4)]), sent([(0, 0), (1, 2)])) == (0, 8)


@pytest.mark.parametrize(
    ("before", "after", "block"),
    [(("x", "y"), (("x", "y"),), [1, 8]), (("x",), (None, "x"), [8, 2])],
)
def test_an_all_to_all_has_the_users_block_shape(mesh, before, after, block):
    to = jax.NamedSharding(mesh, P(*after))
    report = explain(
        lambda v: lax.with_sharding_constraint(v, to), put(arange(8, 8), mesh, *before)
    )
    assert [c.shape for c in report.collectives if c.kind == "all-to-all"] == [block]


def test_a_helper_called_twice_names_each_array(mesh):
    total = jax.jit(lambda v: lax.psum(v, "x"))
    both = jax.shard_map(
        lambda u, w: (total(u), total(w)), mesh=mesh, in_specs=P("x"), out_specs=P()
    )
    x = put(arange(8), mesh, "x")
    report = explain(lambda first, second: both(first, second), x, x + 1)
    assert sorted(c.name for c in report.collectives) == ["first", "second"]


@pytest.mark.parametrize(
    "call", ["lax.approx_max_k(w.T, 2)[0]", "jnp.pad(w, 1, 'wrap')", "jnp.cumsum(w, 0)"]
)
def test_a_collective_in_a_library_call_has_the_callers_line(nb, call):
    nb.run("%mesh d=8", "v = np.ones((64, 16), 'f')")
    report = nb.report(f"%%shard_jit v[d]\nw = v + 1\nc = {call}")
    assert {c.line for c in report.collectives} == {3}


def test_a_sum_that_jax_inserted_is_not_written(nb):
    report = nb.report("""
        %%shard_map a[x] b[] -> g[] total[]
        g = jax.grad(lambda w: lax.psum((a @ w).sum(), 'x'))(b)
        total = lax.psum(a, 'x')
    """)
    assert {c.line: c.origin for c in report.collectives} == {2: "compiler", 3: "written"}
    makers = [
        line.split("  ")[-1].strip() for line in report.text().splitlines() if "all-reduce" in line
    ]
    assert makers == ["JAX, backward", "your code"]
