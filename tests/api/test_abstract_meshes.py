"""Plans on a mesh that has no devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from support import codes

import shardbook

KINDS = [AxisType.Auto, AxisType.Explicit]
WHOLE = jax.ShapeDtypeStruct((512, 512), "float32")


def on(kind):
    """A mesh of 16, its split of rows, and what places an array inside a function."""
    mesh = AbstractMesh((16,), ("x",), (kind,))
    place = jax.sharding.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint
    return mesh, jax.NamedSharding(mesh, jax.P("x")), place


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_under_an_abstract_mesh(bare_nb, kind):
    mesh = jax.sharding.AbstractMesh((16,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.ShapeDtypeStruct((32, 4), "int8", sharding=jax.NamedSharding(mesh, jax.P("x")))
    with jax.sharding.use_abstract_mesh(mesh):
        report = shardbook.explain(lambda v: v.astype("float32").sum(0), x)
    assert [(c.kind, c.shape) for c in report.collectives] == [("all-reduce", [4])]


@pytest.mark.parametrize("way", ["shard_map", "reshard", "out_sharding", "carry"])
@pytest.mark.parametrize("devices", [8, 16])
def test_a_function_that_names_its_explicit_abstract_mesh(bare_nb, way, devices):
    abstract = AbstractMesh((devices,), ("x",), (AxisType.Explicit,))
    rows = jax.NamedSharding(abstract, jax.P("x"))
    doubled = {
        "shard_map": jax.shard_map(lambda v: 2 * v, mesh=abstract, out_specs=jax.P("x")),
        "reshard": lambda v: jax.sharding.reshard(2 * v, rows),
        "out_sharding": lambda v: jnp.full(v.shape, 2.0) * jnp.ones(v.shape, out_sharding=rows),
        "carry": lambda v: jax.lax.fori_loop(
            0, 1, lambda _, u: jax.sharding.reshard(2 * u, rows), v
        ),
    }[way]
    x = jax.ShapeDtypeStruct((32, 4), "float32", sharding=rows)
    report = shardbook.explain(lambda v: (v + doubled(v)).sum(0), x)
    assert [(c.kind, c.shape) for c in report.collectives] == [("all-reduce", [4])]
    # The same devices, as a mesh of the user's, keep their own types.
    real = jax.make_mesh((8,), ("x",), (AxisType.Explicit,))
    array = jax.device_put(np.ones(8), jax.NamedSharding(real, jax.P("x")))
    assert jax.typeof(array).sharding.mesh == real.abstract_mesh != abstract


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_set", [False, True])
def test_a_real_mesh_of_the_same_shape_may_be_mixed_in(kind, is_set):
    real, abstract = jax.make_mesh((8,), ("x",), (kind,)), AbstractMesh((8,), ("x",), (kind,))
    array = jax.device_put(np.ones(WHOLE.shape), jax.NamedSharding(real, jax.P("x")))
    doubled = jax.shard_map(lambda v: 2 * v, mesh=real, in_specs=jax.P("x"), out_specs=jax.P("x"))
    shape = WHOLE.update(sharding=jax.NamedSharding(abstract, jax.P("x")))
    with jax.set_mesh(real) if is_set else contextlib.nullcontext():
        report = shardbook.explain(lambda v, u: (doubled(v) + u).sum(0), shape, array)
    assert [(c.kind, c.shape) for c in report.collectives] == [("all-reduce", [512])]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("where", ["in_shardings", "both", "out_shardings", "inside", "shard_map"])
def test_a_mesh_that_the_function_names(kind, is_set, where):
    mesh, rows, place = on(kind)
    summed = jax.shard_map(
        lambda v: jax.lax.psum(v.sum(0), "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()
    )
    call = {
        "in_shardings": (jax.jit(lambda v: v.sum(0), in_shardings=rows), WHOLE),
        "both": (jax.jit(lambda v: v.sum(0), in_shardings=rows), WHOLE.update(sharding=rows)),
        "out_shardings": (jax.jit(lambda: jnp.ones(512), out_shardings=rows),),
        "inside": (lambda v: place(v, rows).sum(0), WHOLE),
        "shard_map": (lambda v: summed(place(v, rows)), WHOLE),
    }[where]
    with jax.sharding.use_abstract_mesh(mesh) if is_set else contextlib.nullcontext():
        report = shardbook.explain(*call)
    (result,) = (value for value in report.values if value.role == "output")
    found = [(c.kind, c.shape, c.axes) for c in report.collectives], result.shard_shape
    expected = [("all-reduce", [512], ["x"])], [512]
    assert found == (([], [512 // 16]) if where == "out_shardings" else expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_declared", [False, True])
def test_fixes_are_tried_on_a_mesh_that_the_function_names(kind, is_declared):
    mesh, rows, place = on(kind)
    whole = jax.NamedSharding(mesh, jax.P())

    def layers(v, w):
        h = place(v * 2, whole)
        return jnp.tanh(h @ w) @ w

    declared = jax.jit(layers, in_shardings=(rows, whole)), WHOLE, WHOLE
    placed = layers, WHOLE.update(sharding=rows), WHOLE.update(sharding=whole)
    report = shardbook.explain(*(declared if is_declared else placed))
    assert codes(report) == ["repeated-work"]
    assert "(v * 2, jax.NamedSharding(mesh, jax.P('x', None)))" in report.findings[0].fix


def test_a_lowered_without_devices_says_what_to_pass():
    traced = jax.jit(jnp.sum).trace(WHOLE.update(sharding=on(AxisType.Auto)[1]))
    with pytest.raises(shardbook.ShardbookError, match="Pass the function and its arguments"):
        shardbook.explain(traced.lower(lowering_platforms=("cpu",)))
