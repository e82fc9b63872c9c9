"""Scores a run, an export, an ensemble or an experiment's pretrained weights, and prints one JSON object."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from kireji import experiments, flags
from kireji.choosing import Chosen
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.outputs import OutputFile, Replacing
from kireji.score_table import score_table
from kireji.training.checks import checked
from kireji.training.evaluation import Evaluator, Scores
from kireji.training.experiment import Experiment
from kireji.training.hardware import runtime
from kireji.training.hardware.devices import Devices
from kireji.training.inference.trained import Trained
from kireji.training.resolve import Setup, seen_by, set_up
from kireji.training.workdir.layout import local_path
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.resume import comparable


@dataclass(frozen=True)
class Options:
    experiment: str | None = None
    """Score this experiment's first weights instead."""
    split: Literal["eval_train", "valid", "test"] | None = None
    """By default test, or valid where there is none."""
    output: str | None = None
    """Also write a .csv file with a row for each example."""


OPTIONS, TAKES = (Chosen, Options, Replacing, runtime.Hardware), "keys"


def main(
    chosen: Chosen, options: Options, replacing: Replacing, hardware: runtime.Hardware, keys: dict[str, str]
) -> None:
    if bool(chosen.workdir) == bool(options.experiment):
        raise UserError("Give either --workdir=DIR or --experiment=NAME.")
    output = local_path(options.output, "output") if options.output else None
    if output and output.suffix.lower() != ".csv":
        raise UserError("--output takes the name of a table, such as examples.csv.")
    devices = runtime.start(hardware, onednn=bool(chosen.workdir) and not chosen.has_own_code)
    trained = chosen.load(keys) if chosen.workdir else None
    if trained:
        experiment = trained.experiment
    else:
        experiment = checked(flags.apply(experiments.get(str(options.experiment)), {**keys, **chosen.keys}))
    table = OutputFile(output, "evaluate", replacing.overwrite, flags.data_paths(experiment)) if output else None
    setup, trained = _from_runs(trained, chosen, options, devices) if trained else _from_experiment(experiment, devices)
    evaluator = Evaluator(trained.predictor_on(devices), setup.dataset)
    split = options.split or ("test" if setup.splits.test or "test" in setup.left_out else "valid")
    setup.check_held_out([split])
    # A limit that the run stored was for its evaluations during training.
    limited = "train.eval_batches" in keys and bool(evaluator.most_batches)
    scores = evaluator(devices.replicate(trained.weights), split, limited=limited, thorough=True)
    if scores.metrics[f"{split}/examples"] != len(setup.dataset.examples(split)):
        metrics = {name.replace("/", "_subset/", 1): value for name, value in scores.metrics.items()}
        scores = replace(scores, split=f"{split}_subset", metrics=metrics)
    if devices.lead:
        _report(scores, table)


def _report(scores: Scores, table: OutputFile | None) -> None:
    print(json.dumps(scores.metrics))
    shown = {*scores.intervals, *scores.no_interval, f"{scores.split}/examples"}
    main_metrics = {name: value for name, value in scores.metrics.items() if name in shown}
    log.info("%s", score_table(main_metrics | {"intervals": scores.intervals, "no_interval": scores.no_interval}))
    if table and scores.evidence:
        with table.drafted() as draft:
            scores.evidence.write_table(draft)
        log.info("Wrote %s.", table.path)


def _from_runs(trained: Trained, chosen: Chosen, options: Options, devices: Devices) -> tuple[Setup, Trained]:
    setup = set_up(trained.experiment, devices, stored=True, seen=seen_by(chosen.workdirs))
    data, found = setup.experiment.data, setup.splits.fingerprint()
    if data.classes != trained.experiment.data.classes:
        raise UserError(f"This data has the classes {data.classes}, which the model was not trained on.")
    manifests = {workdir: Manifest.read(workdir) for workdir in chosen.workdirs}
    differing = [workdir for workdir, stored in manifests.items() if comparable(found, stored.data) != stored.data]
    if chosen.workdirs[0] in differing:
        log.info("These are not the examples or splits that the run was trained with, but: %s.", setup.splits.sizes())
        if not (setup.splits.test or options.split):
            log.info("Only valid is scored. To score all of a folder's files, put them in its test/.")
    # Folds share a test split. Any other difference in a run's own folder may have moved what it trained on.
    are_folds = setup.splits.test and options.split != "valid" and chosen.workdirs[0] not in differing
    for workdir in differing if setup.splits.train and not (are_folds or data.score_seen) else ():
        if not workdir.seen.exists() and manifests[workdir].experiment["data"]["dir"] in (None, data.dir):
            raise UserError(
                f"{workdir} has no record of the examples that it trained on, and these splits are not its own, so "
                "they may hold some. Score unseen files, with --data.dir=FOLDER and those in its test/, or add "
                "--data.score_seen=true."
            )
    log.info("Scoring the %s.", trained.origin)
    return setup, replace(trained, experiment=setup.experiment)


def _from_experiment(experiment: Experiment, devices: Devices) -> tuple[Setup, Trained]:
    setup = set_up(experiment, devices)
    if not setup.pretrained:
        log.warning("These weights are untrained. To score a run, give --workdir.")
    return setup, Trained(setup.experiment, setup.first_weights(), "first weights")
