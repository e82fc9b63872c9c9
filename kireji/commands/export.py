"""Writes a run's weights with all that is needed to use them, without its optimizer or logs."""

import contextlib
import functools
import importlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np
from safetensors.numpy import save

from kireji.choosing import Chosen
from kireji.common.config import flatten, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.preparation import AsGiven
from kireji.data.seen import Seen
from kireji.training.hardware import runtime
from kireji.training.inference.ensemble import Ensemble
from kireji.training.inference.exports import saved_model, trial
from kireji.training.inference.loading import load_run
from kireji.training.inference.trained import Trained
from kireji.training.workdir import own_code
from kireji.training.workdir.checkpoints import checksum
from kireji.training.workdir.layout import Workdir, local_path
from kireji.training.workdir.manifest import Manifest

_DECIDED_LATER = ("train.mirror", "task.largest_component", "task.try_largest_component")
"""The keys that may change how a model predicts after it has trained."""


@dataclass(frozen=True)
class Options:
    output: str
    """A new or empty folder."""
    format: Literal["safetensors", "saved_model", "onnx"] = "safetensors"
    """`predict`, `evaluate` and `model.pretrained` take the first. The others need only TensorFlow or ONNX Runtime."""


OPTIONS = (Chosen, Options)


def main(chosen: Chosen, options: Options) -> None:
    workdirs, output = chosen.workdirs, local_path(options.output, "output").resolve()
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - set(_drafts(output))):
        raise UserError(f"--output: {output} is not empty. Choose a new folder.")
    served = None if options.format == "safetensors" else _served_format(options.format)
    runtime.start()
    trained = chosen.load({})
    sample = trial.sample_for(trained.experiment.data, workdirs)
    try:
        with _filled(output) as draft:
            if served:
                _write_served(served, trained, sample, draft)
            else:
                _write_safetensors(trained, workdirs, sample, Workdir(draft))
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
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
    if trained.experiment.data.preparation() == AsGiven(in_python=True):
        log.warning("This source prepares its inputs in Python, so the export takes them already prepared.")
    trained = trained.changed({"train.precision": "float32"})  # It may run anywhere, and every device has that.
    served.write(trained, folder)
    trial.check_served(trained, sample, functools.partial(served.run, folder))


def _write_safetensors(trained: Trained, workdirs: list[Workdir], sample: np.ndarray, export: Workdir) -> None:
    if isinstance(trained, Ensemble):
        for number, (member, workdir) in enumerate(zip(trained.members, workdirs, strict=True)):
            write_model(member, workdir, export.member(number))
    else:
        write_model(trained, workdirs[0], export)
    with own_code.set_aside():
        reopened = load_run(export)
    found, expected = (
        model.predictor.whole(model.weights, sample[None], sample.shape[:-1]) for model in (reopened, trained)
    )
    name = "mask" if trained.experiment.task.served_as == "mask" else "prediction"
    trial.check_agrees({name: found}, {name: expected})


def write_model(trained: Trained, run: Workdir, export: Workdir) -> None:
    """Writes one model as Kireji opens it again: weights, config, what it has seen and its own code."""
    now = flatten(to_dict(trained.experiment))
    manifest = Manifest.read(run)
    stored = manifest.resolved()
    predicting = override(stored, {key: now[key] for key in _DECIDED_LATER if key in now})
    if predicting != stored:
        manifest = replace(manifest, experiment=to_dict(predicting))
    export.path.mkdir(exist_ok=True)
    manifest.for_export().write(export)
    if seen := Seen.read(run.seen):
        export.seen.write_bytes(replace(seen, split=None).to_bytes())
    arrays = {name: np.array(leaf, order="C") for name, leaf in trained.weights.flat().items()}
    export.weights.write_bytes(save(arrays, {"origin": trained.origin, "checksum": str(checksum(arrays))}))
    if trained.experiment.code:
        own_code.keep(trained.experiment.code, export)


def _drafts(output: Path) -> list[Path]:
    """Lists what interrupted exports left behind."""
    return [path for path in output.iterdir() if re.fullmatch(r"\.draft\w{8}", path.name) and path.is_dir()]


@contextlib.contextmanager
def _filled(output: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files move into `output` once they are all written."""
    output.mkdir(parents=True, exist_ok=True)
    for abandoned in _drafts(output):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=output) as draft:
        yield Path(draft)
        for path in list(Path(draft).iterdir()):
            path.rename(output / path.name)
