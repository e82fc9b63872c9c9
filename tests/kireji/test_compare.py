"""`sweep` and `compare`."""

import csv
import json
import os
import re
import shutil
import statistics
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

import kireji
from kireji.training.evidence.record import Evidence
from kireji.training.workdir.layout import Workdir
from tests.helpers import ROOT, VIT, cli, ok, refused


def write_sweep(path, rates):
    path.write_text(
        f"method: grid\nparameters:\n  optimizer.learning_rate:\n    values: {rates}\n  seed:\n    value: 1\n"
    )
    return [
        "sweep",
        *(flag for flag in VIT if "learning_rate" not in flag),
        "--train.steps=4",
        f"--sweep={path}",
        f"--workdir={path.parent}/trials",
    ]


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_failure_and_resumes(tmp_path):
    outcome = cli(
        *write_sweep(tmp_path / "sweep.yaml", "[1e30, 1e-3]"), f"--parallel={min(len(os.sched_getaffinity(0)), 2)}"
    )
    assert outcome.status == 1 and "exit status 3" in outcome.err
    summary = tmp_path / "trials/vit_fake,optimizer.learning_rate=0.001,seed=1/summary.json"
    written = summary.stat().st_mtime_ns
    sweep = write_sweep(tmp_path / "sweep.yaml", "[0.1, 1e30, 0.001]")
    assert [line.split("\t")[:2] for line in ok(*sweep, "--dry-run").out.splitlines()] == [
        ["0", "to run"],
        ["1", "to run"],
        ["2", "finished"],
    ]
    assert "finished already" in ok(*sweep, "--trial=2").err
    assert summary.stat().st_mtime_ns == written and len(list((tmp_path / "trials").iterdir())) == 2
    lines = ok("compare", tmp_path / "trials").out.splitlines()
    assert lines[2].startswith("0.001") and lines[3].startswith("1e+30") and "diverged" in lines[3]
    assert "0 to 2" in refused(*sweep, "--trial=3")
    assert "train.steps: 4 → 5" in refused(*sweep, "--train.steps=5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: genetic\nparameters: {seed: {min: 0}}", "`random` and `bayes`"),
        ("parameters: {seed: {min: 0}}", "needs `value: X`"),
        ("parameters: {train.step: {values: [1]}}", "Did you mean train.steps?"),
        ("parameters: {data.size: {values: [[16, 16], 17]}}", "does not divide"),
        ("parameters: [", "cannot be read"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_trial(text, message, tmp_path):
    (tmp_path / "sweep.yaml").write_text(text)
    assert message in refused(
        "sweep", "--experiment=vit_fake", f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}/trials"
    )
    assert not (tmp_path / "trials").exists()


def test_the_example_sweep():
    assert len(ok("sweep", f"--sweep={ROOT}/sweeps/norms.yaml", "--workdir=unused", "--dry-run").out.splitlines()) == 9


@pytest.fixture
def runs(segmenter, tmp_path):
    def variant(folder, score, name="a", seed=0, data=None, **model):
        run = shutil.copytree(segmenter, tmp_path / "runs" / folder, ignore=shutil.ignore_patterns("checkpoints"))
        config = json.loads((run / "config.json").read_text())
        for part in ("experiment", "requested"):
            config[part] |= {"seed": seed, "name": name, "model": config[part]["model"] | model}
        config["data"]["hash"] = data or config["data"]["hash"]
        (run / "config.json").write_text(json.dumps(config))
        (run / "summary.json").unlink()
        if score:
            (run / "summary.json").write_text(json.dumps({"valid/mean_iou": score, "test/mean_iou": 1 - score}))

    for seed, score in enumerate([0.5, 0.6, 0.9]):
        variant(f"batch/{seed}", score, seed=seed)
    variant("group", 0.8, name="=<b>50%_&", norm="group")
    variant("unfinished", None, seed=3)
    variant("other", 0.1, data="other", norm="instance")
    return tmp_path / "runs"


@pytest.mark.slow
def test_runs_are_grouped_over_seeds_ranked_by_validation_and_marked(runs):
    out = ok("compare", runs, runs / "group", f"--output={runs}/table.csv").out
    assert "0.6667 ± 0.2082" in out and "seed" not in out
    rows = list(csv.DictReader((runs / "table.csv").read_text().splitlines()))
    assert [(row["model.norm"], row["n"]) for row in rows] == [
        ("group", "1"),
        ("batch", "3"),
        ("instance", "1"),
        ("batch", "1"),
    ]
    assert float(rows[1]["valid/mean_iou std"]) == pytest.approx(statistics.stdev([0.5, 0.6, 0.9]))
    assert "set 2" in rows[2]["note"] and "unfinished" in rows[3]["note"] and rows[0]["name"] == "'=<b>50%_&"
    assert "There is no run" in refused("compare", runs / "group/images")


