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
from kireji.choosing import Chosen
from training.hardware import runtime
from training.inference import safetensors
from training.inference.ensemble import Ensemble
from training.inference.saved_model import write_saved_model
from training.inference.trained import Trained
from training.workdir.layout import Workdir, local_path
from training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Options:
    output: str
    """A new or empty folder."""
    format: Literal["safetensors", "saved_model"] = "safetensors"
    """`predict`, `evaluate` and `model.pretrained` take the first. The second needs only TensorFlow."""


OPTIONS = (Chosen, Options)


def main(chosen: Chosen, options: Options) -> None:
    workdirs, output = chosen.workdirs, local_path(options.output, "output").resolve()
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - set(_drafts(output))):
        raise UserError(f"--output: {output} is not empty. Choose a new folder.")
    runtime.start()
    trained = chosen.load({})
    try:
        with _filled(output) as draft:
            if options.format == "safetensors":
                _write_safetensors(trained, workdirs, Workdir(draft))
            else:
                write_saved_model(trained, draft)
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
    log.info("Wrote %s, with the %s.", options.output, trained.origin)


def _write_safetensors(trained: Trained, workdirs: list[Workdir], export: Workdir) -> None:
    if not isinstance(trained, Ensemble):
        return safetensors.write(trained, Manifest.read(workdirs[0]), export)
    for number, (member, workdir) in enumerate(zip(trained.members, workdirs, strict=True)):
        safetensors.write(member, Manifest.read(workdir), export.member(number))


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
