"""Each fails when JAX changes something that it never promised, and that shardbook relies on."""

import inspect
import re

import jax
import jax.ad_checkpoint
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax._src.lax import parallel
from jax._src.sharding_impls import GSPMDSharding
from jax.experimental import pallas as pl
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.interpreters import mlir
from support import arange, put

from shardbook.engine.interop import internals, jaxprs, kernels, versions
from shardbook.engine.reflect import syntax


def equations(function, *args):
    return list(jaxprs.walk(jax.make_jaxpr(function)(*args)))


def only(name, function, *args):
    (found,) = (e for e in equations(function, *args) if e.primitive.name == name)
    return found


def mapped(body, mesh, **options):
    return jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options)


def seen_while_lowering(look, program):
    """``program`` takes a function to call where ``look`` is to see the lowering context."""
    seen, primitive = [], core.Primitive("look")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lambda ctx, x: [seen.append(look(ctx)) or x], cacheable=False)
    jax.jit(program(primitive.bind)).lower(np.ones(8, "float32"))
    return seen


def test_scopes_and_recomputation_are_told_from_the_name_stack():
    @jax.checkpoint
    def layer(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            return jnp.sin(jnp.sin(x))

    sines = [e for e in equations(jax.grad(layer), 1.0) if e.primitive.name == "sin"]
    assert [internals.is_recomputed(e) for e in sines] == [False, False, True]
    assert all(internals.named_scopes(e)[-2:] == ["outer", "inner"] for e in sines)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_kernels_copy_names_its_device_last(is_remote):
    def kernel(source, result, sent, received):
        if is_remote:
            pltpu.make_async_remote_copy(source, result, sent, received, device_id=(1,)).start()
        else:
            pltpu.make_async_copy(source, result, sent).start()

    x = np.ones((8, 128), "float32")
    shape, semaphores = jax.ShapeDtypeStruct(x.shape, x.dtype), [pltpu.SemaphoreType.DMA] * 2
    call = only(
        kernels.KERNEL, pl.pallas_call(kernel, out_shape=shape, scratch_shapes=semaphores), x
    )
    assert kernels.communicates(call) == is_remote and kernels.name_of(call) == "kernel"


def test_every_collective_of_this_jax_is_known():
    names = {p.name for p in vars(parallel).values() if isinstance(p, core.Primitive)}
    local = {"axis_index", *internals.CASTS}
    # A done follows its start on every device that made the start.
    waiting = {name for name in names - local if not name.endswith("_done")}
    assert {"psum", "all_gather", "ppermute"} <= waiting
    assert waiting - set(internals.COLLECTIVE_KINDS) == set()


@pytest.mark.parametrize(
    ("call", "public", "kind"),
    [
        (lambda v: lax.psum(v, "x"), "psum", "all-reduce"),
        (lambda v: lax.pmax(v, "x"), "pmax", "all-reduce"),
        (lambda v: lax.all_gather(v, "x"), "all_gather", "all-gather"),
        (lambda v: lax.psum_scatter(v, "x"), "psum_scatter", "reduce-scatter"),
        (lambda v: lax.all_to_all(v, "x", 0, 0), "all_to_all", "all-to-all"),
        (lambda v: lax.ppermute(v, "x", [(0, 1)]), "ppermute", "collective-permute"),
    ],
)
@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives_by_name(mesh, call, public, kind, check_vma):
    found = equations(mapped(lambda v: call(v).reshape(-1), mesh, check_vma=check_vma), arange(16))
    (equation,) = (e for e in found if e.primitive.name in internals.COLLECTIVE_KINDS)
    name = equation.primitive.name
    assert (internals.public_name(name), internals.COLLECTIVE_KINDS[name]) == (public, kind)
    assert jaxprs.collective_axes(equation) == ("x",)


def test_callbacks_by_name():
    def calls(v):
        jax.debug.print("{}", v)
        jax.debug.callback(print, v)
        jax.debug.inspect_array_sharding(v, callback=print)
        return jax.pure_callback(abs, v, v), jax.experimental.io_callback(abs, v, v)

    assert {e.primitive.name for e in equations(calls, arange(2))} == internals.CALLBACKS


def test_the_names_and_parameters_that_the_engine_reads(mesh):
    def body(v):
        sizes = jnp.zeros(4, int) * lax.axis_index("x")
        v = lax.ragged_all_to_all(v, v, sizes, sizes, sizes, sizes, axis_name="x")
        return v + jax.random.bits(jax.random.key(0))

    def program(v):
        v = lax.with_sharding_constraint(jax.device_put(v), jax.NamedSharding(mesh, P("x")))
        v = lax.while_loop(lambda c: c[0] < 3, jnp.exp, jax.jit(mapped(body, mesh))(v))
        return buffer_callback(print, v)(lax.stop_gradient(v))

    found = {e.primitive.name: set(e.params) for e in equations(program, arange(8))}
    read = {
        "jit": "jaxpr in_shardings out_shardings out_layouts donated_invars compiler_options_kvs",
        "shard_map": "jaxpr mesh in_specs out_specs check_vma",
        "while": "cond_jaxpr cond_nconsts body_nconsts",
        "ragged_all_to_all": "axis_name axis_index_groups",
        "axis_index": "axis_name",
        internals.CONSTRAINT: "sharding",
        internals.BUFFER_CALLBACK: "callback",
        internals.RANDOM_BITS: "",
    }
    assert {name: set(keys.split()) - found[name] for name, keys in read.items()} == {
        name: set() for name in read
    }
    assert found.keys() & internals.PLACING == {internals.CONSTRAINT, "device_put"}
    assert found.keys() & internals.IDENTITIES == {"stop_gradient", "device_put"}


def test_what_only_relabels(mesh):
    def relabel(v):
        v = lax.stop_gradient(v.astype("float16").T.reshape(1, 8).squeeze(0).copy())
        v = lax.with_sharding_constraint(v, jax.NamedSharding(mesh, P("x")))
        return jax.ad_checkpoint.checkpoint_name(v, "saved")

    names = [e.primitive.name for e in equations(relabel, arange(2, 4))]
    assert len(names) >= 7 and set(names) <= internals.RELABELLING


def test_marking_a_value_as_varying_is_a_cast(mesh):
    body = lambda v: versions.vary(v, ["y"])
    function = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P(("x", "y")))
    cast = only(internals.VARY, function, arange(8))
    assert cast.params["axes"] == ("y",) and internals.VARY in internals.CASTS


