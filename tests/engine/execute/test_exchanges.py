"""Ragged exchanges in cells: recorded, checked and reported."""

import numpy as np
import pytest
from support import cases, codes, run_python, with_fix

CELL = """%%shard_map rows[x] starts[x] sizes[x] landings[x] expected[x] -> inbox[x] {}
inbox = lax.ragged_all_to_all(rows, jnp.zeros_like(rows, shape=(4,)), starts, sizes, landings, expected, axis_name='x', axis_index_groups=groups)"""
NAMES = {
    "rows": "operand",
    "starts": "input_offsets",
    "sizes": "send_sizes",
    "landings": "output_offsets",
    "expected": "recv_sizes",
}


def load(nb, case):
    nb.run(f"%mesh x={len(case['operand'])}")
    nb["groups"] = case["groups"]
    for name, key in NAMES.items():
        nb[name] = np.int32(case[key]).ravel()


@pytest.mark.parametrize("case", cases("ragged"), ids=lambda case: case["id"])
def test_the_transfers_reproduce_the_result(nb, case):
    load(nb, case)
    report = nb.report(CELL.format(""))
    assert nb["inbox"].reshape(-1, 4).tolist() == case["result"] and codes(report) == []
    (exchange,) = report.exchanges
    replayed = np.zeros_like(case["result"])
    for t in exchange.transfers:
        replayed[t["dst"], t["dst_offset"] :][: t["size"]] = case["operand"][t["src"]][
            t["src_offset"] :
        ][: t["size"]]
    assert replayed.tolist() == case["result"] and exchange.line == 2
    seen = [(c.kind, c.count, c.line, c.shape, c.bytes_sent) for c in report.collectives]
    assert seen == ([] if case["id"] == "groups-of-one" else [("ragged-all-to-all", 1, 2, [4], 8)])


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (
            "expected[2] = 1",
            "ragged-size-mismatch",
            "device 0's slot 1 sends 2 rows to device 1, whose recv_sizes[0] expects 1",
        ),
        (
            "starts[1] = 2",
            "ragged-bounds",
            "device 0's slot 1, for device 1, reads rows 2:4 of an operand of 3",
        ),
        (
            "landings[3] = 4",
            "ragged-bounds",
            "device 1's slot 1, for device 1, writes rows 4:5 of an output of 4",
        ),
        ("landings[0] = -1", "ragged-bounds", "negative output offset -1"),
        ("sizes[0] = expected[0] = -3", "ragged-bounds", "negative size"),
        (
            "landings[3] = 1",
            "ragged-overlap",
            "device 0's slot 1 and device 1's slot 1 both write rows 1:2 of device 1",
        ),
    ],
)
def test_faults_are_found_even_when_quiet(nb, change, code, said):
    load(nb, cases("ragged")[0])
    report = nb.report(change, CELL.format("--quiet"))
    (finding,) = report.findings
    assert (finding.code, finding.line, finding.severity) == (code, 2, "error")
    assert said in finding.message and said in nb.captured.stderr and "inbox" in nb
    assert "#E8262F" in report.draw_exchange().svg()


def test_rows_that_are_sent_twice_are_no_fault(nb):
    load(nb, cases("ragged")[0])
    assert nb.report("starts[:] = 0", CELL.format("")).findings == []


def test_wild_sizes_neither_hang_nor_crash():
    run_python(f"""
        from support import Notebook
        nb = Notebook()
        nb.run("%mesh x=2", "groups = None; rows = np.arange(6)")
        rng = np.random.default_rng(0)
        for dtype in ['int32'] * 6 + ['uint32']:
            for name in ('starts', 'sizes', 'landings', 'expected'):
                nb[name] = rng.choice([2**31 - 1, -2**31, 0, 1, 10**9], 4).astype(dtype)
            report = nb.report({CELL.format("")!r})
            assert 'ragged-bounds' in [f.code for f in report.findings] and len(report.svg()) < 50_000
    """)


def test_helpers_loops_and_the_backward_pass_are_recorded(nb):
    nb.run("""
        def shift(v, by):
            sizes = 2 * (jnp.arange(4) == (lax.axis_index('x') + by) % 4)
            return lax.ragged_all_to_all(v, jnp.zeros_like(v), *shardbook.ragged_offsets(sizes, 'x'), axis_name='x')
    """)
    report = nb.report("""
        %%shard_map a[x] -> g[x]
        def _loss(v):
            return (lax.scan(lambda h, by: (shift(h, by), None), v, jnp.array([1, 2]))[0] ** 2).sum()
        g = jax.grad(_loss)(a)
    """)
    np.testing.assert_array_equal(nb["g"], 2 * nb["a"])
    # Along x, device 0's peers are 2, 4 and 6. The backward pass undoes the shifts in reverse.
    seen = [(e.line, e.backward, e.iteration, e.transfers[0]["dst"]) for e in report.exchanges]
    assert seen == [(3, False, 0, 2), (3, False, 1, 4), (3, True, 0, 4), (3, True, 1, 6)]
    ragged = [c for c in report.collectives if c.kind == "ragged-all-to-all"]
    assert [(c.count, c.backward, c.axes) for c in ragged] == [(2, False, ["x"]), (2, True, ["x"])]
    assert codes(report) == []


@pytest.mark.parametrize("explicit", ["", "--explicit"])
def test_partly_manual(explicit):
    run_python(f"""
        from support import Notebook
        nb = Notebook()
        nb.run("%mesh x=2 y=2 {explicit}", "a = np.arange(8.).reshape(4, 2)")
        report = nb.report('''%%shard_map a[x] -> c[x] --manual x
        c = lax.ragged_all_to_all(a, jnp.zeros_like(a), *shardbook.ragged_offsets(jnp.array([1, 1]), 'x'), axis_name='x')''')
        assert nb['c'].tolist() == nb['a'][[0, 2, 1, 3]].tolist() and len(report.exchanges[0].transfers) == 8
    """)


def test_a_plan_leaves_sizes_unknown(nb):
    load(nb, cases("ragged")[0])
    report = nb.report(CELL.format("--plan"))
    assert (
        report.exchanges == []
        and report.collectives[0].bytes_sent is None
        and "unknown" in report.text()
    )


@pytest.mark.parametrize("change", ["expected[2] = 1", "landings[3] = 1", "landings[3] = 4"])
def test_a_faults_fix_works(nb, change):
    load(nb, case := cases("ragged")[0])
    (finding,) = nb.report(change, CELL.format("")).findings
    assert nb.report(with_fix(CELL.format(""), finding.fix)).findings == []
    assert nb["inbox"].reshape(-1, 4).tolist() == case["result"]
