"""Writes a run's weights with all that is needed to use them, without its optimizer or logs."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.console import log
from common.errors import UserError
from training.hardware import runtime
from training.inference import safetensors
from training.inference.loading import load_run
from training.inference.saved_model import write_saved_model
from training.workdir.layout import Workdir, local_path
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
    workdir, output = Workdir.at(options.workdir), local_path(options.output, "output").resolve()
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - set(_drafts(output))):
        raise UserError(f"--output: {output} is not empty. Choose a new folder.")
    runtime.start()
    trained = load_run(workdir, options.checkpoint)
    try:
        with _filled(output) as draft:
            if options.format == "safetensors":
                safetensors.write(trained, Manifest.read(workdir), Workdir(draft))
            else:
                write_saved_model(trained, draft)
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
    log.info("Wrote %s, with the %s.", options.output, trained.origin)


def _drafts(output: Path) -> list[Path]:
    """What interrupted exports left behind."""
    return [path for path in output.iterdir() if re.fullmatch(r"\.draft\w{8}", path.name) and path.is_dir()]


@contextlib.contextmanager
def _filled(output: Path) -> Iterator[Path]:
    """A draft folder, whose files move into `output` once they are all written."""
    output.mkdir(parents=True, exist_ok=True)
    for abandoned in _drafts(output):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=output) as draft:
        yield Path(draft)
        for path in list(Path(draft).iterdir()):
            path.rename(output / path.name)
