"""Scores a run, an export, or an experiment's pretrained weights, and prints one JSON object."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import experiments
from common.console import log
from common.errors import UserError
from kireji import flags
from training import resolve
from training.evaluation import Evaluator
from training.hardware import runtime
from training.inference.trained import find_pretrained, load
from training.network import Network
from training.workdir.manifest import Manifest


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
    if options.workdir:
        trained = load(options.workdir, options.checkpoint, keys)
        resolve.check_batches(trained.experiment, devices, training=False)
        experiment, splits = resolve.with_data(trained.experiment)
        if experiment.data.classes != trained.experiment.data.classes:
            raise UserError(f"This data has the classes {experiment.data.classes}, which the model was not trained on.")
        if splits.fingerprint() != Manifest.read(Path(options.workdir).expanduser()).data:
            sizes = ", ".join(f"{name} {len(split):,}" for name, split in splits.present().items())
            log.warning("These are not the examples or splits that the run was trained with. They are: %s.", sizes)
            if not (splits.test or options.split):
                log.warning("Only valid is scored. To score all of a folder's files, put them in its test/.")
        weights = trained.weights
        log.info("Scoring the %s.", trained.origin)
    else:
        experiment = resolve.checked(flags.apply(experiments.get(str(options.experiment)), keys))
        resolve.check_batches(experiment, devices, training=False)
        pretrained = find_pretrained(experiment.model.pretrained)
        experiment, splits = resolve.with_data(
            resolve.with_precision(resolve.with_weights(experiment, pretrained)), pretrained
        )
        weights = Network(experiment).initial(pretrained)
        if not pretrained:
            log.warning("These weights are untrained. To score a run, give --workdir.")
    evaluator = Evaluator(Network(experiment), resolve.make_dataset(experiment, splits, devices), devices)
    scores = evaluator(devices.replicate(weights), options.split or ("test" if splits.test else "valid"))
    if devices.lead:
        print(json.dumps(scores.metrics))
