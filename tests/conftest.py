import gc
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import Notebook

import shardbook
import shardbook.engine.search.searching  # Before contained_faults: a trial may fail.
import shardbook.engine.trials.fixes
from shardbook.api import session
from shardbook.model import omissions


@pytest.fixture(scope="session", autouse=True)
def devices():
    # Machine code alone. Notebooks and other processes keep the default that users have.
    # What the option does to the TPU's compiler is not known.
    jax.config.update("jax_disable_most_optimizations", not find_spec("libtpu"))
    shardbook.setup()


@pytest.fixture(autouse=True)
def contained_faults(monkeypatch):
    """A fault that a report contains still fails the test, unless the test clears it from here."""
    faults = []
    problem_of = omissions.problem_of
    monkeypatch.setattr(omissions, "problem_of", lambda e: faults.append(e) or problem_of(e))
    yield faults
    if faults:
        raise faults[0]


@pytest.fixture
def mesh():
    return shardbook.mesh(x=4, y=2)


@pytest.fixture
def nnx():
    """flax.nnx imports JAX's internals, so it can lag behind the newest JAX."""
    module = pytest.importorskip("flax.nnx", exc_type=ImportError)
    if record := os.environ.get("NNX_RAN_FILE"):
        Path(record).touch()
    return module


@pytest.fixture
def bare_nb(monkeypatch):
    """A notebook with no mesh. Afterwards there is no shell, as in a script."""
    session.current_mesh = session.last_report = None
    monkeypatch.setattr(InteractiveShell, "_instance", getattr(Notebook, "kept", None))
    notebook = Notebook()
    Notebook.kept = notebook.shell
    yield notebook
    notebook.shell.reset()
    # Each reset collects garbage, and would walk all that JAX has cached so far.
    gc.freeze()
    session.current_mesh = None


@pytest.fixture
def nb(bare_nb):
    bare_nb.run(
        "%mesh x=4 y=2",
        "a = np.arange(32, dtype='float32').reshape(8, 4)\nb = np.arange(16, dtype='float32').reshape(4, 4)",
    )
    return bare_nb
