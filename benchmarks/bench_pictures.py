"""Drawing, against treescope; and repainting, in a browser."""

import statistics
import tempfile

import jax
import numpy as np
import treescope
from timing import medians, row

import shardbook
from shardbook.model.exchange import Exchange
from shardbook.model.source import Source
from shardbook.views.pages.exchange import ExchangeView
from shardbook.views.render import svg
from shardbook.views.render.as_html import to_html

SETUP = """%load_ext shardbook
import numpy as np, shardbook
shardbook.setup({devices})
a = b = np.ones((512, 512))"""
BARE_WIDGET = """import ipywidgets as w
choice, view = w.Dropdown(description="dim 1", options="_xy", value="y"), w.HTML()
picture = "<div class=sb-scroll><svg><text y=20>{}</text></svg></div>"
choice.observe(lambda change: setattr(view, "value", picture.format(change.new)), "value")
w.VBox([choice, view]).add_class("sb-live")"""
REPAINT = """async ([select, index]) => {
    const root = select.closest('.sb-live'), start = performance.now();
    const changed = new Promise(done => new MutationObserver((records, observer) => {
        if (!records.some(r => r.target.querySelector?.('.sb-scroll svg'))) return;
        observer.disconnect();
        done();
    }).observe(root, {childList: true, subtree: true}));
    select.selectedIndex = index;
    select.dispatchEvent(new Event('change', {bubbles: true}));
    await changed;
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def cold_svg(array):
    for cached in (svg._number, svg._outline, svg._box, svg._text_style):
        cached.cache_clear()
    return shardbook.draw(array).svg()


def drawing():
    shardbook.setup(256)
    for x, y, side, bar in (
        (4, 2, 4096, 1),
        (8, 8, 4096, 1),
        (16, 16, 4096, 0.15),
        (16, 16, 40960, 0.15),
    ):
        sharding = jax.NamedSharding(shardbook.mesh(x=x, y=y), jax.P("x", "y"))
        array = jax.numpy.zeros((side, side), "int8", device=sharding)
        times = medians(
            lambda array=array: cold_svg(array),
            lambda array=array: treescope.render_to_html(treescope.render_array_sharding(array)),
        )
        row(f"draw {side}×{side} on {x * y} devices / treescope", *times, bar)
        print(f"    {len(cold_svg(array)) // 1000} kB")


def exchange():
    sizes = np.random.default_rng(0).integers(0, 128, (64, 64))
    arguments = np.stack([sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T], 1)

    def draw():
        to_html(
            ExchangeView(
                Exchange(Source(), ("x",), (tuple(range(64)),), arguments, 8192, 8192, 1024)
            ).document()
        )

    print(
        f"an exchange on 64 devices, checked and drawn: {medians(draw)[0] * 1e3:.0f} ms (bar 200)"
    )


def time_repaints(lab, cells, tab=None):
    """In milliseconds: the median for a choice already visited, and the mean for a new one."""
    from jupyter_driver import settle

    lab.write("repaint.ipynb", cells)
    lab.open("repaint.ipynb")
    lab.run_all()
    cell, times = lab.cell(len(cells) - 1), []
    if tab:
        cell.get_by_role("button", name=tab).click()
    select = cell.get_by_label("dim 1").first.element_handle()
    for turn in range(32):
        settle(lab.page)
        # Between "_" and "y".
        times.append(lab.page.evaluate(REPAINT, [select, turn % 2 * 2]))
    lab.stop_kernels()
    return statistics.median(times[2:]), statistics.mean(times[:2])


def repainting():
    from jupyter_driver import jupyter

    with jupyter(tempfile.mkdtemp()) as lab:
        floor, _ = time_repaints(lab, [BARE_WIDGET])
        print(f"repaint of a bare widget: {floor:.0f} ms")
        for x, y, bar in ((8, 8, 100), (32, 16, 200)):
            playground = f"shardbook.explore(shape=(512, 512), mesh=dict(x={x}, y={y}))"
            matmul = f"%%shard_jit a[x, y] b[y, _] -> c[x, _] --plan --mesh 'x={x} y={y}'"
            panels = {None: playground, "Reshard": playground, "What if": matmul + "\nc = a @ b"}
            for tab, source in panels.items():
                visited, new = time_repaints(lab, [SETUP.format(devices=x * y), source], tab)
                print(
                    f"repaint, {tab or 'Layout'}, {x * y} devices: {visited:.0f} ms (bar {bar}) = "
                    f"{visited / floor:.1f}× the bare widget; a new choice: {new:.0f} ms"
                )


drawing()
exchange()
repainting()
