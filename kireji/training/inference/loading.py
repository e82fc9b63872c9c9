"""Opens a workdir, an export or hub weights, without writing to them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from kireji.common.config import override
from kireji.common.console import command, log
from kireji.common.errors import UserError, brief
from kireji.data.sources.fake import FakeLabels
from kireji.models.layers.initialize import draw
from kireji.models.layers.kernels import bfloat16_is_faster
from kireji.models.pretrained.hub import SHARDS, WEIGHTS, Unavailable, is_hub_name, open_pretrained
from kireji.models.pretrained.transfer import Pretrained, transfer
from kireji.models.vit import ViT
from kireji.training.checks import checked
from kireji.training.experiment import Experiment, Train
from kireji.training.inference.ensemble import Ensemble
from kireji.training.inference.trained import Trained
from kireji.training.network import Network, Weights
from kireji.training.tasks.classification import Classification
from kireji.training.workdir import checkpoints, own_code
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.ranking import Aim, Ranking

_HUB_SIZE = 224


@dataclass(frozen=True)
class Origin:
    """Says which of a run's weights were read."""

    step: int
    ema: bool
    best_by: str | None

    def __str__(self) -> str:
        best = f", the best by {self.best_by}" if self.best_by else ""
        return f"{'EMA' if self.ema else 'plain'} weights of step {self.step}{best}"


def load(
    folder: str | Path,
    checkpoint: str | int = "best",
    changes: Mapping[str, Any] | None = None,
    *,
    run_code: bool | None = None,
) -> Trained:
    """Opens trained weights.

    Args:
        folder: A workdir, an export, a `wandb-artifact://` address, or the folder or name of hub weights.
        checkpoint: `best`, `latest` or a step.
        changes: Dotted keys to change, such as `{"train.mirror": True}`.
        run_code: Whether to run the folder's `experiment.py`. By default, only if a run of yours wrote it.

    Example:
        >>> mask = kireji.load("runs/pets").predict("cat.jpg")
    """
    workdir = Workdir.at(folder)
    if _holds_hub_weights(workdir):
        return _from_hub(open_pretrained(str(folder)), changes or {})
    if isinstance(folder, str) and is_hub_name(folder) and not workdir.path.exists():
        try:
            return _from_hub(open_pretrained(folder), changes or {})
        except Unavailable as error:
            raise UserError(f"There is no run in {folder}, and the hub does not give it: {error.cause}") from error
    with own_code.allowed(run_code):
        return load_run(workdir, checkpoint, changes)


def load_runs(
    workdirs: Sequence[Workdir], checkpoint: str | int = "best", changes: Mapping[str, Any] | None = None
) -> Trained:
    """Opens one run, or several as an ensemble."""
    if len(workdirs) == 1:
        return load_run(workdirs[0], checkpoint, changes)
    single = each_model(workdirs)
    return Ensemble.of([load_run(workdir, checkpoint, changes) for workdir in single], list(map(str, single)))


def each_model(workdirs: Sequence[Workdir]) -> list[Workdir]:
    """Replaces each exported ensemble by its members."""
    return [member for workdir in workdirs for member in workdir.members() or [workdir]]


def load_run(workdir: Workdir, checkpoint: str | int = "best", changes: Mapping[str, Any] | None = None) -> Trained:
    if members := workdir.members():
        return load_runs(members, checkpoint, changes)
    stored = Manifest.read(workdir).load(workdir)
    experiment = with_precision(checked(override(stored, _tuned(workdir, stored) | dict(changes or {}))))
    if workdir.is_export:
        weights, origin = _read_export(workdir)
    else:
        weights, found = read_checkpoint(workdir, experiment, str(checkpoint))
        origin = str(found)
        if checkpoint == "best":
            _warn_if_the_best_is_gone(workdir)
    checkpoints.check_fit(weights.flat(), Network(experiment).spec.flat(), "weights")
    return Trained(experiment, weights, origin)


