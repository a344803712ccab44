"""Runs the notebooks, and saves their outputs without widget state or timings.

Usage: python scripts/refresh_notebooks.py [NOTEBOOK ...]
"""

import sys
import time
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parents[1] / "notebooks"

for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    nbclient.execute(
        notebook, cwd=FOLDER, store_widget_state=False, record_timing=False, coalesce_streams=True
    )
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.monotonic() - start:.0f} s, {path.stat().st_size // 1000} kB")
