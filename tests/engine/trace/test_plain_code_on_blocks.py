"""One device's code under ``shard_map``. What its errors and findings write must give its result."""

import re

import numpy as np
import pytest
from support import with_fix

from shardbook import ShardbookError

SETUP = """\
rng = np.random.default_rng(0)
x, up, down, table, heads, out = (
    jnp.asarray(rng.standard_normal(shape, dtype='float32') / 3)
    for shape in [(16, 24, 32), (32, 64), (64, 32), (80, 32), (32, 8, 12), (8, 12, 32)]
)
ids = jnp.asarray(rng.integers(0, 80, (16, 24)))"""
MLP = "y = jnp.tanh(x @ up) @ down"
ATTENTION = """q = jnp.einsum('bsd,dhk->bshk', x, heads)
o = jnp.einsum('bhst,bthk->bshk', jax.nn.softmax(jnp.einsum('bshk,bthk->bhst', q, q)), q)
y = jnp.einsum('bshk,hkd->bsd', o, out)"""
GRADIENT = """def loss(up):
    o = jnp.tanh(x @ up) @ down
    return ((o - x) ** 2).mean()
y = jax.grad(loss)(up)"""
PROGRAMS = {
    "a split vocabulary": ("ids[d] table[m] -> y[d]", "y = table[ids]"),
    "one that has its sum": ("ids[d] table[m] -> y[d]", "y = lax.psum(table[ids - 0], 'm')"),
    "a table's rows over the batch's axis": ("ids[d] table[d] -> y[d]", "y = table[ids]"),
    "its columns": ("ids[d] table[_,d] -> y[d]", "y = table[ids] + 1"),
    "a weight that is whole": ("x[d] up[_,m] down[] -> y[d]", MLP),
    "two axes on one sum": ("x[d,_,m] up[d,m] -> y[d,_,m]", "y = x @ up"),
    "attention on two axes": ("x[d] heads[d,m] out[m,_,d] -> y[d]", ATTENTION),
    "a sum that grad hides": ("x[] up[_,m] down[m] -> y[_,m]", GRADIENT),
    "positions for a split sequence": ("x[d,m] -> y[d,m]", "y = x + table[:x.shape[1]]"),
    "sums by segment": ("x[d] ids[d] -> y[]", "y = jax.ops.segment_sum(x[:, 0], ids[:, 0] % 3, num_segments=3) / jnp.bincount(ids[:, 0] % 3, length=3)[:, None]"),
    "their largest": ("x[d] ids[d] -> y[]", "y = jax.ops.segment_max(x[:, 0], ids[:, 0] % 3, 3)"),
    "zeros that are added to": ("x[d,m] ids[d,m] -> y[]", "y = jnp.zeros((80, 32)).at[ids].add(x)"),
    "counts and tests": ("x[d] -> y[]", "y = jnp.count_nonzero(x > 0) + (x == x.max()).any() + 2 * (x < x.max()).all()"),
    "a maximum with a gradient": ("x[d,m] -> y[d,m]", "y = jax.grad(lambda x: jnp.sin(x / x.max(1, keepdims=True)).sum())(x)"),
    "a minimum, unchecked": ("x[d,m] --no-check-vma -> y[d,m]", "y = jax.grad(lambda x: jnp.sin(x * x.min()).sum())(x)"),
    "a vector's square": ("x[d] -> y[d]", "v = x.ravel()\ny = x / (v @ v)"),
    "whitening": ("up[d] -> y[d]", "y = up[:, :4]\ny = y @ jnp.linalg.inv(y.T @ y / len(y))"),
    "least squares": ("down[d] -> y[d]", "a, b = down[:, :4], down[:, 4]\ny = b - a @ jnp.linalg.solve(a.T @ a, a.T @ b)"),
    "orthogonalizing": ("up[d] -> y[d]", "y = up / 9\nfor _ in range(2):\n    y = 1.5 * y - y @ (y.T @ y) / 2"),
    "classes beside a slice of rows": ("x[d,_,m] ids[] -> y[d,_,m]", "y = x * jax.nn.one_hot(ids, x.shape[-1])"),
}  # fmt: skip


