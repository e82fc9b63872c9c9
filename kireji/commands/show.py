"""Prints an experiment's resolved config and its parameters. It reads data only if it has to."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tabulate import tabulate

import experiments
from common.config import flatten, to_dict
from common.console import log
from common.errors import UserError
from kireji import flags
from training import resolve
from training.hardware import runtime
from training.inference.trained import find_pretrained
from training.network import Network, count
from training.reporting.preview import draw_batch


@dataclass(frozen=True)
class Options:
    experiment: str
    """A name from `list`, or a Python file."""
    output: str | None = None
    """Also draw an augmented training batch, with its labels, into this PNG."""


OPTIONS, TAKES = (Options,), "keys"


def main(options: Options, keys: dict[str, str]) -> None:
    if options.output and not options.output.lower().endswith((".png", ".jpg")):
        raise UserError("--output takes the name of a picture, such as batch.png.")
    experiment = resolve.checked(flags.apply(experiments.get(options.experiment), keys))
    runtime.start()
    pretrained = find_pretrained(experiment.model.pretrained)
    experiment = resolve.with_precision(resolve.with_weights(experiment, pretrained))
    if options.output or experiment.data.dir:
        experiment, splits = resolve.with_data(experiment, pretrained)
    else:
        experiment = replace(experiment, data=replace(experiment.data, classes=experiment.data.default_classes()))
    for key, value in flatten(to_dict(experiment)).items():
        print(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    params = Network(experiment).blank.params
    groups: Counter[str] = Counter()
    for module, leaves in params.items():
        groups["/".join(module.replace("/~", "").split("/")[:2])] += count({module: leaves})
    order = sorted(groups, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name))
    totals = [("total", count(params)), ("trained", count(experiment.optimizer.partition(params)[0]))]
    print("\n" + tabulate([(name, groups[name]) for name in order] + totals, ["module", "parameters"], intfmt=","))
    if options.output:
        draw_batch(experiment, splits, Path(options.output))
        log.info("Drew a training batch in %s.", options.output)
