"""Scores a run, an export, or an experiment's pretrained weights, and prints one JSON object."""

import json
from dataclasses import dataclass
from typing import Literal

import experiments
from common.console import log
from common.errors import UserError
from kireji import flags
from training.checks import check_batches, checked
from training.evaluation import Evaluator
from training.hardware import runtime
from training.hardware.devices import Devices
from training.inference.loading import load_run
from training.network import Weights
from training.resolve import Setup, set_up
from training.workdir.layout import Workdir
from training.workdir.manifest import Manifest
from training.workdir.resume import comparable


@dataclass(frozen=True)
class Options:
    workdir: str | None = None
    """A run, finished or live, or an export."""
    experiment: str | None = None
    """Score this experiment's first weights instead."""
    split: Literal["eval_train", "valid", "test"] | None = None
    """By default test, or valid where there is none."""
    checkpoint: str = "best"
    """best, latest or a step."""


OPTIONS, TAKES = (Options, runtime.Hardware), "keys"


def main(options: Options, hardware: runtime.Hardware, keys: dict[str, str]) -> None:
    if bool(options.workdir) == bool(options.experiment):
        raise UserError("Give either --workdir=DIR or --experiment=NAME.")
    devices = runtime.start(hardware)
    setup, weights = _from_run(options, keys, devices) if options.workdir else _from_experiment(options, keys, devices)
    evaluator = Evaluator(setup.network, setup.dataset, devices)
    scores = evaluator(devices.replicate(weights), options.split or ("test" if setup.splits.test else "valid"))
    if devices.lead:
        print(json.dumps(scores.metrics))


def _from_run(options: Options, keys: dict[str, str], devices: Devices) -> tuple[Setup, Weights]:
    workdir = Workdir.at(str(options.workdir))
    trained = load_run(workdir, options.checkpoint, keys)
    check_batches(trained.experiment, devices.count, training=False)
    setup = set_up(trained.experiment, devices, stored=True)
    if (classes := setup.experiment.data.classes) != trained.experiment.data.classes:
        raise UserError(f"This data has the classes {classes}, which the model was not trained on.")
    trained_on = Manifest.read(workdir).data
    if comparable(setup.splits.fingerprint(), trained_on) != trained_on:
        sizes = setup.splits.sizes()
        log.warning("These are not the examples or splits that the run was trained with. They are: %s.", sizes)
        if not (setup.splits.test or options.split):
            log.warning("Only valid is scored. To score all of a folder's files, put them in its test/.")
    log.info("Scoring the %s.", trained.origin)
    return setup, trained.weights


def _from_experiment(options: Options, keys: dict[str, str], devices: Devices) -> tuple[Setup, Weights]:
    experiment = checked(flags.apply(experiments.get(str(options.experiment)), keys))
    check_batches(experiment, devices.count, training=False)
    setup = set_up(experiment, devices)
    if not setup.pretrained:
        log.warning("These weights are untrained. To score a run, give --workdir.")
    return setup, setup.first_weights()
