"""Measures `predict`'s checks on real data.

python -m benchmarks.new_files refusals DATA     counts the held-out files that a run on the training files refuses
python -m benchmarks.new_files ranking RUN       shows how well the confidence finds a run's worst test cases
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats
from tabulate import tabulate

import kireji
from benchmarks.auto.problems import PROBLEMS, Problem
from kireji.common.console import quiet
from kireji.data.dataset import Dataset
from kireji.data.folders.masks import finding
from kireji.data.source import Case
from kireji.training.checks import checked
from kireji.training.resolve import seen_by, set_up
from kireji.training.tasks.metrics import margins, mean_of_present, scores_from
from kireji.training.workdir.layout import Workdir

FOLDERS = {name: problem for name, problem in PROBLEMS.items() if problem.experiment == "unetr_auto"} | {
    "nuclei": Problem("Nuclei", "nuclei", (), layout={"nonzero_is_foreground": "true"}),
    "pets": Problem(
        "Pets", "oxford_iiit_pet", (), layout={"images": "images/{id}.jpg", "masks": "annotations/trimaps/{id}.png"}
    ),
}


def refusals(root: Path) -> None:
    """Images are taken as resized, which has the strictest check. Data without a test split holds out a third."""
    rows = []
    for name, problem in FOLDERS.items():
        source = checked(kireji.override(kireji.get("unetr_folder"), problem.keys(root, root))).data
        with quiet():
            entries = finding.find(Path(source.dir), source).pairing.entries
            surveys, _ = source.survey(source.ordered(entries))
            is_test = [s.entry.split == "test" for s in surveys]
            is_test = is_test if any(is_test) else [number % 3 == 0 for number in range(len(surveys))]
            train = [survey for survey, held in zip(surveys, is_test, strict=True) if not held]
            reader = replace(source, **source.file_reader.decide(train, ())).file_reader
        test = [survey for survey, held in zip(surveys, is_test, strict=True) if held]
        refused = [s.entry.name for s in test if reader.unlike(s.shape, s.spacing, s.stats)]
        rows.append((name, len(train), len(test), len(refused), " ".join(refused[:3])))
    print(tabulate(rows, ["data", "trained on", "held out", "refused", ""], "github"))


def ranking(run: Path) -> None:
    trained, found = kireji.load(run), []
    task, source = trained.experiment.task, trained.experiment.data
    splits = set_up(trained.experiment, stored=True, seen=seen_by([Workdir(run)])).splits
    foreground = list(task.scored(source))
    for batch in Dataset(splits, 1, 1).evaluation("test"):
        targets = batch["targets"][0]
        mask, certainty, confidence = trained.assess(Case(batch["inputs"], targets.shape, save=None))
        dice = scores_from(margins(task.measure_whole(mask, targets, source)["confusion"]))["dice"]
        found.append((mean_of_present(dice[foreground]), confidence, certainty.confidence[foreground].mean()))
    dice, *ratings = np.transpose(found)
    worst = np.argsort(dice)[: len(dice) // 5]
    print(f"{len(dice)} cases, mean Dice {dice.mean():.3f}, temperature {task.temperature}")
    for name, rating in zip(("expected Dice", "mean probability"), ratings, strict=True):
        flagged = np.argsort(rating)[: len(worst)]
        print(
            f"{name}: Spearman {stats.spearmanr(dice, rating)[0]:.2f}; the least confident fifth holds "
            f"{len(np.intersect1d(worst, flagged))} of the {len(worst)} worst, and has Dice {dice[flagged].mean():.3f}"
        )


if __name__ == "__main__":
    {"refusals": refusals, "ranking": ranking}[sys.argv[1]](Path(sys.argv[2]))
