"""Scores a run, an export, an ensemble or an experiment's pretrained weights, and prints one JSON object."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kireji import experiments, flags
from kireji.choosing import Chosen
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.score_table import score_table
from kireji.training.checks import checked
from kireji.training.evaluation import Evaluator, Scores
from kireji.training.hardware import runtime
from kireji.training.hardware.devices import Devices
from kireji.training.inference.trained import Trained
from kireji.training.resolve import Setup, set_up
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


OPTIONS, TAKES = (Chosen, Options, runtime.Hardware), "keys"


def main(chosen: Chosen, options: Options, hardware: runtime.Hardware, keys: dict[str, str]) -> None:
    if bool(chosen.workdir) == bool(options.experiment):
        raise UserError("Give either --workdir=DIR or --experiment=NAME.")
    output = local_path(options.output, "output") if options.output else None
    if output and output.suffix.lower() != ".csv":
        raise UserError("--output takes the name of a table, such as examples.csv.")
    devices = runtime.start(hardware)
    setup, trained = (_from_runs if chosen.workdir else _from_experiment)(chosen, options, keys, devices)
    evaluator = Evaluator(trained.predictor_on(devices), setup.dataset)
    split = options.split or ("test" if setup.splits.test else "valid")
    # A limit that the run stored was for its evaluations during training.
    limited = "train.eval_batches" in keys and bool(evaluator.most_batches)
    scores = evaluator(devices.replicate(trained.weights), split, limited=limited, thorough=True)
    if scores.metrics[f"{split}/examples"] != len(setup.dataset.examples(split)):
        metrics = {name.replace("/", "_subset/", 1): value for name, value in scores.metrics.items()}
        scores = replace(scores, split=f"{split}_subset", metrics=metrics)
    if devices.lead:
        _report(scores, output)


def _report(scores: Scores, output: Path | None) -> None:
    print(json.dumps(scores.metrics))
    shown = {*scores.intervals, *scores.no_interval, f"{scores.split}/examples"}
    main_metrics = {name: value for name, value in scores.metrics.items() if name in shown}
    log.info("%s", score_table(main_metrics | {"intervals": scores.intervals, "no_interval": scores.no_interval}))
    if output and scores.evidence:
        try:
            scores.evidence.write_table(output)
        except OSError as error:
            raise UserError(f"Cannot write --output: {error}") from error
        log.info("Wrote %s.", output)


def _from_runs(chosen: Chosen, options: Options, keys: dict[str, str], devices: Devices) -> tuple[Setup, Trained]:
    trained = chosen.load(keys)
    setup = set_up(trained.experiment, devices, stored=True)
    if (classes := setup.experiment.data.classes) != trained.experiment.data.classes:
        raise UserError(f"This data has the classes {classes}, which the model was not trained on.")
    trained_on, *others = (Manifest.read(workdir).data for workdir in chosen.workdirs)
    found = setup.splits.fingerprint()
    is_valid = options.split == "valid" or not (options.split or setup.splits.test)
    is_theirs = any(comparable(found, data) == data for data in (trained_on, *others))
    if is_valid and is_theirs and any(other["hash"] != trained_on["hash"] for other in others):
        raise UserError(
            "These runs had different splits, so some trained on the examples of valid. Score the ensemble on unseen "
            "files, with --data.dir=FOLDER and those in its test/. `folds` prints the out-of-fold scores."
        )
    if comparable(found, trained_on) != trained_on:
        sizes = setup.splits.sizes()
        log.warning("These are not the examples or splits that the run was trained with. They are: %s.", sizes)
        if not (setup.splits.test or options.split):
            log.warning("Only valid is scored. To score all of a folder's files, put them in its test/.")
    log.info("Scoring the %s.", trained.origin)
    return setup, replace(trained, experiment=setup.experiment)


def _from_experiment(chosen: Chosen, options: Options, keys: dict[str, str], devices: Devices) -> tuple[Setup, Trained]:
    experiment = checked(flags.apply(experiments.get(str(options.experiment)), {**keys, **chosen.keys}))
    setup = set_up(experiment, devices)
    if not setup.pretrained:
        log.warning("These weights are untrained. To score a run, give --workdir.")
    return setup, Trained(setup.experiment, setup.first_weights(), "first weights")
