"""A new constraint goes around an expression that gives one array, as its trial has it."""

import ast

import numpy as np
import pytest

from shardbook.engine.functions import trace_function
from shardbook.engine.read.causes.constraints import place_for
from shardbook.engine.reflect import syntax

# The product's own result is a vector's, so the place must be a call around it.
HELPER = "def layer(h, w):\n    y = h + (h.sum(0) @ w)\n    {}\n"
CALLER = "def f(h, w):\n    out = []\n    {}\n    return h.sum(), out"
SEVERAL = {
    "unpacked": ("return pair(y, h)", "h, total = layer(h, w); out.append(total)"),
    "dropped": ("return y, h.max(0)", "h, _ = layer(h, w)"),
    "indexed": ("return y, h.max(0)", "h = layer(h, w)[0]"),
    "a dict": ("return {'h': y, 'most': h.max(0)}", "h = layer(h, w)['h']"),
    "a variable": ("both = y, h.max(0); return both", "h = layer(h, w)[0]"),
    "handed on": ("return y, h.max(0)", "h = outer(h, w)[0]"),
    "a class": ("return Pair(y, h.max(0))", "h = layer(h, w).h"),
}


def place_of_the_product(nb, ending, call):
    nb.run(
        "import collections\nPair = collections.namedtuple('Pair', 'h most')",
        "def outer(h, w):\n    return layer(h, w)",
        "pair = lambda y, h: (y, h.max(0))",
        HELPER.format(ending) + CALLER.format(call),
    )
    program = trace_function(nb["f"], (np.ones((8, 4), "f"), np.ones((4, 4), "f")), {})
    (site,) = (x for x in program.sites.all if x.primitive == "dot_general")
    place = place_for(program, site, site.equation.invars[1])
    return place and ast.unparse(syntax.node_of(place[0]))


def test_a_call_that_gives_one_array_is_a_place(nb):
    assert place_of_the_product(nb, "return y", "h = layer(h, w)") == "layer(h, w)"


@pytest.mark.parametrize("name", SEVERAL)
def test_a_call_that_gives_a_pytree_is_none(nb, name):
    assert place_of_the_product(nb, *SEVERAL[name]) is None
