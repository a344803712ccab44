"""``shardbook.testing`` on whole reports, and ``compare``."""

import re

import pytest
from models import LINEN, MLP, SHAPED
from scenes import assert_legible
from support import ROOT, shaped

from shardbook import ShardbookError, compare, explain, load, testing
from shardbook.views.render.as_scene import to_scene

EXPLAIN = "shardbook.explain(step, *args)"
SLIP = """
params = args[0]
params['params']['Block_1']['down']['kernel'] = shaped((512, 128))
args = arguments(params)
"""


@pytest.fixture
def baseline(nb, tmp_path):
    nb.run(SHAPED, LINEN, EXPLAIN).save(tmp_path / "step.json")
    return tmp_path / "step.json"


def test_moved_lines_are_no_change(nb, baseline):
    report = nb.run("# One\n# Two\n" + LINEN.replace("wide", "broad"), EXPLAIN)
    assert {c.line for c in report.collectives} != {c.line for c in load(baseline).collectives}
    testing.assert_unchanged(report, baseline, rtol=0)


def test_a_slip_fails_with_its_scope_until_the_baseline_is_updated(nb, baseline):
    report, before = nb.run(SLIP, EXPLAIN), baseline.read_bytes()
    with pytest.raises(AssertionError) as failure:
        testing.assert_unchanged(report, baseline)
    rows = [" ".join(line.split()) for line in str(failure.value).splitlines()]
    kernel = "changed params['params']['Block_1']['down']['kernel'] input"
    assert f"{kernel} 64 KiB as P('model', None) 256 KiB as P(None, None)" in rows
    # The kernel's gradient is gathered: three blocks of 64 KiB, beside the biases' 4.5 KiB.
    assert any(re.match("changed step all-gather over model.* 196 KiB sent in 4", x) for x in rows)
    assert any(row.startswith("new finding replicated") for row in rows)
    assert not any("Block_0" in row for row in rows) and baseline.read_bytes() == before
    assert f"report.save({str(baseline)!r})" in rows[-1]
    report.save(baseline)
    testing.assert_unchanged(report, baseline)


def test_a_missing_baseline_fails_every_time(nb, tmp_path):
    report = nb.report("%%shard_jit a[x]\nc = a + 1")
    for _ in range(2):
        with pytest.raises(AssertionError, match="no baseline"):
            testing.assert_unchanged(report, tmp_path / "none.json")


def test_a_released_report_is_a_baseline(nb):
    path = ROOT / "tests" / "cases" / "format-1-full.json"
    with pytest.raises(AssertionError, match="gone +ragged-all-to-all over x"):
        testing.assert_unchanged(nb.report("%%shard_jit a[x]\nc = a + 1"), path)


def test_rtol_is_a_share_of_the_baseline(mesh, tmp_path):
    def total(columns):
        return explain(lambda v: v.sum(0), shaped(mesh, (8, columns), "x", dtype="float32"))

    total(100).save(tmp_path / "sum.json")
    testing.assert_unchanged(total(104), tmp_path / "sum.json")
    with pytest.raises(AssertionError, match=r"changed .*all-reduce over x.* 600 B .* 624 B"):
        testing.assert_unchanged(total(104), tmp_path / "sum.json", rtol=0.01)


def doubled(mesh, *spec):
    """64 GiB in and out. An H100 has 80 GB."""
    return explain(lambda v: v * 2, shaped(mesh, (2**17, 2**17), *spec, dtype="float32"))


def test_assert_fits(mesh):
    testing.assert_fits(doubled(mesh, "x", "y").estimate("h100:8"))
    with pytest.raises(AssertionError, match=r"(?s)does not fit.*128 GiB"):
        testing.assert_fits(doubled(mesh).estimate("h100:8"))
    with pytest.raises(ShardbookError, match="no target"):
        testing.assert_fits(doubled(mesh))
    with pytest.raises(ShardbookError, match="needs a report"):
        testing.assert_fits(doubled)


def test_assert_no_findings(nb):
    testing.assert_no_findings(nb.run(SHAPED, MLP, EXPLAIN))
    nb.run("key = jax.random.key(0)")
    cell = "%%shard_map a[x] -> c[x] {}\nc = a + jax.random.normal(key, a.shape)"
    with pytest.raises(AssertionError, match="same-key"):
        testing.assert_no_findings(nb.report(cell.format("")))
    testing.assert_no_findings(nb.report(cell.format("--ignore same-key")))


def test_assert_collectives_refuses_a_report_for_other_hardware(mesh):
    report = doubled(mesh, "x")
    testing.assert_collectives(report.estimate("h100:8"), kinds=[], target="h100:8")
    for other in (report, report.estimate("v5e:2x4")):
        with pytest.raises(ShardbookError, match="not planned for h100:8"):
            testing.assert_collectives(other, kinds=[], target="h100:8")


def test_compare_leads_with_what_fits(mesh):
    specs = {"whole": (), "rows": ("x",), "both": ("x", "y")}
    picture = compare(**{k: doubled(mesh, *spec).estimate("h100:8") for k, spec in specs.items()})
    first, second, *rest = picture.text().splitlines()
    assert first.startswith("In short: of those that fit, both has the least step time")
    assert "the least memory (16 GiB, against 32 GiB for rows)" in first
    assert second.startswith("whole does not fit h100:8. It needs 128 GiB")
    (memory,) = (" ".join(line.split()) for line in rest if line.startswith("memory per device"))
    assert memory == "memory per device 128 GiB 32 GiB 16 GiB ★"
    assert_legible(to_scene(picture._document))


def test_compare_of_two_lists_what_is_new_gone_or_changed(nb):
    def report(*spec):
        return nb.run(f"shardbook.explain(f, shaped((8, 16), 'data'), shaped((16, 4), *{spec}))")

    nb.run(
        SHAPED,
        """
        def f(u, w):
            with jax.named_scope('columns'):
                sums = w.sum(0)
            with jax.named_scope('rows'):
                return u.sum(0), sums, w.sum(1)
        """,
    )
    text = compare(before=report("model"), after=report(None, "model")).text()
    rows = [" ".join(row.split()) for row in text.partition("From before to after")[2].splitlines()]
    assert "gone columns all-reduce over model, forward 24 B sent in 1 run none" in rows
    assert "new rows all-reduce over model, forward none 96 B sent in 1 run" in rows
    assert not any("over data" in row for row in rows)


def test_assert_collectives_plans_a_function_for_its_target(mesh):
    rows = shaped(mesh, (8, 4), "x")
    report = testing.assert_collectives(lambda v: v.sum(), rows, axes=["x"], target="h100:8")
    assert report.to_dict()["estimate"]["target"] == "h100:8"
