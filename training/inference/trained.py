"""Opens a workdir or an export, without writing to it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common.config import override
from common.console import log
from common.errors import UserError, brief
from data.source import Case
from models.pretrained.hub import open_pretrained
from models.pretrained.transfer import Pretrained
from training.experiment import Experiment
from training.network import Network, Weights
from training.resolve import checked, with_precision
from training.workdir import own_code
from training.workdir.checkpoints import Checkpoints, Damaged, check_fit
from training.workdir.history import Record
from training.workdir.manifest import Manifest

WEIGHTS_FILE = "weights.safetensors"


@dataclass(frozen=True)
class Trained:
    """A trained model. Call it on a batch, or `predict` a file."""

    experiment: Experiment
    weights: Weights
    origin: str
    """Which weights these are, in words."""

    @functools.cached_property
    def _forward(self) -> Any:
        return functools.partial(jax.jit(Network(self.experiment).predict), jax.device_put(self.weights))

    def __call__(self, inputs: Any) -> np.ndarray:
        """The raw outputs for `[batch, *space, channels]`: uint8 pixels, or floats already normalised."""
        data = self.experiment.data
        if np.ndim(inputs) != data.rank + 2 or np.shape(inputs)[-1] != data.channels:
            raise UserError(
                f"The model takes a batch shaped like {(1, *data.size, data.channels)}, not {np.shape(inputs)}."
            )
        self.experiment.model.check(np.shape(inputs)[1:-1])
        return np.asarray(self._forward(np.asarray(inputs)))

    def predict(self, file: str | Path) -> np.ndarray:
        """One file's class probabilities, mask or reconstruction."""
        return self.infer(self.experiment.data.read_case(Path(file)))

    def infer(self, case: Case) -> np.ndarray:
        return case.restore(self.experiment.task.infer(self, case.inputs, case.shape, self.experiment.data))


def load(folder: str | Path, checkpoint: str | int = "best", changes: Mapping[str, Any] | None = None) -> Trained:
    """Opens a workdir at its `best`, its `latest` or a numbered checkpoint, or opens an export."""
    folder = Path(folder).expanduser()
    stored = Manifest.read(folder).load(folder)
    experiment = with_precision(checked(override(stored, changes or {})))
    if (folder / WEIGHTS_FILE).exists():
        weights, origin = _read_export(folder / WEIGHTS_FILE)
    else:
        weights, _, origin = read_checkpoint(folder, experiment, str(checkpoint))
    check_fit(weights.flat(), Network(experiment).blank.flat(), "weights")
    return Trained(experiment, weights, origin)


def _read_export(path: Path) -> tuple[Weights, str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return Weights.from_flat({name: file.get_tensor(name) for name in file.keys()}), file.metadata()["origin"]  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged ({brief(error)}). Copy or export it again.") from error


def read_checkpoint(folder: Path, experiment: Experiment, choice: str) -> tuple[Weights, int, str]:
    """The weights to score, their step, and both in words."""
    checkpoints = Checkpoints(folder)
    while saved := checkpoints.steps():
        best = [row["step"] for row in Record(folder).ranked(experiment) if row["step"] in saved]
        order = {"best": best + [step for step in saved[::-1] if step not in best], "latest": saved[::-1]}
        if not (candidates := order.get(choice, [step for step in saved if str(step) == choice])):
            raise UserError(f"--checkpoint takes best, latest or a saved step: {', '.join(map(str, saved))}.")
        for step in candidates:
            try:
                weights, ema = checkpoints.weights(step, bool(experiment.train.ema))
            except Damaged as error:
                if step not in checkpoints.steps():  # A live run has just deleted it, so look again.
                    break
                if step == candidates[-1]:
                    raise
                log.warning("%s Trying another.", error)
            else:
                origin = f"{'EMA' if ema else 'plain'} weights of step {step}"
                return weights, step, origin + (f", the best by {experiment.best_metric}" if best[:1] == [step] else "")
    raise UserError(f"{folder} has no checkpoint yet.")


def find_pretrained(name: str) -> Pretrained | None:
    """What `model.pretrained` names: nothing, a run, an export, or weights in the hub's layout."""
    if name == "none":
        return None
    folder = Path(name)
    if not ((folder / "metrics.jsonl").exists() or (folder / WEIGHTS_FILE).exists()):
        return open_pretrained(name)
    with own_code.set_aside():
        trained = load(folder)
    data, encoder = trained.experiment.data, getattr(trained.experiment.model, "encoder", None)
    return Pretrained(
        f"{name} ({trained.origin})", encoder, data.mean, data.std, data.class_names(), lambda: trained.weights
    )
