"""Saved JSON opens as the report that was saved, or is refused clearly."""

import copy
import json
import pickle
import random

import pytest
from models import LAYER, LAYER_CELL, MLP, SHAPED
from support import ROOT, cases, contains, html_of, open_tab

import shardbook
from shardbook import ShardbookError, compare, load

ROUNDS = 60
CASES = ROOT / "tests" / "cases"
RAGGED = "\n".join(pickle.loads((CASES / "format-1-full.pickle").read_bytes())._record.lines)
PROGRAMS = {
    "matmul": ["%%shard_jit a[x, y] b[y, _] -> c[x, _]\nc = a @ b"],
    "blocks": ["%%shard_map a[x] -> c[x]\nd = a * 2\nc = lax.ppermute(d, 'x', [(0, 1), (1, 2)])"],
    "explicit": ["%mesh x=4 y=2 --explicit", "%%shard_jit a[x, y]\nc = a.sum(0)"],
    "journey": [LAYER, LAYER_CELL.format(3)],
    "ragged": ["%mesh x=4", "rows, w = np.arange(16, dtype='f'), np.ones((8, 8), 'f')", RAGGED],
    "one device": ["shardbook.explain(jnp.sin, jnp.ones(3))"],
    "unnamed tiles": ["%%shard_jit a[x]\nc = a.reshape(2, 4, -1)"],
    "model": [SHAPED, MLP, "shardbook.explain(step, *args)"],
    "priced model": [SHAPED, MLP, "shardbook.explain(step, *args).estimate('h100:8')"],
    "compiled": [SHAPED, MLP, "shardbook.explain(jax.jit(step).lower(*args).compile())"],
}


def report_of(nb, name):
    return nb.run(*PROGRAMS[name]) or shardbook.last()


def written(tmp_path, content):
    path = tmp_path / "report.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loaded_report_is_the_saved_one(nb, tmp_path, name):
    report = report_of(nb, name)
    report.save(tmp_path / "saved.json")
    nb["loaded"] = loaded = load(tmp_path / "saved.json")
    assert loaded.to_dict() == report.to_dict() == pickle.loads(pickle.dumps(loaded)).to_dict()
    assert loaded.code == report.code and loaded.by("scope").rows == report.by("scope").rows
    for ours, theirs in zip(loaded.collectives, report.collectives, strict=True):
        assert ours == theirs
    if name not in (
        "blocks",
        "ragged",
        "journey",
    ):  # Their pictures have values, which are not saved.
        assert loaded.text() == report.text()
    assert "No collective, array or buffer differs" in compare(report, loaded).text()
    shardbook.testing.assert_unchanged(report, tmp_path / "saved.json", rtol=0)
    nb.run("loaded")
    for title in ("Arrays", "Memory"):
        open_tab(nb.widget, title)
        assert "could not" not in html_of(nb.widget)


@pytest.mark.parametrize("name", ["format-1-full", "format-1-costs"])
def test_released_json_opens_whole(tmp_path, name):
    loaded, pickled = (
        load(CASES / f"{name}.json"),
        pickle.loads((CASES / f"{name}.pickle").read_bytes()),
    )
    assert contains(loaded.to_dict(), cases(name))
    for fact in (loaded.findings[0].code, cases(name)["estimate"]["target"], loaded.values[0].name):
        assert fact in loaded.svg() and fact in loaded.text(full=True)
    assert "No collective, array or buffer differs" in compare(loaded, pickled).text()
    loaded.save(tmp_path / "again.json")
    assert load(tmp_path / "again.json").text(full=True) == loaded.text(full=True)


def test_a_released_exchange_is_drawn():
    assert "16 rows, 64 B" in load(CASES / "format-1-full.json").draw_exchange().text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_opens(tmp_path, encoding):
    text = json.dumps(cases("format-1-costs"), indent=2, sort_keys=True).replace("\n", "\r\n")
    again, original = load(written(tmp_path, text.encode(encoding))), CASES / "format-1-costs.json"
    assert again.memory == load(original).memory


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "cannot be read as JSON"),
        (b'{"format": 1, "mesh": {"x"', "cannot be read as JSON"),
        (b"\x80\x04\x95", "cannot be read as JSON"),
        (b"[" * 100_000, "cannot be read as JSON"),
        ([1, 2], "not a shardbook report"),
        ({"cells": [], "nbformat": 4}, "not a shardbook report"),
        ({"format": 2}, "has format 2.*\n.*newer"),
        ({"format": 1}, "damaged: mesh is missing"),
        (cases("format-1-full") | {"mesh": {"x": 10**9}}, "1 to 65,536 devices"),
        (cases("format-1-full") | {"values": [{"name": 3}]}, r"values\[0\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(tmp_path, content, said):
    with pytest.raises(ShardbookError, match=said):
        load(written(tmp_path, content))


def test_what_is_no_small_file_is_refused(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(2**27 + 1)
    for path, said in (("huge.json", "most is 128 MiB"), ("no.json", "no file"), ("", "no file")):
        with pytest.raises(ShardbookError, match=said):
            load(tmp_path / path)
    with pytest.raises(ShardbookError, match="file's name"):
        load({"format": 1})
    with pytest.raises(ShardbookError, match="cannot be priced again"):
        load(CASES / "format-1-costs.json").estimate("h100:8")


def places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data[:2]):
        yield data, key
        if isinstance(item, dict | list):
            yield from places(item)


def use(report, folder):
    report.save(folder / "page.html")
    assert report.text() and report.svg() and compare(report, report).text()
    for number in range(min(len(report.collectives), 2)):
        assert report.draw_collective(number).svg()
    for key in ("scope", "line", "axes", "kind") if report._record.compiled else ():
        assert report.by(key).text()


@pytest.mark.parametrize("name", ["ragged", "journey", "priced model"])
def test_any_damaged_field_is_refused_or_drawn(nb, tmp_path, name):
    saved, chance, refused = report_of(nb, name).to_dict(), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = copy.deepcopy(saved)
        holder, key = chance.choice(list(places(damaged)))
        holder[key] = chance.choice([None, -1, 0, 10**30, 0.5, "", "q", [], [[]], [7], {}, True])
        try:
            report = load(written(tmp_path, damaged))
        except ShardbookError:
            refused += 1
        else:
            use(report, tmp_path)
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("name", ["matmul", "ragged", "priced model"])
def test_text_in_a_file_stays_text(nb, tmp_path, name):
    saved, markup = report_of(nb, name).to_dict(), '"><blink x=$\\a$>'
    free = "name scope file code function message fix remark title compiler source dtype bound"
    for holder, key in places(saved):
        if key in free.split() and isinstance(holder[key], str | None):
            holder[key] = markup
    nb["loaded"] = loaded = load(written(tmp_path, saved))
    loaded.save(tmp_path / "page.html")
    loaded.save(tmp_path / "figure.png")
    nb.run("loaded")
    for shown in (loaded.svg(), (tmp_path / "page.html").read_text(), html_of(nb.widget)):
        assert "<blink" not in shown and "&lt;blink" in shown


def test_a_formatter_may_sort_the_keys_and_add_points(nb, tmp_path):
    report = nb.report("%mesh y=4 x=2", "%%shard_jit a[y, x]\nc = a.sum(0)")
    floats = json.loads(json.dumps(report.to_dict()), parse_int=float)
    assert (
        load(written(tmp_path, json.dumps(floats, sort_keys=True).encode())).text() == report.text()
    )
