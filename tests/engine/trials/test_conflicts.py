"""One spec that splits the batch otherwise than the rest is found, and brought in line."""

import jax
import numpy as np
import pytest
from support import codes, counting_compilations, loud, run_python, sent, shaped

import shardbook
from shardbook.model.observations import MissingSplit

SETUP = """
rng = np.random.default_rng(0)
x = rng.standard_normal((8, 64, 128), dtype='float32')
up, down = (rng.standard_normal(s, dtype='float32') / 16 for s in [(128, 512), (512, 128)])
pin = lax.with_sharding_constraint
"""
CELL = """%%shard_jit x[{x}] up[d, m] down[m, d] -> dup[d, m] ddown[m, d]
def layer(h, up, down):
    u = pin(jnp.tanh(h @ up), P({u}))
    h = pin(h + u @ down, P({h}))
    return h
def loss(up, down):
    h = pin(2 * x, P({first}))
    {layers}
    return jnp.square(h - x).mean()
dup, ddown = jax.grad(loss, (0, 1))(up, down)"""
UNROLLED = "h = layer(layer(h, up, down), up, down)"
SCANNED = "h = lax.scan(lambda h, _: (layer(h, up, down), None), h, length=2)[0]"
USUAL = {"x": "d", "u": "'d', None, 'm'", "h": "'d'", "first": "'d'", "layers": UNROLLED}
# What differs from the usual cell, and the line that is blamed.
STRAYS = {
    "the batch's axis on the width": ({"h": "None, None, 'd'"}, 4),
    "in a scan": ({"h": "None, None, 'd'", "layers": SCANNED}, 4),
    "on the hidden dimension": ({"u": "None, None, ('d', 'm')"}, 3),
    "on the sequence": ({"u": "None, 'd', 'm'"}, 3),
    "the tensor axis on the batch": ({"u": "('d', 'm')"}, 3),
}


def flops(report):
    return report._record.flops


def gradients(nb):
    def loss(up, down, x):
        h = 2 * x
        for _ in range(2):
            h = h + jax.numpy.tanh(h @ up) @ down
        return ((h - x) ** 2).mean()

    return jax.grad(loss, (0, 1))(nb["up"], nb["down"], nb["x"])


@pytest.mark.parametrize("name", STRAYS)
def test_the_fix_is_the_usual_program(bare_nb, name):
    odd, line = STRAYS[name]
    bare_nb.run(SETUP, "%mesh d=4 m=2")
    expected = gradients(bare_nb)
    usual = bare_nb.report(CELL.format(**USUAL | {"layers": odd.get("layers", UNROLLED)}))
    before = bare_nb.report(CELL.format(**USUAL | odd))
    (finding,) = loud(before)
    assert (finding.code, finding.line) == ("conflicting-specs", line)
    assert f"the one on line {line}, against that of x and 2 more" in finding.message
    after = bare_nb.report(finding.fixed_cell)
    assert finding.tried["bytes_sent"] == [sent(before), sent(usual)] and loud(after) == []
    assert sent(after) == sent(usual)
    np.testing.assert_allclose(bare_nb["dup"], expected[0], atol=1e-5)


