"""Runs a trained model on a file or a folder. It goes on past a bad file, and then exits with 2."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kireji.choosing import Chosen
from kireji.common.console import log, progress
from kireji.common.errors import UserError, bullets
from kireji.common.outputs import Output, Replacing
from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.source import Source
from kireji.training.hardware import runtime
from kireji.training.inference.exports import trial
from kireji.training.tasks import writing
from kireji.training.tasks.base import Task
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    input: str
    """A file, or a folder to search."""
    output: str
    """The folder for the predictions."""


OPTIONS, TAKES = (Chosen, Options, Replacing), "keys"


def main(chosen: Chosen, options: Options, replacing: Replacing, keys: dict[str, str]) -> None:
    given, folder = local_path(options.input, "input"), local_path(options.output, "output")
    if not given.exists():
        raise UserError(f"--input: there is no {given}.")
    runtime.start()
    trained = chosen.load(keys)
    source, task = trained.experiment.data, trained.experiment.task
    root = given if given.is_dir() else given.parent

    skip = () if folder.resolve() == root.resolve() else (os.path.realpath(folder),)
    if not (inputs := list(_distinct(source.list_inputs(given, skip), source))):
        raise UserError(f"--input: {given} holds no file that ends in {', '.join(source.suffixes)}.")
    if task.file_each and folder.resolve() == given.resolve():  # The next command would read the predictions too.
        raise UserError(f"Predictions could overwrite the inputs in {given}. Choose another --output.")
    output = Output(folder, "predict", replacing.overwrite, [path for path, _ in inputs])
    output.check(folder / name for name in dict.fromkeys(n for _, saved in inputs for n in _names(saved, task, source)))
    for path, saved in inputs:
        if task.file_each and saved.parts[0] == writing.OVERLAYS and saved.suffix == ".png":
            raise UserError(f"{path} is in a folder called overlays, a name that the output needs. Rename it.")
    log.info("Predicting with the %s.", trained.origin)
    problems, sample = [], trial.kept_sample(chosen.workdirs)
    with output.draft() as draft, task.writer(draft, source) as write:
        for path, saved in progress(inputs, "Predicting", len(inputs)):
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
            output.publish(draft, set(_names(saved, task, source)) - {writing.TABLE})
    log.info("Wrote predictions for %d of %d files to %s.", len(inputs) - len(problems), len(inputs), folder)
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


def _names(saved: Path, task: Task, source: Source) -> list[Path]:
    """Lists the files that one input's prediction may go to. Others, from a user's writer, are checked at the end."""
    if not (task.file_each and source.target_type.dense):
        return [writing.TABLE]
    if not source.has_classes:
        return [saved, writing.array_name(saved)]
    return [saved, writing.overlay_name(saved)] if source.rank == 2 else [saved]
