"""Draws a training batch as the network sees it."""

from pathlib import Path

import jax
import numpy as np

from common.errors import UserError
from data.dataset import Dataset
from data.examples import IGNORE
from data.source import Splits
from training.experiment import Experiment
from training.reporting.pictures import save_sheet
from training.tasks.base import Picture


def draw_batch(experiment: Experiment, splits: Splits, path: Path, size: int = 12) -> None:
    source = experiment.data
    plain = next(Dataset(splits, size, size, experiment.seed, balanced=experiment.train.balanced, keys=True).train())
    names = plain.pop("keys")
    augment = jax.jit(lambda key, batch: experiment.augment(key, batch, jax.numpy.arange(size), source, None))
    batch = jax.device_get(augment(jax.random.key(experiment.seed), plain))
    if plain["inputs"].dtype == np.uint8:
        batch["inputs"] = np.rint(255 * np.clip(batch["inputs"] * source.std + source.mean, 0, 1)).astype(np.uint8)
    if source.has_classes:
        batch["targets"] = np.where(batch["targets"].sum(-1) > 0, batch["targets"].argmax(-1), IGNORE)
    pictures = [
        experiment.task.picture({key: column[i] for key, column in batch.items()}, None, source) for i in range(size)
    ]
    try:
        save_sheet(list(map(Picture.of, pictures, names)), source.class_names(), path)
    except OSError as error:
        raise UserError(f"Cannot write --output: {error}") from error