ATTENTION = """%%shard_jit x[d] up[_, m] down[m] -> y[d]
def heads(x):
    q = pin((x @ up).reshape(*x.shape[:-1], 8, -1), P({q}))
    scores = pin(jnp.einsum('...thd,...shd->...hts', q, q), P({scores}))
    return jnp.einsum('...hts,...shd->...thd', jax.nn.softmax(scores / 64), q)
y = {call}(x).reshape(*x.shape[:2], -1) @ down"""
ON_HEADS = {"q": "'d', None, 'm'", "scores": "'d', 'm'", "call": "heads"}
MAPPED = {"q": "None, 'm'", "scores": "'m'", "call": "jax.vmap(heads)"}


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"q": "'d', None, None, 'm'"}, "up comes in as P(None, 'm'), which splits dimension 2 of"),
        ({"scores": "'d', None, 'm'"}, "up comes in as P(None, 'm'), which splits dimension 1 of"),
        (MAPPED | {"q": "'d', 'm'"}, "P(None, 'd', 'm', None) on line 3, counting what vmap maps"),
    ],
)
def test_attention_is_split_by_rows_and_heads_again(bare_nb, odd, words):
    bare_nb.run(SETUP, "%mesh d=4 m=2", "x = np.tile(x, (2, 2, 1))")
    usual = bare_nb.report(ATTENTION.format(**ON_HEADS))
    expected = np.asarray(bare_nb["y"])
    (finding,) = loud(bare_nb.report(ATTENTION.format(**ON_HEADS | odd)))
    assert finding.code == "conflicting-specs" and words in finding.message
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)
    np.testing.assert_allclose(bare_nb["y"], expected, atol=1e-4)


def test_rows_that_are_merged_with_the_sequence_are_still_the_batch(bare_nb):
    cell = """%%shard_jit x[d] up[_, m] down[m]
u = pin(jnp.tanh(x.reshape(-1, 128) @ up), P({}))
y = pin((u @ down).reshape(x.shape), P('d')) + x"""
    usual = bare_nb.report(SETUP, "%mesh d=4 m=2", cell.format("'d', 'm'"))
    (finding,) = loud(bare_nb.report(cell.format("'m', 'd'")))
    assert (finding.code, finding.line) == ("repeated-work", 2)
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_swapped_axes_that_repeat_work_are_swapped_back(bare_nb):
    usual = bare_nb.report(SETUP, "%mesh d=4 m=2", CELL.format(**USUAL))
    (finding,) = loud(bare_nb.report(CELL.format(**USUAL | {"u": "'m', None, 'd'"})))
    assert (finding.code, finding.line) == ("repeated-work", 3)
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_labels_that_the_constraints_outvote_are_placed_anew(bare_nb):
    cell = """%%shard_jit x[d] labels[{}] up[_, m] -> dup[_, m]
def loss(up):
    scores = pin(pin(x, P('d')) @ up, P('d', None, 'm'))
    return (jax.nn.log_softmax(scores) * labels).mean()
dup = jax.grad(loss)(up)"""
    bare_nb.run(SETUP, "%mesh d=4 m=2", "labels = np.ones((8, 2048, 512), 'float32')")
    usual = bare_nb.report("x = np.tile(x, (1, 32, 1))", cell.format("d, _, m"))
    (finding,) = loud(bare_nb.report(cell.format("_, d, m")))
    assert "labels comes in as P(None, 'd', 'm'), but x comes in as P('d'," in finding.message
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_a_reshard_on_explicit_axes_is_brought_in_line(bare_nb):
    cell = """%%shard_jit x[d] up[_, m] down[m]
u = jax.sharding.reshard(jnp.tanh(x @ up), P({}))
y = jnp.matmul(u, down, out_sharding=P('d'))
z = y + x"""
    bare_nb.run(SETUP, "%mesh d=4 m=2 --explicit", "x = np.tile(x, (1, 4, 1))")
    usual = bare_nb.report(cell.format("'d', None, 'm'"))
    (finding,) = loud(bare_nb.report(cell.format("None, 'd', 'm'")))
    assert (finding.code, finding.line) == ("conflicting-specs", 2)
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_the_in_specs_that_disagree_are_named_with_those_that_would_not(bare_nb):
    cell = """%%shard_jit x[d] up[_, m] down[m] -> y[d]
spec = {}
u = jax.shard_map(jnp.tanh, in_specs=spec, out_specs=spec)(x @ up)
y = pin(u @ down, P('d')) + x"""
    bare_nb.run(SETUP, "%mesh d=4 m=2", "x = np.tile(x, (1, 4, 1))")
    before = bare_nb.report(cell.format("P(None, 'd', 'm')"))
    (finding,) = before.findings
    assert (finding.code, finding.severity, finding.line) == ("conflicting-specs", "note", 3)
    assert "would agree as P('d', None, 'm')" in finding.message and not finding.fix
    after = bare_nb.report(cell.format("P('d', None, 'm')"))
    assert codes(after) == [] and 2 * sent(after) < sent(before)