def first_answer(nb, cell):
    try:
        return next((x.fix for x in nb.report(cell).findings), None)
    except ShardbookError as error:
        return str(error)


def assert_close(got, meant):
    np.testing.assert_allclose(got, meant, atol=1e-4 * np.abs(meant).max())


@pytest.mark.parametrize("name", PROGRAMS)
def test_word_for_word_it_ends_with_one_devices_result(bare_nb, name):
    specs, body = PROGRAMS[name]
    meant = bare_nb.run("%mesh d=2 m=4", SETUP, body.replace("lax.psum(", "(lambda a, _: a)("), "y")
    cells = [f"%%shard_map {specs}\n{body}"]
    while answer := first_answer(bare_nb, cells[-1]):
        cells.append(with_fix(cells[-1], answer))
        assert cells[-1] not in cells[:-1] and len(cells) <= 4, answer
    assert cells[1:]
    assert_close(bare_nb["y"], meant)


GATHER = "lax.all_gather({}, '{}', axis={}, tiled=True)"
FSDP = "x[d] up[d] -> y[d]", f"x @ {GATHER.format('up', 'd', 0)}", "d", 2
COLUMNS = "x[] up[_,m] -> y[_,m]", GATHER.format("x @ up", "m", 2), "m", 4
STEP = "%%shard_map {}\ny = jax.grad(lambda up: {})(up){}"
MEAN = "(jnp.tanh({}) ** 2).mean()"


@pytest.mark.parametrize("flag", ["", " --no-check-vma"])
@pytest.mark.parametrize(("kind", "severity"), [(FSDP, "note"), (COLUMNS, "warning")])
def test_a_gathers_gradient_adds_up_the_devices_losses(bare_nb, kind, severity, flag):
    specs, product, axis, size = kind
    whole = f"jax.grad(lambda up: {MEAN.format('x @ up')})(up)"
    meant, loss = bare_nb.run("%mesh d=2 m=4", SETUP, whole), MEAN.format(product)
    (finding,) = bare_nb.report(STEP.format(specs + flag, loss, "")).findings
    assert finding.severity == severity and f"{size} times the gradient" in finding.message
    assert_close(bare_nb["y"], size * meant)
    divisor = finding.fix.removesuffix(".").split(" by ")[1]
    right = [(f"{loss} / {divisor}", ""), (loss, f" / {size}"), (loss, f" * {1 / size}")]
    for parts in right + [(f"lax.pmean({loss}, '{axis}')", "")] * (not flag):
        assert bare_nb.report(STEP.format(specs + flag, *parts)).findings == []
        assert_close(bare_nb["y"], meant)


def test_a_summed_loss_is_meant_to_be_added_up(bare_nb):
    specs, product, *_ = FSDP
    cell = STEP.format(specs, f"jnp.tanh({product}).sum()", "")
    assert bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings == []
    assert_close(bare_nb["y"], bare_nb.run("jax.grad(lambda up: jnp.tanh(x @ up).sum())(up)"))


def test_a_mean_of_the_gradients_makes_up_for_gathered_rows(bare_nb):
    loss = "jax.nn.logsumexp(jnp.tanh(x[:, 0] @ up) @ {}.T, 1).mean()"
    own = loss.format(GATHER.format("jnp.tanh(x[:, 1] @ up)", "d", 0))
    cell = f"%%shard_map x[d] up[] --no-check-vma -> y[]\ny = lax.pmean(jax.grad(lambda up: {own})(up), 'd')"
    assert bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings == []
    whole = loss.format("jnp.tanh(x[:, 1] @ up)")
    assert_close(bare_nb["y"], bare_nb.run(f"jax.grad(lambda up: {whole})(up)"))


