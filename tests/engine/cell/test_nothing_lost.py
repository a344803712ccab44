"""Whatever fails, the user keeps their results and their variables, and shardbook keeps none."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support import codes, html_of, open_tab, run_python

from shardbook import ShardbookError
from shardbook.analysis import findings
from shardbook.engine.read import description

CELL = "%%shard_map a[x, y] b[y, _] -> c[x, _]\npart = a @ b\nc = lax.psum(part, 'y')"


def fail(*_, **__):
    raise RuntimeError("injected")


def assert_contained(nb, contained_faults, cell=CELL):
    report = nb.report(cell)
    np.testing.assert_array_equal(nb["c"], nb["a"] @ nb["b"])
    assert contained_faults
    contained_faults.clear()
    return report


@pytest.mark.parametrize("part", description.READERS)
def test_a_failing_reader_costs_its_part(nb, monkeypatch, contained_faults, part):
    monkeypatch.setitem(description.READERS, part, fail)
    report = assert_contained(nb, contained_faults)
    said = [f.message for f in report.findings if f.code == "incomplete-report"]
    assert any(part in message and "injected" in message for message in said)
    assert bool(report.collectives) == (part != "the communication")
    assert bool(report.values) == (part != "the arrays")


@pytest.mark.parametrize("code", [c for c in findings.RULES if c != "incomplete-report"])
def test_a_failing_rule_costs_its_findings(nb, monkeypatch, contained_faults, code):
    monkeypatch.setitem(findings.RULES, code, findings.RULES[code]._replace(find=fail))
    report = assert_contained(nb, contained_faults)
    (finding,) = report.findings
    assert finding.code == "incomplete-report" and code in finding.message and report.collectives


@pytest.mark.parametrize(
    "view", ["heading", "_arrays", "by_line", "estimate_lines", "_rest_of_memory"]
)
def test_a_failing_section_leaves_the_others(nb, monkeypatch, contained_faults, view):
    monkeypatch.setattr(f"shardbook.views.pages.report.{view}", fail)
    assert_contained(nb, contained_faults)
    assert "injected" in nb.pictures[0] and "Memory per device" in nb.pictures[0]


@pytest.mark.parametrize(
    ("tab", "name"),
    [
        ("Arrays", "widgets.panels.inspector"),
        ("Line by line", "widgets.panels._stepper"),
        ("Data movement", "pages.movement.collective_document"),
        ("Memory", "pages.memory.memory_page"),
        ("What if", "widgets.what_if.WhatIf"),
    ],
)
def test_a_failing_panel_says_so(nb, monkeypatch, contained_faults, tab, name):
    monkeypatch.setattr(f"shardbook.views.{name}", fail)
    nb.run(CELL)
    open_tab(nb.widget, tab)
    assert "injected" in html_of(nb.widget) and "all-reduce" in html_of(nb.widget)
    contained_faults.clear()


@pytest.mark.parametrize(
    "name",
    [
        "engine.execute.execution.memory_of",
        "engine.execute.probes.Probe.run",
        "engine.read.description.preview_readers",
        "engine.cell.plain_jax.plain_jax",
        "api.cells.Replanner.of",
        "api.sightings.flush",
        "views.pages.report.answer",
        "views.pages.report.summaries",
        "views.widgets.panels.report_widget",
        "views.widgets.output.publish",
    ],
)
def test_any_other_failure_after_the_run_is_told(nb, monkeypatch, contained_faults, name):
    nb.run(CELL, "del c")
    monkeypatch.setattr(f"shardbook.{name}", fail)
    assert_contained(nb, contained_faults)
    assert "injected" in "".join([*nb.pictures, nb.captured.stderr, html_of(nb.widget)])


def test_a_failing_check_is_told(nb, monkeypatch, contained_faults):
    monkeypatch.setattr("shardbook.engine.cell.checking.check", fail)
    report = assert_contained(nb, contained_faults, "%%shard_jit a[x] --check\nc = a @ b")
    assert codes(report) == ["incomplete-report"]


OBJECTS = """
import collections, dataclasses
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class S:
    step: int
    w: object
@dataclasses.dataclass(slots=True)
class Slots:
    n: int
def counter():
    n = 0
    def count(by=1):
        nonlocal n
        n += by
        return n
    return count