def test_a_reshard_that_is_only_shown_is_no_conflict(bare_nb):
    cell = "%%shard_jit x[d] up[]\nu = pin(x @ up, P(None, 'd'))\ny = jnp.tanh(u)"
    assert codes(bare_nb.report(SETUP, "%mesh d=4 m=2", cell)) == []


EXPERTS = """%%shard_jit x[(d, e)] router[] stack[e] -> y[(d, e)]
route = jax.nn.softmax(x @ router)[..., None] * jnp.eye(64)[:, None]
sent = pin(jnp.einsum('gsec,gsm->egcm', route, x), P({}))
back = pin(jnp.tanh(jnp.einsum('egcm,emh->egch', sent, stack)), P('e', 'd'))
y = pin(jnp.einsum('gsec,egch->gsh', route, back), P(('d', 'e')))"""


@pytest.mark.parametrize("odd", ["'e', None, None, 'd'", "('e', 'd')", "None, 'd', 'e'"])
def test_routed_tokens_are_split_as_their_experts_are(bare_nb, odd):
    arrays = "router, stack = up[:, :8], rng.random((8, 128, 128), 'float32')"
    usual = bare_nb.report(SETUP, arrays, "%mesh d=2 e=4", EXPERTS.format("'e', 'd'"))
    (finding,) = loud(bare_nb.report(EXPERTS.format(odd)))
    assert finding.code == "conflicting-specs" and loud(usual) == []
    assert finding.fix.count("with_sharding_constraint") == 1
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


STEP = """%%shard_jit x[d] up[{up}] down[m] velocity[{velocity}] -> up[{up}] velocity[{velocity}]
def loss(up):
    return jnp.square(pin(jnp.tanh(x @ up) @ down, P('d'))).mean()
velocity = 0.9 * velocity + jax.grad(loss)(up)
up = up - velocity"""


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (["_, (d, m)"] * 2, ["_, (m, d)"] * 2, "up has d ahead of m on dimension 1"),
        (["_, m", "_, (d, m)"], ["_, m", "_, (m, d)"], "velocity has d ahead of m on dimension 1"),
        (["_, m", "(d, m)"], ["_, m", "d, m"], "velocity is split otherwise than its weight"),
    ],
)
def test_what_is_stored_is_put_inside_the_blocks_that_are_worked_on(bare_nb, odd, usual, words):
    def stepped(cell):
        bare_nb.run(SETUP, "velocity, x = np.zeros_like(up), np.tile(x, (2, 4, 1))")
        return bare_nb.report(cell), np.asarray(bare_nb["velocity"])

    bare_nb.run("%mesh d=4 m=2")
    best, expected = stepped(STEP.format(up=usual[0], velocity=usual[1]))
    before, _ = stepped(STEP.format(up=odd[0], velocity=odd[1]))
    (finding,) = loud(before)
    assert finding.code == "conflicting-specs" and words in finding.message and loud(best) == []
    after, velocity = stepped(finding.fixed_cell)
    assert (sent(after), flops(after)) == (sent(best), flops(best)) and flops(best) < flops(before)
    np.testing.assert_allclose(velocity, expected, atol=1e-6)


