"""The controls, driven from Python. tests/project/test_browser.py drives them in a browser."""

import html
import re

import ipywidgets
import pytest
from support import cases, choose, controls, counting_compilations, html_of, open_tab, text_of

import shardbook
from shardbook.views.widgets import output


def labels(dropdown):
    return [label for label, _ in dropdown.options]


def test_three_outputs_and_escaped_names(nb):
    nb.run("shardbook.show({'<img src=x>': a}, '<u>');")
    live, svg, still = (captured.data for captured in nb.captured.outputs)
    assert live["text/plain"] == "" and "application/vnd.jupyter.widget-view+json" in live
    assert still["text/html"].count("<img") == 1 and "<u>['<img src=x>']" in still["text/plain"]
    assert "<img" not in svg["image/svg+xml"] and "text/html" not in svg
    assert "<img" not in html_of(nb.widget) and "<u>" not in html_of(nb.widget)


def test_picking_a_device(nb):
    nb.run("big = np.arange(64 * 64).reshape(64, 64)", "%%shard_jit big[y, x] -> c[x]\nc = -big")
    widget = nb.widget
    open_tab(widget, "Arrays")
    choose(controls(widget, "Device")[0], "3 (x=1, y=1)")
    assert (
        "big[32:64, 16:32]" in text_of(widget)
        and "2064 2065" in text_of(widget)
        and "f32" not in text_of(widget)
    )
    choose(controls(widget, "Array")[0], "c (output, line 2)")
    assert (
        "c[16:32, 0:64]" in text_of(widget)
        and "-1024 -1025" in text_of(widget)
        and "-1040" not in text_of(widget)
    )
    assert "{devices=[4,1,2]<=[8] last_tile_dim_replicate}" in text_of(
        widget
    ) and "holds 2 copies" in text_of(widget)


def test_every_tab_opens(nb):
    nb.run("%%shard_map a[x, y] b[y] -> c[x]\nt = a @ b\nt = t + 1000\nc = lax.psum(t, 'y')")
    widget = nb.widget
    for title, said in [
        ("Line by line", "▶  2"),
        ("Data movement", "A+B"),
        ("Memory", "temporaries"),
        ("Plain JAX", "jax.shard_map("),
    ]:
        open_tab(widget, title)
        assert said in text_of(widget)
    controls(widget, "Step")[0].value = 2
    assert "▶  4" in text_of(widget) and "Error" not in text_of(widget)


def test_exchange_controls(nb):
    case = next(case for case in cases("cells") if case["id"] == "ragged-offsets")
    nb.run(case["setup"], case["mesh"], case["cell"].replace("slots", "right_slots"))
    widget = nb.widget
    choose(controls(widget, "Sender")[0], "2")
    assert controls(widget, "Transfer")[0].max == 2 and "device 2 rows 1:4" in text_of(widget)
    controls(widget, "Transfer")[0].value = 1
    assert "device 2 rows 0:1" in text_of(widget) and "device 2 rows 1:4" not in text_of(widget)


@pytest.mark.parametrize("explicit", ["", " --explicit"])
def test_what_if(nb, explicit):
    nb.run(
        f"%mesh x=4 y=2{explicit}", "n = 2\nlog = []", "%%shard_jit a[_, _] --quiet\nlog.append(1)"
    )
    body = "\nlog.append(1)\nc = a[:, :n].sum(0)"
    nb.run("%%shard_jit a[_, _]" + body)
    widget, last, c, a = nb.widget, shardbook.last(), nb["c"], nb["a"]
    nb.run("n = a = 'rebound'")
    open_tab(widget, "What if")
    rows, columns = controls(widget, "dim 0")[0], controls(widget, "dim 1")[0]
    assert labels(columns) == ["_", "x", "y"]  # 4 columns do not divide over 8 devices.
    choose(columns, "x")
    choose(rows, "x")
    assert columns.label == "_" and "all-reduce over x" in text_of(widget)
    assert re.search(r"sent over x +0 B +12 B +▲", text_of(widget))  # 2 × 3/4 of two floats.
    choose(controls(widget, "Mesh")[0], "x=8 y=1")
    choose(rows, "_")
    with counting_compilations() as count:
        choose(rows, "x")
    assert count() == 0 and shardbook.last() is last and nb["c"] is c and nb["log"] == [1, 1]
    line = re.search(r"%%shard_jit a\[.*\"", text_of(widget))[0]
    assert line == f'%%shard_jit a[x, _] --mesh "x=8 y=1{explicit}"'
    nb["a"], nb["n"] = a, 2
    assert nb.report(line + body).collectives[0].groups == [list(range(8))]


