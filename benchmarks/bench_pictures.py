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
from shardbook.views import svg
from shardbook.views.document import to_html
from shardbook.views.exchange import ExchangeView

SETUP = """%load_ext shardbook
import numpy as np, shardbook
shardbook.setup({devices})
a = b = np.ones((512, 512))"""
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
    for cached in (svg._number, svg._box, svg._text_style):
        cached.cache_clear()
    return shardbook.draw(array).svg()


def drawing():
    shardbook.setup(256)
    for x, y, side, bar in (
        (4, 2, 4096, 1),
        (8, 8, 4096, 1),
        (16, 16, 4096, 0.25),
        (16, 16, 40960, 0.25),
    ):
        sharding = jax.NamedSharding(shardbook.mesh(x=x, y=y), jax.P("x", "y"))
        array = jax.numpy.zeros((side, side), "int8", device=sharding)
        times = medians(
            lambda array=array: cold_svg(array),
            lambda array=array: treescope.render_to_html(treescope.render_array_sharding(array)),
        )
        row(f"draw {side}×{side} on {x * y} devices / treescope", *times, bar)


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


def repainting():
    from jupyter_driver import jupyter, settle

    with jupyter(tempfile.mkdtemp(), height=1200) as lab:
        for x, y, bar in ((8, 8, 100), (32, 16, 200)):
            playground = f"shardbook.explore(shape=(512, 512), mesh=dict(x={x}, y={y}))"
            matmul = (
                f"%%shard_jit a[x, y] b[y, _] -> c[x, _] --plan --mesh 'x={x} y={y}'\nc = a @ b"
            )
            for tab, source in (
                ("Layout", playground),
                ("Reshard", playground),
                ("What if", matmul),
            ):
                lab.write("repaint.ipynb", [SETUP.format(devices=x * y), source])
                lab.open("repaint.ipynb")
                lab.run_all()
                if tab != "Layout":
                    lab.cell(1).get_by_role("button", name=tab).click()
                settle(lab.page)
                select = lab.cell(1).get_by_label("dim 1").first.element_handle()
                times = []
                for turn in range(18):
                    # Between "_" and "y". The first two changes compile.
                    times.append(lab.page.evaluate(REPAINT, [select, turn % 2 * 2]))
                    settle(lab.page)
                print(
                    f"repaint, {tab}, {x * y} devices: {statistics.median(times[2:]):.0f} ms "
                    f"(bar {bar}); a new choice: {statistics.mean(times[:2]):.0f} ms"
                )
                lab.stop_kernels()


drawing()
exchange()
repainting()
