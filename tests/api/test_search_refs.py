"""A function that updates a ``Ref`` is searched like one that returns the new array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardbook
from shardbook.engine.interop import internals

TARGET = "v5e:2x4"


def shapes(shrink=1, *, is_ref):
    batch, length, width = 64, 2**14 // shrink, 2**13 // shrink
    cache = jax.ShapeDtypeStruct((batch, length, width), "float32", is_ref=is_ref)
    others = [(batch, width), (width, width)]
    return cache, *(jax.ShapeDtypeStruct(shape, "float32") for shape in others)


def attend(keys, x):
    return jnp.einsum("bl,blw->bw", jax.nn.softmax(jnp.einsum("blw,bw->bl", keys, x)), keys)


def decode(cache, x, w):
    cache[:, 3] = x @ w
    return attend(cache[...], x)


def decode_by_value(cache, x, w):
    cache = cache.at[:, 3].set(x @ w)
    return attend(cache, x), cache


@pytest.fixture(scope="module")
def found():
    return shardbook.search(decode, *shapes(is_ref=True), target=TARGET)


def test_a_ref_is_laid_out_as_well_as_a_donated_array(found):
    """The cache is 32 GiB, and so fits only if it is split."""
    step = jax.jit(decode_by_value, donate_argnums=0)
    reports = [
        x.best.report for x in (found, shardbook.search(step, *shapes(is_ref=False), target=TARGET))
    ]
    ours, theirs = (report.to_dict()["estimate"]["expected_seconds"] for report in reports)
    assert reports[0].memory.fits and ours <= 1.05 * theirs
    assert "Left to the compiler" not in found.text()


def test_explain_takes_the_function(found):
    again = shardbook.explain(found.best.function, *shapes(is_ref=True))
    assert again.memory.total == pytest.approx(found.best.report.memory.total, rel=0.01)
    assert [c.kind for c in again.collectives] == [c.kind for c in found.best.report.collectives]


@pytest.mark.parametrize("is_placed", [True, False])
def test_the_function_updates_the_callers_ref(found, is_placed):
    rng = np.random.default_rng(0)
    cache, x, w = (rng.random(s.shape, "float32") / 8 for s in shapes(2**9, is_ref=False))
    where = found.best.in_shardings[0] if is_placed else None
    ref = jax.new_ref(jax.device_put(cache, where))
    before = ref.sharding
    for scale in (1, 2):
        expected, cache = decode_by_value(jnp.asarray(cache), scale * x, w)
        np.testing.assert_allclose(found.best.function(ref, scale * x, w), expected, rtol=1e-4)
    assert ref.sharding.is_equivalent_to(before, 3)
    np.testing.assert_allclose(ref[...], cache, rtol=1e-4)


def test_a_ref_that_is_closed_over():
    count = jax.new_ref(jnp.zeros(8))

    def step(x):
        count[...] += 1
        return x @ x.T

    best = shardbook.search(step, jax.ShapeDtypeStruct((4096, 4096), "float32"), target=TARGET).best
    assert count[...].tolist() == [0] * 8
    assert np.array_equal(best.function(np.ones((64, 64), "float32")), np.full((64, 64), 64))
    assert count[...].tolist() == [1] * 8
    assert shardbook.explain(best.function, np.ones((32, 32), "float32")).to_dict()["ran"]
    assert count[...].tolist() == [1] * 8


def test_a_cell_with_a_ref_is_searched(bare_nb):
    bare_nb.run("r, x = jax.new_ref(jnp.zeros((512, 512))), jnp.ones((512, 512))")
    bare_nb.run(f"%%shard_jit r x -> y --search --target {TARGET}\nr[...] += x @ x\ny = r[0]")
    assert shardbook.last().memory.fits and not bare_nb["r"][...].any()


ROWS = np.arange(3)


@pytest.mark.parametrize(
    ("read", "dims"),
    [
        (lambda r: r[...], [0, 1, 2]),
        (lambda r: r[:, 1], [0, 2]),
        (lambda r: r[:, ROWS, :2], [0, None, None]),
        (lambda r: r[ROWS, :, ROWS], [None, 1]),
        (lambda r: r.at[0][:, 1], [1]),
    ],
)
def test_which_dimensions_a_read_keeps(read, dims):
    equations = jax.make_jaxpr(lambda a: read(jax.new_ref(a)))(np.ones((4, 5, 6))).eqns
    (get,) = (x for x in equations if x.primitive.name == "get")
    assert internals.ref_dimensions(get) == dims
