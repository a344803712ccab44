"""Where in the user's model each collective, buffer and activation is."""

import re

import pytest
from models import EQUINOX, LINEN, MLP, NNX, SHAPED
from support import controls, html_of, open_tab

import shardbook

EXPLAIN = "shardbook.explain(step, *args)"


def functions(entry):
    return [frame["function"] for frame in entry["stack"]]


def row_with(text, *words):
    (row,) = (line for line in text.splitlines() if all(word in line for word in words))
    return row


@pytest.mark.parametrize(
    ("model", "block"),
    [(LINEN, "Net/Block_{}"), (NNX, "Net/body/layers/{}"), (EQUINOX, "Net/blocks/{}")],
    ids=["linen", "nnx", "equinox"],
)
def test_a_module_path_is_the_scope(nb, request, model, block):
    if model is NNX:
        request.getfixturevalue("nnx")
    nb.run(SHAPED, model)
    call = nb["Block"].__call__
    report = nb.run(EXPLAIN)
    sums = [c for c in report.collectives if c.kind == "all-reduce" and c.axes == ["model"]]
    # A row-parallel matmul sums forward, and a column-parallel one backward, but for the first.
    assert sorted((c.scope, c.backward) for c in sums) == sorted(
        [(f"{block.format(n)}/down", False) for n in range(3)]
        + [(f"{block.format(n)}/up", True) for n in (1, 2)]
    )
    assert all({"Net.__call__", "Block.__call__"} <= set(functions(c)) for c in sums)
    assert row_with(report.text(), f"{block.format('*')}/down × 3", "over model", "forward")
    assert any(re.search(r"\d/(up|down)$", b.scope or "") and b.stack for b in report.memory.peak)
    (wide,) = (a for a in report.to_dict()["activations"] if a["name"] == "wide")
    assert (wide["spec"], wide["count"]) == ([["data"], ["model"]], 3)
    assert nb["Block"].__call__ is call


def test_a_module_class_is_as_it_was_after_an_error(nb):
    nb.run(SHAPED, EQUINOX)
    before = [vars(nb[name])["__call__"] for name in ("Net", "Block")]
    with pytest.raises(TypeError):
        nb.run("shardbook.explain(step, args[0], shaped((64, 5)))")
    assert [vars(nb[name])["__call__"] for name in ("Net", "Block")] == before


def test_two_callers_of_one_helper_are_two_rows(nb):
    report = nb.run(SHAPED, MLP, EXPLAIN)
    kernels = [c for c in report.collectives if c.axes == ["data"] and len(c.shape) == 2]
    assert {tuple(functions(c)) for c in kernels} == {("step", "loss", "layer", "matmul")}
    assert sorted(c.stack[2]["line"] for c in kernels) == [4] * 10 + [5] * 10
    for line in (4, 5):
        # Ten blocks of 128 × 128 floats, each summed between two devices.
        row = row_with(report.text(), f"cell:{line}", "all-reduce over data", "f32[128,128]")
        assert row.split()[-3:] == ["10", "640", "KiB"]


@pytest.mark.parametrize("loop", ["scan", "unrolled"])
def test_recomputation_is_told_from_the_backward_pass(nb, loop):
    nb["loop"] = loop
    report = nb.run(
        SHAPED,
        """
        @jax.checkpoint
        def layer(h, w):
            with jax.named_scope('mix'):
                return jnp.tanh(jnp.tanh(h @ w[0]) @ w[1]), None
        def loss(w, h):
            if loop == 'scan':
                return lax.scan(layer, h, w)[0].sum()
            for n in range(2):
                h, _ = layer(h, (w[0][n], w[1][n]))
            return h.sum()
        w = shaped((2, 16, 32), None, None, 'model'), shaped((2, 32, 16), None, 'model')
        shardbook.explain(jax.value_and_grad(loss), w, shaped((8, 16)))
        """,
    )
    runs = {}
    for c in report.collectives:
        assert c.scope.endswith("mix")
        runs[c.backward, c.recomputed] = runs.get((c.backward, c.recomputed), 0) + c.count
    assert runs[False, False] == runs[True, True] == 2 and runs[True, False]
    assert "recomputed" in report.text()


