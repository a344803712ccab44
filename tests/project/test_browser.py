"""The widgets in a real JupyterLab and Notebook 7, in Chromium."""

import os
import subprocess
import sys

import ipywidgets
import nbformat
import pytest
from jupyter_driver import chromium_path, jupyter
from support import PRELUDE

pytestmark = pytest.mark.browser
CELLS = [
    "%load_ext shardbook\n"
    + PRELUDE
    + "a, b, rows = np.ones((8, 4)), np.ones((4, 4)), np.arange(8)",
    "%%shard_jit a[x, y] b[y, _] -> c[x, _] --mesh 'x=4 y=2'\nc = a @ b",
    "%%shard_map rows[x] -> inbox[x] --mesh x=2\n_numbers = shardbook.ragged_offsets(jnp.array([1, 3]), 'x')\n"
    "inbox = lax.ragged_all_to_all(rows, jnp.zeros(6, int), *_numbers, axis_name='x')",
    "shardbook.explore()",
    "y = jax.jit(lambda v: shardbook.show(v.T, '<b>$x$&'))(c)",
]
PICTURES = range(1, len(CELLS))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not chromium_path():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with jupyter(tmp_path_factory.mktemp("lab"), height=1400) as session:
        yield session


def assert_each_shown_once(lab, *, live):
    from playwright.sync_api import expect

    for number in PICTURES:
        cell = lab.cell(number)
        expect(cell.locator(".sb-live:visible")).to_have_count(int(live), timeout=60_000)
        expect(cell.locator("img:visible")).to_have_count(int(not live), timeout=60_000)
        assert (
            "model not found" not in cell.inner_text() and "Loading widget" not in cell.inner_text()
        )


def use_the_controls(lab):
    def wait_for(cell, text):
        cell.get_by_text(text).first.wait_for()

    matmul, exchange, playground, shown = map(lab.cell, PICTURES)
    for spot in (0, 1):  # A block, then its device.
        matmul.locator(".sb-hot").nth(spot).hover()
        assert matmul.locator(".sb-mark:visible").count() == 1
    matmul.get_by_role("button", name="Arrays").press("Enter")
    # Jupyter takes bare arrow keys for moving between cells, so the list is opened first.
    matmul.get_by_label("Device").focus()
    for key in ("Space", "ArrowDown", "Enter"):
        lab.page.keyboard.press(key, delay=300)
    wait_for(matmul, "holds a[0:2, 0:2]")
    matmul.get_by_role("button", name="What if").click()
    matmul.get_by_label("dim 0").first.select_option(label="_")
    wait_for(matmul, "%%shard_jit a[_, y]")

    exchange.locator(".sb-hot", has_text="input_offsets").last.hover()
    assert exchange.locator(".sb-mark:visible").get_attribute("d").count("M") == 6
    exchange.get_by_label("Sender").select_option(label="1")
    wait_for(exchange, "device 1 rows 1:4")
    exchange.locator(".widget-play button").first.click()
    exchange.locator(".widget-readout", has_text="2").wait_for()

    playground.get_by_label("dim 1").select_option(label="_")
    wait_for(playground, "f32[8@x,8]")
    for tab, said in (
        ("Reshard", "What XLA does"),
        ("Collective", "after the real run"),
        ("Ragged", "output_offsets"),
    ):
        playground.get_by_role("button", name=tab).click()
        wait_for(playground, said)
    assert "<b>$x$&" in shown.locator(".sb-live svg").text_content()


def test_jupyterlab(lab):
    lab.write("live.ipynb", CELLS)
    lab.open("live.ipynb")
    lab.run_all()
    assert_each_shown_once(lab, live=True)
    use_the_controls(lab)

    def ink():
        return lab.cell(1).locator("svg text").first.evaluate("text => getComputedStyle(text).fill")

    light = ink()
    lab.theme("Dark")
    assert "0, 0, 0" in light and "255, 255, 255" in ink()
    lab.page.set_viewport_size({"width": 600, "height": 1400})
    assert lab.cell(1).locator(".sb-live").evaluate("box => box.scrollWidth <= box.clientWidth + 1")
    lab.page.set_viewport_size({"width": 1280, "height": 1400})

    lab.command("docmanager:save")
    lab.open("live.ipynb")
    assert_each_shown_once(lab, live=True)

    lab.stop_kernels()
    saved = nbformat.read(lab.folder / "live.ipynb", as_version=4)
    assert "widgets" not in saved.metadata
    saved.metadata.changed = "so that its signature no longer matches"
    nbformat.write(saved, lab.folder / "untrusted.ipynb")
    for name in ("live.ipynb", "untrusted.ipynb"):
        lab.open(name)
        assert_each_shown_once(lab, live=False)
        lab.stop_kernels()

    subprocess.run(
        [sys.executable, "-m", "nbconvert", "--to", "html", lab.folder / "live.ipynb"], check=True
    )
    lab.page.route("http*://**", lambda route: route.abort())
    lab.page.goto((lab.folder / "live.html").as_uri())
    assert lab.page.locator(".sb-still img:visible").count() == len(PICTURES)
    lab.page.unroute("http*://**")


@pytest.mark.skipif(ipywidgets.__version__ < "8", reason="Notebook 7 needs ipywidgets 8")
def test_notebook_7(lab):
    lab.write("seven.ipynb", CELLS)
    lab.open("seven.ipynb", app="notebook")
    lab.run_all()
    assert_each_shown_once(lab, live=True)
    use_the_controls(lab)
    lab.stop_kernels()
