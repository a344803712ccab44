"""A picture keeps the values that it was drawn with, and What if says when they would change."""

import html
import re

import jax
import numpy as np
import pytest
from support import arange, choose, controls, html_of, open_tab, put, run_python, text_of

import shardbook
from shardbook.engine.interop import layouts, previews
from shardbook.views.drawings.blocks import format_number, matrix_lines


def copied_cell(widget):
    return html.unescape(
        re.search(r'(?s)The whole cell.*?sb-code">(%%.*?)</div>', html_of(widget))[1]
    )


def test_values_outlive_their_arrays(nb):
    nb.run("W = jnp.asarray(a)", "%%shard_jit W[x, y] -> W[x, y]\nW = W - 1000")
    widget = nb.widget
    nb.run("jax.jit(jnp.negative, donate_argnums=0)(W)\nassert W.is_deleted()\ndel W")
    open_tab(widget, "Arrays")
    choose(controls(widget, "Device")[0], "3 (x=1, y=1)")
    assert "10 11\n14 15" in text_of(widget)
    choose(controls(widget, "Array")[0], "W (output, line 2)")
    assert "-990 -989\n-986 -985" in text_of(widget)


@pytest.mark.parametrize("arrived", [("x", "y"), (None, ("x", "y")), (("y", "x"),), ()])
@pytest.mark.parametrize("shape", [(8, 8), (64, 16)])
def test_a_preview_is_its_blocks_corner(mesh, arrived, shape):
    data = arange(*shape)
    array, layout = put(data, mesh, *arrived), layouts.layout_of(put(data, mesh, "y"))
    read = previews.reader(array, layout)
    for shard in put(data, mesh, "y").addressable_shards:
        assert read(shard.device.id).tolist() == shard.data[:4, :8].tolist()


def test_skipped_rows_are_marked():
    assert matrix_lines(arange(2, 2, 1), (2, 9), (16, 16)) == ["0", "1", "…", "2", "3", "…"]
    assert matrix_lines(arange(1, 2), (1, 2), (16, 16)) == ["0 1"]
    assert matrix_lines(arange(1, 2), (3, 5), (16, 16)) == ["0 1 …", "…"]


@pytest.mark.parametrize("text", ["12349.25", "8293120", "-1000.5", "0.1", "1e-07", "3.142", "nan"])
def test_numbers(text):
    assert format_number(np.float32(text)) == text


@pytest.mark.parametrize(("name", "word"), [("psum", "sum"), ("pmax", "maximum")])
def test_a_reduction_is_named(nb, name, word):
    report = nb.report(f"%%shard_map a[x]\nc = lax.{name}(a, 'x')")
    assert f"ends with the {word} of" in report.draw_collective().text()
    assert ("A+B" in report.draw_collective().text()) == (word == "sum")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("c = lax.psum(a.sum(), 'x')", "on random inputs, c becomes 4 times what it was"),
        ("c = lax.psum(a.max(), 'x')", "change the result"),
        ("c = lax.pmax(a.max(), 'x')", "the result is the same"),
        ("c = lax.pmax(shardbook.show(a).max(), 'x')", "unknown: show would display"),
        ("c = lax.pmax(a, 'x')", "c has the shape [8,4], not [2,4]"),
        (
            "c = lax.while_loop(lambda v: v > 1, lambda v: v / 2, lax.pmax(a.max(), 'x'))",
            "is unknown",
        ),
    ],
)
def test_what_if_says_whether_the_result_changes(nb, body, said):
    nb.run(f"%%shard_map a[x] -> c[]\n{body}")
    open_tab(nb.widget, "What if")
    choose(controls(nb.widget, "dim 0")[0], "_")
    assert said in text_of(nb.widget)


@pytest.mark.parametrize("start", ["b.copy()", "jnp.asarray(b)", "np.ones((4, 2**17), 'f')"])
def test_a_copied_cell_gives_the_figures_shown(nb, start):
    nb.run(f"W = {start}", "%%shard_jit a[x, y] -> W[y]\nW = W - a.T @ (a @ W)")
    open_tab(nb.widget, "What if")
    choose(controls(nb.widget, "dim 0")[0], "_")
    text = text_of(nb.widget)
    report = nb.report("%mesh x=2", copied_cell(nb.widget))
    for line in report.text().splitlines():
        if line.startswith(("Sent per", "Memory per", "No comm")):
            assert " ".join(line.split()) in " ".join(text.split())
    assert report.to_dict()["mesh"] == {"x": 4, "y": 2}


def test_the_playground_keeps_a_spec_and_its_picture(nb):
    nb.run("display(shardbook.explore((16, 8)))")
    widget = nb.widget
    (shape,), (tab,) = controls(widget, "Shape"), controls(widget, "Layout")
    shape.value = "6, 8"
    assert "6 does not divide over x = 4" in text_of(widget) and "f32[6,8@y]" in text_of(widget)
    shape.value = "12, 8"
    assert "f32[12@x,8@y]" in text_of(widget) and "does not divide" not in text_of(widget)
    tab.value = False
    assert tab.value
    shape.value, controls(widget, "Mesh")[0].value = "?", "z=2"
    open_tab(widget, "Collective")
    assert "all-gather over z" in text_of(widget)


def test_the_playground_reshards_on_more_devices_than_there_are(nb):
    nb.run("display(shardbook.explore(mesh=dict(x=8, y=2), spec=P('x')))")
    open_tab(nb.widget, "Reshard")
    assert "all-to-all over x" in text_of(nb.widget) and jax.device_count() == 8


def test_the_playgrounds_code_runs_in_a_new_process_and_again(nb):
    nb.run("display(shardbook.explore(mesh=dict(x=8, y=2)))")
    for tab in ("Reshard", "Ragged"):
        open_tab(nb.widget, tab)
    snippets = re.findall(r'sb-code">(import.*?)</div>', html_of(nb.widget), re.DOTALL)
    code = "\n".join(map(html.unescape, snippets[::-1]))
    assert run_python(f"{code}\nprint(x.sharding.num_devices, result[:4])") == "16 [ 1  5  6 13]\n"


def test_a_large_grid_is_a_small_file():
    mesh = jax.sharding.AbstractMesh((16, 16), ("x", "y"))
    x = jax.ShapeDtypeStruct(
        (4096, 4096), "int8", sharding=jax.NamedSharding(mesh, jax.P("x", "y"))
    )
    assert len(shardbook.draw(x).svg()) < 30_000


def test_a_preview_of_keys_has_their_integers(mesh):
    keys = put(jax.random.split(jax.random.key(0), 8), mesh, "x")
    read = previews.reader(keys, layouts.layout_of(keys))
    assert read(7).tolist() == jax.random.key_data(keys)[6:].tolist()