def test_activations_are_counted_through_loops(nb):
    report = nb.run(
        SHAPED,
        """
        def turned(h):
            flipped = jnp.cos(h.T)
            return flipped.T * 2
        def scanned(h, _):
            inner = jnp.sin(h)
            return inner, None
        def f(h):
            for _ in range(3):
                h = jnp.cos(h)
            g = lax.scan(scanned, h, length=5)[0]
            return lax.while_loop(lambda v: v.sum() < 1, turned, g)
        shardbook.explain(f, shaped((8, 16), 'data', 'model'))
        """,
    )
    found = {a["name"]: (a["line"], a["count"], a["spec"]) for a in report.to_dict()["activations"]}
    assert found["h"] == (9, 3, [["data"], ["model"]])
    assert found["inner"] == (5, 5, [["data"], ["model"]])
    assert found["flipped"] == (2, None, [["model"], ["data"]])


def steps_of(nb):
    open_tab(nb.widget, "Line by line")
    (slider,) = controls(nb.widget, "Step")
    for step in range(slider.max + 1):
        slider.value = step
        yield re.sub("<[^>]*>", "", html_of(nb.widget).rpartition("Step ")[2])


@pytest.mark.parametrize(
    "cell", ["%%shard_jit a[x, y] b[y, _]\nc = f(a, b)", "display(shardbook.explain(f, *placed))"]
)
def test_line_by_line_goes_into_a_function(nb, cell):
    nb.run(
        """
        def f(u, w):
            flipped = jnp.cos(u.T)
            product = flipped.T @ w
            return product + 1
        placed = jax.device_put((a, b), tuple(jax.NamedSharding(shardbook.mesh(x=4, y=2), spec) for spec in (P('x', 'y'), P('y'))))
        """,
        cell,
    )
    first, second, *_ = steps_of(nb)
    assert (
        "flipped" in first
        and "P(&#x27;y&#x27;, &#x27;x&#x27;)" in first
        and "all-reduce" not in first
    )
    assert "product" in second and "all-reduce over y" in second


@pytest.mark.parametrize("key", ["scope", "line", "axes", "kind"])
def test_by_loses_nothing(nb, key):
    report = nb.run(SHAPED, LINEN, EXPLAIN).estimate("h100:8")
    rows, collectives = report.by(key).rows, report.collectives
    assert sum(row["bytes_sent"] for row in rows) == sum(
        c.bytes_sent * c.count for c in collectives
    )
    assert sum(row["count"] for row in rows) == sum(c.count for c in collectives)
    assert sum(row["memory"] for row in rows) == sum(b.bytes for b in report.memory.peak)
    seconds = [row["estimated_seconds"] or 0 for row in rows]
    assert sum(seconds) == pytest.approx(report.to_dict()["estimate"]["communication_seconds"])
    assert seconds == sorted(seconds, reverse=True)


def test_by_refuses_other_keys(nb):
    with pytest.raises(shardbook.ShardbookError, match="scope"):
        nb.report("%%shard_jit a[x]\nc = a + 1").by("scopes")


def test_hlo_is_the_compiled_text(nb):
    report = nb.run(SHAPED, MLP, EXPLAIN)
    plain = nb.run("jax.jit(step).lower(*args).compile().as_text()")
    kinds = r" (all-reduce|all-gather|dot)\("
    assert sorted(re.findall(kinds, report.hlo)) == sorted(re.findall(kinds, plain)) != []


def test_a_librarys_own_arrays_do_not_take_the_users_name(nb):
    report = nb.run(
        SHAPED,
        """
        @jax.checkpoint
        def block(h, _):
            mixed = jax.nn.dot_product_attention(h, h, h, is_causal=True)
            return mixed * 2, None
        loss = lambda h: lax.scan(block, h, length=2)[0].sum()
        shardbook.explain(jax.value_and_grad(loss), shaped((2, 16, 4, 8), 'data', dtype='bfloat16'))
        """,
    )
    found = [a for a in report.to_dict()["activations"] if a["name"] == "mixed"]
    assert [(a["shape"], a["scope"], a["count"]) for a in found] == [([2, 16, 4, 8], "block", 2)]
