"""Prints an experiment's resolved config and its parameters. It reads data only if it has to."""

import json
import re
from collections import Counter
from dataclasses import dataclass

from tabulate import tabulate

from kireji import experiments, flags
from kireji.common.config import Count, flatten, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.outputs import OutputFile, Replacing
from kireji.training.checks import checked
from kireji.training.hardware import runtime
from kireji.training.idle import warn_of_idle_keys
from kireji.training.network import count
from kireji.training.planning import time_budget
from kireji.training.planning.planner import named_budget
from kireji.training.reporting.preview import draw_batch
from kireji.training.resolve import Setup, planned, set_up
from kireji.training.watch import block_of
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    experiment: str
    """A name from `list`, or a Python file."""
    output: str | None = None
    """Also draw an augmented training batch, with its labels, into this PNG."""
    device: str | None = None
    """Plan for this accelerator, such as A100, which need not be there."""
    devices: Count = 1
    """The number of those."""


OPTIONS, TAKES = (Options, Replacing), "keys"


def main(options: Options, replacing: Replacing, keys: dict[str, str]) -> None:
    if options.output and not options.output.lower().endswith((".png", ".jpg")):
        raise UserError("--output takes the name of a picture, such as batch.png.")
    requested = checked(flags.apply(experiments.get(options.experiment), keys))
    output = local_path(options.output, "output") if options.output else None
    picture = output and OutputFile(output, "show", replacing.overwrite, flags.data_paths(requested))
    devices, reads = runtime.start(), bool(options.output or requested.data.dir or requested.plan.auto)
    if options.device and not requested.is_unplanned:
        raise UserError("--device is for an experiment that is planned, such as unetr_auto.")
    if options.devices > 1 and not options.device:
        raise UserError("--devices counts those that --device names, as in --device=A100 --devices=8.")
    time_budget.check(requested)
    budget = options.device and named_budget(requested.train.minutes, options.device, options.devices)
    setup = set_up(planned(requested, devices, budget) if budget else requested, devices, read=reads)
    setup.check_held_out()
    warn_of_idle_keys(requested, setup.network)
    if picture:
        with picture.drafted() as draft:
            draw_batch(setup, draft)
        log.info("Drew a training batch in %s.", options.output)
    for key, value in flatten(to_dict(setup.experiment)).items():
        print(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    print("\n" + _parameter_table(setup))


def _parameter_table(setup: Setup) -> str:
    params = setup.network.spec.params
    groups: Counter[str] = Counter()
    for module, leaves in params.items():
        groups[block_of(module)] += count({module: leaves})
    in_order = sorted(groups, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name))
    trained, _ = setup.experiment.optimizer.partition(params)
    rows = [*((name, groups[name]) for name in in_order), ("total", count(params)), ("trained", count(trained))]
    return tabulate(rows, ["module", "parameters"], intfmt=",")
