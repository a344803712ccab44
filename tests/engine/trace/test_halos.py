"""Edges that neighbours exchange. Each fix is run, and compared with NumPy on the whole array."""

import itertools

import numpy as np
import pytest
from support import codes, with_fix

SETUP = """u = np.random.default_rng(0).normal(size=(32, 16)).astype('float32')
up, down = ([(i, (i + step) % 4) for i in range(4)] for step in (1, -1))
def shift(x, perm): return lax.ppermute(x, 'x', perm)
"""
MESH, HEAD = "%mesh x=4 y=2", "%%shard_map u[x] -> c[x]\n"
# The cell, with a place for each edge, each perm and their order; and what c is meant to be.
FORMS = {
    "joined": (
        "a = lax.ppermute(u[{}], 'x', {})\nb = lax.ppermute(u[{}], 'x', {})\n"
        "p = jnp.concatenate([{}, u, {}])\nc = p[4:] - 3 * p[:-4]",
        ("-2:", ":2"),
        "np.roll(u, -2, 0) - 3 * np.roll(u, 2, 0)",
    ),
    "single rows": (
        "a = lax.ppermute(u[{}], 'x', perm={})\nb = lax.ppermute(u[{}], 'x', perm={})\n"
        "p = jnp.vstack([{}, u, {}])\nc = p[2:] - 3 * p[:-2]",
        ("-1", "0"),
        "np.roll(u, -1, 0) - 3 * np.roll(u, 1, 0)",
    ),
    "ghost cells, in a loop": (
        "def _step(_, p):\n    a = lax.ppermute(p[{}, :], 'x', {})\n    b = lax.ppermute(p[{}, :], 'x', {})\n"
        "    p = p.at[:1].set({}).at[-1:].set({})\n    return p.at[1:-1].set(p[2:] - 3 * p[:-2])\n"
        "c = lax.fori_loop(0, 1, _step, jnp.pad(u, [(1, 1), (0, 0)]))[1:-1]",
        ("-2:-1", "1:2"),
        "np.roll(u, -1, 0) - 3 * np.roll(u, 1, 0)",
    ),
}


