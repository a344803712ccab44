"""Shared by the benchmarks. Each prints ratios to a baseline measured in the same run."""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*works, repeats=9):
    """Takes turns, so that a busy moment slows all alike. The first round only warms up."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def row(label, ours, baseline, bar=None):
    verdict = (
        "" if bar is None else f"  bar {bar}×: {'met' if ours / baseline <= bar else 'MISSED'}"
    )
    print(
        f"{label:<58}{ours * 1e3:9.2f} ms /{baseline * 1e3:9.2f} ms = "
        f"{ours / baseline:.2f}×{verdict}",
        flush=True,
    )


def in_new_process(*arguments):
    subprocess.run([sys.executable, sys.argv[0], *map(str, arguments)], check=True)


def course_model(name):
    """The variables that a notebook's cells tagged "model" define."""
    from support import PRELUDE

    cells = json.loads((ROOT / "notebooks" / name).read_text())["cells"]
    source = "\n".join(
        "".join(c["source"]) for c in cells if "model" in c["metadata"].get("tags", ())
    )
    scope = {"__name__": "__main__"}
    exec(compile(PRELUDE + re.sub(r"(?m)^print.*", "", source), "<model>", "exec"), scope)
    return scope
