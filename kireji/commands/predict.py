"""Runs a trained model on a file or a folder. It goes on past a bad file, and then exits with 2."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kireji.choosing import Chosen
from kireji.common.console import log, progress
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.source import Source
from kireji.training.hardware import runtime
from kireji.training.inference.exports import trial
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    input: str
    """A file, or a folder to search."""
    output: str
    """The folder for the predictions."""


OPTIONS, TAKES = (Chosen, Options), "keys"


def main(chosen: Chosen, options: Options, keys: dict[str, str]) -> None:
    given, output = local_path(options.input, "input"), local_path(options.output, "output")
    if not given.exists():
        raise UserError(f"--input: there is no {given}.")
    runtime.start()
    trained = chosen.load(keys)
    source, task = trained.experiment.data, trained.experiment.task
    root = given if given.is_dir() else given.parent

    def inputs() -> Iterator[tuple[Path, Path]]:
        skip = () if output.resolve() == root.resolve() else (os.path.realpath(output),)
        return _distinct(source.list_inputs(given, skip), source)

    if not (total := sum(1 for _ in inputs())):
        raise UserError(f"--input: {given} holds no file that ends in {', '.join(source.suffixes)}.")
    if task.file_each:
        if given.is_dir() and output.resolve() == given.resolve():
            raise UserError(f"Predictions could overwrite the inputs in {given}. Choose another --output.")
        _protect(inputs(), output, source)
    log.info("Predicting with the %s.", trained.origin)
    problems, sample = [], trial.kept_sample(chosen.workdirs)
    try:
        with task.writer(output, source) as write:
            for path, saved in progress(inputs(), "Predicting", total):
                try:
                    case = source.read_case(path)
                except BadFile as error:
                    problems.append(str(error))
                    continue
                if sample is not None and sample.dtype.kind == "f" and case.inputs.dtype.kind != "f":
                    raise UserError(
                        f"This run trained on floats, but {source.kind} data reads a file as whole numbers. "
                        "Give the source a `prepare` method that makes the floats that its `load` gives."
                    )
                write(case, trained.infer(case), path.relative_to(root), saved)
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
    log.info("Wrote predictions for %d of %d files to %s.", total - len(problems), total, output)
    if problems:
        raise UserError(f"These files could not be read ({len(problems)}):{bullets(problems, len(problems))}")


def _distinct(named: Iterator[tuple[Path, Path]], source: Source) -> Iterator[tuple[Path, Path]]:
    """Gives no two inputs one output. A later `a.png` beside `a.jpg` becomes `a.png.png`."""
    taken: dict[Path, set[str]] = {}
    for path, wanted in named:
        taken = {folder: names for folder, names in taken.items() if wanted.is_relative_to(folder)}
        names = taken.setdefault(wanted.parent, set())
        suffix = source.output_suffix if wanted.name.endswith(source.output_suffix) else wanted.suffix
        numbered = (f"{path.name}.{n}" for n in itertools.count(2))
        stems = itertools.chain([wanted.name.removesuffix(suffix), path.name], numbered)
        stem = next(stem for stem in stems if files.folded(stem) not in names)
        names.add(files.folded(stem))
        yield path, wanted.with_name(stem + suffix)


def _protect(named: Iterator[tuple[Path, Path]], output: Path, source: Source) -> None:
    """Refuses to replace an input, or anything else but an earlier prediction, such as a true mask."""
    for path, saved in named:
        if saved.parts[0] == "overlays" and saved.suffix == ".png":
            raise UserError(f"{path} is in a folder called overlays, a name that the output needs. Rename it.")
        existing = [target for target in (output / saved, output / "overlays" / saved) if target.exists()]
        is_input = path.exists() and any(target.samefile(path) for target in existing)
        if existing and (is_input or not source.is_prediction(output / saved)):
            raise UserError(f"Predictions could overwrite {existing[0]}. Choose another --output.")