def test_what_if_offers_an_output_only_the_specs_that_jax_accepts(nb):
    nb.run("%%shard_map a[x, y] -> c[x, y]\nc = a * 2")
    widget = nb.widget
    open_tab(widget, "What if")
    rows, columns = controls(widget, "dim 0")[1], controls(widget, "dim 1")[1]
    assert labels(rows) == ["x", "y", "(x, y)", "(y, x)"]
    for label, line, shape in [
        ("y", "c[y, x]", "f32[4,8]"),
        ("(y, x)", "c[(y, x), _]", "f32[16,2]"),
    ]:
        choose(rows, label)
        assert line in text_of(widget) and shape in text_of(widget)
    controls(widget, "Reset")[0].click()
    assert (rows.label, columns.label) == ("x", "y") and "what if" not in text_of(widget)


def test_what_if_passes_through_specs_that_do_not_suit_the_body(nb):
    nb.run("%%shard_map a[x, y] b[y] -> c[x]\nc = lax.psum(a @ b, 'y')")
    widget = nb.widget
    open_tab(widget, "What if")
    choose(controls(widget, "dim 1")[0], "_")
    assert "cannot be planned" in text_of(widget) and "contracting" in text_of(widget)
    choose(controls(widget, "dim 0")[1], "_")
    assert "cannot be planned" not in text_of(widget)


def test_what_if_on_pytrees_and_errors(nb):
    body = "\nq = jax.tree.map(lambda v: v + 1, p)"
    nb.run("p = {'u': [a, a], 'v': b}", "%%shard_map p[] -> q[]" + body)
    widget = nb.widget
    open_tab(widget, "What if")
    choose(controls(widget, "dim 0")[0], "x")
    assert "This cannot be planned" in text_of(widget)
    choose(controls(widget, "dim 0")[3], "x")
    line = re.search(r"%%shard_map p=.*? -> .*?'v': P\(None, None\)\}", text_of(widget))[0]
    assert "cannot be planned" not in text_of(widget)
    assert [v.spec[0] for v in nb.report(line + body).values] == [["x"], [], []] * 2


def test_the_playground(nb):
    nb.run("display(shardbook.explore())")
    widget = nb.widget
    for title, said in [
        ("Reshard", "What XLA does"),
        ("Collective", "[0, 2, 4, 6]"),
        ("Ragged", "output_offsets"),
    ]:
        open_tab(widget, title)
        assert said in text_of(widget) and "Error" not in text_of(widget)
    controls(widget, "0→2")[0].value = 5
    assert "[[1, 2, 5, 1]" in text_of(widget)
    choose(controls(widget, "Devices")[0], "2")
    assert "[[1, 2], [2, 0]]" in text_of(widget)
    choose(controls(widget, "Devices")[0], "5")
    assert "[[1, 2, 5, 1, 1]" in text_of(widget) and "Error" not in text_of(widget)
    open_tab(widget, "Layout")
    controls(widget, "Shape")[0].value = "64, 64, 3"
    controls(widget, "Mesh")[0].value = "x=32 y=16"
    assert "f32[64@x,64@y,3]" in text_of(widget)
    controls(widget, "Mesh")[0].value = "x=0"
    assert "Give a mesh" in text_of(widget)


