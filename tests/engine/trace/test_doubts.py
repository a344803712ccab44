"""Predicates of which only a run can tell whether devices agree. Such runs are made apart."""

import jax
import jax.numpy as jnp
import lineax
import pytest
from jax import lax
from support import run_python, shaped

from shardbook.engine.functions import trace_function
from shardbook.engine.trace.doubts import first_doubt

ROWS, WHOLE = jax.P("x"), jax.P()


def mapped(block, given=ROWS, result=ROWS):
    return jax.shard_map(block, in_specs=given, out_specs=result, check_vma=False)


def summed_if(value, a):
    return lax.cond(value > 0, lambda: lax.psum(a, "x"), lambda: a)


def own_sum(a):
    return mapped(jnp.sum, result=WHOLE)(a)


def total(a):
    return mapped(lambda a: lax.psum(a.sum(), "x"), result=WHOLE)(a)


def through_a_ref(value):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = value
    return ref[...]


def given_to(block, value, a):
    return mapped(block, (WHOLE, ROWS))(value, a)


def solved(value, _):
    def times(v):
        return v + lax.pmean(v, "x")

    b = jnp.full(2, value)
    operator = lineax.FunctionLinearOperator(times, b, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, b, lineax.CG(1e-6, 1e-6), throw=False).value


PROGRAMS = {
    "a loop outside": (lambda a: lax.while_loop(lambda a: own_sum(a) < 9, jnp.exp, a), "shard_map"),
    "a branch outside": (lambda a: lax.cond(own_sum(a) > 0, jnp.sort, jnp.exp, a), "shard_map"),
    "a later map": (lambda a: given_to(summed_if, own_sum(a), a), "shard_map"),
    "through a later map": (lambda a: lax.cond(mapped(abs, WHOLE, WHOLE)(own_sum(a)) > 0, jnp.sort, abs, a), "shard_map"),
    "a Ref": (lambda a: mapped(lambda a: summed_if(through_a_ref(a.sum()), a))(a), "get"),
    "a Lineax solve": (lambda a: given_to(solved, own_sum(a), a), "shard_map"),
    "a total": (lambda a: lax.while_loop(lambda a: total(a) < 9, jnp.exp, a), None),
    "combined later": (lambda a: given_to(lambda v, a: summed_if(lax.pmax(v, "x"), a), own_sum(a), a), None),
    "no collective": (lambda a: given_to(lambda v, a: lax.cond(v > 0, abs, jnp.exp, a), own_sum(a), a), None),
    "a counted loop": (lambda a: lax.fori_loop(0, 3, lambda _, a: a + own_sum(a), a), None),
    "split again": (lambda a: lax.cond(given_to(jnp.add, own_sum(a), a).sum() > 0, jnp.sort, abs, a), None),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_an_unproved_predicate_around_a_collective_is_in_doubt(mesh, name):
    function, origin = PROGRAMS[name]
    with jax.set_mesh(mesh):
        program = trace_function(function, [shaped(mesh, (8,), "x", dtype="float32")], {})
    doubt = first_doubt(program.sites)
    assert (doubt and doubt.value.origin.primitive) == origin


HALVING = """
        from support import Notebook
        nb = Notebook()
        nb.run('%mesh x=4 --platform cpu', '''
        def halve(u):
            u = u / 2 + 0 * lax.ppermute(u, 'x', [(0, 1), (1, 0)])
            return u, combine(u.max())
        step = jax.shard_map(halve, in_specs=jax.P('x'), out_specs=(jax.P('x'), jax.P()), check_vma=False)
        combine = abs
        ''')
        cell = '%%shard_jit u[x]\\nv = lax.while_loop(lambda s: s[1] > 1, lambda s: step(s[0]), (u, 9.0))[0]'
"""


def test_a_run_is_refused_only_if_the_devices_really_part():
    said = run_python(f"""{HALVING}
        nb.run('u = np.float32([8, 8, 8, 8])', cell)
        assert nb['v'].tolist() == [1, 1, 1, 1]
        try:
            nb.run('u = np.float32([2, 4, 8, 16])', cell)
        except shardbook.ShardbookError as error:
            print(error)
        nb.run("combine = lambda v: jax.lax.pmax(v, 'x')", cell)
        assert nb['v'].tolist() == [1 / 8, 1 / 4, 1 / 2, 1]
    """)
    assert "The loop on line 2 depends on a result that the shard_map on line 2 calls" in said
    assert "return u, combine(u.max())" in said
    assert "jax.lax.pmax(…, 'x')" in said and "--allow-divergent" in said
    assert "threads" not in said


def test_with_more_devices_than_threads_neither_cause_is_ruled_out():
    said = run_python(f"""{HALVING}
        from shardbook.engine.execute import rehearsal
        rehearsal.WORKER_THREADS = 2
        try:
            nb.run('u = np.float32([2, 4, 8, 16]).repeat(256)', cell)
        except shardbook.ShardbookError as error:
            print(error)
    """)
    assert "The loop on line 2 depends on" in said and "took different ways" not in said
    assert "used up its 2 threads" in said and "--plan" in said
