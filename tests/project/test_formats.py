"""What earlier releases stored opens whole, and their keys are still written."""

import json
import pickle

from support import ROOT, cases, codes, contains


def released_report():
    return pickle.loads((ROOT / "tests" / "cases" / "format-1-full.pickle").read_bytes())


def test_format_1_keys_are_kept(nb, tmp_path):
    nb.report("%%shard_jit a[x, y] b[y, _] -> c[x, _]\nc = a @ b").save(tmp_path / "now.json")
    assert contains(json.loads((tmp_path / "now.json").read_text()), cases("format-1"))


def test_a_released_pickle_gives_its_released_json():
    report, saved = released_report(), cases("format-1-full")
    assert saved["exchanges"] and saved["findings"] and saved["estimate"]
    assert contains(report.to_dict(), saved)
    assert contains(pickle.loads(pickle.dumps(report)).to_dict(), saved)


def test_a_released_pickle_still_draws_and_estimates(nb):
    nb["old"] = report = released_report()
    nb.run("old")
    assert "Estimate for v5e:2x2" in nb.pictures[0] and "same-key" in report.svg()
    assert "16 rows, 64 B" in report.draw_exchange().text() and "jax.shard_map" in report.code
    assert codes(report.estimate("h100:4")) == ["ragged-overlap", "same-key"]


def test_the_released_cell_gives_the_released_report(bare_nb):
    bare_nb.run("%mesh x=4", "rows, w = np.arange(16, dtype='f'), np.ones((8, 8), 'f')")
    now = bare_nb.report("\n".join(released_report()._record.lines)).estimate("v5e:2x2").to_dict()
    saved = cases("format-1-full")
    for finding in saved["findings"]:
        finding.update(message="(varies)", fix="(varies)")
    for key in ("exchanges", "findings", "estimate"):
        assert contains(now[key], saved[key]), key


def test_a_released_pickle_with_buffers_and_steps_is_priced_again():
    report = pickle.loads((ROOT / "tests" / "cases" / "format-1-costs.pickle").read_bytes())
    saved = cases("format-1-costs")
    assert saved["memory"]["peak"] and saved["estimate"]["unknown"]
    assert contains(report.to_dict(), saved) and "Where the time goes" in report.svg()
    assert report.estimate("h100:8").memory.fits and codes(report) == ["does-not-fit"]