def test_a_gradient_that_is_computed_whole_and_kept_in_part_is_repeated_work():
    mesh = shardbook.mesh(d=4, m=2)
    x, w = shaped(mesh, (4096, 256), "d"), shaped(mesh, (256, 512), None, "m")
    kept = jax.NamedSharding(mesh, jax.P(None, ("d", "m")))
    gradient = jax.jit(jax.grad(lambda w, x: jax.numpy.tanh(x @ w).sum()), out_shardings=kept)
    report = shardbook.explain(gradient, w, x, trials=False)
    assert "w has its gradient made without a split over m" in loud(report)[0].message
    (finding,) = loud(report.try_fixes())
    # One product is shared by all eight devices, and the other at first by four.
    assert finding.tried["flops"] == [2 * 4096 * 256 * 512 * x for x in (1 / 8 + 1 / 4, 2 / 8)]
    assert "out has d ahead of m" in finding.message and "P(None, ('m', 'd'))" in finding.fix


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit])
@pytest.mark.parametrize(
    ("odd", "is_read", "name"),
    [
        ("up0", False, "one['up0']"),
        ("down0", False, "one['down0']"),
        ("up1", False, "one['up1']"),
        ("down1", True, "one['down1']"),
        ("down1", False, "a weight"),
    ],
)
def test_a_repeated_gradient_is_not_given_another_weights_name(odd, is_read, name, wrap):
    mesh = shardbook.mesh(d=4, m=2)

    def layer(x, up, down):
        return x + jax.numpy.tanh(x @ up) @ down

    def loss(one, w, x):
        w = {**w, **one}
        for n in "01":
            x = wrap(layer)(x, w["up" + n], w["down" + n])
        return jax.numpy.sin(x).sum() if is_read else x.sum()

    up, down = shaped(mesh, (256, 512), None, "m"), shaped(mesh, (512, 256), "m")
    w = {"up0": up, "down0": down, "up1": up, "down1": down}
    kept = jax.NamedSharding(mesh, jax.P(*[None] * ("up" in odd), ("d", "m")))
    gradient = jax.jit(jax.grad(loss), out_shardings=kept)
    one, x = {odd: w.pop(odd)}, shaped(mesh, (4096, 256), "d")
    report = shardbook.explain(gradient, one, w, x, trials=False)
    (seen,) = (x for x in report._record.observed(MissingSplit) if x.cause == "gradient")
    assert seen.name == name


def test_a_gather_for_a_step_without_a_result_hides_no_repeated_work():
    def step(x, w):
        jax.debug.print("{}", x)
        return jax.lax.with_sharding_constraint(2 * x, jax.P()) @ w

    mesh = shardbook.mesh(d=8)
    x, w = shaped(mesh, (1024, 256), "d"), shaped(mesh, (256, 256))
    with jax.set_mesh(mesh):
        report = shardbook.explain(step, x, w, trials=False)
    assert "repeated-work" in codes(report) and "incomplete-report" not in codes(report)


def attention(stream, hidden, heads, keys):
    def loss(w, x):
        pin, h = jax.lax.with_sharding_constraint, x
        for _ in range(2):
            q, k = (pin(h @ w[name], hidden).reshape(*x.shape[:2], 8, -1) for name in "qk")
            k = pin(k, keys)
            a = pin(jax.nn.dot_product_attention(pin(q, heads), k, k), heads).reshape(x.shape)
            h = pin(h + pin(a, hidden) @ w["o"], stream)
        return (h**2).mean()

    return jax.jit(jax.grad(loss))


