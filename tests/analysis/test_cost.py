"""Estimates, against the worked figures of "How to Scale Your Model" and arithmetic by hand."""

import math

import jax
import pytest

import shardbook
from shardbook.analysis import cost
from shardbook.model import hardware
from shardbook.model.mesh import MeshInfo
from shardbook.model.record import Collective

CUBE = {"X": 4, "Y": 4, "Z": 4}


@pytest.mark.parametrize(
    ("target", "sizes", "kind", "axes", "result", "microseconds"),
    [
        ("v4p:4x4x4", CUBE, "all-gather", "X", (1024, 1024), 23),
        ("v4:4x4x4", CUBE, "all-gather", "XY", (1024, 4096), 46),
        ("v4:4x4x4", CUBE, "all-reduce", "Z", (256, 1024), 11.6),
        ("h100:8", {"X": 8}, "all-gather", "X", (1024, 16384), 65),
        ("v4:4x4x4", CUBE, "all-gather", "X", (128,), 2),
        ("v4:4x4x4", CUBE, "reduce-scatter", "X", (256, 1024), 23),
        ("v5e:16x16", {"X": 16, "Y": 16}, "all-gather", "X", (4500, 1000), 100),
        ("v5e:8x16", {"X": 8, "Y": 16}, "all-gather", "X", (4500, 1000), 200),
        ("v5e:16x16", {"X": 16, "Y": 16}, "all-to-all", "XY", (4500, 1000), 400),
        ("h100:16", {"X": 16}, "all-gather", "X", (4000, 10000), 155.6),
        ("h100:16", {"X": 2, "Y": 8}, "all-gather", "X", (1000, 1000), 20),
    ],
)
def test_worked_figures(target, sizes, kind, axes, result, microseconds):
    mesh = MeshInfo(tuple(sizes), tuple(sizes.values()), tuple(range(math.prod(sizes.values()))))
    collective = Collective(kind, tuple(axes), mesh.groups(tuple(axes)), result, "bfloat16", 2, 1)
    seconds = cost.seconds(collective, mesh, hardware.parse_target(target))
    assert seconds * 1e6 == pytest.approx(microseconds, rel=0.05)


def test_compute_counts_loops_and_users_can_add_hardware(mesh, monkeypatch):
    monkeypatch.setattr(hardware, "_known", dict(hardware._known))
    shardbook.add_hardware(
        shardbook.Hardware(
            name="toy", memory_bytes=1000, flops=1e6, link_bandwidth=1e9, source="made up"
        )
    )
    x = jax.ShapeDtypeStruct((64, 32), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    w = jax.ShapeDtypeStruct((5, 32, 32), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    report = shardbook.explain(
        lambda x, w: jax.lax.scan(lambda h, w: (h @ w, None), x, w)[0], x, w, target="toy:4x2"
    )
    estimate = report.to_dict()["estimate"]
    assert estimate["compute_seconds"] == pytest.approx(5 * 2 * 16 * 32 * 32 / 1e6)
    assert estimate["bound"] == "compute" and "Estimate for toy:4x2" in report.text()
    assert [f.code for f in report.findings] == ["does-not-fit"]
