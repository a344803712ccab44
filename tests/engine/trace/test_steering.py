import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import shaped

from shardbook.engine.functions import trace_function
from shardbook.engine.trace.steering import a_callback_steers_a_loop

hidden = jax.extend.core.Primitive("hidden")
hidden.def_abstract_eval(lambda v, **_: v)


def called(v):
    return jax.pure_callback(abs, v, v)


def until_large(step, v):
    return lax.while_loop(lambda v: v[0] < 9, step, v)


def counted(step, v, count=3):
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1])), (0, v))[1]


def through_a_ref(v):
    ref = jax.new_ref(v)
    ref[...] = called(v)
    return until_large(jnp.exp, ref[...])


def in_an_odd_body(v):
    return hidden.bind(v, jaxpr=jax.make_jaxpr(lambda u, _: until_large(called, u))(v, v))


BLOCKS = {
    "no loop": (called, False),
    "a counted loop": (lambda v: counted(called, v), False),
    "a count from the device's index": (lambda v: counted(called, v, lax.axis_index("x")), False),
    "after the loop": (lambda v: called(until_large(jnp.exp, v)), False),
    "in the carry": (lambda v: until_large(called, v), True),
    "before the loop": (lambda v: until_large(jnp.exp, jax.jit(called)(v)), True),
    "the count, after a sum": (lambda v: counted(jnp.sin, v, lax.psum(called(v), "x")[0]), True),
    "a step later": (lambda v: lax.while_loop(lambda s: s[0][0] < 9, lambda s: (s[1], called(v)), (v, v))[0], True),
    "a library's primitive": (lambda v: until_large(hidden.bind, v), True),
    "inside a solver": (lambda v: until_large(jnp.exp, jax.scipy.sparse.linalg.cg(called, v)[0]), True),
    "a solver's own loop": (lambda v: jax.scipy.sparse.linalg.cg(called, v)[0], True),
    "a solver with no loop": (lambda v: lax.custom_linear_solve(abs, v, lambda _, u: called(u)), False),
    "in a body that cannot be followed": (in_an_odd_body, True),
    "beside a solver": (lambda v: called(until_large(jnp.exp, v)) + jnp.linalg.solve(jnp.diag(v), v), False),
    "through a Ref": (through_a_ref, True),
}  # fmt: skip


def steers(mesh, block, then=lambda v: v):
    mapped = jax.shard_map(
        block, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False
    )
    program = trace_function(
        lambda v: then(mapped(v)), [shaped(mesh, (8,), "x", dtype="float32")], {}
    )
    return a_callback_steers_a_loop(program.sites)


@pytest.mark.parametrize("name", BLOCKS)
def test_only_a_condition_that_a_callback_can_reach_counts(mesh, name):
    block, expected = BLOCKS[name]
    assert steers(mesh, block) == expected


def test_a_loop_outside_the_shard_map_counts_too(mesh):
    assert steers(mesh, called, lambda v: until_large(jnp.exp, v))
    assert not steers(mesh, called, lambda v: counted(jnp.exp, v))