def test_unrelated_experiments_go_by_name_and_workdir(segmenter, classifier):
    header, _, *rows = ok("compare", segmenter, classifier).out.splitlines()
    assert header.split()[:2] == ["name", "n"] and header.split()[-1] == "workdir"
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        ("vit_fake", str(classifier)),
        ("unetr_fake", str(segmenter)),
    ]


def test_the_latex_table_has_readable_headings_the_best_in_bold_and_marks_what_is_as_good(runs, segmenter):
    ok("compare", runs / "batch", runs / "group", f"--output={runs}/table.tex")
    header, _, best, close = (runs / "table.tex").read_text().splitlines()[3:7]
    assert header.startswith(r"Name & Norm & Runs & \shortstack{Validation\strut\\mean IoU\strut}")
    assert r"$\mathbf{0.800}$ & $0.200$" in best and "dagger" not in best
    assert close.startswith(r"a$^\dagger$$^{(1)}$ & batch & 3 & $0.667 \pm 0.208$ & $\mathbf{0.333} \pm 0.208$")
    ok("compare", segmenter, f"--output={runs}/one.tex")
    ends = json.loads((segmenter / "summary.json").read_text())["intervals"]["test/mean_iou"]
    assert "$[{:.3f}, {:.3f}]$".format(*ends) in (runs / "one.tex").read_text()
    assert "bootstrap over the examples, not over the runs" in (runs / "one.tex").read_text()


def test_curves_are_saved_for_a_paper(runs):
    for suffix in ("pdf", "svg"):
        ok("compare", runs, f"--output={runs}/curves.{suffix}")
    assert (runs / "curves.pdf").read_bytes().startswith(b"%PDF") and b"Type3" not in (runs / "curves.pdf").read_bytes()
    assert all(text in (runs / "curves.svg").read_text() for text in ("Validation mean IoU", "Minutes of training"))


def test_latex_and_html_keep_text_as_text(runs):
    ok("compare", runs, f"--output={runs}/table.tex")
    assert r"=\textless{}b\textgreater{}50\%\_\&$^{(1)}$ & group" in (runs / "table.tex").read_text()
    ok("compare", runs, f"--output={runs}/page.html")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((runs / "page.html").read_text())
    names = [tag for tag, _ in tags]
    assert "b" not in names and names.count("img") == 2 * 6
    figures = json.loads(re.search(r'type="application/json">(.*?)</script>', (runs / "page.html").read_text())[1])
    lines, bands = ([t for t in figures[0]["data"] if ("fill" in t) == is_band] for is_band in (False, True))
    assert (len(lines), len(bands)) == (4, 1) and "=&lt;b&gt;50%_&amp;" in lines[0]["name"]
    assert all(
        attributes[key].startswith("data:") for _, attributes in tags for key in ("src", "href") if key in attributes
    )


def write_run(classifier, folder, is_right, rate, seed=0, has_rows=True):
    """A copy of the classifier's run that got these examples right."""
    run = Workdir(shutil.copytree(classifier, folder, ignore=shutil.ignore_patterns("checkpoints", "scores", "images")))
    config = json.loads(run.config.read_text()) | {"seal": ""}
    for part in ("experiment", "requested"):
        config[part]["seed"], config[part]["optimizer"]["learning_rate"] = seed, rate
    run.config.write_text(json.dumps(config))
    accuracy = float(is_right.mean())
    run.summary.write_text(json.dumps({"valid/accuracy": accuracy, "test/accuracy": accuracy}))
    if has_rows:
        names, source = list(map(str, range(len(is_right)))), kireji.FakeLabels()
        rows = {"label": np.ones(len(names), int), "prediction": is_right.astype(int), "in_top5": is_right}
        Evidence.of(names, names, rows, kireji.Classification(), source).write(
            run.evidence("test"), {"accuracy": accuracy}
        )


def verdicts(folder, *flags):
    ok("compare", folder, f"--output={folder}/table.csv", *flags)
    return {
        row["optimizer.learning_rate"]: row for row in csv.DictReader((folder / "table.csv").read_text().splitlines())
    }


