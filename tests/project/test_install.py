"""Installed outside the checkout, beside this environment's other packages."""

import os
import shutil
import site
import subprocess
import sys
import venv

import nbformat
import pytest
from support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.slow]
USE = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in [*{first!r}, "%load_ext shardbook", "%mesh x=4", "%%shard_jit -> c[x]\\nimport jax\\nc = jax.numpy.ones(8)"]:
    shell.run_cell(cell).raise_error()
import shardbook
print(shardbook.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("shardbook", "notebooks", "scripts"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def python(tmp_path):
    """It sees this environment's packages, but not the editable shardbook."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env" / "lib").glob("*/site-packages")
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in os.scandir(site.getsitepackages()[0]):
        if "shardbook" not in entry.name:
            (borrowed / entry.name).symlink_to(entry.path)
    (packages / "borrowed.pth").write_text(str(borrowed))
    return tmp_path / "env" / "bin" / "python"


def assert_magics_work(python, first=(), cwd=None):
    said = run(python, "-c", USE.format(first=list(first)), cwd=cwd or python.parent)
    assert "output c:  f32[8]  P('x')" in said and str(python.parents[1]) in said
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    # Anything else here would be an upgrade of what was installed already.
    assert [path.name.split("-")[0] for path in packages.glob("*.dist-info")] == ["shardbook"]


def test_from_a_wheel(source, python):
    run(sys.executable, "-m", "build", "--wheel", source)
    run(python, "-m", "pip", "install", *source.glob("dist/*.whl"))
    assert_magics_work(python)


def test_a_notebooks_first_cell_installs_from_its_clone(source, python):
    notebook = nbformat.read(source / "notebooks" / "01_quick_start.ipynb", as_version=4)
    if "git+" in notebook.cells[1].source:
        pytest.skip("the notebooks have the repository's address")
    assert_magics_work(python, [notebook.cells[1].source], source / "notebooks")


def test_a_notebooks_first_cell_installs_from_git(source, python):
    def first_cell():
        return (
            nbformat.read(source / "notebooks" / "01_quick_start.ipynb", as_version=4)
            .cells[1]
            .source
        )

    run(sys.executable, source / "scripts" / "set_address.py", "https://github.com/owner/name.git")
    assert (
        "colab.research.google.com/github/owner/name/blob/main/notebooks/00_index"
        in (source / "README.md").read_text()
    )
    run(sys.executable, source / "scripts" / "set_address.py", source.as_uri())
    assert "owner/name" not in (source / "README.md").read_text()
    for command in (
        "init -q -b main",
        "add .",
        "-c user.name=test -c user.email=test@example.invalid commit -qm copy",
    ):
        run("git", *command.split(), cwd=source)
    assert_magics_work(python, [first_cell()])