def test_a_rewritten_jaxpr_runs():
    table = jnp.arange(3.0)
    closed = jax.make_jaxpr(lambda v: -(v + table))(1.0)
    (variable,) = closed.eqns[-1].invars
    same = closed.eqns[-1].replace(primitive=lax.abs_p, invars=[variable])
    changed = internals.with_equations(closed, [*closed.eqns[:-1], same], closed.effects)
    assert core.jaxpr_as_fun(changed)(-5.0)[0].tolist() == [5, 4, 3]
    opened = core.ClosedJaxpr(internals.constants_as_inputs(closed), [])
    assert core.jaxpr_as_fun(opened)(2 * table, 1.0)[0].tolist() == [-1, -3, -5]


def test_the_bodies_of_control_flow():
    def program(v):
        v = lax.scan(lambda c, _: (jnp.sin(c), None), v, None, length=2)[0]
        v = lax.while_loop(lambda c: c < 3, jnp.exp, v)
        v = lax.cond(v > 0, jnp.cos, jnp.tan, v)
        return jax.checkpoint(jnp.tanh)(jax.jit(lambda c: jnp.log(c))(jax.nn.relu(v)))

    names = {e.primitive.name for e in equations(program, 1.0)}
    assert names >= {
        "scan",
        "while",
        "cond",
        "jit",
        "sin",
        "lt",
        "exp",
        "cos",
        "tan",
        "tanh",
        "log",
        "max",
    }


def test_manual_axes(mesh):
    assert internals.manual_axes(only("shard_map", mapped(abs, mesh), arange(8))) == {"x", "y"}
    partly = jax.jit(mapped(abs, mesh, axis_names={"x"}))
    assert internals.manual_axes(only("shard_map", partly, arange(8))) == {"x"}
    assert internals.is_partly_manual(only("shard_map", partly, arange(8)))
    assert not internals.is_partly_manual(only("shard_map", mapped(abs, mesh), arange(8)))


def test_scan_arity():
    def program(k, xs):
        return lax.scan(lambda c, x: ((c[0] + k * x, c[1] * x), x + 1), (k, k), xs)

    assert internals.scan_arity(only("scan", program, 1.0, arange(3))) == (1, 2)


def test_jaxs_own_functions_are_told_from_the_users():
    assert internals.is_jax_function(only("jit", lambda v: jnp.where(v > 0, v, 0), arange(2)))
    assert not internals.is_jax_function(only("jit", jax.jit(lambda v: -v), arange(2)))


def test_scopes():
    sine = only("sin", jax.named_scope("layer")(lax.sin), 1.0)
    assert internals.scopes_of(internals.with_scope(sine, "mark")) == "layer/mark"
    found = equations(jax.grad(lax.sin), 1.0)
    assert [e.primitive.name for e in found if internals.is_transposed(e)] == ["mul"]


