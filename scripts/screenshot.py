"""Takes the README's picture in a real JupyterLab."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from jupyter_driver import jupyter  # noqa: E402

CELLS = [
    (
        "%load_ext shardbook\n%mesh x=4 y=2\nimport numpy as np\na, b = np.ones((8, 4)), "
        "np.ones((4, 4))"
    ),
    "%%shard_jit a[x, y] b[y, _] -> c[x, _]\nc = a @ b",
]

with jupyter(tempfile.mkdtemp(), width=1080, scale=1.5) as lab:
    lab.write("readme.ipynb", CELLS)
    lab.open("readme.ipynb")
    lab.run_all()
    lab.cell(1).locator(".sb-live").wait_for()
    lab.command("notebook:move-cursor-up")
    lab.cell(1).screenshot(path=ROOT / "docs" / "screenshot.png")
