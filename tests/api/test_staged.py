"""``explain`` of a ``Lowered`` or a ``Compiled`` agrees with that of its function."""

import jax
import jax.numpy as jnp
import pytest
from models import LINEN, SHAPED
from support import arange, codes, put, shaped

from shardbook import ShardbookError, explain


@pytest.fixture(params=["lowered", "compiled"])
def staged(request):
    return lambda lowered: lowered.compile() if request.param == "compiled" else lowered


def moves(report):
    return sorted((c.kind, c.axes, c.shape, c.count, c.backward) for c in report.collectives)


def ends(report):
    return [(v.name, v.role, v.shape, v.spec) for v in report.values if v.role != "intermediate"]


def test_a_flax_step(nb, staged):
    direct = nb.run(SHAPED, LINEN, "shardbook.explain(step, *args)")
    report = explain(staged(jax.jit(nb["step"]).lower(*nb["args"])))
    assert moves(report) == moves(direct) and ends(report) == ends(direct)
    assert report.memory.arguments == direct.memory.arguments
    forward = [c for c in report.collectives if c.kind == "all-reduce" and not c.backward]
    assert [c.scope for c in forward] == [f"Net/Block_{n}/down" for n in range(3)]
    assert "all-reduce" in report.hlo and report.estimate("h100:8").memory.fits is not False


def test_keywords_unused_and_static_arguments(mesh, staged):
    def f(unused, tree, n, *, größe):
        return {"sum": tree["é"].sum(0) * n, "key": jax.random.fold_in(größe, 1)}

    x, key = put(arange(8, 4), mesh, "x", "y"), put(jax.random.key(0), mesh)
    lowered = jax.jit(f, static_argnums=2).lower(x, {"é": x}, 3, größe=key)
    report = explain(staged(lowered))
    assert ends(report) == [
        ("tree['é']", "input", [8, 4], [["x"], ["y"]]),
        ("größe", "input", [], []),
        ("out['key']", "output", [], []),
        ("out['sum']", "output", [4], [["y"]]),
    ]
    assert moves(report) == [("all-reduce", ["x"], [2], 1, False)]


def test_a_collective_in_a_loop_is_counted(mesh, staged):
    def f(x):
        return jax.lax.scan(lambda h, _: (h / h.sum(), None), x, length=7)[0]

    report = explain(staged(jax.jit(f).lower(shaped(mesh, (8,), "x", dtype="float32"))))
    assert moves(report) == [("all-reduce", ["x"], [], 7, False)]


def test_one_device_and_no_arguments(staged):
    for lowered in (jax.jit(jnp.sin).lower(jnp.ones(3)), jax.jit(lambda: jnp.arange(3.0)).lower()):
        report = explain(staged(lowered))
        assert report.values[-1].shape == [3] and not report.collectives and not codes(report)


def test_a_lowered_keeps_its_narrow_floats(mesh):
    lowered = jax.jit(lambda v: v @ v.T).lower(shaped(mesh, (8, 16), None, "x"))
    assert moves(explain(lowered)) == [("all-reduce", ["x"], [8, 8], 1, False)]
    assert (
        explain(lowered).collectives[0].dtype
        == explain(lambda v: v @ v.T, shaped(mesh, (8, 16), None, "x")).collectives[0].dtype
    )


def test_arguments_are_refused(staged):
    with pytest.raises(ShardbookError, match="has its arguments already"):
        explain(staged(jax.jit(jnp.sin).lower(1.0)), 1.0)
