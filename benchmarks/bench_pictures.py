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
from shardbook.views.document import to_html
from shardbook.views.exchange import ExchangeView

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
            lambda array=array: shardbook.draw(array).svg(),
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
    from jupyter_driver import jupyter

    cells = [
        (
            "import jax, numpy as np, shardbook\nshardbook.setup(512)\n%load_ext shardbook\na "
            "= np.ones((512, 512))"
        )
    ]
    for x, y in ((8, 8), (32, 16)):
        cells += [
            f"shardbook.explore(shape=(512, 512), mesh=dict(x={x}, y={y}))",
            f"%%shard_jit a[x, y] --mesh 'x={x} y={y}'\nc = a + 1",
        ]
    with jupyter(tempfile.mkdtemp(), height=2400) as lab:
        lab.write("repaint.ipynb", cells)
        lab.open("repaint.ipynb")
        lab.run_all()
        for number, (devices, bar) in enumerate([(64, 100)] * 2 + [(512, 200)] * 2, 1):
            cell, what = lab.cell(number), "playground" if number % 2 else "what-if, visited"
            if not number % 2:
                cell.get_by_role("button", name="What if").click()
            select = cell.get_by_label("dim 1").first.element_handle()
            times = [lab.page.evaluate(REPAINT, [select, turn % 2]) for turn in range(14)]
            print(
                f"repaint, {what}, {devices} devices: {statistics.median(times[2:]):.0f} ms "
                f"(bar {bar})"
            )


drawing()
exchange()
repainting()
