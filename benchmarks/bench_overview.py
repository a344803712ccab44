"""The first screen of a model with many unlike leaves."""

import pickle
from dataclasses import replace

from timing import medians, row  # isort: skip  # It puts the tests' helpers on the path.
from models import MLP, SHAPED
from support import Notebook, html_of

import shardbook


def planned(layers):
    """Each layer has three leaves, and a width of its own, so that none fold."""
    explained = f"shardbook.explain(step, *arguments(mlp({layers}, 4)), trials=False)"
    return nb.run(SHAPED, MLP, explained).estimate("h100:8")._record


def repeated(record, times):
    """Compiling 10,000 leaves takes too long, so these are copies under other names."""

    def copies(items, *fields):
        def renamed(item, n):
            names = {x: getattr(item, x) for x in fields if getattr(item, x)}
            return replace(item, **{x: f"{chr(97 + n)}{name}" for x, name in names.items()})

        return tuple(renamed(item, n) for n in range(times) for item in items)

    return replace(
        record,
        values=copies(record.values, "name", "state_of"),
        collectives=copies(record.collectives, "name", "scope"),
        memory=replace(record.memory, peak=copies(record.memory.peak, "name", "scope")),
        estimate=replace(record.estimate, each=record.estimate.each * times),
    )


def first_screen(record):
    """Its widget, still and text. Each run has a copy of the record, with nothing cached."""
    fresh = [pickle.loads(pickle.dumps(record)) for _ in range(6)]

    def display():
        nb["report"] = shardbook.Report(fresh.pop())
        nb.run("report")
        outputs = (text for output in nb.captured.outputs for text in output.data.values())
        sizes.append(len("".join([html_of(nb.widget), *map(str, outputs)]).encode()))

    return display


shardbook.setup()
nb, sizes = Notebook(), []
thousand = planned(334)
small, large = medians(first_screen(thousand), first_screen(repeated(thousand, 10)), repeats=5)
print(f"first screen, 1,000 leaves: {small * 1e3:.0f} ms, {sizes[0] // 1000} kB (bars 300, 300)")
row("first screen, 10,000 leaves / 1,000", large, small, 12)
