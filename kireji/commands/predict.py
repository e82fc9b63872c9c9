"""Runs a trained model on a file or a folder. It goes on past a bad file, and then exits with 2."""

import contextlib
import heapq
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kireji.choosing import Chosen
from kireji.common.background import Background
from kireji.common.console import log, progress
from kireji.common.errors import UserError, bullets
from kireji.common.outputs import Output, Replacing
from kireji.data import files
from kireji.data.formats import images, unread, volumes
from kireji.data.formats.images import BadFile
from kireji.data.source import Case, Source
from kireji.training.hardware import runtime
from kireji.training.inference.exports import trial
from kireji.training.inference.results import Results, Wanted
from kireji.training.inference.trained import Prediction
from kireji.training.workdir.layout import local_path

_LEAST_CONFIDENT = 5
_MOST_OVERLAPPED = 2**25
"""The values of an input."""


@dataclass(frozen=True)
class Options:
    input: str
    """A file, or a folder to search."""
    output: str
    """The folder for the predictions."""


OPTIONS, TAKES = (Chosen, Options, Wanted, Replacing), "keys"


def main(chosen: Chosen, options: Options, wanted: Wanted, replacing: Replacing, keys: dict[str, str]) -> None:
    given, folder = local_path(options.input, "input"), local_path(options.output, "output")
    if not given.exists():
        raise UserError(f"--input: there is no {given}.")
    runtime.start(onednn=not chosen.has_own_code)
    trained = chosen.load(keys)
    source, task = trained.experiment.data, trained.experiment.task
    root = given if given.is_dir() else given.parent

    skip = () if folder.resolve() == root.resolve() else (os.path.realpath(folder),)
    inputs = list(_distinct(source.list_inputs(given, skip), source))
    problems = _passed_over(given, skip, [path for path, _ in inputs], source) if given.is_dir() else []
    if not inputs:
        raise UserError(f"--input: {given} holds no file that ends in {', '.join(source.suffixes)}.{bullets(problems)}")
    if task.file_each and folder.resolve() == given.resolve():  # The next command would read the predictions too.
        raise UserError(f"Predictions could overwrite the inputs in {given}. Choose another --output.")
    results = Results(trained, wanted)
    output = Output(folder, "predict", replacing.overwrite, [path for path, _ in inputs])
    output.check(folder / name for name in itertools.chain(results.tables, *(results.files(*pair) for pair in inputs)))
    results.check(inputs)
    log.info("Predicting with the %s.", trained.origin)

    sample, done = trial.kept_sample(chosen.workdirs), 0
    doubtful: list[tuple[float, str]] = []

    def predicted(case: Case) -> Prediction:
        if sample is not None and sample.dtype.kind == "f" and case.inputs.dtype.kind != "f":
            raise UserError(
                f"This run trained on floats, but {source.kind} data reads a file as whole numbers. "
                "Give the source a `prepare` method that makes the floats that its `load` gives."
            )
        return trained.assess(case, wanted.probabilities)

    def finish(case: Case, prediction: Prediction, path: Path, saved: Path) -> None:
        nonlocal done, doubtful
        name = path.relative_to(root) if path != root else Path(path.name)
        try:
            write(case, prediction, name, saved)
        except BadFile as error:
            return problems.append(str(error))
        output.publish(draft, results.files(path, saved))
        done += 1
        if prediction.confidence >= 0:
            doubtful = heapq.nsmallest(_LEAST_CONFIDENT, [*doubtful, (prediction.confidence, name.as_posix())])
        if case.original and case.original.passed_over:
            log.info("%s: %d files are no slices of it, such as localizers.", path, case.original.passed_over)

    with output.draft() as draft, results.writer(draft, output) as write:
        _overlapped(inputs, source.read_case, predicted, finish, problems)
    log.info("Wrote predictions for %d of %d files to %s.", done, done + len(problems), folder)
    if len(doubtful) > 1:
        log.info("Check these first, as the least confident:%s", bullets([f"{c:.3f}  {name}" for c, name in doubtful]))
    if problems:
        raise UserError(f"These files were not predicted ({len(problems)}):{bullets(problems, len(problems))}")


def _overlapped(
    inputs: list[tuple[Path, Path]],
    read: Callable[[Path], Case],
    predict: Callable[[Case], Prediction],
    write: Callable[[Case, Prediction, Path, Path], None],
    problems: list[str],
) -> None:
    """Reads the next input and writes the last while one is predicted. A large one has the memory to itself."""
    writing, ahead = Background("write"), None
    with ThreadPoolExecutor(1, "read") as reader, contextlib.ExitStack() as stack:
        stack.callback(writing.wait)
        for number, (path, saved) in enumerate(progress(inputs, "Predicting", len(inputs))):
            reading, ahead = ahead or reader.submit(read, path), None
            try:
                case = reading.result()
                is_small = max(case.inputs.size, math.prod(case.shape)) < _MOST_OVERLAPPED
                if is_small and number + 1 < len(inputs):
                    ahead = reader.submit(read, inputs[number + 1][0])
                prediction = predict(case)
            except BadFile as error:
                writing.submit(problems.append, str(error))
                continue
            writing.wait()
            writing.submit(write, case, prediction, path, saved)
            del reading, case, prediction
            if not is_small:
                writing.wait()


def _passed_over(folder: Path, skip: tuple[str, ...], inputs: list[Path], source: Source) -> list[str]:
    """Names the files that are part of no input. Returns a line for each that seems to be an image or a volume."""
    used = {os.path.abspath(file) for path in inputs for file in source.files_of_input(path)}
    problems, others = [], []
    for path in (path for path in files.walk(folder, ("",), skip) if os.path.abspath(path) not in used):
        name = path.name.lower()
        if name.endswith(source.suffixes) or source.rank == 3 and name.endswith(images.SUFFIXES):
            others.append(str(path))  # Labels or localizers in DICOM, the masks beside channels, or previews.
        elif form := unread.FORMATS.get(path.suffix.lower()):
            problems.append(f"{path}: its format, {form}, is not read")
        elif name.endswith((*images.SUFFIXES, *volumes.SUFFIXES)):
            problems.append(f"{path}: this run does not read files of its format")
        else:
            others.append(str(path))
    if others:
        log.info("These files are no inputs (%d):%s", len(others), bullets(others))
    return problems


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
