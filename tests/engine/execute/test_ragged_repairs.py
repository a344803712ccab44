"""A ragged exchange's mistake is one finding, and its line gives what NumPy does."""

import numpy as np
import pytest
from support import code_in, codes, with_fix

SETUP = """
rng = np.random.default_rng(0)
x, ids = rng.normal(size=(32, 4)).astype('float32'), rng.integers(0, 4, 32).astype('int32')
"""
THERE, BACK = "starts, send, landings, recv", "arrivals, recv, homes, send"
LAYER = f"""%%shard_map x[e] ids[e] -> y[e]
order, me = jnp.argsort(ids), lax.axis_index('e')
send = jnp.bincount(ids, length=4)
table = lax.all_gather(send, 'e')
recv = table[:, me]
starts, landings = jnp.cumsum(send) - send, (jnp.cumsum(table, 0) - table)[me]
inbox = lax.ragged_all_to_all(x[order], jnp.zeros((32, 4)), {THERE}, axis_name='e')
arrivals, homes = jnp.cumsum(recv) - recv, (jnp.cumsum(table, 1) - table)[:, me]
back = lax.ragged_all_to_all(inbox * (me + 1), jnp.zeros_like(x), {BACK}, axis_name='e')
y = back[jnp.argsort(order)]"""
NAMED = "recv_sizes=recv, send_sizes=send, output_offsets=landings, input_offsets=jnp.cumsum(send)"

SLIPS = {
    "starts are ends": (THERE, "jnp.cumsum(send), send, landings, recv", "each slice ends"),
    "landings are ends": (THERE, "starts, send, landings + send, recv", "each slice ends"),
    "both are ends": (THERE, "starts + send, send, landings + send, recv", "each slice ends"),
    "by keyword": (THERE, NAMED, "each slice ends"),
    "starred": (THERE, "*(starts, recv, landings, send)", "another order"),
    "offsets first": (THERE, "starts, landings, send, recv", "another order"),
    "sizes first": (THERE, "send, starts, recv, landings", "fit send_sizes, input_offsets, recv"),
    "global": (THERE, "starts + 8 * me, send, landings, recv", "the whole array"),
    "elements": (THERE, "4 * starts, 4 * send, 4 * landings, 4 * recv", "count elements"),
    "own arrivals": (THERE, "starts, send, jnp.cumsum(recv) - recv, recv", "each device receives"),
    "no landings": (THERE, "starts, send, 0 * send, recv", "the same rows"),
    "nothing but sizes": (THERE, "send + 9, send, 0 * send, send", "do not match"),
    "sizes twice": (THERE, "starts, send, landings, send", "recv_sizes do not match"),
    "the same way back": (BACK, THERE, "sizes of the way there"),
    "sides only swapped": (BACK, "landings, recv, starts, send", "landed on the peers"),
    "no fault, but other rows": (BACK, "landings, recv, homes, send", "landed on the peers"),
    "sends what it sent": (BACK, "arrivals, send, homes, send", "send_sizes do not match"),
}


@pytest.fixture
def nb(bare_nb):
    bare_nb.run("%mesh e=4", SETUP)
    return bare_nb


def is_right(nb):
    return np.allclose(nb["y"], nb["x"] * (nb["ids"][:, None] + 1))


@pytest.mark.parametrize("name", SLIPS)
def test_one_finding_names_the_slip_and_its_line_mends_it(nb, name):
    right, wrong, words = SLIPS[name]
    cell = LAYER.replace(right, wrong)
    (finding,) = nb.report(cell).findings
    assert words in finding.message and finding.line == (7 if right == THERE else 9)
    assert codes(nb.report(with_fix(cell, finding.fix))) == [] and is_right(nb)


def test_an_ignored_code_does_not_hide_the_others(nb):
    cell = LAYER.replace(THERE, SLIPS["offsets first"][1])
    assert codes(nb.report(cell)) == ["ragged-size-mismatch"]
    ignoring = cell.replace("\n", " --ignore ragged-size-mismatch\n", 1)
    assert codes(nb.report(ignoring)) == ["ragged-bounds"]


def test_a_short_output_is_not_blamed_on_the_way_back_too(nb):
    (finding,) = nb.report(LAYER.replace("(32, 4)", "(8, 4)")).findings
    most = np.bincount(nb["ids"]).max()
    assert f"at least {most} rows" in finding.fix and "up to 32" in finding.message
    assert codes(nb.report(LAYER.replace("(32, 4)", f"({most}, 4)"))) == [] and is_right(nb)


