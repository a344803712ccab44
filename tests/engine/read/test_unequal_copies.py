"""Arrays that are called replicated, though each device was given other data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import arange, codes, controls, counting_compilations, put, text_of

import shardbook


def unequal(mesh, block, *spec):
    """Each device has the block plus 100 times its id."""
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    shape = tuple(np.multiply(block.shape, [mesh.shape.get(x, 1) for x in spec] or 1).astype(int))
    parts = [jax.device_put(block + 100 * d.id, d) for d in mesh.devices.flat]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


@pytest.mark.parametrize("shape", [(), (4, 4), (512, 256)])
def test_draw_tells_unequal_copies_from_equal_ones(mesh, shape):
    block = np.ones(shape, "float32")
    assert "not all equal" in shardbook.draw(unequal(mesh, block)).text()
    for equal in block, block * np.nan, block.astype(jnp.bfloat16), block > 0:
        assert "not all equal" not in shardbook.draw(put(equal, mesh)).text()


def test_only_copies_of_the_same_block_are_compared(mesh):
    assert "not all equal" in shardbook.draw(unequal(mesh, arange(2, 4), "x", None)).text()
    for equal in unequal(mesh, arange(2, 4), "x", "y"), put(arange(8, 4), mesh, "x"):
        assert "not all equal" not in shardbook.draw(equal).text()


def test_comparing_compiles_nothing_and_lets_an_array_be_donated(mesh):
    array, key = put(arange(64, 64), mesh) * 2, put(jax.random.key(0), mesh)
    with counting_compilations() as count:
        assert "not all equal" not in shardbook.draw([array, key]).text()
    assert count() == 0
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert array.is_deleted() and "not all equal" not in shardbook.draw(array).text()


@pytest.mark.parametrize("cell", ["display(shardbook.draw(w))", "_ = shardbook.show(w)"])
def test_a_preview_has_the_picked_devices_own_values(nb, cell):
    nb["w"] = unequal(shardbook.mesh(x=4, y=2), np.full(3, 11))
    nb.run(cell)
    for device in 5, 2:
        (picker,) = controls(nb.widget, "Device")
        picker.index = 1 + device
        assert f"{device}11" in text_of(nb.widget) and "not all equal" in text_of(nb.widget)


def test_an_input_with_unequal_copies_is_named_and_stacking_it_is_the_fix(mesh):
    def layer(params, x):
        return x @ params["w"] + params["b"], params["b"] * 2, params["w"] * 2

    params = {"w": unequal(mesh, arange(4, 4)), "b": put(arange(4), mesh)}
    x = put(arange(8, 4), mesh, "x")
    report = shardbook.explain(layer, params, x)
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("replicas-differ", "warning")
    assert finding.message.startswith("params['w'] arrives as replicated, but devices 0 and 1")
    blocks = [
        {(str(s.index), s.data.tobytes()) for s in result.addressable_shards}
        for result in jax.jit(layer)(params, x)
    ]
    outputs = [value.copies_differ for value in report.values if value.role == "output"]
    assert outputs == [len(each) > len(dict(each)) for each in blocks] == [True, False, True]
    inputs = [x.name for x in report.values if x.role == "input" and x.copies_differ]
    assert inputs == ["params['w']"]
    params["w"] = put(np.stack([s.data for s in params["w"].addressable_shards]), mesh, ("x", "y"))
    assert "replicas-differ" not in codes(shardbook.explain(layer, params, x))


def test_state_that_an_earlier_call_made_unequal_is_one_finding(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P(), check_vma=False)
    def step(w, x):
        return w - x.sum(0)

    x = put(arange(8, 4), mesh, "x")
    report = shardbook.explain(step, step(put(arange(4), mesh), x), x)
    (finding,) = (x for x in report.findings if x.code == "replicas-differ")
    assert "is called replicated along x" in finding.message
    assert [x.role for x in report.values if x.copies_differ] == ["input", "output"]


def test_an_input_that_a_cell_splits_has_no_copies_to_mark(nb):
    nb["w"] = unequal(shardbook.mesh(x=4, y=2), arange(8, 4))
    report = nb.report("%%shard_jit w[x, y] -> c[x, y]\nc = w + 1")
    assert codes(report) == ["replicas-differ"]
    assert not any(value.copies_differ for value in report.values)