def test_single_runs_get_scipys_paired_test(classifier, tmp_path):
    luck = np.random.default_rng(0).random(300)
    answers = {"0.1": luck < 0.8, "0.2": luck < 0.77, "0.3": (luck > 0.03) & (luck < 0.82)}
    for rate, is_right in answers.items():
        write_run(classifier, tmp_path / rate, is_right, float(rate))
    rows = verdicts(tmp_path, f"--baseline={tmp_path}/0.1")
    assert [rows[rate]["verdict"] for rate in answers] == [
        "baseline", "worse; seeds not counted", "cannot be told apart; seeds not counted",
    ]  # fmt: skip
    assert float(rows["0.2"]["p_adjusted"]) == pytest.approx(2 * float(rows["0.2"]["p"]))
    for rate in ("0.2", "0.3"):
        expected = stats.ttest_rel(answers[rate] * 1.0, answers["0.1"] * 1.0).pvalue
        assert stats.norm.isf(float(rows[rate]["p"]) / 2) == pytest.approx(stats.norm.isf(expected / 2), rel=0.07)
    assert float(rows["0.1"]["low"]) < answers["0.1"].mean() < float(rows["0.1"]["high"])
    assert "exactly one row" in refused("compare", tmp_path, f"--baseline={tmp_path}")


def test_a_verdict_against_the_best_of_many_rows_counts_every_pair(classifier, tmp_path):
    for rate, wrong in {0.1: 0, 0.2: 6, 0.3: 1, 0.4: 2}.items():
        write_run(classifier, tmp_path / str(rate), np.arange(100) >= wrong, rate)
    row = verdicts(tmp_path)["0.2"]
    assert float(row["p"]) < 0.05 and float(row["p_adjusted"]) == pytest.approx(6 * float(row["p"]))
    assert row["verdict"].startswith("cannot be told apart")


@pytest.mark.parametrize(("count", "verdict"), [(5, "no test: too few groups"), (6, "not comparable: scored on other")])
def test_too_few_or_other_examples_get_no_verdict_whatever_the_seeds_say(count, verdict, classifier, tmp_path):
    for seed in (0, 1):
        write_run(classifier, tmp_path / f"right-{seed}", np.arange(5) >= seed, 0.1, seed)
        write_run(classifier, tmp_path / f"wrong-{seed}", np.zeros(count, bool), 0.2, seed)
    rows = verdicts(tmp_path)
    assert rows["0.2"]["verdict"].startswith(verdict) and rows["0.2"]["p"] == rows["0.1"]["low"] == ""
    assert "too few groups" in ok("compare", tmp_path).out.splitlines()[2]


def test_a_repeated_seed_is_one_seed(classifier, tmp_path):
    for copy in "ab":
        for rate, wrong in {0.1: 10, 0.2: 11}.items():
            write_run(classifier, tmp_path / f"{rate}{copy}", np.arange(100) >= wrong, rate, has_rows=False)
    row = verdicts(tmp_path)["0.2"]
    assert row["verdict"].startswith("no test: one seed") and "repeats a seed" in row["note"]


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_gap_within_the_seeds_is_no_result_and_runs_without_rows_get_welchs_test(has_rows, classifier, tmp_path):
    luck, levels = np.random.default_rng(0).random(400), {0.1: (0.7, 0.9), 0.2: (0.65, 0.8)}
    for rate, seeds in levels.items():
        for seed, level in enumerate(seeds):
            write_run(classifier, tmp_path / f"{rate}-{seed}", luck < level, rate, seed, has_rows)
    row = verdicts(tmp_path)["0.2"]
    assert row["verdict"] == "cannot be told apart" + "; examples not counted" * (not has_rows)
    welch = stats.ttest_ind(*([np.mean(luck < level) for level in seeds] for seeds in levels.values()), equal_var=False)
    assert float(row["p"]) == pytest.approx(welch.pvalue, rel=0.02 if has_rows else 1e-6)


def test_rows_over_folds_are_paired_by_fold(classifier, tmp_path):
    luck, levels = np.random.default_rng(0).random(400), {0.1: (0.6, 0.75, 0.9), 0.2: (0.56, 0.72, 0.85)}
    for rate, folds in levels.items():
        for fold, level in enumerate(folds):
            write_run(classifier, run := tmp_path / f"{rate}-{fold}", luck < level, rate, has_rows=False)
            config = json.loads((run / "config.json").read_text())
            config["data"]["hash"] = f"fold {fold}"
            (run / "config.json").write_text(json.dumps(config))
    row = verdicts(tmp_path, "--over=data.size")["0.2"]
    paired = stats.ttest_rel(*([np.mean(luck < level) for level in folds] for folds in levels.values()))
    assert row["verdict"].startswith("worse") and float(row["p"]) == pytest.approx(paired.pvalue)