ROWS, BOTH, HEADS = jax.P("d"), jax.P("d", "m"), jax.P("d", None, "m")
# The input, the constraints, and whether the weights are split for tensor parallelism.
DESIGNS = {
    "sequence parallelism": (ROWS, (BOTH, HEADS, HEADS, HEADS), True),
    "from the input on": (BOTH, (BOTH, HEADS, HEADS, HEADS), True),
    "an all-to-all to the heads": (BOTH, (BOTH, BOTH, HEADS, HEADS), False),
    "gathered keys": (BOTH, (BOTH, BOTH, BOTH, ROWS), False),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_a_known_design_is_not_even_tried(name):
    given, specs, is_split = DESIGNS[name]
    mesh = shardbook.mesh(d=2, m=4)
    ends = {"q": (None, "m"), "k": (None, "m"), "o": ("m",)}
    w = {key: shaped(mesh, (256, 256), *spec * is_split) for key, spec in ends.items()}
    with jax.set_mesh(mesh):
        x = shaped(mesh, (4, 2048, 256), *given)
        report = shardbook.explain(attention(*specs), w, x, trials=False)
    assert "conflicting-specs" not in codes(report)


def test_a_shard_map_is_not_told_to_split_the_sequence_that_it_needs_whole():
    mesh, pin = shardbook.mesh(d=2, m=4), jax.lax.with_sharding_constraint
    attend = jax.shard_map(jax.nn.dot_product_attention, in_specs=HEADS, out_specs=HEADS)

    def layer(w, x):
        q = pin(x @ w, BOTH).reshape(4, 2048, 8, -1)
        return pin(attend(q, q, q).reshape(x.shape) @ w, BOTH) + x

    with jax.set_mesh(mesh):
        report = shardbook.explain(
            layer, shaped(mesh, (256, 256)), shaped(mesh, (4, 2048, 256), *BOTH)
        )
    assert "all-to-all" in report.text() and "conflicting-specs" not in codes(report)


def test_sequence_parallelism_is_known_when_a_shard_map_hides_the_attention():
    mesh, pin = shardbook.mesh(d=2, m=4), jax.lax.with_sharding_constraint
    attend = jax.shard_map(jax.nn.dot_product_attention, in_specs=HEADS, out_specs=HEADS)

    def loss(w, x):
        x = pin(2 * x, BOTH)
        for _ in range(2):
            q = (x @ w["q"]).reshape(4, 2048, 8, -1)
            x = pin(x + attend(q, q, q).reshape(x.shape) @ w["o"], BOTH)
            x = pin(x + jax.numpy.tanh(x @ w["q"]) @ w["o"], BOTH)
        return (x**2).mean()

    w = {"q": shaped(mesh, (256, 256), None, "m"), "o": shaped(mesh, (256, 256), "m")}
    with jax.set_mesh(mesh):
        report = shardbook.explain(
            jax.grad(loss), w, shaped(mesh, (4, 2048, 256), "d"), trials=False
        )
    assert "conflicting-specs" not in codes(report)


def test_specs_that_agree_cost_no_trial():
    mesh = shardbook.mesh(d=2, m=4)
    w = {key: shaped(mesh, (64, 64), *(("m",) if key == "o" else (None, "m"))) for key in "qko"}
    with jax.set_mesh(mesh), counting_compilations() as count:
        step = attention(ROWS, HEADS, HEADS, HEADS)
        report = shardbook.explain(step, w, shaped(mesh, (4, 512, 64), "d"))
    assert codes(report) == [] and count() == 1


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ != (0, 12, 2), reason="Only this XLA is known to abort.")
def test_the_kernel_outlives_a_constraint_that_aborts_xla():
    run_python("""
        import pytest
        from support import shaped
        mesh, pin, P = shardbook.mesh(d=4, m=2), jax.lax.with_sharding_constraint, jax.P

        def plan(rows):
            def loss(w, tokens):
                x = pin(w['codebook'][tokens], P('d'))
                q = (x @ w['q']).reshape(16, 256, 8, -1)
                x = x + jax.nn.dot_product_attention(q, q, q).reshape(x.shape) @ w['o']
                x = jnp.tanh(pin(x, P(rows)) @ w['gate']) @ w['down']
                return jnp.square(pin(x, P('d'))).mean()

            widths = {'codebook': (4, 1), 'q': (1, 1), 'o': (1, 1), 'gate': (1, 4), 'down': (4, 1)}
            w = {
                key: shaped(mesh, (1024 * a, 1024 * b), *('dm' if key in ('q', 'gate') else 'md'), dtype='float32')
                for key, (a, b) in widths.items()
            }
            with jax.set_mesh(mesh):
                return shardbook.explain(jax.grad(loss), w, shaped(mesh, (16, 256), 'd', dtype='int32'))

        with pytest.raises(shardbook.ShardbookError, match=r'(?s)aborts.*Here that is m, which the spec on'):
            plan(('m', 'd'))
        assert plan('d').collectives
    """)
