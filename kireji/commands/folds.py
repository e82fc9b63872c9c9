"""Trains every fold of a folder, and prints the out-of-fold scores as one JSON object. Run it again to resume."""

import json
import math
from dataclasses import dataclass

import numpy as np

from kireji import experiments, flags
from kireji.common.config import Count
from kireji.common.console import command, log
from kireji.common.errors import UserError
from kireji.common.outputs import OutputFile, Replacing
from kireji.data.folders.folder import Folder
from kireji.score_table import score_table
from kireji.search.trials import Trial, run_all
from kireji.training.evidence.record import Evidence
from kireji.training.planning.planner import spelled
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Options:
    experiment: str
    """A name from `list`, or a Python file. --data.folds sets the number of folds."""
    workdir: str
    """The folder for fold_0, fold_1, ..."""
    parallel: Count = 1
    """Train this many folds at once, each on its own share of the GPUs, or of the CPU's cores."""
    devices: Count | None = None


OPTIONS, TAKES = (Options, Replacing), "keys"


def main(options: Options, replacing: Replacing, keys: dict[str, str]) -> int:
    root, experiment = Workdir.at(options.workdir).path, flags.apply(experiments.get(options.experiment), keys)
    if not isinstance(experiment.data, Folder) or experiment.data.fake:
        raise UserError(f"Folds need a folder of your own files, and this is {experiment.data.kind} or generated data.")
    if "data.fold" in keys:
        raise UserError("This command trains every fold, so it takes no --data.fold.")
    folds = [Workdir(root / f"fold_{number}") for number in range(experiment.data.fold_count)]
    table = OutputFile(Workdir(root).examples_table("out_of_fold"), "folds", replacing.overwrite)

    def trial(number: int, plan: dict[str, str]) -> Trial:
        changes = keys | plan | {"data.fold": number}
        return Trial.of(number, options.experiment, changes, folds[number].path, options.devices)

    # The folds must share one plan to form an ensemble, so the first makes it for all.
    first = [trial(0, {})] if experiment.is_unplanned else []
    if not run_all(first, options.parallel):
        return 1
    plan = _plan_of(folds[0]) if first else {}
    if not run_all([trial(number, plan) for number in range(len(first), len(folds))], options.parallel):
        return 1
    _report(folds, Workdir(root), table)
    return 0


def _plan_of(workdir: Workdir) -> dict[str, str]:
    settings = Manifest.read(workdir).keys()
    return {key: spelled(settings[key]) for key in (*settings["plan.chosen"], "plan.chosen")}


def _report(folds: list[Workdir], root: Workdir, table: OutputFile) -> None:
    """Prints the out-of-fold scores. Each example counts once, as scored by the fold that held it out."""
    parts = []
    for fold in folds:
        if not (part := Evidence.read(fold.evidence("valid"))):
            raise UserError(f"{fold.evidence('valid')} cannot be read. Delete {fold.summary} to score that fold again.")
        parts.append(part)
    experiment = Manifest.read(folds[0]).load(folds[0])
    shared = [name for name in parts[0].stats if all(name in part.stats for part in parts)]
    stats = {name: np.concatenate([part.stats[name] for part in parts]) for name in shared}
    names, groups = ([item for part in parts for item in getattr(part, column)] for column in ("names", "groups"))
    if len(set(names)) < len(names):
        raise UserError(f"The folds in {root} were divided in different ways, so they overlap. Use a new --workdir.")
    pooled = Evidence.of(names, groups, stats, experiment.task, experiment.data)
    finished = experiment.task.finish(stats, experiment.data) | {"examples": len(names)}
    metrics = {f"out_of_fold/{name}": value if math.isfinite(value) else None for name, value in finished.items()}
    intervals = {f"out_of_fold/{name}": ends for name, ends in pooled.intervals().items()}
    reasons = {f"out_of_fold/{name}": reason for name, reason in pooled.no_interval().items()}
    _warn_of_unscored(folds[0], len(names))
    with table.drafted() as draft:
        pooled.write_table(draft)
    print(json.dumps(metrics))
    log.info("\n%s", score_table(metrics | {"intervals": intervals, "no_interval": reasons}))
    ensemble = command("predict", *(f"--workdir={fold}" for fold in folds), "--input=FOLDER", "--output=predictions")
    dashboard = command("dashboard", str(root))
    log.info("\nEach example's scores are in %s. Next:\n  %s\n  %s", table.path, dashboard, ensemble)


def _warn_of_unscored(fold: Workdir, scored: int) -> None:
    manifest = Manifest.read(fold)
    if scored < (total := manifest.data["train"] + manifest.data["valid"]):
        why = "one that is alone with its class is never held out"
        log.warning("These scores cover %d of the %d examples, since %s.", scored, total, why)
