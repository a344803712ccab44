"""Problems that JAX users reported: each is found, and the fix that is offered works."""

import numpy as np
import pytest
from support import cases, codes

from shardbook import ShardbookError
from shardbook.engine.interop import versions

CASES = {case["id"]: case for case in cases("cells")}


def matches(entry, wanted):
    return all(entry[key] == value for key, value in wanted.items())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_reported_problem(bare_nb, case):
    bare_nb.run(case["setup"], case["mesh"])
    expect = case["expect"]
    if "error_mentions" in expect:
        with pytest.raises(ShardbookError) as refusal:
            bare_nb.run(case["cell"])
        for word in expect["error_mentions"]:
            assert word in str(refusal.value)
        return
    report = bare_nb.report(case["cell"]).to_dict()
    for key in set(expect) - {"why"}:
        if not expect[key]:
            assert report[key] == []
        for wanted in expect[key]:
            assert any(matches(entry, wanted) for entry in report[key]), report[key]


FIXES = {
    "slice-set": """%%shard_jit field[x, _] patch[_, _]
_rows = jnp.arange(64)[:, None]
patched = jnp.where((_rows >= 2) & (_rows < 7), jnp.pad(patch, ((2, 57), (0, 0))), field)""",
    "zeros-like": "%%shard_jit weight[x, y] -> momentum[x, y]\nmomentum = jnp.zeros_like(weight)",
    "uneven-output": """%%shard_jit series[x, _]
delta = lax.with_sharding_constraint(jnp.pad(series[1:] - series[:-1], ((0, 1), (0, 0))), P('x'))""",
    "full-remat": """%%shard_jit cube[y, _, x]
_t = lax.with_sharding_constraint(jnp.tanh(cube), P('y', 'x', None))
moved = lax.with_sharding_constraint(_t, P(None, ('x', 'y'), None))""",
    "vmap-while": """%%shard_map start[x] -> settled[x]
settled = jax.vmap(lambda v: lax.while_loop(lambda u: u > 1, lambda u: u / 2, v))(start)""",
    "grad-hidden-psum": f"""%%shard_map theta[_] examples[x, _] -> per_example[x, _]
_one = jax.grad(lambda t, e: jnp.sin(t @ e))
per_example = jax.vmap(_one, in_axes=(None, 0))({versions.spell_vary("theta", "'x'")}, examples)""",
    "unchecked-replicas": """%%shard_map seeds[x] -> init[_, _] --no-check-vma
init = lax.pmean(jax.random.normal(jax.random.key(seeds[0]), (2, 6)), 'x')""",
    "same-key": """%%shard_map acts[x, _] -> dropped[x, _]
_key = jax.random.fold_in(jax.random.key(1), jax.lax.axis_index('x'))
dropped = acts * jax.random.bernoulli(_key, 0.5, acts.shape)""",
    "ragged-offsets": CASES["ragged-offsets"]["cell"].replace("slots", "right_slots"),
    "gather-out-specs": "%%shard_map rows[x, _] -> everything[_, _]\neverything = "
    + versions.spell_invariant_gather("'x'").replace("…", "rows"),
}


@pytest.mark.parametrize("name", FIXES)
def test_offered_fix_is_quiet(bare_nb, name):
    case = CASES[name]
    assert codes(bare_nb.report(case["setup"], case["mesh"], FIXES[name])) == []
    if name == "grad-hidden-psum":
        theta, examples = bare_nb["theta"], bare_nb["examples"]
        expected = np.cos(examples @ theta)[:, None] * examples
        np.testing.assert_allclose(bare_nb["per_example"], expected, atol=1e-5)


def test_offsets_in_the_receivers_frame_are_corrected(bare_nb):
    case = CASES["ragged-offsets"]
    (finding,) = bare_nb.report(case["setup"], case["mesh"], case["cell"]).findings
    assert "say where each device receives" in finding.message
    for device, row in enumerate(bare_nb["right_slots"].reshape(4, 4).tolist()):
        assert f"device {device}: {row}" in finding.message


def test_uneven_output_says_why(bare_nb):
    case = CASES["uneven-output"]
    (finding,) = bare_nb.report(case["setup"], case["mesh"], case["cell"]).findings
    assert "63 rows do not divide over x = 4 devices" in finding.message
