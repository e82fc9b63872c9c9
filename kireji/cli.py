"""The command line: finds the verb, parses its flags, and turns errors into exit statuses."""

import contextlib
import dataclasses
import gc
import importlib
import io
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from kireji import flags
from kireji.common import stopwatch
from kireji.common.console import command, log
from kireji.common.errors import Fault, UserError, command_line, suggest
from kireji.training.hardware.signals import Stopped, exit_when_told

VERBS = {
    "train": "train an experiment, or resume a workdir (the default)",
    "list": "list the experiments",
    "show": "print an experiment's config and parameters, or draw a batch",
    "prepare": "fetch data and weights and fill the caches, for nodes with no network",
    "evaluate": "score a run, an export or pretrained weights",
    "predict": "run a trained model on files",
    "export": "write safetensors, a TensorFlow SavedModel or ONNX",
    "probe": "score an encoder's frozen features on labelled data",
    "features": "write an encoder's features for a folder of files",
    "compare": "rank runs in a table, CSV, LaTeX or HTML, or draw their curves",
    "dashboard": "save a W&B view of runs",
    "sweep": "run a grid, a random or a Bayesian search",
    "folds": "train every fold, and report the out-of-fold score",
    "convert": "write raw ImageNet folders as MLPerf shards",
    "check": "try this machine's numbers and a killed run, after installing",
    "cache": "list, verify or clear the cache",
}
_OPEN_RUNS = ("train", "show", "prepare", "evaluate", "predict", "export", "probe", "features", "sweep", "folds")


@dataclasses.dataclass(frozen=True)
class Trust:
    run_code: bool | None = None
    """Whether to run the experiment.py of a workdir or an export. By default, only if a run of yours wrote it."""


@command_line()
def run(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    stopwatch.restart()
    try:
        return _dispatch(list(arguments))
    except UserError as error:
        log.error("Error: %s", error)
        return 2
    except Fault as error:
        log.error("Error: %s", error)
        return error.status
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    named = bool(arguments) and not arguments[0].startswith("-")
    verb = arguments.pop(0) if named else "train"
    if verb not in VERBS:
        hint = f"Did you mean --experiment={verb}?" if "_" in verb or verb.endswith(".py") else suggest(verb, VERBS)
        raise UserError(f"There is no command {verb!r}. {hint}")
    if not named and arguments in ([], ["--help"], ["-h"]):
        verbs = "".join(f"\n  {name:11}{text}" for name, text in VERBS.items())
        print(f"usage: {command()} [COMMAND] [--KEY=VALUE ...]\n\ncommands:{verbs}\n")
        print(
            f"Start with:  {command('--experiment=unetr_fake')}\n"
            f"Its keys:    {command('--experiment=unetr_fake', '--help')}"
        )
        return 0
    return _run_verb(verb, arguments)


def _run_verb(verb: str, arguments: list[str]) -> int:
    with _importing():
        from kireji.experiments import get
        from kireji.training.workdir import own_code

        module = importlib.import_module(f"kireji.commands.{verb}")
    classes = [*module.OPTIONS, Trust] if verb in _OPEN_RUNS else list(module.OPTIONS)
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    switches = [field.name for field in fields if flags.is_switch(field)]
    words, given = flags.split(arguments, switches, [field.name for field in fields if field.type is flags.Repeated])
    if given.pop("help", None):
        experiment = get(given["experiment"]) if "experiment" in given else None
        flags.print_help(command(verb), module.__doc__ or "", classes, experiment)
        return 0
    takes = getattr(module, "TAKES", None)
    if words and takes != "words":
        raise UserError(f"Unexpected {words[0]!r}. Flags look like --key=value, and lists like --key=1,2.")
    known = {field.name for field in fields}
    flags.refuse_unknown({key: value for key, value in given.items() if key not in known}, classes, takes == "keys")
    trust = flags.take(Trust, given)
    options = [flags.take(cls, given) for cls in module.OPTIONS]
    if takes:
        options.append(given if takes == "keys" else words)
    with own_code.allowed(trust.run_code):
        return module.main(*options) or 0


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Suspends garbage collection during the first imports, whose many objects live for ever."""
    if "kireji.experiments" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Results(io.TextIOWrapper):
    """Standard output. A reader that leaves early, as in `list | head`, is no fault; any other broken pipe is one."""

    def write(self, text: str) -> int:
        with contextlib.suppress(BrokenPipeError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            super().flush()


def main() -> NoReturn:
    exit_when_told()
    from kireji.training.hardware.cpu import keep_freed_memory

    keep_freed_memory()
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", module="(jax|orbax|tensorflow|keras|wandb|grain|huggingface_hub)")
    for library in ("absl", "jax", "tensorflow", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(lambda record: "wandb" not in record.pathname)  # It logs to the root.
    # A failure in one of Orbax's threads is raised again in this one, where it gets a message.
    threading.excepthook = lambda failure: log.debug("A thread failed.", exc_info=failure.exc_value)
    sys.unraisablehook = lambda failure: log.debug("A callback failed: %r", failure.exc_value)
    if sys.stdout:
        encoding, errors = sys.stdout.encoding, sys.stdout.errors
        sys.stdout = sys.__stdout__ = _Results(sys.stdout.detach(), encoding, errors, line_buffering=True)  # type: ignore
    try:
        status = run(sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if status == 0 and "jax" in sys.modules:
        sys.modules["jax"].distributed.shutdown()
    # All is saved and closed. Exit hooks could still wait for ever, on a dead host or a stuck W&B.
    os._exit(status)