def test_frames_end_where_the_trace_began():
    def inner(v):
        return lax.sin(v)

    def outer(v):
        return inner(v)

    equation = only("sin", outer, 1.0)
    here = [(c, at) for c, at in internals.frames(equation) if c.co_filename == __file__]
    assert [(c.co_name, syntax.expression_at(c, at).source.line) for c, at in here] == [
        (function.__name__, inspect.getsourcelines(function)[1] + 1) for function in (inner, outer)
    ]


def test_grads_seed_is_told_from_a_chosen_cotangent(mesh):
    def seeds(differentiate):
        body = lambda v: differentiate(lambda w: (w * v).sum())(jnp.ones(2)) * v
        found = equations(mapped(body, mesh), arange(8))
        return sum(e.primitive.name == "pvary" and internals.seeds_grad(e) for e in found)

    def by_vjp(function):
        return lambda w: jax.vjp(function, w)[1](versions.vary(jnp.float32(1), ["x"]))[0]

    assert (seeds(jax.grad), seeds(by_vjp)) == (1, 0)


@pytest.mark.parametrize(
    ("program", "trips"),
    [
        (lambda look: look, 1),
        (lambda look: lambda v: lax.fori_loop(0, 5, lambda i, c: look(c), v), 5),
        (lambda look: lambda v: lax.map(lambda row: lax.map(look, row), v.reshape(2, 4)), 8),
        (lambda look: lambda v: lax.while_loop(lambda c: c[0] < 3, look, v), None),
    ],
)
def test_loop_trips(program, trips):
    assert seen_while_lowering(lambda ctx: internals.loop_trips(), program) == [trips]


def test_the_lowering_context_in_nested_shard_maps(mesh):
    def look(ctx):
        manual = internals.with_all_axes_manual(ctx).module_context.axis_context.manual_axes
        return dict(internals.lowering_mesh(ctx).shape), manual

    def program(call):
        inner = jax.shard_map(call, in_specs=P(), out_specs=P(), axis_names={"y"})
        return mapped(inner, mesh, axis_names={"x"})

    assert seen_while_lowering(look, program) == [({"x": 4, "y": 2}, {"x", "y"})]


def test_invented_axes(mesh):
    tiles = jax.NamedSharding(mesh, P("x", "y"))._to_xla_hlo_sharding(2)
    unnamed = GSPMDSharding(list(mesh.devices.flat), tiles)
    text = jax.jit(abs).lower(jax.device_put(arange(4, 2), unnamed)).as_text()
    axes = re.findall(r'"(\w+)"=\d', text)
    assert axes and all(map(internals.is_invented_axis, axes))
    assert not internals.is_invented_axis("x")


def test_sharding_type_errors():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    rows, columns = put(arange(2, 2), mesh, "x"), put(arange(2, 2), mesh, None, "x")
    for refused in (lambda: rows + columns, lambda: columns @ rows):
        with jax.set_mesh(mesh), pytest.raises(Exception) as caught:  # noqa: B017
            refused()
        assert internals.is_sharding_type_error(caught.value)


def test_an_executables_nan_error():
    with jax.debug_nans(True), pytest.raises(Exception) as caught:  # noqa: B017
        jax.jit(jnp.log).lower(-1.0).compile()(-1.0)
    assert internals.is_nan_error(caught.value) and "nan" in caught.value.args


def test_jit_settings():
    def function(v, n, *, mode):
        return v

    options = {"xla_cpu_enable_fast_math": False}
    jitted = jax.jit(
        function, static_argnums=1, static_argnames=["n", "mode"], compiler_options=options
    )
    assert internals.jit_settings(jitted) == (function, (1,), ("n", "mode"), options, (), ())
    donating = internals.jit_settings(jax.jit(function, donate_argnums=0))
    assert (donating.donated_positions, donating.donated_names) == ((0,), ("v",))
    assert internals.jit_settings(function) is None


def test_a_failed_callback_is_raised_once():
    def fail(_):
        raise RuntimeError("boom")

    def program(v):
        jax.debug.callback(fail, v)
        return v

    with pytest.raises(Exception, match="boom"):
        jax.jit(program)(1.0)
        internals.wait_for_callbacks()
    internals.drop_earlier_failures()
    jax.effects_barrier()


def test_separate_cpus_leave_the_backend_alone():
    before, devices = jax.devices("cpu"), internals.separate_cpus(12)
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("d",)), P("d"))
    lowered = jax.jit(jnp.sum).lower(jax.ShapeDtypeStruct((24,), "float32", sharding=sharding))
    assert "all-reduce" in lowered.compile().as_text() and jax.devices("cpu") == before


