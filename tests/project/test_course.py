"""What nbval does not check about the notebooks and the manual."""

import re
import subprocess
import sys

import nbformat
import pytest
from support import ROOT, run_python

import shardbook
from shardbook import course

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))[1:]


def cells(path):
    return nbformat.read(path, as_version=4).cells


def tags(cell):
    return cell.metadata.get("tags", [])


def model_of(name):
    return [cell.source for cell in cells(ROOT / "notebooks" / name) if "model" in tags(cell)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_small_with_outputs_and_listed(path):
    notebook, text = nbformat.read(path, as_version=4), path.read_text()
    assert len(text.encode()) < 10**6 and "widgets" not in notebook.metadata
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert "sb-still" in text and path.name in (ROOT / "notebooks" / "00_index.ipynb").read_text()
    checks = [cell for cell in notebook.cells if "check" in tags(cell)]
    assert len(checks) > 1 and all(c.outputs[-1].text.startswith("Not yet") for c in checks)
    for link in re.findall(r"\]\((\w+\.ipynb)\)", text):
        assert path.with_name(link).exists()


ATTEMPTS = """
from support import Notebook
nb = Notebook()
def said(*cells):
    nb.run(*cells)
    return nb.captured.stdout.splitlines()[0]
nb.run(*setup)
for start, check, solution in exercises:
    assert "first run" in said(check), check
    assert said(start, check).startswith("Not yet") and "first run" not in said(check), start
for start, check, solution in exercises[::-1]:
    nb.run(solution)
nb.run("pass", *others)
for start, check, solution in exercises:
    assert said(check) == "Right!", (solution, said(check))
for start, check, solution in exercises:
    try:
        nb.run(solution + "\\n1 / 0")
    except ZeroDivisionError:
        assert "raised an error" in said(check), solution
    assert said(start, check).startswith("Not yet"), start
print(len(exercises))
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_check_judges_its_own_attempt(path):
    """Other cells run in between, but for the slow notebooks'. nbval checks Run All."""
    everything = cells(path)
    folded = (c.source for c in everything if c.source.startswith("<details><summary>Solution"))
    solutions = [re.search(r"```python\n(.*)\n```", text, re.DOTALL)[1] for text in folded]
    setup, starts, checks = (
        [cell.source for cell in everything if wanted & set(tags(cell))]
        for wanted in ({"model", "setup"}, {"exercise"}, {"check"})
    )
    exercises = list(zip(starts, checks, solutions, strict=True))
    others = [c.source for c in everything[2:] if c.cell_type == "code" and not tags(c)]
    others = [] if path.name[:2] in ("06", "07", "09", "11") else others
    given = f"setup, exercises, others = {(setup, exercises, others)!r}"
    assert int(run_python(given + ATTEMPTS).split()[-1]) == len(checks)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_only_its_exercise_assigns_an_answer(path):
    code = [cell for cell in cells(path) if cell.cell_type == "code"]
    for name in re.findall(r'check\(\s*"(\w+)"', "".join(cell.source for cell in code)):
        assert [tags(cell) for cell in code if name in course._assigned(cell.source)] == [
            ["exercise"]
        ]


def test_only_the_deliberate_mistakes_are_warned_of():
    """In the saved outputs, which nbval keeps true. The clinic is all mistakes."""
    found = [
        (path.name[:2], code)
        for path in NOTEBOOKS
        if "clinic" not in path.name
        for cell in cells(path)
        if "exercise" not in tags(cell)
        for output in cell.get("outputs", ())
        for text in [output.get("text") or output.get("data", {}).get("text/plain", "")]
        for code in set(re.findall(r"(?m)^(?:warning|error) ([a-z-]+)[:,]", text))
    ]
    assert found == [("03", "replicated"), ("07", "replicated"), ("07", "replicated")]


def test_nbval_notices_a_changed_sharding(tmp_path):
    notebook = nbformat.read(NOTEBOOKS[0], as_version=4)
    at = next(
        n for n, cell in enumerate(notebook.cells) if cell.source.startswith("%%shard_jit a[x, y]")
    )
    notebook.cells[at].source = notebook.cells[at].source.replace("a[x, y]", "a[_, y]")
    del notebook.cells[at + 1 :]
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    (tmp_path / "conftest.py").write_text((ROOT / "conftest.py").read_text())
    options = [
        "--nbval",
        "--nbval-current-env",
        "--nbval-sanitize-with",
        ROOT / "notebooks" / "sanitize.cfg",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 failed, 4 passed" in done.stdout and "text/plain" in done.stdout


@pytest.mark.parametrize(
    ("mesh", "rules"), [("data=8", "{}"), ("data=8", "FSDP"), ("data=2, model=4", "TENSOR")]
)
@pytest.mark.slow
def test_the_transformers_totals_match_an_independent_count(nb, mesh, rules):
    nb.run(
        *model_of("07_training_step.ipynb"),
        f"jitted, *args = prepare(shardbook.mesh({mesh}), {rules})",
    )
    report = shardbook.explain(nb["jitted"], *nb["args"])
    counted = {}
    pattern = r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
    for types, kind in re.findall(pattern, nb["jitted"].lower(*nb["args"]).compile().as_text()):
        sizes = (
            nb["np"].prod([int(n) for n in dims.split(",") if n])
            for dims in re.findall(r"\[([\d,]*)\]", types)
        )
        counted[kind] = counted.get(kind, 0) + sum(sizes)
    reported = {
        kind: sum(nb["np"].prod(c.shape) for c in report.collectives if c.kind == kind)
        for kind in counted
    }
    assert reported == counted and {c.kind for c in report.collectives} == set(counted)
    assert sum(
        c.line is not None and c.file.endswith("cell") for c in report.collectives
    ) >= 0.95 * len(report.collectives)
    assert {(f.code, f.severity) for f in report.findings} == (
        {("full-gather", "note")} if rules == "FSDP" else set()
    )


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{p.name}" for p in sorted((ROOT / "docs").glob("*.md")) if p.name != "hosts.md"),
    ],
)
def test_the_manuals_examples_and_links(bare_nb, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text()
    bare_nb.run("pass", *re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (ROOT / page).parent.joinpath(link).exists()