def _read_export(export: Workdir) -> tuple[Weights, str]:
    """Reads an export's weights, and which they are in words."""
    remedy = "Copy or export it again."
    try:
        with safe_open(export.weights, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{export.weights} is damaged ({brief(error)}). {remedy}") from error
    if "checksum" in metadata and metadata["checksum"] != str(checkpoints.checksum(arrays)):
        raise Damaged(f"{export.weights} is damaged: its checksum does not match. {remedy}")
    return Weights.from_flat(arrays), metadata.get("origin", "exported weights")


def _tuned(workdir: Workdir, stored: Experiment) -> dict[str, Any]:
    """Reads the keys that the end of the run chose on validation."""
    try:
        return (workdir.read_summary() or {}).get("tuned", {})
    except Damaged as error:
        if not getattr(stored.task, "try_largest_component", ()):
            return {}
        again = command(f"--workdir={workdir}")
        raise Damaged(f"{error} It says which components to keep. To write it again:\n  {again}") from error


def _warn_if_the_best_is_gone(workdir: Workdir) -> None:
    with contextlib.suppress(Damaged):  # The weights can be used without a summary.
        step = (workdir.read_summary() or {}).get("best_step")
        if step is not None and step not in workdir.saved_steps():
            log.warning("%s has the scores of step %s, whose checkpoint is gone.", workdir.summary, step)


def with_precision(experiment: Experiment) -> Experiment:
    if experiment.train.precision != "auto":
        return experiment
    keeps_the_pixels = experiment.data.pixel_type == np.uint8  # A bfloat16 has eight bits.
    train = replace(experiment.train, precision="bfloat16" if keeps_the_pixels and bfloat16_is_faster() else "float32")
    return replace(experiment, train=train)


def read_checkpoint(workdir: Workdir, experiment: Experiment, choice: str) -> tuple[Weights, Origin]:
    """Reads the weights to score. A damaged best or latest checkpoint gives way to the next."""
    while saved := workdir.saved_steps():
        ranking = Ranking.read(workdir, Manifest.read(workdir))
        best = [step for step, _ in ranking.ranked(Aim(experiment.best_metric, experiment.goal))]
        candidates = _in_order_of(choice, saved, best)
        for step in candidates:
            try:
                weights, ema = checkpoints.read_weights(workdir.checkpoint(step), bool(experiment.train.ema))
            except Damaged as error:
                if step not in workdir.saved_steps():  # A live run has just deleted it, so look again.
                    break
                if step == candidates[-1]:
                    raise
                log.warning("%s Trying another.", error)
            else:
                return weights, Origin(step, ema, experiment.best_metric if best[:1] == [step] else None)
    raise UserError(f"{workdir} has no checkpoint yet.")


def _in_order_of(choice: str, saved: list[int], best: list[int]) -> list[int]:
    latest = saved[::-1]
    if choice == "best":
        return best + [step for step in latest if step not in best]
    if choice == "latest":
        return latest
    if choice not in map(str, saved):
        raise UserError(f"--checkpoint takes best, latest or a saved step: {', '.join(map(str, saved))}.")
    return [int(choice)]


def find_pretrained(name: str) -> Pretrained | None:
    """Opens what `model.pretrained` names: nothing, a run, an export, or weights in the hub's layout."""
    if name == "none":
        return None
    workdir = Workdir.of_weights(name)
    if not (workdir.is_run or workdir.is_export):
        return open_pretrained(name)
    with own_code.set_aside():
        trained = load_run(workdir)
    if isinstance(trained, Ensemble):
        raise UserError(
            f"--model.pretrained: {name} is an ensemble. Name one of its members, such as {workdir.member(0)}."
        )
    data, encoder = trained.experiment.data, next(iter(trained.experiment.model.encoders().values()), None)
    title = f"{name} ({trained.origin})"
    of_the_run = data.classes, trained.experiment.model
    return Pretrained(title, encoder, data.mean, data.std, data.class_names(), lambda: trained.weights, *of_the_run)


def load_teacher(name: str, place: str, student: Experiment) -> Trained:
    if not place:
        raise UserError(f"The {student.objective.kind} objective needs a workdir, an export or a hub name for {name}.")
    with own_code.set_aside():
        teacher = load(place, changes={"train.precision": student.train.precision})
    return replace(teacher, origin=f"{teacher.origin} in {place}" if place not in teacher.origin else teacher.origin)


def _holds_hub_weights(workdir: Workdir) -> bool:
    has_weights = any((workdir.path / file).exists() for file in (WEIGHTS, SHARDS))
    return has_weights and not (workdir.is_run or workdir.is_export)


def _from_hub(pretrained: Pretrained, changes: Mapping[str, Any]) -> Trained:
    """Builds a ViT with the weights' own patch size, positions and, if they have one, head."""
    encoder, (params, _) = pretrained.encoder, pretrained.load()
    assert encoder
    has_head = "head" in params
    count = len(params["head"]["b"]) if has_head else 2
    names = pretrained.class_names if len(pretrained.class_names) == count else tuple(map(str, range(count)))
    size = max(_HUB_SIZE // encoder.patch, 1) * encoder.patch
    data = FakeLabels(
        size=tuple(cells * encoder.patch for cells in encoder.grid) if has_head else (size, size),
        classes=_told_apart(names),
        mean=pretrained.mean or (0.5,),
        std=pretrained.std or (0.5,),
    )
    model = ViT(pretrained.name, encoder, pool="token" if encoder.class_token else "mean")
    as_published = Train(precision="float32")  # With `auto`, the outputs would differ by 1% between machines.
    experiment = Experiment(data, model, Classification(), train=as_published, name=pretrained.name)
    experiment = with_precision(checked(override(experiment, changes)))
    params, fates = transfer(params, Network(experiment).spec.params, range(count), encoder.antialias)
    has_head = "head" not in fates.fresh  # Theirs may read other features, as DINOv2's classifiers do.
    return Trained(experiment, Weights(draw(params, 0), {}), f"weights of {pretrained.name}", has_head)


def _told_apart(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names))
