"""``explain`` takes whatever ``jax.jit`` runs, under whatever settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, AxisType
from support import arange, codes, put, run_python

import shardbook
from shardbook import ShardbookError, explain, testing


@pytest.fixture
def x(mesh):
    return put(arange(8, 4), mesh, "x")


def kinds(report):
    return [(c.kind, c.axes) for c in report.collectives]


def test_unreduced_inputs_and_outputs(capsys):
    mesh = shardbook.mesh(x=2, explicit=True)
    a, b = put(arange(4, 4), mesh, None, "x"), put(arange(4, 4), mesh, "x")
    product = jax.jit(lambda a, b: jnp.matmul(a, b, out_sharding=P(unreduced={"x"})))
    with jax.set_mesh(mesh):
        partial = product(a, b)
        made, summed = (
            explain(product, a, b),
            explain(lambda u: jax.sharding.reshard(u, P()), partial),
        )
        shardbook.show(partial)
    assert (kinds(made), kinds(summed)) == ([], [("all-reduce", ["x"])])
    assert made.values[-1].unreduced == summed.values[0].unreduced == ["x"]
    assert "unreduced" in capsys.readouterr().out


@pytest.mark.parametrize("passed", [True, False])
def test_a_ref_is_left_as_it_was(mesh, x, passed):
    ref = jax.new_ref(put(np.zeros(4, "f"), mesh))

    def add(ref, v):
        ref[...] += v.sum(0)

    report = explain(add, ref, x) if passed else explain(functools.partial(add, ref), x)
    assert kinds(report) == [("all-reduce", ["x"])] and not ref[...].any()


def test_a_float0_gradient(x):
    gradient = jax.grad(lambda p: (p["w"] ** 2 * p["step"]).sum(), allow_int=True)
    report = explain(jax.jit(gradient), {"w": x, "step": jnp.int32(3)})
    found = {v.name: v for v in report.values}
    assert (found["out['w']"].spec, found["out['step']"].dtype) == ([["x"], []], "float0")


def test_mixed_axis_types():
    mixed = AbstractMesh((4, 2), ("x", "y"), axis_types=(AxisType.Explicit, AxisType.Auto))
    v = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mixed, P(None, "y")))
    assert kinds(explain(lambda v: v @ v.T, v)) == [("all-reduce", ["y"])]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, options: explain(jax.jit(jnp.sum, compiler_options=options), x),
        lambda x, options: explain(
            functools.partial(jax.jit(jnp.sum, compiler_options=options), x)
        ),
        lambda x, options: explain(jnp.sum, x, compiler_options=options),
    ],
)
def test_compiler_options_reach_the_compiler(x, call, tmp_path):
    with pytest.raises(Exception, match="xla_no_such_flag"):
        call(x, {"xla_no_such_flag": "true"})
    assert kinds(call(x, {"xla_dump_to": str(tmp_path)})) == [("all-reduce", ["x"])]
    assert list(tmp_path.iterdir())


def test_static_numpy_scalars(x):
    first_rows = jax.jit(lambda v, n: v[:, :n], static_argnums=1)
    for function in (first_rows, first_rows.__wrapped__):
        assert explain(function, x, np.int64(2)).values[-1].shape == [8, 2]


def test_debug_nans(nb, x):
    with jax.debug_nans(True):
        assert kinds(explain(jnp.sum, x)) == [("all-reduce", ["x"])]
        with pytest.raises(FloatingPointError):
            explain(lambda v: jnp.log(v - 3), x)
        with pytest.raises(FloatingPointError):
            nb.run("%%shard_jit a[x]\nc = jnp.log(a - 3)")
        # As in plain JAX, only the results are checked.
        nb.run("%%shard_map a[x] -> d[x]\nt = jnp.log(a - 3)\nd = jnp.where(a > 3, t, 0)")
    assert "c" not in nb and nb["d"][0, 0] == 0


def test_disable_jit(nb, x):
    with jax.disable_jit():
        cell = nb.report("%%shard_map a[x] -> c[]\nc = lax.psum(a, 'x')")
        assert kinds(explain(jax.jit(jnp.sum), x)) == kinds(cell) == [("all-reduce", ["x"])]
    np.testing.assert_array_equal(nb["c"], nb["a"].reshape(4, 2, 4).sum(0))


def test_the_users_own_dump(tmp_path):
    code = """
        from support import put
        shardbook.setup()
        v = put(np.ones((8, 4), jnp.bfloat16), shardbook.mesh(x=4), 'x')
        print(shardbook.explain(lambda v: v.T @ v, v).collectives[0].dtype)
    """
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_proto"
    assert run_python(code, XLA_FLAGS=flags).strip() == "bfloat16"
    assert list(tmp_path.glob("*shardbook_program*.pb"))


def test_a_machine_with_no_cpu_backend():
    run_python("""
        from jax._src import xla_bridge
        xla_bridge.register_backend_factory('accel', xla_bridge.make_cpu_client, priority=500)
        jax.config.update('jax_platforms', 'accel')
        from support import Notebook
        nb = Notebook()
        nb.run('%mesh x=1', 'a = np.ones(4)', '%%shard_jit a[x]\\nc = a + 1')
        assert nb['c'].tolist() == [2] * 4 and shardbook.explain(jnp.sum, nb['c']).values
    """)


def test_a_divergent_asynchronous_collective(mesh):
    if not hasattr(lax, "psum_scatter_start"):
        pytest.skip("This JAX has no asynchronous collectives.")

    def body(v):
        scatter = lambda: lax.psum_scatter_start(v, "x", tiled=True).done()
        return lax.cond(lax.axis_index("x") == 0, scatter, lambda: v[:1])

    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    report = explain(mapped, jax.ShapeDtypeStruct((16, 8), "float32"))
    assert codes(report) == ["divergent-collective"]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: explain(jnp.sum, (dead := x + 1, dead.delete())[0]),
        lambda x: explain(jnp.sum, x, kwargs=[1]),
        lambda x: explain(jnp.sum, x, compiler_options="fast"),
        lambda x: jax.jit(lambda v: explain(jnp.sum, v))(x),
        lambda x: shardbook.draw(x).save(None),
        lambda x: testing.assert_collectives(explain(jnp.sum, x), counts=["all-reduce"]),
        lambda x: testing.assert_collectives(explain(jnp.sum, x), max_bytes="1kB"),
        lambda x: jax.jit(lambda v: testing.assert_sharding(v, P("x")))(x),
        lambda x: testing.assert_sharding(None, P("x")),
    ],
)
def test_misuse(x, misuse):
    with pytest.raises(ShardbookError):
        misuse(x)


def test_jaxs_errors_keep_the_users_names(nb, x):
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument weights") as caught:
        explain(lambda v, weights: v if weights.sum() > 0 else -v, x, x)
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument b") as in_cell:
        nb.run("%%shard_jit a[x] b\nc = a if b.sum() > 0 else -a")
    assert "shardbook_" not in f"{caught.value}{in_cell.value}"


def test_a_name_error_is_no_sharding_error(nb):
    with pytest.raises(NameError):
        nb.run("%%shard_jit a[x]\nc = a * out_sharding_typo")


def test_entries_are_made_once(x):
    report = explain(jnp.sum, x)
    assert report.values is report.values


def test_an_annotated_mesh_is_no_magic(nb):
    nb.run("mesh: jax.sharding.Mesh = shardbook.mesh(d=2)")
    assert nb["mesh"].axis_names == ("d",)


def test_a_jitted_function_traces_its_scalars(x):
    """With the start a constant, the compiler would move two rows and gather nothing."""
    window = jax.jit(lambda v, start: lax.dynamic_slice_in_dim(v, start, 2))
    assert " all-gather(" in window.lower(x, 2).compile().as_text()
    assert kinds(explain(window, x, 2)) == [("all-gather", ["x"])]


def test_a_token(x):
    assert [v.name for v in explain(lambda v: (lax.create_token(), v), x).values] == ["v", "out[1]"]


def test_column_major_arrays(nb, x):
    by_columns = Format(Layout((1, 0)), x.sharding)
    nb["v"] = v = jax.device_put(x, by_columns)
    function = jax.jit(
        lambda v: v - v.sum(0), in_shardings=by_columns, out_shardings=by_columns, donate_argnums=0
    )
    report = explain(function, v)
    assert kinds(report) == [("all-reduce", ["x"])]
    assert (
        report.memory.aliased == function.lower(v).compile().memory_analysis().alias_size_in_bytes
    )
    for signature in ("v", "v[y]"):
        nb.run(f"%%shard_jit {signature} --check\nc = v + 1")
        np.testing.assert_array_equal(nb["c"], arange(8, 4) + 1)