s, plain, slots, count = S(0, jnp.ones(2)), S(0, 0.0), Slots(0), counter()
d, seen, queue = {'p': 1, 'q': 2}, {1}, collections.deque([1])
"""


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ("s.step += 1", "s.step == 0"),
        ("plain.step += 1", "plain.step == 0"),
        ("slots.n += 1", "slots.n == 0"),
        ("count()", "count() == 1"),
        ("d['p'] = d.pop('p')", "list(d) == ['p', 'q']"),
        ("d.pop('p')", "list(d.items()) == [('p', 1), ('q', 2)]"),
        ("seen.add(2)", "seen == {1}"),
        ("queue.appendleft(0)", "list(queue) == [1]"),
        ("del d", "d"),
    ],
)
def test_a_failure_is_rolled_back(nb, change, check):
    with pytest.raises(ZeroDivisionError):
        nb.run(OBJECTS, f"%%shard_jit a[x]\n{change}\n1 / 0")
    assert eval(check, nb.shell.user_ns)


@pytest.mark.parametrize(
    ("line", "check"),
    [("count(a.sum())", "count() == 1"), ("slots.n = a.sum()", "slots.n == 0")],
)
def test_no_tracer_stays_in_a_closure_or_a_slot(nb, line, check):
    with pytest.raises(ShardbookError, match="traced value"):
        nb.run(OBJECTS, f"%%shard_jit a[x]\n{line}")
    assert eval(check, nb.shell.user_ns)


def test_rollback_leaves_what_another_thread_set(nb):
    nb.run("""
        import threading
        go, done, log, d, n = threading.Event(), threading.Event(), [], {'own': 0}, 0
        def work():
            global n, fresh
            go.wait()
            log.append('theirs')
            d['theirs'] = n = fresh = 1
            done.set()
        worker = threading.Thread(target=work)
        worker.start()
    """)
    with pytest.raises(ZeroDivisionError):
        nb.run("%%shard_jit a[x]\nd['own'] = len(log) + n + 1\ngo.set()\ndone.wait()\n1 / 0")
    nb["worker"].join()
    assert (nb["log"], nb["d"], nb["n"], nb["fresh"]) == (["theirs"], {"own": 0, "theirs": 1}, 1, 1)
    assert sys.getprofile() is None


def test_a_cell_keeps_no_copy_and_no_reference(nb):
    nb.run("ds = {'x': [np.ones(2**20, 'f') for _ in range(4)], 'n': 3}", "%%shard_jit a\nc = a")
    tracemalloc.start()
    try:
        nb.run(*(f"%%shard_jit a[x]\nc{n} = a * ds['n']" for n in range(3)))
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    reference = weakref.ref(nb["ds"]["x"][0])
    nb.run("del ds")
    gc.collect()
    assert kept < 4 * 2**20 and reference() is None


def test_a_long_list_is_not_walked(nb):
    nb.run("""
        looks = []
        @jax.tree_util.register_pytree_node_class
        class Row:
            def tree_flatten(self): return looks.append(1) or (), None
            @classmethod
            def tree_unflatten(cls, *_): return cls()
        rows = [Row() for _ in range(20_000)]
    """)
    nb.run("%%shard_jit a[x]\nc = a * len(rows)")
    assert nb["c"][0, 1] == 20_000 and nb["looks"] == []


def test_a_callbacks_error_ends_with_its_cell(nb):
    for call in ("c = jax.pure_callback(boom, a, a)", "jax.debug.callback(boom, a)"):
        with pytest.raises(Exception, match="boom"):
            nb.run("def boom(v): raise RuntimeError('boom')", f"%%shard_jit a[x]\n{call}")
        nb.run("%%shard_jit a[x]\nd = a @ b")
        np.testing.assert_array_equal(nb["d"], nb["a"] @ nb["b"])


def test_a_callback_that_raises_leaves_no_device_waiting():
    run_python("""
        import equinox as eqx, pytest
        from jax.experimental import io_callback
        from jax.interpreters import mlir
        from support import put
        mesh = shardbook.mesh(x=8)
        x, later = put(np.arange(64, dtype='f'), mesh, 'x'), []
        def on_the_first(v):
            if np.min(v) == 0:
                raise KeyError('boom')
            return v
        def checked(v):
            jax.debug.callback(on_the_first, v)
            return v
        def summed(f):
            spec = jax.P('x')
            body = lambda v: jax.lax.psum(f(v), 'x')
            return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        def twice(v):
            return io_callback(later.append, None, io_callback(on_the_first, v, v) + v)
        pure = lambda v: jax.pure_callback(on_the_first, v, v) + v
        asserted = lambda v: eqx.error_if(v, v.min() == 0, 'boom') + v
        hidden = jax.extend.core.Primitive('hidden')
        hidden.def_abstract_eval(lambda v: v)
        mlir.register_lowering(hidden, mlir.lower_fun(pure, multiple_results=False))
        for f in pure, twice, summed(pure), summed(checked), asserted, hidden.bind:
            with pytest.raises(jax.errors.JaxRuntimeError, match='boom') as caught:
                shardbook.explain(f, x)
            assert 'boom' in str(caught.value.__cause__) and later == []
            assert shardbook.explain(f, x + 1).collectives
            later.clear()
    """)


def test_a_callback_with_another_result_than_declared_leaves_no_device_waiting():
    run_python("""
        import pytest
        from support import Notebook
        nb = Notebook()
        nb.run('%mesh x=8', 'a = np.arange(16, dtype="f")')
        whole = '%%shard_jit a[x] -> c\\nc = (jax.pure_callback({}, a, a) * a).sum()'
        blocks = '%%shard_map a[x] -> c[] --no-check-vma\\nc = lax.psum(jax.pure_callback({}, a, a), "x")'
        counted = blocks.replace('lax.psum(', 'lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, lax.psum(') + '), (0, a))[1]'
        for cell, said in [
            (whole.format('lambda v: np.ones(2, "f")'), r'float32.2., but is declared to give float32.16'),
            (whole.format('lambda v: np.ones(16, "i")'), r'returns int32.16'),
            (blocks.format('lambda v: np.trim_zeros(np.array(v))'), "one device's block"),
            (counted.format('lambda v: np.trim_zeros(np.array(v))'), "one device's block"),
        ]:
            with pytest.raises(jax.errors.JaxRuntimeError, match=said):
                nb.run(cell)
        nb.run(whole.format('lambda v: np.ones(16, "float64")'))
        assert nb['c'] == 120
    """)


def test_no_zeros_stand_in_for_a_callback_where_they_could_keep_a_loop_going():
    run_python("""
        import pytest
        from support import Notebook
        nb = Notebook()
        nb.run('%mesh x=8', 'a = np.ones(8, "f")', 'def boom(v): raise KeyError("boom")')
        loop = 'lax.while_loop(lambda v: v[0] < 9, lambda v: jax.pure_callback(boom, v, v), a)'
        with pytest.raises(Exception, match='boom'):
            nb.run('%%shard_map a[x] -> c[x] --no-check-vma\\nc = ' + loop)
    """)


def test_threads_take_turns():
    run_python("""
        import os, threading
        from support import put
        x = put(np.ones((8, 8), 'f'), shardbook.mesh(x=8), 'x')
        stderr, heard = os.fstat(2).st_ino, [[], [], []]
        def job(i):
            for j in range(3):
                def f(v):
                    jax.debug.callback(lambda k: heard[i].append(int(k)), jnp.int32(i))
                    return (v * j).sum(0)
                assert shardbook.explain(f, x).collectives
        threads = [threading.Thread(target=job, args=(i,)) for i in range(3)]
        [t.start() for t in threads], [t.join() for t in threads]
        assert heard == [[i] * 3 for i in range(3)] and os.fstat(2).st_ino == stderr
    """)


def test_planning_on_more_devices_leaves_arrays_usable():
    run_python("""
        from support import Notebook, put
        nb = Notebook()
        x = nb['x'] = put(np.ones(64, 'f'), shardbook.mesh(x=8), 'x')
        sharding = jax.NamedSharding(jax.sharding.AbstractMesh((16,), ('d',)), P('d'))
        planned = shardbook.explain(jnp.sum, jax.ShapeDtypeStruct((64,), 'float32', sharding=sharding))
        cell = nb.report('%%shard_jit x[d] --mesh "d=32" --plan\\nc = x.sum()')
        assert [len(r.collectives[0].groups[0]) for r in (planned, cell)] == [16, 32]
        assert (x + put(np.ones(64, 'f'), shardbook.mesh(x=8), 'x')).sum() == 128
        assert jax.device_count() == 8
    """)


def test_a_small_loop_over_a_constant_does_not_end_the_kernel():
    run_python(r"""
        from support import Notebook
        nb = Notebook()
        nb.run("%mesh x=4 y=2", "a = np.ones((8, 8), 'f')\nk = np.arange(64.0).reshape(8, 8)")
        nb.run("%%shard_jit a[x]\nc = lax.scan(lambda z, _: (z + k, None), a, length=2)[0]")
        np.testing.assert_array_equal(nb["c"], 1 + 2 * nb["k"])
    """)