def is_right(nb, meant):
    return np.allclose(nb["c"], nb.run(meant), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_halo_is_reported_just_when_the_result_is_wrong(bare_nb, form):
    cell, edges, meant = FORMS[form]
    bare_nb.run(SETUP, MESH)
    for (last, first), (there, back), sides in itertools.product(
        itertools.permutations(edges), itertools.permutations(["up", "down"]), ["ab", "ba"]
    ):
        source = HEAD + cell.format(last, there, first, back, *sides)
        report = bare_nb.report(source)
        assert codes(report) == ([] if is_right(bare_nb, meant) else ["misaligned-blocks"])
        for finding in report.findings:
            assert finding.severity == "warning"
            if "on the other side" in finding.fix:
                fixed = HEAD + cell.format(last, there, first, back, *sides[::-1])
            else:
                fixed = with_fix(source, finding.fix)
            assert bare_nb.report(fixed).findings == [] and is_right(bare_nb, meant)


def test_an_edge_that_goes_along_the_other_axis(bare_nb):
    cell = """%%shard_map u[x, y] -> c[x, y]
c = jnp.concatenate([lax.ppermute(u[-1:], 'y', [(0, 1), (1, 0)]), u[:-1]])"""
    (finding,) = bare_nb.report(SETUP, MESH, cell).findings
    assert "It goes along y, but x splits that dimension" in finding.message
    assert "Send it over 'x'" in finding.fix and not is_right(bare_nb, "np.roll(u, 1, 0)")


def test_a_helper_that_also_serves_a_right_halo_is_not_rewritten(bare_nb):
    cell = "p = jnp.concatenate([shift(u[-1:], up), u, shift(u[:1], up)])\nc = p[2:] - p[:-2]"
    (finding,) = bare_nb.report(SETUP, MESH, HEAD + cell).findings
    assert finding.fix == "Send it the other way: from each i to i - 1."


def test_an_edge_that_is_counted_from_the_start_is_not_mirrored(bare_nb):
    cell = "c = jnp.concatenate([u[1:], lax.ppermute(u[7:8], 'x', down)])"
    (finding,) = bare_nb.report(SETUP, MESH, HEAD + cell).findings
    assert finding.fix == "Send the first elements."


@pytest.mark.parametrize(
    "cell",
    [
        "u[x] -> c[x]\nc = jnp.concatenate([shift(u[-1:], up[:-1]), u[:-1]])",
        "u[x] -> c[x]\nc = jnp.roll(u, 1, 0).at[0].set(shift(u[-1], up))",
        "u[x] -> c[x]\nc = u.at[1].add(shift(u[-1], up))",
        "u[x] -> c[x]\nc = jnp.concatenate([shift(u[:4], up), shift(u[4:], down)])",
        "u[x] -> c[x]\nc = jax.grad(lambda u: (jnp.concatenate([shift(u[-1:], up), u]) ** 3).sum())(u)",
        "u[x] -> c[x]\nc = jax.vmap(lambda v: jnp.concatenate([shift(v[-1:], up), v[:-1]]), 1, 1)(u)",
        "u[x, y] -> c[x, y]\np = jnp.concatenate([shift(u[-1:], up), u])\n"
        "c = jnp.concatenate([lax.ppermute(p[:, -1:], 'y', [(0, 1), (1, 0)]), p], 1)[:-1, :-1]",
        "u[x] -> c[x]\nkeys = jnp.concatenate([shift(u[-2:], up), u])\n"
        "near = abs(jnp.arange(8)[:, None] + 1 - jnp.arange(10)) < 2\n"
        "c = jax.nn.softmax(jnp.where(near, u @ keys.T, -1e9)) @ keys",
    ],
)
def test_right_exchanges_raise_nothing(bare_nb, cell):
    assert bare_nb.report(SETUP, MESH, f"%%shard_map {cell}").findings == []


@pytest.mark.parametrize(
    "cell",
    [
        "p = jnp.concatenate([u, shift(u[:1], down), shift(u[-1:], up)])\n"
        "c = p[jnp.arange(8) + 1] - 3 * p[jnp.arange(8) - 1]",
        "p = jnp.concatenate([u, shift(u[:1], down), shift(u[-1:], up)])\n"
        "c = (jnp.roll(p, -1, 0) - 3 * jnp.roll(p, 1, 0))[:8]",
        "a = jnp.roll(u.at[0].set(shift(u[0], down)), -1, 0)\n"
        "c = a - 3 * jnp.roll(u.at[-1].set(shift(u[-1], up)), 1, 0)",
        "p = jnp.concatenate([u, shift(u[:1], down), shift(u[-1:], up)])\n"
        "c = (jnp.eye(8, 10, 1) - 3 * jnp.roll(jnp.eye(8, 10), -1, 1)) @ p",
    ],
)
def test_a_halo_may_be_kept_on_the_other_side_for_what_finds_it_there(bare_nb, cell):
    assert bare_nb.report(SETUP, MESH, HEAD + cell).findings == []
    assert is_right(bare_nb, "np.roll(u, -1, 0) - 3 * np.roll(u, 1, 0)")


@pytest.mark.parametrize(
    ("step", "meant"),
    [
        ("c = change / abs(u).max()", "change / abs(u).max()"),
        ("c = change / jnp.linalg.norm(u)", "change / np.linalg.norm(u)"),
    ],
)
def test_a_halo_does_not_make_a_blocks_statistic_the_arrays(bare_nb, step, meant):
    source = f"{HEAD}change = u - jnp.concatenate([shift(u[-1:], up), u[:-1]])\n{step}"
    (finding,) = bare_nb.report(SETUP, MESH, source).findings
    assert finding.code == "block-local"
    bare_nb.run(with_fix(source, finding.fix), "change = u - np.roll(u, 1, 0)")
    assert is_right(bare_nb, meant)
