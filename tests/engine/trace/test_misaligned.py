"""Blocks that meet or are joined in the wrong place. Each fix is run, and compared with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import codes, with_fix

import shardbook

SETUP = """mesh = shardbook.mesh(x=2, y=2)
a, w, v = (np.random.default_rng(n).normal(size=(16, 16)).astype('float32') / 4 for n in range(3))
ring, thin, pair = [(0, 1), (1, 0)], w[:, :2], v[0, :2]
def gather(v, axes, dim): return lax.all_gather(v, axes, axis=dim, tiled=True)
def scatter(v, axes, dim): return lax.psum_scatter(v, axes, scatter_dimension=dim, tiled=True)
def own(v, axis, dim): return lax.dynamic_slice_in_dim(v, lax.axis_index(axis) * (n := v.shape[dim] // 2), n, dim)
"""
MISALIGNED, SUSPECT, LOCAL = "misaligned-blocks", "suspect-collective", "block-local"

# A cell; its finding; what that says; what c is meant to be; and the change, if it is in words.
MISTAKES = {
    "a product": (
        "a[x, y] w[x] -> c[x]\nc = lax.psum(a @ w, 'y')", (MISALIGNED, "warning"),
        "y splits dimension 1 of a, but x splits dimension 0 of w", "a @ w", ("w[x]", "w[y]"),
    ),
    "a sum": (
        "a[x, y] w[y, x] -> c[x, y]\nc = a + w", (MISALIGNED, "warning"),
        "over x, or both over y", "a + w", ("w[y, x]", "w[x, y]"),
    ),
    "two orders": (
        "a[(x, y)] w[(y, x)] -> c[(x, y)]\nc = jnp.where(a > 0, a, w)", (MISALIGNED, "warning"),
        "but (y, x) splits dimension 0", "np.where(a > 0, a, w)", ("w[(y, x)]", "w[(x, y)]"),
    ),
    "a diagonal": (
        "a[x] w[_, x] -> c[x]\nc = jnp.tanh(a @ w)", (MISALIGNED, "warning"),
        "both the rows of a and the columns of w", "np.tanh(a @ w)", None,
    ),
    "a diagonal in an einsum": (
        "a[x] w[_, x] -> c[x]\nc = jnp.einsum('df,bd->bf', w, a)", (MISALIGNED, "warning"),
        "the rows of a and the columns of w", "a @ w", None,
    ),
    "pairs that leave as they are": (
        "a[x] w[x] -> c[x]\nc = a @ w.T", (MISALIGNED, "note"), "only the blocks on its diagonal", "a @ w.T", None,
    ),
    "a gather of the major axis": (
        "a[(x, y)] -> c[(x, y)]\nc = lax.all_gather(a, 'x', tiled=True) * 2", (MISALIGNED, "note"),
        "It names x, but (x, y) splits", "np.tile(a * 2, (4, 1))", None,
    ),
    "a device's own columns": (
        "a[] -> c[x]\nc = own(a, 'x', 1)", (MISALIGNED, "note"), "give it [_, x]", "a", ("c[x]", "c[_, x]"),
    ),
    "a layer without any sum": (
        "a[_, x] w[x] v[_, x] -> c[_, x]\nc = jnp.tanh(a @ w) @ v", (SUSPECT, "warning"),
        "and no sum follows", "np.tanh(a @ w) @ v", None,
    ),
    "a gather without its dimension": (
        "a[_, x] -> c[]\nc = lax.pmean(lax.all_gather(a, 'x', tiled=True) * 2, 'x')", (MISALIGNED, "note"),
        "along dimension 0, but x splits dimension 1 of a", "a * 2", None,
    ),
    "a gather in another order": (
        "a[(x, y)] w[(x, y)] -> c[(x, y)]\nc = a @ lax.all_gather(w, ('y', 'x'), tiled=True)", (MISALIGNED, "note"),
        "It names (y, x), but (x, y) splits", "a @ w", None,
    ),
    "an all_to_all the wrong way": (
        "a[x] -> c[_, x]\nc = lax.all_to_all(a, 'x', split_axis=0, concat_axis=1, tiled=True)[::1]", (MISALIGNED, "note"),
        "swap the two", "a", None,
    ),
    "a block of one column": (
        "a[] thin[_, x] pair[] -> c[_, x]\nc = a @ thin + pair", (MISALIGNED, "note"),
        "Split that dimension of pair over x too", "a @ thin + pair", ("pair[]", "pair[x]"),
    ),
    "a transposed result": (
        "a[x, y] -> c[x, y]\nc = a.T", (MISALIGNED, "note"),
        "give it [y, x] after ->", "a.T", ("c[x, y]", "c[y, x]"),
    ),
    "a result in another order": (
        "a[(x, y)] -> c[(y, x)]\nc = a * 2", (MISALIGNED, "note"),
        "give it [(x, y)] after ->", "a * 2", ("c[(y, x)]", "c[(x, y)]"),
    ),
    "a scattered result": (
        "a[_, x] w[x] -> c[x]\nc = scatter(a @ w, 'x', 1)", (MISALIGNED, "note"),
        "give it [_, x] after ->", "a @ w", ("c[x]", "c[_, x]"),
    ),
    "the gradient of a gathered weight": (
        "a[x] w[x] -> c[x]\ng = jax.grad(lambda w: jnp.tanh(a @ gather(w, 'x', 0)).sum())(w)\nc = w - lax.pmean(g, 'x')", (SUSPECT, "warning"),
        "pmean on line 3 mixes different parts of g", "w - a.T @ (1 - np.tanh(a @ w) ** 2)", ("lax.pmean(g, 'x')", "g"),
    ),
    "a row's total over too many axes": (
        "a[x] w[_, y] -> c[x, y]\ne = jnp.exp(a @ w)\nc = e / lax.psum(e.sum(1, keepdims=True), ('x', 'y'))", (SUSPECT, "warning"),
        "Take x out of the psum", "np.exp(a @ w) / np.exp(a @ w).sum(1, keepdims=True)", ("('x', 'y')", "'y'"),
    ),
    "a dropped permute": (
        "a[x] -> c[x]\nc = a * 2\nlax.ppermute(c, 'x', ring)\nc = c + 1", (SUSPECT, "warning"),
        "ppermute on line 3 is not used", "np.roll(a, 8, 0) * 2 + 1", None,
    ),
    "a dropped mean of a pytree": (
        "a[x] -> c[x]\n_t = [a[:1], a[1:2]]\njax.tree.map(lambda v: lax.pmean(v, 'x'), _t)\nc = a + _t[0]", (SUSPECT, "warning"),
        "pmean on line 3 is not used", "a + (a[0] + a[8]) / 2", None,
    ),
    "a helper's dropped sum": (
        "a[x] -> c[x]\ndef _total(v):\n    return lax.psum(v, 'x')\nc = a[:1]\n_total(c)\nc = a + c", (SUSPECT, "warning"),
        "Write line 5 so", "a + a[0] + a[8]", None,
    ),
    "an offset along another axis": (
        "a[x, y] -> c[x, y]\nc = a * (jnp.arange(8) + lax.axis_index('x') * 8)", (LOCAL, "note"),
        "shifted by the device's place along x, but numbers a dimension that y splits", "a * np.arange(16)", None,
    ),
    "labels with such an offset": (
        "a[x, y] -> c[x, y]\nlabel = 11 - lax.axis_index('x') * 8\nc = a * jax.nn.one_hot(label, 8)", (LOCAL, "note"),
        "write line 2 so", "a * np.eye(16)[11]", None,
    ),
    "a one_hot into a split table": (
        "w[x] -> c[]\nc = lax.psum(jax.nn.one_hot(jnp.array([3, 12]), len(w)) @ w, 'x')", (LOCAL, "note"),
        "one_hot on line 2 gives every device the same positions", "w[[3, 12]]", None,
    ),
    "one row of several": (
        "a[x] w[] -> c[x]\nc = (a[0] @ w)[None]", (LOCAL, "note"),
        "only the first row of its block of a", "a @ w", ("(a[0] @ w)[None]", "jax.vmap(lambda row: row @ w)(a)"),
    ),
}  # fmt: skip


def is_right(nb, meant):
    got, expected = nb["c"], nb.run(meant)
    return got.shape == expected.shape and np.allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("name", MISTAKES)
def test_following_the_finding_gives_what_one_device_computes(bare_nb, name):
    cell, kind, said, meant, change = MISTAKES[name]
    cell = f"%%shard_map {cell}"
    (finding,) = bare_nb.report(SETUP, "%mesh x=2 y=2", cell).findings
    assert (finding.code, finding.severity) == kind and not is_right(bare_nb, meant)
    assert said in f"{finding.message} {finding.fix}"
    fixed = cell.replace(*change) if change else with_fix(cell, finding.fix)
    assert codes(bare_nb.report(fixed)) == [] and is_right(bare_nb, meant)


# The body and its specs, and what it computes.
CORRECT = {
    "Cannon's product": (
        """n = lax.axis_index
        a = jnp.where(n('x') == 1, lax.ppermute(a, 'y', ring), a)
        w = jnp.where(n('y') == 1, lax.ppermute(w, 'x', ring), w)
        return a @ w + lax.ppermute(a, 'y', ring) @ lax.ppermute(w, 'x', ring)""",
        "P('x', 'y'), P('x', 'y')", "P('x', 'y')", "a @ w",
    ),
    "SUMMA": (
        """def of(v, axis, k): return lax.psum(jnp.where(lax.axis_index(axis) == k, v, 0), axis)
        return sum(of(a, 'y', k) @ of(w, 'x', k) for k in range(2))""",
        "P('x', 'y'), P('x', 'y')", "P('x', 'y')", "a @ w",
    ),
    "one device's block for all": (
        "h = a @ w\n        return h - lax.psum(jnp.where(lax.axis_index('x') == 0, h, 0), 'x')",
        "P('x'), P()", "P('x')", "a @ w - jnp.tile((a @ w)[:8], (2, 1))",
    ),
    "a ring of columns": (
        """parts = a @ w, a @ lax.ppermute(w, 'x', ring)
        return jnp.where(lax.axis_index('x') == 0, jnp.hstack(parts), jnp.hstack(parts[::-1]))""",
        "P('x'), P(None, 'x')", "P('x')", "a @ w",
    ),
    "rows that are gathered and scattered alike": (
        """h = a.reshape(8, 2, 8)
        h = own(h, 'y', 1)
        return (h + scatter(jnp.tanh(gather(h, 'y', 0) @ w[:8]) @ w[8:].T, 'y', 0)).reshape(8, 8)""",
        "P('x'), P(None, 'y')", "P('x', 'y')",
        "a + (jnp.tanh(a.reshape(32, 8) @ w[:8]) @ w[8:].T).reshape(16, 16)",
    ),
    "a sequence that is gathered as more rows": (
        "return a + scatter(jnp.tanh(gather(a, 'y', 0)[..., None] * w[0]).sum(-1), 'y', 0)",
        "P('x', 'y'), P(None, 'y')", "P('x', 'y')", "a + jnp.tanh(a[..., None] * w[0]).sum(-1)",
    ),
    "a gather that is then cut apart": (
        "return jnp.hstack(jnp.split(gather(a, 'y', 0), 2)) @ w",
        "P('x', 'y'), P(None, 'y')", "P('x', 'y')", "a @ w",
    ),
    "a scatter behind a split": (
        "return scatter(a @ w, 'y', 0)", "P('x', 'y'), P('y')", "P(('x', 'y'))", "a @ w",
    ),
    "a gather of the minor axis": (
        "return gather(a, 'y', 0) @ w", "P(('x', 'y')), P(None, 'y')", "P('x', 'y')", "a @ w",
    ),
    "a split that moves and comes back": (
        """h = jnp.cumsum(lax.all_to_all(a, 'x', 1, 0, tiled=True), 0)
        return lax.all_to_all(h, 'x', 0, 1, tiled=True) + w""",
        "P('x'), P('x')", "P('x')", "jnp.cumsum(a, 0) + w",
    ),
    "a part for each device": (
        "return lax.all_to_all(a.reshape(2, 4, 16), 'x', 0, 1, tiled=True)[0] * 0 + w",
        "P('x'), P('x')", "P('x')", "w",
    ),
    "a row against all devices' rows": (
        "return (a[:1] - gather(a[:1], 'x', 0)).sum(0, keepdims=True)",
        "P('x'), P()", "P('x')", "2 * a[::8] - a[::8].sum(0)",
    ),
    "stacked blocks": (
        "return (a * w)[None]", "P(None, 'x'), P(None, 'x')", "P('x')", "jnp.stack(jnp.hsplit(a * w, 2))",
    ),
    "a total in two stages": (
        "return (h := a @ w) - lax.psum(h, 'x').sum(0)", "P('x'), P()", "P('x')", "a @ w - (a @ w).sum(0)",
    ),
    "weights split over the batch's axis": (
        """def layer(h, _): return jnp.tanh(h @ gather(w, ('x', 'y'), 1)), None
        return lax.scan(jax.checkpoint(layer), a, length=2)[0]""",
        "P(('x', 'y')), P(None, ('x', 'y'))", "P(('x', 'y'))", "jnp.tanh(jnp.tanh(a @ w) @ w)",
    ),
    "positions that are summed over their axis": (
        """hot = jax.nn.one_hot(jnp.arange(16) % 3 * 5 - lax.axis_index('y') * 8, 8)
        return a + scatter(hot @ w, 'y', 0)""",
        "P('y'), P('y')", "P('y')", "a + w[jnp.arange(16) % 3 * 5]",
    ),
}  # fmt: skip
USES = {
    "as it is": "f",
    "under grad": "jax.grad(lambda a, w: jnp.sin(f(a, w)).sum(), (0, 1))",
    "in a loop under grad": (
        "jax.grad(lambda a, w: lax.scan(lambda t, _: (t + f(a * t, w).sum(), None), 1.0, length=2)[0], (0, 1))"
    ),
    "with a tangent": "lambda a, w: jax.linearize(f, a, w)[1](w, a)",
}


@pytest.mark.parametrize("name", CORRECT)
def test_blocks_that_are_moved_on_purpose_are_no_finding(bare_nb, name):
    body, in_specs, out_specs, meant = CORRECT[name]
    bare_nb.run(
        SETUP,
        f"""def body(a, w):
        {body}
f = jax.shard_map(body, mesh=mesh, in_specs=({in_specs}), out_specs={out_specs})
c = jax.jit(f)(a, w)""",
    )
    assert is_right(bare_nb, meant)
    for use in USES.values():
        report = bare_nb.run(f"shardbook.explain({use}, a, w)")
        assert not {MISALIGNED, SUSPECT, LOCAL, "incomplete-report"} & set(codes(report)), use


def test_a_functions_result_gets_its_spec_in_python(bare_nb):
    mapped = "jax.shard_map(jnp.transpose, mesh=mesh, in_specs=P('x', 'y'), out_specs=P('x', 'y'))"
    (finding,) = bare_nb.run(SETUP, f"shardbook.explain({mapped}, a)").findings
    assert "give it P('y', 'x') in its shard_map's out_specs" in finding.fix


def test_a_helpers_dimension_is_not_rewritten_for_all_its_callers(bare_nb):
    cell = "%%shard_map a[_, x] -> c[x]\nc = gather(a, 'x', 0)"
    (finding,) = bare_nb.report(SETUP, "%mesh x=2 y=2", cell).findings
    assert finding.fix.endswith("or gather along 1.")


STEPS = {
    "transposed": jnp.transpose,
    "a column": lambda v: v[:, 0],
    "column-major": lambda v: v.reshape(len(v), -1, order="F"),
    "transposed and reshaped": lambda v: lax.reshape(v, (v.shape[2], *v.shape[:2]), (2, 0, 1)),
    "merged": lambda v: v.reshape(len(v), -1),
    "stacked": lambda v: jnp.stack([v] * 4, 1),
    "picked apart": lambda v: v[np.array([1, 0, 3, 2]), :, np.array([1, 0, 3, 2])],
    "a product": lambda v: jnp.einsum("abc,abd->dab", v, v),
    "eigenvalues": lambda v: jnp.linalg.eigvalsh(v[:, :4, :4]),
    "in a loop": lambda v: lax.map(jnp.transpose, v),
    "mapped": jax.vmap(lambda rows: rows.sum(0), 1, 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_spec_that_gives_the_whole_result_is_no_finding(name):
    """Every block is a cube, so no size tells one dimension from another."""
    step, mesh, right = STEPS[name], shardbook.mesh(x=2), 0
    for dim in range(3):
        shape = [8 if at == dim else 4 for at in range(3)]
        array = np.random.default_rng(dim).normal(size=shape).astype("float32")
        whole = step(jnp.array(array))
        for place in range(whole.ndim):
            given, taken = (jax.P(*[None] * n, "x") for n in (dim, place))
            f = jax.shard_map(step, mesh=mesh, in_specs=given, out_specs=taken)
            if jax.eval_shape(f, array).shape == whole.shape and np.allclose(
                jax.jit(f)(array), whole, atol=1e-4
            ):
                right += 1
                assert MISALIGNED not in codes(shardbook.explain(f, array))
    assert right


HEADS = """%%shard_map q[d, s, t] k[d, s, t] o[t, _, d] -> c[d, s]
keys = lax.all_gather(k, 's', axis=1, tiled=True)
p = jax.nn.softmax(jnp.einsum('bqhk,bshk->bhqs', q, keys))
a = jnp.einsum('bhqs,bshk->bqhk', p, lax.all_gather(q, 's', axis=1, tiled=True))
c = lax.psum(jnp.einsum('bshk,hkd->bsd', a, lax.all_gather(o, 'd', axis=2, tiled=True)), 't')
"""


@pytest.fixture
def attention(bare_nb):
    bare_nb.run(
        "%mesh d=2 s=2 t=2",
        "q, k = np.random.default_rng(0).normal(size=(2, 4, 8, 4, 4)).astype('f')\no = k[:, :4, 0]",
        "p = jax.nn.softmax(np.einsum('bqhk,bshk->bhqs', q, k))",
        "meant = np.einsum('bhqs,bshk,hkd->bqd', p, q, o)",
    )
    return bare_nb


@pytest.mark.parametrize(
    ("right", "wrong"), [("k, 's'", "k, 'd'"), ("q, 's'", "q, 't'"), ("o, 'd'", "o, 's'")]
)
def test_a_gather_whose_shapes_fit_is_given_another_axis(attention, right, wrong):
    cell = HEADS.replace(right, wrong)
    attention.run(with_fix(cell, attention.report(cell).findings[0].fix))
    np.testing.assert_allclose(attention["c"], attention["meant"], atol=1e-4)


def test_a_gather_over_one_axis_too_many(attention):
    cell = HEADS.replace("k, 's'", "k, ('s', 't')")
    assert with_fix(cell, attention.refusal(cell)) == HEADS.rstrip()


def test_keys_that_are_not_gathered_beside_values_that_are(attention):
    text = attention.refusal(HEADS.replace("q, keys", "q, k"))
    assert "product on line 3 makes only the blocks" in text and "dynamic_slice" not in text


def test_a_sum_over_heads_is_a_layers(attention):
    (finding,) = attention.report(HEADS.replace("psum", "pmean")).findings
    assert "gives 1/2 of the product on line 5" in finding.message
