"""Writes a run's weights with all that is needed to use them, without its optimizer or logs."""

import functools
import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from kireji.choosing import Chosen
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.outputs import Output, Replacing
from kireji.data.preparation import AsGiven
from kireji.training.hardware import runtime
from kireji.training.inference.ensemble import Ensemble
from kireji.training.inference.exports import saved_model, trial
from kireji.training.inference.exports.weights import write_model
from kireji.training.inference.loading import load_run
from kireji.training.inference.trained import Trained
from kireji.training.workdir import own_code
from kireji.training.workdir.layout import Workdir, local_path

_OPTIONAL_FILES = {
    "safetensors": r"member_\d+/|examples\.npz$",
    "saved_model": r"variables/variables\.",
    "onnx": r"(prepare|finish)\.onnx$",
}
"""Left over from another export, these would be taken for part of the new one."""


@dataclass(frozen=True)
class Options:
    output: str
    """A new or empty folder, or one with an earlier export."""
    format: Literal["safetensors", "saved_model", "onnx"] = "safetensors"
    """`predict`, `evaluate` and `model.pretrained` take the first. The others need only TensorFlow or ONNX Runtime."""
    prepared_inputs: bool = False
    """Allow a SavedModel or ONNX that lacks the source's own `prepare`, and so takes inputs that are prepared."""


OPTIONS = (Chosen, Options, Replacing)


def main(chosen: Chosen, options: Options, replacing: Replacing) -> None:
    workdirs, folder = chosen.workdirs, local_path(options.output, "output")
    if Workdir(folder).is_run:
        raise UserError(f"--output: {folder} is a run. Choose a new folder.")
    inputs = [path for workdir in workdirs for path in (workdir.config, workdir.weights)]
    output = Output(folder, f"export --format={options.format}", replacing.overwrite, inputs)
    present = [path for entry in folder.glob("[!.]*") for path in (entry, *entry.rglob("[!.]*")) if not path.is_dir()]
    output.check(present)
    optional = _OPTIONAL_FILES[options.format]
    earlier = [path for path in present if output.wrote(path) or re.match(optional, str(path.relative_to(folder)))]
    served = None if options.format == "safetensors" else _served_format(options.format)
    runtime.start()
    trained = chosen.load({})
    source = trained.experiment.data
    has_own_prepare = not source.prepare.__module__.startswith("kireji.")
    if served and has_own_prepare and source.preparation() == AsGiven(in_python=True) and not options.prepared_inputs:
        raise UserError(
            "This source prepares its inputs in Python, which this format cannot hold. Use --format=safetensors, "
            "or add --prepared_inputs=true for a model that takes them already prepared."
        )
    sample = trial.sample_for(source, workdirs)
    with output.draft(superseded=earlier) as draft:
        if served:
            _write_served(served, trained, sample, draft)
        else:
            _write_safetensors(trained, workdirs, sample, Workdir(draft))
    log.info("Wrote %s, with the %s.", options.output, trained.origin)


def _served_format(name: str) -> ModuleType:
    """Imports the module with the format's `write` and `run`."""
    if name == "saved_model":
        return saved_model
    try:
        return importlib.import_module("kireji.training.inference.exports.onnx_model")
    except ModuleNotFoundError as error:
        remedy = 'In a clone, run: pip install ".[onnx]"'
        raise UserError(f"--format=onnx needs the extra kireji[onnx]: {error.name} is missing. {remedy}") from error


def _write_served(served: ModuleType, trained: Trained, sample: np.ndarray, folder: Path) -> None:
    trained = trained.changed({"train.precision": "float32"})  # It may run anywhere, and every device has that.
    served.write(trained, folder)
    trial.check_served(trained, sample, functools.partial(served.run, folder))


def _write_safetensors(trained: Trained, workdirs: list[Workdir], sample: np.ndarray, export: Workdir) -> None:
    if isinstance(trained, Ensemble):
        for number, (member, workdir) in enumerate(zip(trained.members, workdirs, strict=True)):
            write_model(member, workdir, export.member(number).path)
    else:
        write_model(trained, workdirs[0], export.path)
    with own_code.set_aside():
        reopened = load_run(export)
    found, expected = (
        model.predictor.whole(model.weights, sample[None], sample.shape[:-1]) for model in (reopened, trained)
    )
    name = "mask" if trained.experiment.task.served_as == "mask" else "prediction"
    trial.check_agrees({name: found}, {name: expected})
