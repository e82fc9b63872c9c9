"""The registry. An experiment is a function without arguments; its docstring says what to expect."""

import inspect
from dataclasses import replace
from pathlib import Path

from kireji.common.errors import UserError, suggest
from kireji.common.parts import Part, configs_in
from kireji.experiments import classification, medical, pretraining, segmentation
from kireji.training.experiment import REGISTRY, Experiment
from kireji.training.workdir.own_code import run_file

if __name__ != "kireji.experiments":  # Under two names, its parts would register twice.
    raise ModuleNotFoundError("Import Kireji's `experiments` as `kireji.experiments`.", name=__name__)

REGISTRY |= {
    name: function
    for module in (segmentation, classification, medical, pretraining)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}


def get(name: str | Path) -> Experiment:
    """Returns an experiment.

    Args:
        name: One that `kireji list` prints, or a Python file that defines `experiment()`.

    Example:
        >>> kireji.get("unetr_pets").train.epochs
    """
    if (name := str(name)) in REGISTRY:
        return replace(REGISTRY[name](), name=name, recipe=name)
    if not name.endswith(".py"):
        hint = suggest(name, REGISTRY)
        raise UserError(f"There is no experiment {name!r}. {hint}")
    path = Path(name).expanduser().absolute()
    make = getattr(run_file(path), "experiment", None)
    if not (callable(make) and isinstance(experiment := make(), Experiment)):
        raise UserError(f"{name} must define a function `experiment()` that returns a kireji.Experiment.")
    for key, part in configs_in(experiment):
        if isinstance(part, Part) and part.family.get(part.kind) is not type(part):
            raise UserError(
                f"{key}: two classes have the kind {part.kind!r}, so the run could not be opened. Rename one."
            )
    return replace(experiment, name=path.stem, code=str(path))