def test_a_jit_without_its_compiler_options():
    jitted = jax.jit(lambda v, n: v * n, static_argnums=1, compiler_options={"no_such_flag": 1})
    bare = internals.without_compiler_options(jitted)
    assert bare(2.0, 3) == 6 and internals.jit_settings(bare).static_positions == (1,)


def test_an_equation_takes_todays_mesh(mesh):
    with jax.set_mesh(mesh):
        equation = only("sin", lax.sin, 1.0)
    for each, axes in ((equation, ("x", "y")), (internals.in_present_context(equation), ())):
        with each.ctx.manager:
            assert jax.sharding.get_abstract_mesh().axis_names == axes


def test_a_written_sum_is_told_from_a_gradients(mesh):
    @jax.custom_vjp
    def summed_backwards(w):
        return versions.vary(w, ["x"])

    summed_backwards.defvjp(lambda w: (summed_backwards(w), None), lambda _, g: (lax.psum(g, "x"),))

    def is_written(use):
        body = lambda v: jax.grad(lambda w: (use(w) * v).sum())(jnp.ones(2)) * v
        return internals.is_written(only(internals.CHECKED_SUM, mapped(body, mesh), arange(8)))

    assert is_written(summed_backwards) and not is_written(lambda w: w)


def test_a_narrowed_copy_follows_its_array():
    table = np.ones(4)
    kept = jax.make_jaxpr(lambda v: v * table)(1.0)
    table[0] = 5
    internals.refresh_narrowed_copy(table)
    assert jax.jit(lambda v: v * table)(1.0)[0] == 5 and kept.eqns


def test_lowering_with_devices_and_without_axis_names(mesh):
    def look(ctx):
        bare, found = internals.without_axis_names(ctx)
        return bare.module_context.axis_context.abstract_mesh, found

    def program(call):
        def function(v):
            v = lax.with_sharding_constraint(v, jax.NamedSharding(mesh, P("x")))
            internals.lower_with_devices(call.__self__)
            return call(v)

        return function

    with jax.set_mesh(mesh):
        assert seen_while_lowering(look, program) == [(None, mesh)]


def test_an_equation_under_vmap_has_its_frame():
    def inner(v):
        return lax.sin(v)

    def outer(v):
        return jax.vmap(inner)(v)

    sine = only("sin", outer, arange(2, 2))
    names = [
        "vmap" if internals.is_vmap(code) else code.co_name for code, _ in internals.frames(sine)
    ]
    assert [name for name in names if name in ("inner", "vmap", "outer")] == [
        "inner",
        "vmap",
        "outer",
    ]


def test_a_primitives_parameters_can_be_changed_for_a_while():
    power = only("integer_pow", lambda v: v**2, arange(2)).primitive
    with internals.intercepting(power, lambda bind, x, y: bind(x, y=3)):
        assert lax.integer_pow(2.0, 2) == 8
    assert lax.integer_pow(2.0, 2) == 4


def test_a_jaxpr_takes_other_results():
    closed = jax.make_jaxpr(lambda v: (v + 1, v * 3))(1.0)
    swapped = internals.with_results(closed, closed.jaxpr.outvars[::-1])
    assert core.jaxpr_as_fun(swapped)(2.0) == [6, 3]


def test_the_arguments_that_a_lowering_reads():
    assert internals.arguments_read(jax.jit(lambda a, b, c: b + c).lower(1, 2, 3)) == [1, 2]


def test_a_mesh_that_is_typed_as_an_abstract_one():
    kinds = (jax.sharding.AxisType.Explicit,)
    real, abstract = (
        jax.make_mesh((8,), ("x",), kinds),
        jax.sharding.AbstractMesh((8,), ("x",), kinds),
    )
    twin = internals.typed_as(real, abstract)
    for mesh, typed in (real, real.abstract_mesh), (twin, abstract), (real, real.abstract_mesh):
        shape = jax.ShapeDtypeStruct((8,), "int8", sharding=jax.NamedSharding(mesh, jax.P("x")))
        assert jax.make_jaxpr(lambda x: x)(shape).out_avals[0].sharding.mesh == typed
    assert twin != real and (twin.devices == real.devices).all()


def test_a_jit_without_its_in_shardings_keeps_the_rest(mesh):
    rows, columns = (jax.NamedSharding(mesh, jax.P(axis)) for axis in "xy")
    jitted = jax.jit(lambda x: x + 1, in_shardings=rows, out_shardings=rows)
    array = jax.device_put(np.ones(8), columns)
    with pytest.raises(ValueError, match="[Ss]harding"):
        jitted(array)
    assert internals.without_in_shardings(jitted)(array).sharding == rows
