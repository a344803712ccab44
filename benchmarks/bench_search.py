"""``search`` from bare shapes, beside the best of a grid of the usual layouts.

Give parts of the cases' names to run only those, or "layers" for how its cost grows.
"""

import resource
import sys
import time

import jax
from search_models import CASES, SMALL, Rules, decoder
from timing import in_new_process, row

import shardbook
from shardbook.model.chips import parse_target


def seconds_of(report):
    return report.to_dict()["estimate"]["expected_seconds"]


def by_hand(name):
    make, target, grid = CASES[name]
    for sizes, axes in grid(parse_target(target).chips):
        mesh = shardbook.mesh(dict(zip("abc", sizes)))
        report = shardbook.explain(*make(Rules(mesh, **axes)), trials=False).estimate(target)
        if report.memory.fits and "cannot lay" not in report.text():
            yield seconds_of(report), f"{dict(mesh.shape)} {axes}"


def case(name):
    make, target, _ = CASES[name]
    start = time.perf_counter()
    found = shardbook.search(*make(Rules()), target=target)
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    best = found.best.report
    print(
        f"{name}, {target}: {took:.0f} s, {peak / 2**20:.2f} GB, {len(found.candidates)} compiled"
    )
    print(f"  found: {found.text().splitlines()[0]} Fits: {best.memory.fits}")
    jax.clear_caches()
    seconds, layout = min(by_hand(name))
    print(f"  by hand: {layout}")
    row("  its step / the best by hand", seconds_of(best), seconds, 1.05)


def layers():
    def took(count):
        sizes = {**SMALL, "layers": count, "batch": 16, "seq": 1024, "scan": False}
        start = time.perf_counter()
        shardbook.search(*decoder(Rules(), **sizes), target="v5p:2x2x4", seconds=3600)
        return time.perf_counter() - start

    took(1)
    row("a whole search of 20 unrolled layers / of 2", took(20), took(2), 10)


if sys.argv[1:2] == ["--one"]:
    layers() if sys.argv[2] == "layers" else case(sys.argv[2])
else:
    for name in [*CASES, "layers"]:
        if any(part in name for part in sys.argv[1:] or [""]):
            in_new_process("--one", name)
