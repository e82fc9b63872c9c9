"""Scores an encoder's frozen features on labelled examples, for the `probe` command and for `train.eval_probe`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from kireji.common.console import progress
from kireji.common.errors import UserError
from kireji.data.dataset import Dataset
from kireji.data.folders.labels import LabelFolder
from kireji.data.seen import Seen
from kireji.data.source import Source, Splits
from kireji.data.targets import Label
from kireji.training.evidence.record import Evidence
from kireji.training.experiment import Experiment
from kireji.training.hardware.prefetch import prefetch
from kireji.training.inference.predictor import Predictor
from kireji.training.network import Weights
from kireji.training.probes import classifiers
from kireji.training.probes.classifiers import Labelled
from kireji.training.probes.head import in_turns
from kireji.training.resolve import Setup, set_up
from kireji.training.tasks.classification import Classification

BATCH, MOST_EXAMPLES = 16, 10_000
_SHAPING_INPUTS = ("size", "channels", "bits", "bands", "window", "white", "spacing", "modalities", "scale_each_image")


def as_the_encoder_reads(labelled: Source, encoder: Source) -> Source:
    """Gives a labelled source the size and the intensities of the encoder's own inputs."""
    if labelled.rank != encoder.rank:
        raise UserError(f"The encoder reads inputs in {encoder.rank}-D, but the labelled ones are {labelled.rank}-D.")
    shared = (name for name in _SHAPING_INPUTS if hasattr(labelled, name) and hasattr(encoder, name))
    return replace(labelled, **{name: getattr(encoder, name) for name in shared})


def labelled_setup(encoder: Experiment, source: Source, seen: Seen | None) -> Setup:
    """Opens the labelled examples, less those of the held-out splits that the encoder has `seen`.

    The splits are the source's own, so that all encoders are scored on the same examples.
    """
    if not isinstance(source.target_type, Label):
        raise UserError(f"Probes need one class for each example, which {source.kind} data does not have.")
    setup = set_up(
        Experiment(source, encoder.model, Classification()), stored=True, seen=seen and replace(seen, split=None)
    )
    try:
        setup.check_held_out()
    except UserError as error:
        remedy = "Keep them out of the encoder's training, as by folders train/ and valid/."
        raise UserError(f"{str(error).partition('. ')[0]}. {remedy}") from error
    return setup


def pooled(predictor: Predictor) -> Callable[[Weights, np.ndarray], jax.Array]:
    return jax.jit(lambda weights, inputs: predictor.features(weights, inputs).pooled)


class _Means:
    """Stands for a task whose scores are the means of its statistics."""

    def finish(self, stats: dict[str, np.ndarray], source: Any) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in stats.items()}

    def by_example(self, stats: dict[str, np.ndarray], source: Any) -> dict[str, np.ndarray]:
        return stats


@dataclass(frozen=True)
class Probes:
    splits: Splits
    encode: Callable[[Weights, np.ndarray], jax.Array]
    most_examples: int = MOST_EXAMPLES
    """Of the training split, with the classes taking turns."""

    @classmethod
    def during(cls, run: Setup, predictor: Predictor) -> "Probes | None":
        """Builds the probes that `train.eval_probe` asks for, if it does."""
        experiment, folder = run.experiment, run.experiment.train.eval_probe
        if folder is None:
            return None
        if folder == "own" and not isinstance(experiment.data.target_type, Label):
            raise UserError("--train.eval_probe=own needs data with classes. Name a folder of classes instead.")
        if folder == "own":
            return cls(run.splits, pooled(predictor))
        seen = Seen.of(run.splits, run.unlabelled.examples if run.unlabelled else None) | (run.seen or Seen())
        source = as_the_encoder_reads(LabelFolder(dir=folder).detected(), experiment.data)
        return cls(labelled_setup(experiment, source, seen).splits, pooled(predictor))

    def __call__(self, weights: Weights, splits: tuple[str, ...]) -> dict[str, dict[str, np.ndarray]]:
        """Returns, for those of the splits that exist, each probe's accuracy on each example."""
        if not (present := [split for split in splits if getattr(self.splits, split)]):
            return {}
        weights, train = jax.device_put(weights), self.splits.eval_train or self.splits.train
        if not train:
            raise UserError("Probes need training examples, and this data has none.")
        some = replace(self.splits, eval_train=train.select(np.sort(in_turns(train, 0)[: self.most_examples])))
        dataset = Dataset(some, BATCH, BATCH)
        known = self._features(weights, dataset, "eval_train")
        return {split: classifiers.accuracies(known, self._features(weights, dataset, split)) for split in present}

    def _features(self, weights: Weights, dataset: Dataset, split: str) -> Labelled:
        parts, title = [], f"Encoding {split.removeprefix('eval_')}"
        with contextlib.closing(prefetch(dataset.evaluation(split))) as batches:
            for batch in progress(batches, title, len(dataset.eval_plan(split))):
                real = batch["weights"] > 0
                parts.append((np.asarray(self.encode(weights, batch["inputs"]))[real], batch["targets"][real]))
        features, labels = map(np.concatenate, zip(*parts, strict=True))
        return Labelled(np.nan_to_num(features), labels)

    def evidence(self, split: str, accuracies: dict[str, np.ndarray]) -> Evidence:
        examples, groups = getattr(self.splits, split), self.splits.groups or {}
        names = [examples.name(index) for index in range(len(examples))]
        return Evidence.of(names, [groups.get(name, name) for name in names], accuracies, _Means(), None)  # type: ignore[arg-type]