@pytest.mark.parametrize("tab", ["Layout", "Reshard", "Collective", "Ragged"])
def test_the_playgrounds_plain_jax_runs(nb, tab):
    nb.run("display(shardbook.explore(shape=(8, 4), spec=P('x')))")
    open_tab(nb.widget, tab)
    code = html.unescape(re.findall(r'sb-code">(.*?)</div>', html_of(nb.widget), re.DOTALL)[-1])
    scope = {}
    exec(code, scope)
    if tab in ("Layout", "Reshard"):
        assert scope["x"].sharding.shard_shape((8, 4)) == ((2, 4) if tab == "Layout" else (8, 1))
    else:
        first = [0, 2, 4, 6] if tab == "Collective" else [1, 5, 6, 13]
        assert scope["result"][:4].tolist() == first
        line = int(re.search(r"line (\d+) of the code below", text_of(nb.widget))[1])
        assert "jax.lax." in code.split("\n")[line - 1]


def test_sliders_rerun_a_function(nb):
    nb.run("display(shardbook.explore(lambda n: shardbook.draw(np.ones(6 // n)), n=[1, 2, 0]))")
    (slider,) = controls(nb.widget, "n")
    slider.value = 1
    assert "f64[3]" in text_of(nb.widget)
    slider.value = 2
    assert "ZeroDivisionError" in text_of(nb.widget)


def test_live_widgets_stay_bounded(nb, monkeypatch):
    def alive():
        registry = getattr(ipywidgets.widgets.widget, "_instances", None)
        return len(ipywidgets.Widget.widgets if registry is None else registry)

    monkeypatch.setattr(output, "MOST_LIVE", 2)
    counts = []
    for _ in range(5):
        nb.run("%%shard_jit a[x]\nc = a.sum()")
        open_tab(nb.widget, "What if")
        counts.append(alive())
    assert counts[-1] == counts[-2] == counts[-3]


def test_slow_work_shows_progress_and_then_wipes_it(monkeypatch, capsys):
    monkeypatch.setattr(output, "_this_run", lambda: ("a cell", "a run"))
    monkeypatch.setattr(output, "_SECONDS_BEFORE_PROGRESS", 0)
    said = ""
    with output.progress("Compiling"):
        while "Compiling…" not in said:
            said += capsys.readouterr().out
    assert capsys.readouterr().out.endswith(" \r")


@pytest.mark.parametrize("name", ["spec", "shape", "mesh", "function", "self", "sliders"])
def test_a_slider_may_have_any_name(nb, name):
    nb.run(
        f"display(shardbook.explore(lambda {name}: shardbook.draw(np.ones({name})), {name}=[3, 5]))"
    )
    controls(nb.widget, name)[0].value = 1
    assert "f64[5]" in text_of(nb.widget)


@pytest.mark.parametrize("metadata", [{"cellId": "c"}, {"colab": {"cell_id": "c"}}])
def test_a_rerun_closes_the_cells_last_widget(nb, monkeypatch, metadata):
    seen = []
    for run in "12":
        header = {"metadata": metadata, "header": {"msg_id": run}}
        monkeypatch.setattr(nb.shell, "parent_header", header, raising=False)
        nb.run("display(shardbook.draw(a))")
        seen.append(nb.widget)
    assert seen[0].comm is None and seen[1].comm


def test_what_if_looks_a_large_variable_up_again(nb):
    def planned():
        open_tab(widget, "What if")
        rows = controls(widget, "dim 0")[0]
        choose(rows, next(labels_left))
        return text_of(widget)

    labels_left = iter(["x", "y", "(x, y)"])
    nb.run("rows = list(range(50_000))", "%%shard_jit a[_, _]\nc = a[:, : len(rows) % 3].sum(0)")
    widget = nb.widget
    assert "all-reduce over x" in planned()
    nb.run("rows.pop()")
    assert "rows changed since the cell ran" in planned()
    nb.run("del rows")
    assert "rows no longer exists" in planned()


def test_what_if_advances_no_iterator(nb):
    nb.run("it = iter([1, 2, 3])", "%%shard_jit a[_, _]\nc = a * next(it)")
    open_tab(nb.widget, "What if")
    choose(controls(nb.widget, "dim 0")[0], "x")
    assert "could advance it" in text_of(nb.widget) and next(nb["it"]) == 2
