"""Scores an encoder's frozen features by nearest neighbours, a linear probe and few-shot probes.

It prints one JSON object, and writes a workdir that `compare` ranks like a run's.
"""

import json
from dataclasses import dataclass, replace

from kireji import experiments, flags
from kireji.choosing import ChosenEncoder
from kireji.common.config import Count, override
from kireji.common.console import command, log
from kireji.common.errors import UserError
from kireji.common.outputs import Output, Replacing
from kireji.score_table import score_table
from kireji.training.checks import checked
from kireji.training.evidence.record import Evidence
from kireji.training.hardware import runtime
from kireji.training.probes import scoring
from kireji.training.resolve import seen_by
from kireji.training.workdir import manifest
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.layout import Workdir, local_path


@dataclass(frozen=True)
class Options:
    output: str
    """The folder for the scores."""
    experiment: str = "vit_folder"
    """The experiment whose data is used. Its `data` keys are flags here, and by default --data.dir is enough."""
    examples: Count = scoring.MOST_EXAMPLES
    """The most training examples that the probes learn from."""


OPTIONS, TAKES = (ChosenEncoder, Options, Replacing), "keys"


def main(chosen: ChosenEncoder, options: Options, replacing: Replacing, keys: dict[str, str]) -> None:
    if others := [key for key in keys if not key.startswith("data.")]:
        raise UserError(f"--{others[0]} has no effect here. Probes take only keys of the data.")
    workdir = Workdir(local_path(options.output, "output"))
    if workdir.checkpoints.exists() or workdir.is_export:
        raise UserError(f"--output: {workdir} holds a model. Choose a new folder.")
    labelled = checked(flags.apply(experiments.get(options.experiment), keys))
    output = Output(workdir.path, "probe", replacing.overwrite, flags.data_paths(labelled))
    earlier = [workdir.config, workdir.history, workdir.summary, *workdir.scores.glob("*")]
    output.check(earlier)
    runtime.start()
    encoder = chosen.load()
    source = scoring.as_the_encoder_reads(labelled.data, encoder.experiment.data)
    source = override(source, {key.removeprefix("data."): value for key, value in keys.items() if key != "data.dir"})
    setup = scoring.labelled_setup(encoder.experiment, source, seen_by([Workdir.at(chosen.encoder)]))
    if options.examples < (classes := len(setup.experiment.data.classes)):
        raise UserError(f"--examples must be at least {classes}, one for each class.")
    encoder.check_shape((1, *setup.experiment.data.size, setup.experiment.data.channels))
    log.info("Probing the %s, on %s.", encoder.origin, setup.splits.sizes())
    probes = scoring.Probes(setup.splits, scoring.pooled(encoder.predictor), options.examples)
    found = {split: probes.evidence(split, each) for split, each in probes(encoder.weights, ("valid", "test")).items()}
    summary = _summary(found)

    # The stored experiment says what was scored on what, so that `compare` shows the encoders as the rows.
    model = replace(experiments.get("vit_folder").model, pretrained=chosen.name)
    train = replace(setup.experiment.train, steps=0, probe_examples=options.examples)
    scored = replace(setup.experiment, name="probe", model=model, train=train)
    described = manifest.describe(scored, scored, None, data=setup.splits.fingerprint())
    described = replace(described, best_metric="valid/linear_probe", scores=list(found["valid"].scores))
    with output.draft(superseded=[path for path in earlier if path.exists()]) as folder:
        draft = Workdir(folder)
        described.write(draft)
        History(draft).append({"step": 0} | {key: summary[key] for key in summary if key.startswith("valid/")})
        draft.summary.write_text(json.dumps(summary, indent=1) + "\n")
        for split, evidence in found.items():
            evidence.write(draft.evidence(split), {name: summary[f"{split}/{name}"] for name in evidence.scores})
            evidence.write_table(draft.examples_table(split))
    print(json.dumps({key: value for key, value in summary.items() if "/" in key}))
    log.info("%s\n\nNext:\n  %s", score_table(summary), command("compare", str(workdir.path.parent)))


def _summary(found: dict[str, Evidence]) -> Row:
    summary: Row = {"best_step": 0, "steps": 0, "intervals": {}, "no_interval": {}}
    for split, evidence in found.items():
        summary |= {f"{split}/{name}": float(values.mean()) for name, values in evidence.scores.items()}
        summary[f"{split}/examples"] = len(evidence.names)
        summary["intervals"] |= {f"{split}/{name}": list(ends) for name, ends in evidence.intervals().items()}
        summary["no_interval"] |= {f"{split}/{name}": reason for name, reason in evidence.no_interval().items()}
    return summary
