"""Writes an encoder's features for each file of a folder. It goes on past a bad file, and then exits with 2."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from kireji.choosing import ChosenEncoder
from kireji.common.background import map_ahead
from kireji.common.console import log, progress
from kireji.common.errors import UserError, bullets
from kireji.common.outputs import OutputFile, Replacing
from kireji.data.cache import centre_of
from kireji.data.formats.images import BadFile
from kireji.training.hardware import runtime
from kireji.training.probes.scoring import BATCH, pooled
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    input: str
    """A file, or a folder to search."""
    output: str
    """A .npz file, for `names` and for `features` with a row each."""


OPTIONS = (ChosenEncoder, Options, Replacing)


def main(chosen: ChosenEncoder, options: Options, replacing: Replacing) -> None:
    given, path = local_path(options.input, "input"), local_path(options.output, "output")
    if path.suffix != ".npz":
        raise UserError("--output takes the name of a .npz file.")
    if not given.exists():
        raise UserError(f"--input: there is no {given}.")
    file = OutputFile(path, "features", replacing.overwrite, [given])
    runtime.start()
    encoder = chosen.load()
    source, encode, weights = encoder.experiment.data, pooled(encoder.predictor), jax.device_put(encoder.weights)
    if not (inputs := [found for found, _ in source.list_inputs(given)]):
        raise UserError(f"--input: {given} holds no file that ends in {', '.join(source.suffixes)}.")

    def read(found: Path) -> np.ndarray | BadFile:
        try:
            slices = source.read_case(found).inputs
        except BadFile as error:
            return error
        return centre_of(slices[len(slices) // 2], source.size)

    names, rows, problems, waiting = [], [], [], []
    examples = progress(map_ahead(read, inputs, 2), "Encoding", len(inputs))
    for found, example in zip(inputs, examples, strict=True):
        if isinstance(example, BadFile):
            problems.append(str(example))
        else:
            names.append(found.name if found == given else found.relative_to(given).as_posix())
            waiting.append(example)
        if waiting and (len(waiting) == BATCH or found == inputs[-1]):
            padded = np.stack(waiting + waiting[-1:] * (min(BATCH, len(inputs)) - len(waiting)))
            rows.append(np.asarray(encode(weights, padded))[: len(waiting)])
            waiting = []
    if rows:
        with file.drafted() as draft:
            np.savez(draft, names=np.array(names), features=np.concatenate(rows))
        log.info("Wrote %d features for each of %d files to %s.", rows[0].shape[1], len(names), path)
    if problems:
        raise UserError(f"These files were not encoded ({len(problems)}):{bullets(problems, len(problems))}")
