"""Takes the README's pictures in a real JupyterLab."""

import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from jupyter_driver import jupyter, settle  # noqa: E402

TUTORIAL = nbformat.read(ROOT / "notebooks" / "06_mixture_of_experts.ipynb", as_version=4)
CODE = [cell.source for cell in TUTORIAL.cells if cell.cell_type == "code"]
EXPERTS = CODE[: next(n for n, text in enumerate(CODE) if "--name layer" in text) + 1]
CELLS = [
    (
        "%load_ext shardbook\n%mesh x=4 y=2\nimport numpy as np\na, b = np.ones((8, 4)), "
        "np.ones((4, 4))"
    ),
    "%%shard_jit a[x, y] b[y, _] -> c[x, _]\nc = a @ b",
    *EXPERTS[1:],
]

with jupyter(tempfile.mkdtemp(), width=1160, scale=1.5) as lab:
    lab.write("readme.ipynb", CELLS)
    lab.open("readme.ipynb")
    lab.run_all()
    lab.cell(1).locator(".sb-live").wait_for()
    lab.command("notebook:move-cursor-up")
    lab.cell(1).screenshot(path=ROOT / "docs" / "screenshot.png")
    journey = lab.cell(len(CELLS) - 1).locator(".sb-picks")
    journey.get_by_label("Sender").select_option(label="2")
    settle(lab.page)
    journey.locator("svg").screenshot(path=ROOT / "docs" / "ragged.png")