def test_the_room_is_for_the_fullest_iteration(nb):
    (finding,) = nb.report("""
        %%shard_map x[e] -> y[e]
        def _to_the_first(rows):
            offsets = shardbook.ragged_offsets(rows * (jnp.arange(4) == 0), 'e')
            return lax.ragged_all_to_all(x, jnp.zeros((4, 4)), *offsets, axis_name='e')
        y = lax.map(_to_the_first, jnp.array([2, 5, 3]))
    """).findings
    assert "at least 20 rows" in finding.fix and "2 more times" in finding.message


def test_a_helper_is_not_rewritten_if_another_call_is_right(nb):
    helper = "def send_rows(*given):\n    rows, room, a, b, c, d = given\n    return lax.ragged_all_to_all(rows, room, a, b, c, d, axis_name='e')"
    cell = LAYER.replace("lax.ragged_all_to_all", "send_rows").replace(", axis_name='e'", "")
    (finding,) = nb.report(helper, cell.replace(BACK, "arrivals, recv, starts, send")).findings
    assert "this call alone" in finding.fix
    assert code_in(finding.fix).startswith("output_offsets = jax.lax.all_to_all(output_offsets")


def test_groups_and_two_slices_for_each_peer(nb):
    nb["sizes"] = np.int32([[1, 2, 0, 3], [2, 1, 1, 0], [0, 3, 2, 1], [4, 0, 1, 2]])
    cell = """%%shard_map x[e] sizes[e] -> y[e]
_pairs = [[0, 2], [1, 3]]
_a, _b, _c, _d = shardbook.ragged_offsets(sizes[0], 'e', axis_index_groups=_pairs)
y = lax.ragged_all_to_all(x, jnp.zeros((9, 4)), _a, _b, {}, _d, axis_name='e', axis_index_groups=_pairs)"""
    wrong = cell.format("jnp.cumsum(_d) - _d")
    (finding,) = nb.report(wrong).findings
    assert codes(nb.report(with_fix(wrong, finding.fix))) == []
    # Device 0 gets its own first three rows, and then device 2's.
    np.testing.assert_array_equal(nb["y"][:6], nb["x"][[0, 1, 2, 16, 17, 18]])


TWICE = """%%shard_map x[e] counts[e] -> y[e]
_four = shardbook.ragged_offsets(counts[0], 'e')
_inbox = lax.ragged_all_to_all(x, jnp.zeros_like(x), *_four, axis_name='e')
y = lax.ragged_all_to_all({}, jnp.zeros_like(x), *_four, axis_name='e')"""
UNEVEN = np.int32([[1, 2, 0, 1], [2, 0, 0, 0], [0, 1, 3, 1], [1, 1, 1, 0]])


def test_a_way_back_with_the_same_arrays_is_seen_though_it_fits(nb):
    nb["counts"], cell = UNEVEN, TWICE.format("2 * _inbox")
    (finding,) = nb.report(cell).findings
    assert (finding.code, finding.line) == ("suspect-collective", 4)
    assert codes(nb.report(with_fix(cell, finding.fix))) == []
    is_sent = (np.arange(8) < UNEVEN.sum(1, keepdims=True)).reshape(32, 1)
    np.testing.assert_array_equal(nb["y"], 2 * nb["x"] * is_sent)


@pytest.mark.parametrize(
    ("counts", "operand"),
    [
        (3 * np.roll(np.eye(4, dtype="int32"), 1, 1), "_inbox"),
        (UNEVEN, "jnp.concatenate([x, _inbox])[jnp.arange(8) * 2]"),
    ],
    ids=["a ring", "a halo"],
)
def test_the_same_arrays_twice_can_be_meant(nb, counts, operand):
    nb["counts"] = counts
    assert codes(nb.report(TWICE.format(operand))) == []


GRADIENT = """%%shard_map x[e] -> y[e]
_ones = jnp.ones(4, int)
def _loss(v):
    v = lax.ragged_all_to_all({}, 0 * v, {}, _ones, lax.axis_index('e') * _ones, _ones, axis_name='e')
    return v.sum()
y = jax.grad(_loss)(x)"""


def test_a_fault_is_not_told_again_of_the_backward_pass(nb):
    (finding,) = nb.report(GRADIENT.format("v", "jnp.arange(4) + 5")).findings
    assert "backward" not in finding.message


def test_rows_that_are_sent_twice_are_the_cause_of_their_gradients_overlap(nb):
    (finding,) = nb.report(GRADIENT.format("v", "0 * _ones")).findings
    assert "sent twice" in finding.message and "operand[indices]" in finding.fix
    assert codes(nb.report(GRADIENT.format("v[0 * _ones]", "jnp.arange(4)"))) == []
    np.testing.assert_array_equal(nb["y"][:, 0], 4 * (np.arange(32) % 8 == 0))