def test_parts_that_are_joined_like_blocks_need_a_scatter(bare_nb):
    cell = f"%%shard_map x[d] up[_,m] down[m] -> y[d,m]\n{MLP}"
    (finding,) = bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings
    assert finding.severity == "note" and "psum_scatter" in finding.fix
    scattered = f"{cell}\ny = lax.psum_scatter(y, 'm', scatter_dimension=1, tiled=True)"
    assert bare_nb.report(scattered).findings == []
    assert_close(bare_nb["y"], bare_nb.run(MLP.removeprefix("y = ")))
    assert bare_nb.report(cell.replace("y[d,m]", "y[(m,d)]")).findings == []


@pytest.mark.parametrize(
    ("made", "lookup"),
    [("ids % 40", "own"), ("ids % 41", "own"), ("ids", "own % 40"), ("ids", "own.clip(0, 39)")],
)
def test_indices_within_the_block_or_padding_are_each_devices_own(bare_nb, made, lookup):
    cell = f"%%shard_map own[d] table[d] -> y[d]\ny = table[{lookup}]"
    assert bare_nb.report("%mesh d=2 m=4", SETUP, f"own = {made}", cell).findings == []


def test_a_mean_over_the_other_axis_does_not_make_up_for_a_gather(bare_nb):
    loss = f"lax.pmean({MEAN.format(FSDP[1])}, {{}})"
    cell = STEP.format("x[(d,m)] up[d] -> y[d]", loss, "")
    (finding,) = bare_nb.report("%mesh d=2 m=2", SETUP, cell.format("'m'")).findings
    assert "axis_size('d')" in finding.fix
    assert bare_nb.report(cell.format(("d", "m"))).findings == []
    assert_close(bare_nb["y"], bare_nb.run(f"jax.grad(lambda up: {MEAN.format('x @ up')})(up)"))


def test_labels_that_lack_two_splits_are_named_and_another_shape_is_left_to_jax(bare_nb):
    cell = "%%shard_map x[d,m] ids[] -> y[d,m]\ny = x * jax.nn.one_hot(ids, {})"
    text = bare_nb.refusal("%mesh d=2 m=4", SETUP, cell.format(32))
    assert "x is split as P('d', 'm', None), and jax.nn.one_hot(ids, 32) is whole" in text
    with pytest.raises(TypeError) as raised:
        bare_nb.run(cell.format(31))
    assert not isinstance(raised.value, ShardbookError)


@pytest.mark.parametrize(
    ("specs", "layer"),
    [
        ("x[d,m] up[_,m] down[m] -> y[d,m]", f"jnp.tanh({GATHER.format('h', 'm', 1)} @ up) @ down"),
        ("x[d] up[] down[_,m] -> y[d] --no-check-vma", "jnp.tanh(h @ up) @ down"),
    ],
)
def test_a_carry_that_becomes_whole_or_a_block(bare_nb, specs, layer):
    cell = f"%%shard_map {specs}\ny = lax.scan(lambda h, _: ({{}}, None), x, length=2)[0]"
    text = bare_nb.refusal("%mesh d=2 m=4", SETUP, cell.format(layer))
    form = re.search(r"jax\.lax\.\w+\(….*?\)", text)[0]
    assert bare_nb.report(cell.format(form.replace("…", layer))).findings == []
    assert_close(bare_nb["y"], bare_nb.run("jnp.tanh(jnp.tanh(x @ up) @ down @ up) @ down"))


RING = "lax.ppermute({}, 'm', [(i, (i - 1) % 4) for i in range(4)])"


