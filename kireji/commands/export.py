"""Writes a run's weights with all that is needed to use them, without its optimizer or logs."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from common.console import log
from common.errors import UserError
from training.hardware import runtime
from training.inference.saved_model import write_saved_model
from training.inference.trained import WEIGHTS_FILE, Trained, load
from training.workdir import own_code
from training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Options:
    workdir: str
    """A run, or a safetensors export."""
    output: str
    """A new or empty folder."""
    format: Literal["safetensors", "saved_model"] = "safetensors"
    """`predict`, `evaluate` and `model.pretrained` take the first. The second needs only TensorFlow."""
    checkpoint: str = "best"
    """best, latest or a step."""


OPTIONS = (Options,)


def main(options: Options) -> None:
    workdir, output = Path(options.workdir).expanduser(), Path(options.output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output: {output} is not empty. Choose a new folder.")
    runtime.start()
    trained = load(workdir, options.checkpoint)
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft", dir=output) as draft:
            if options.format == "safetensors":
                _write_safetensors(trained, workdir, Path(draft))
            else:
                write_saved_model(trained, Path(draft))
            for path in list(Path(draft).iterdir()):
                path.rename(output / path.name)
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
    log.info("Wrote %s, with the %s.", options.output, trained.origin)


def _write_safetensors(trained: Trained, workdir: Path, folder: Path) -> None:
    from safetensors.numpy import save

    stored = Manifest.read(workdir)
    # An export gets passed around, so it leaves out the uncommitted code in the git diff.
    replace(stored, code=stored.code | {"diff": None}).write(folder)
    arrays = {name: np.array(leaf, order="C") for name, leaf in trained.weights.flat().items()}
    (folder / WEIGHTS_FILE).write_bytes(save(arrays, {"origin": trained.origin}))
    if trained.experiment.code:
        shutil.copyfile(trained.experiment.code, folder / own_code.COPY)
