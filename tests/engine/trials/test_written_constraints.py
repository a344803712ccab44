"""A constraint is changed or removed at the call that makes it, however that is written."""

import numpy as np
import pytest
from support import loud, sent

SETUP = """
from functools import partial
rng = np.random.default_rng(0)
x, y = rng.standard_normal((512, 256), dtype='float32'), np.ones(512, 'float32')
w = rng.standard_normal((256, 1024), dtype='float32') / 16
pin = {pin}
def spec_first(spec, array): return pin(array, spec)
def by_axes(mesh, array, *axes): return pin(array, P(*axes))
def by_keyword(*, array, spec): return pin(array, spec)
def each(tree, spec): return jax.tree.map(lambda leaf: pin(leaf, spec), tree)
def both(a, b, spec): return pin(a, spec), pin(b, spec)
def curried(spec): return lambda array: pin(array, spec)
def first_of(pair, spec):
    pair = pair[0]
    return pin(pair, spec)
class Rules:
    def shard(self, name, array): return pin(array, {{'whole': P()}}[name])
whole = partial(spec_first, P())
"""
CELL = "%%shard_jit x[d] y[d] w[] -> out twice\n{}\nout, twice = jnp.tanh(h @ w), 2 * rows"
MESHES = {"lax.with_sharding_constraint": "d=8", "jax.sharding.reshard": "d=8 --explicit"}
ONE_ARRAY = [
    "spec_first(P(), x)",
    "by_axes('mesh', x, None)",
    "by_keyword(spec=P(), array=x)",
    "Rules().shard('whole', x)",
    "whole(x)",
    "curried(P())(x)",
    "jax.tree.map(pin, x, P())",
    "jax.tree.map(whole, x)",
]
PYTREES = {
    "pin((x, y), P())": "(x, y)",
    "pin([x * 1, y], [P(), P('d')])": "[x * 1, y]",
    "jax.tree.map(lambda leaf: pin(leaf, P()), (x, y))": "(x, y)",
    "jax.tree.map_with_path(lambda _, leaf: pin(leaf, P()), (x, y))": "(x, y)",
    "jax.tree.map(pin, (x, y), (P(), P('d')))": "(x, y)",
    "jax.tree.map(lambda leaf: pin(leaf + 0, P()), (x, y))": (
        "jax.tree.map(lambda leaf: (leaf + 0), (x, y))"
    ),
    "each((x, y), P())": "(x, y)",
    "[pin(leaf, P()) for leaf in (x, y)]": "[leaf for leaf in (x, y)]",
}


def fixed(nb, pin, line):
    """The corrected cell must do an eighth of the product, and send nothing."""
    report = nb.report(SETUP.format(pin=pin), f"%mesh {MESHES[pin]}", CELL.format(line))
    (finding,) = loud(report.try_fixes())
    after = nb.report(finding.fixed_cell)
    assert (finding.code, loud(after), sent(after)) == ("repeated-work", [], 0)
    assert after._record.flops == finding.tried["flops"][1] == 2 * 512 * 256 * 1024 // 8
    np.testing.assert_allclose(nb["out"], np.tanh(np.asarray(nb["x"]) @ nb["w"]), atol=1e-4)
    return finding.fix


@pytest.mark.parametrize("pin", MESHES)
@pytest.mark.parametrize("call", ONE_ARRAY)
def test_the_array_is_found_among_a_helpers_arguments(bare_nb, pin, call):
    fix = fixed(bare_nb, pin, f"h, rows = {call}, y")
    assert "on line 2:" in fix and fix.endswith("(x, jax.P('d', None)), y")


@pytest.mark.parametrize("pin", MESHES)
@pytest.mark.parametrize("call", PYTREES)
def test_a_call_whose_leaves_need_different_specs_is_removed(bare_nb, pin, call):
    fix = fixed(bare_nb, pin, f"h, rows = {call}")
    assert fix.startswith("Remove the ") and fix.endswith(f"\n    h, rows = {PYTREES[call]}")


def test_a_helper_that_constrains_two_arguments_is_changed_itself(bare_nb):
    line = "a, b = both(x, -x, P()); h, rows = (a - b) / 2, y"
    bare_nb.run("a = b = None")
    assert "def both(a, b, spec): return jax" in fixed(bare_nb, next(iter(MESHES)), line)


def test_so_is_one_that_takes_the_array_out_of_its_argument(bare_nb):
    fix = fixed(bare_nb, next(iter(MESHES)), "h, rows = first_of((x, y), P()), y")
    assert fix.endswith("return jax.lax.with_sharding_constraint(pair, jax.P('d', None))")
