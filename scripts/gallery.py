"""Screenshots every kind of picture in a real JupyterLab, for a person to look over.

python scripts/gallery.py FOLDER --devices 64 --dark --width 600 --only ragged
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from jupyter_driver import jupyter, settle

MESHES = {2: (2, 1), 8: (4, 2), 64: (8, 8), 512: (32, 16)}
SETUP = """%load_ext shardbook
import jax, jax.numpy as jnp, numpy as np, shardbook
from jax import P, lax
X, Y = {sizes}
N = X * Y
mesh = shardbook.mesh(x=X, y=Y)
def put(shape, *spec):
    values = np.arange(np.prod(shape), dtype="float32").reshape(shape) % 7
    return jax.device_put(values, jax.NamedSharding(mesh, P(*spec)))
a, b, v = put((2 * Y, 2 * X), "y", "x"), put((2 * X, 4), "x"), put((N * X,), ("x", "y"))
weights = dict(up=put((256, 512), "x", "y"), down=put((512, 256), "y", "x"), bias=put((512,)))
def loss(weights, batch):
    return jnp.mean((jax.nn.relu(batch @ weights["up"] + weights["bias"]) @ weights["down"]) ** 2)
def plan(*spec):
    batch = jax.ShapeDtypeStruct((512, 256), "float32", sharding=jax.NamedSharding(mesh, P(*spec)))
    report = shardbook.explain(jax.grad(loss), weights, batch)
    return report.estimate(f"h100:{{N}}")
# XLA cannot run a large all-to-all on more than 256 simulated devices.
axes, peers = (("x", "y"), N) if N <= 256 else ("y", Y)
sizes = np.random.default_rng(0).integers(0, 4, N * peers, dtype="int32")
room = int(max(sizes.reshape(-1, peers, peers).sum(side).max() for side in (1, 2)))
rows = np.arange(N * room, dtype="int32") % 100"""
RAGGED = """%%shard_map rows[(x, y)] sizes[(x, y)] -> inbox[(x, y)] --mesh mesh
starts, sent, landings, got = shardbook.ragged_offsets(sizes, axes)
inbox = lax.ragged_all_to_all(
    rows, jnp.zeros_like(rows), starts, sent, landings{}, got, axis_name=axes)"""
JOURNEY = f"""{RAGGED.format("")}
back = lax.ragged_all_to_all(
    inbox * 2, jnp.zeros_like(rows), lax.all_to_all(landings, axes, 0, 0, tiled=True), got,
    lax.all_to_all(starts, axes, 0, 0, tiled=True), sent, axis_name=axes)""".replace(
    "-> inbox", "-> back"
)
COLLECTIVES = """%%shard_map v[(x, y)] -> out[(x, y)] --mesh mesh --quiet --plan
out = lax.all_gather(v, "x", tiled=True)[:X]
out = lax.psum(out, "x") + v
out = lax.psum_scatter(out, "x", tiled=True) + v
out = lax.all_to_all(out, "x", 0, 0, tiled=True)
out = lax.ppermute(out, "x", [(i, i + 1) for i in range(X - 1)])"""


class Shot(NamedTuple):
    cell: str
    steps: tuple[str, ...] = ()
    """Each is a button to press, or "list=number" to pick. A screenshot follows each."""


SHOTS = {
    "mesh": Shot("%mesh mesh"),
    "grids": Shot(
        "for spec in (P('x', 'y'), P(('y', 'x')), P(None, 'x'), P()):\n"
        "    display(shardbook.draw(put((N * 2, N), *spec)))"
    ),
    "pytree": Shot("shardbook.draw(weights)"),
    "jit": Shot(
        "%%shard_jit a[y, x] b[x, _] -> c[y, _] --mesh mesh\nab = a @ b\nc = jnp.tanh(ab)",
        ("Arrays", "Device=2", "Line by line", "Data movement", "Memory", "What if", "dim 0=0"),
    ),
    "map": Shot(
        "%%shard_map a[y, x] b[x, _] -> c[y, _] --mesh mesh\npart = a @ b\nc = lax.psum(part, 'x')",
        ("Line by line", "Plain JAX"),
    ),
    "collectives-run": Shot(COLLECTIVES),
    "collectives": Shot("for n in range(5):\n    display(shardbook.last().draw_collective(n))"),
    "reshard": Shot("shardbook.draw(put((N, N), 'x'), to=P('y', 'x'))"),
    "ragged": Shot(RAGGED.format(""), ("Sender=2", "Sender=0", "Receiver=1")),
    "ragged-fault": Shot(RAGGED.format(" // 2")),
    "ragged-journey": Shot(JOURNEY, ("Sender=2",)),
    "explain": Shot("plan('x')", ("Memory",)),
    "compare": Shot("shardbook.compare(plan('x'), plan(None, 'y'))"),
    "search": Shot(
        "large = jax.tree.map(lambda w: jax.ShapeDtypeStruct([64 * n for n in w.shape], w.dtype,"
        " sharding=w.sharding), (weights, put((512, 256), 'x')))\n"
        "shardbook.search(jax.grad(loss), *large, target=f'h100:{N}')",
        ("Open=2",),
    ),
    "search-cell": Shot(
        "w, batch = large\n"
        "get_ipython().run_cell_magic("
        "'shard_jit', f'--search --target h100:{N}', 'grads = jax.grad(loss)(w, batch)')"
    ),
    "search-button": Shot(
        "shardbook.explain(jax.grad(loss), *large)", ("What if", "Find the best")
    ),
    "playground": Shot(
        "shardbook.explore(shape=(N, N), mesh=mesh)", ("Reshard", "Collective", "Ragged")
    ),
    "matplotlib": Shot("%matplotlib inline\nplan('x').figure()"),
}


def take(lab: Any, cell: Any, name: str, steps: tuple[str, ...], folder: Path) -> None:
    output = cell.locator(".jp-Cell-outputArea")
    for number, step in enumerate(("", *steps)):
        label, _, index = step.partition("=")
        if index:
            cell.get_by_label(label).locator("visible=true").first.select_option(index=int(index))
        elif label:
            cell.get_by_role("button", name=label).click()
        settle(lab.page)
        if output.is_visible():
            output.screenshot(path=folder / f"{name}-{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, choices=MESHES, default=8)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of pictures' names")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    shots = {name: shot for name, shot in SHOTS.items() if name.startswith(tuple(options.only))}
    cells = [SETUP.format(sizes=MESHES[options.devices]), *(shot.cell for shot in shots.values())]
    with tempfile.TemporaryDirectory() as home, jupyter(home, options.width, 2600) as lab:
        lab.write("gallery.ipynb", cells)
        lab.open("gallery.ipynb")
        if options.dark:
            lab.theme("Dark")
        lab.run_all()
        for number, (name, shot) in enumerate(shots.items(), 1):
            take(lab, lab.cell(number), f"{number:02}-{name}", shot.steps, options.folder)


if __name__ == "__main__":
    main()
