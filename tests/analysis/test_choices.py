"""The specs that a control offers, against what JAX accepts."""

import itertools

import jax
import numpy as np
import pytest

from shardbook.analysis.choices import SpecRules

SIZES = {"x": 2, "y": 3, "z": 4}


def jax_accepts(spec, shape):
    mesh = jax.sharding.AbstractMesh(tuple(SIZES.values()), tuple(SIZES))
    try:
        jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec))).shard_shape(shape)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("seed", range(12))
def test_the_choices_reach_every_valid_spec_and_no_other(seed):
    shape = tuple(np.random.default_rng(seed).choice([1, 2, 6, 8, 24], 2).tolist())
    entries = [order for n in range(4) for order in itertools.permutations(SIZES, n)]
    valid = {spec for spec in itertools.product(entries, entries) if jax_accepts(spec, shape)}
    rules, reached, pending = SpecRules(shape, SIZES), set(), [((), ())]
    while pending:
        if (spec := pending.pop()) not in reached:
            reached.add(spec)
            pending += [
                rules.with_entry(spec, d, e) for d in (0, 1) for e in rules.entries(spec, d)
            ]
    assert reached == valid