@pytest.mark.parametrize(
    ("spec", "steps"),
    [
        ("d", f"y = p = h @ down\nfor _ in range(3):\n    p = {RING.format('p')}\n    y += p\ny = lax.pmean(jnp.tanh(y), 'm')"),
        ("d,m", f"part = lambda k: h.reshape(8, 4, 6, -1)[:, (lax.axis_index('m') + k) % 4] @ down\ny = part(1)\nfor k in range(2, 5):\n    y = {RING.format('y')} + part(k)\ny = jnp.tanh(y)"),
    ],
    ids=["all-reduce", "reduce-scatter"],
)  # fmt: skip
def test_a_ring_may_add_up_the_parts(bare_nb, spec, steps):
    cell = f"%%shard_map x[d] up[_,m] down[m] -> y[{spec}]\nh = jnp.tanh(x @ up)\n{steps}"
    assert bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings == []
    assert_close(bare_nb["y"], bare_nb.run("jnp.tanh(jnp.tanh(x @ up) @ down)"))


RECURRENCE = "lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, 0 * x[0], x)[1]"
BY_PLACE = {
    "x * jnp.linspace(0, 1, len(x))[:, None, None]": "linspace on line 2 gives every device the same",
    "jnp.tril(x[:, 0])": "tril on line 2 gives every device the same",
    "jnp.abs(x[:, None, 0] - x[None, :, 0]).sum(1)": "covers only the pairs",
    RECURRENCE: "scan on line 2 covers only each device's block",
    "lax.associative_scan(jnp.add, x)": "associative_scan on line 2 covers only",
}


@pytest.mark.parametrize("result", BY_PLACE)
def test_rows_that_depend_on_the_split_have_a_note_unless_it_is_elsewhere(bare_nb, result):
    meant = bare_nb.run("%mesh d=2 m=4", SETUP, result)
    (finding,) = bare_nb.report(f"%%shard_map x[d] -> y[d]\ny = {result}").findings
    assert (finding.code, finding.severity) == ("block-local", "note")
    assert BY_PLACE[result] in finding.message and not np.allclose(bare_nb["y"], meant, atol=0.01)
    if "tril" not in result:
        last = ",".join([*"_" * (meant.ndim - 1), "m"])
        assert bare_nb.report(f"%%shard_map x[_,_,m] -> y[{last}]\ny = {result}").findings == []
        assert_close(bare_nb["y"], meant)


@pytest.mark.parametrize(
    "result",
    [
        "x * lax.dynamic_slice_in_dim(jnp.linspace(0, 1, 16), 8 * lax.axis_index('d'), 8)[:, None, None]",
        "x * (jnp.linspace(0, 1, 8) + lax.axis_index('d'))[:, None, None]",
        "x[:, 0] * lax.dynamic_slice_in_dim(jnp.tri(16, 32), 8 * lax.axis_index('d'), 8)",
        "x + table[:x.shape[1]]",
        "lax.scan(lambda total, row: (total + row, jnp.tanh(row)), 0 * x[0], x)[1]",
        "lax.scan(lambda w, row: (w - row, (w * row).sum()), 0 * x[0], x)[1]",
        "lax.scan(lambda n, row: (n + 1, row * n), 0, x)[1]",
    ],
)
def test_their_own_places_and_steps_that_are_apart_have_none(bare_nb, result):
    cell = f"%%shard_map x[d] table[] -> y[d]\ny = {result}"
    assert bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings == []


def test_rows_that_an_update_drops_are_known_by_their_indices(bare_nb):
    cell = "%%shard_map x[d] ids[d] table[d] -> y[d]\ny = jax.ops.segment_sum(x[:, 0], ids[:, 0], len(table))"
    (finding,) = bare_nb.report("%mesh d=2 m=4", SETUP, cell).findings
    assert "JAX drops those rows" in finding.message and "psum_scatter" in finding.fix
    whole = cell.replace("len(table))", "80)\ny = lax.psum_scatter(y, 'd', tiled=True)")
    assert bare_nb.report(whole).findings == []
    assert_close(bare_nb["y"], bare_nb.run("jax.ops.segment_sum(x[:, 0], ids[:, 0], 80)"))
    assert bare_nb.report("ids %= 41", cell).findings == []
