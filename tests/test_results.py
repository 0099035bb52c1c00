"""The benchmarks' results, and the figures that the docs take from them."""

import dataclasses
import re
import sys

import pytest

from benchmarks import learning, learning_report, learning_results, tables
from benchmarks.learning_results import Result, Run


def result(seed, returns, minutes):
    run = Run("walker-walk", "dmc", 1, seed)
    return Result(run, [10, 20, 30, 40], [0, 0, 0, minutes], returns, "", "a CPU", {}, {}, "abc")


def test_a_table_gives_the_last_return_of_every_seed_and_never_the_best():
    results = [result(0, [1, 900, 3, 100], 5), result(1, [1, 700, 3, 400], 6), result(2, [1, 200, 3, 100], 10)]
    other = dataclasses.replace(results[0], run=Run("walker-walk", "sac", 1, 0))
    page = learning_report.with_tables("a\n<!-- results: dmc -->\nstale\n<!-- end -->\nb", [*results, other])
    assert page.splitlines()[4:] == [
        "| walker-walk | `dmc` | 40 | 600 | **200** | 0: 100, 1: 400, 2: 100 | DreamerV3 475, TD-MPC2 962 "
        "| 5.0, 6.0, 10.0 | a CPU; 1 thread | abc |",
        "<!-- end -->",
        "b",
    ]


def test_seeds_from_several_machines_name_each_in_order():
    results = [dataclasses.replace(result(seed, [0] * 4, 5), hardware=name) for seed, name in enumerate("BAB")]
    assert "| B, A, B; 1 thread |" in learning_report.table(results)


def test_a_preset_is_drawn_beside_the_scores_of_its_own_version():
    ours = dataclasses.replace(result(0, [1, 2, 3, 4], 5), run=Run("cartpole-swingup", "dreamer-v3", 1, 0))
    (panel,) = learning_report.beside_published([ours]).axes
    curve, published = (line.get_xydata().tolist() for line in panel.lines[:2])
    assert panel.get_title() == "dreamer-v3"
    assert curve == [[10, 1], [20, 2], [30, 3], [40, 4]]
    assert [100_000, 528] in published


def test_the_docs_show_every_result_as_it_is():
    page, results = (learning_report.DOCS / "results.md").read_text(), Result.all()
    assert learning_report.with_tables(page, results) == page
    assert [each.run for each in results if f"| {each.run.task} | `{each.run.agent}` |" not in page] == []


def test_the_docs_show_every_kept_table_as_it_is():
    pages = "".join(page.read_text(encoding="utf-8") for page in tables.DOCS.glob("*.md"))
    assert tables.with_measurements(pages) == pages
    assert sorted(re.findall(r"<!-- measured: (\S+)", pages)) == sorted(f.stem for f in tables.FOLDER.glob("*.md"))


@pytest.mark.parametrize("keep", [False, True])
def test_a_table_reaches_the_docs_with_its_command_only_if_it_is_to_be_kept(keep, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tables, "DOCS", tmp_path)
    monkeypatch.setattr(tables, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(sys, "argv", ["benchmarks/kills.py", "--keep", "--kills", "2"])
    tables.FOLDER.mkdir()
    (page := tmp_path / "page.md").write_text("a\n<!-- measured: x -->\nstale\n<!-- end -->\nb")
    tables.publish("x", tables.markdown(["A", "B"], [[1, 2]]), keep)
    shown = "| A | B |\n|---|---|\n| 1 | 2 |\n\nFrom `python -m benchmarks.kills --kills 2`, on "
    assert shown in capsys.readouterr().out
    assert (shown in page.read_text(), "stale" in page.read_text()) == (keep, not keep)


@pytest.mark.slow
def test_the_command_trains_what_has_no_result_and_reports_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(learning_results, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(learning_report, "DOCS", tmp_path)
    (page := tmp_path / "results.md").write_text("<!-- results: MlpPolicy -->\n<!-- end -->")

    def has_failed(*tasks):
        flags = ["--agents", "MlpPolicy", "--seeds", "7", "--frames", "20", "--jobs", "1", "--tasks", *tasks]
        monkeypatch.setattr(sys, "argv", ["learning", *flags, "--log-folder", str(tmp_path / "logs")])
        with pytest.raises(SystemExit) as ending:
            learning.main()
        return ending.value.code

    assert not has_failed("CartPole-v1")
    (written,) = Result.all()
    assert written.frames == list(range(2, 21, 2))
    assert written.hardware == tables.processor()
    assert float(re.search(r"7: ([\d.]+)", page.read_text())[1]) == pytest.approx(written.returns[-1], abs=0.5)
    assert has_failed("CartPole-v1", "Nonsense-v1")
    assert "Training 1 of 2 runs\nNonsense-v1 MlpPolicy-threads1-seed7 did not finish" in capsys.readouterr().out
    assert Result.all() == [written]
