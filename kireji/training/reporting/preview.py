"""Draws a training batch as the network sees it."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from kireji.data.augment.encoding import are_pixels, denormalize
from kireji.data.examples import Batch
from kireji.training.reporting.pictures import save_sheet
from kireji.training.resolve import Setup


def draw_batch(setup: Setup, path: Path, size: int = 12) -> None:
    experiment, source = setup.experiment, setup.experiment.data
    plain = next(replace(setup.dataset, batch_size=size, keys=True).train())
    names = plain.pop("keys")
    augment = jax.jit(lambda key, batch: experiment.augment(key, batch, jax.numpy.arange(size), source, None))
    batch = jax.device_get(augment(jax.random.key(experiment.seed), plain))
    if are_pixels(plain["inputs"], source):
        batch["inputs"] = np.rint(255 * np.clip(denormalize(batch["inputs"], source), 0, 1)).astype(np.uint8)
    if source.has_classes:
        batch["targets"] = source.target_type.decoded(batch["targets"])
    pictures = []
    for row, name in enumerate(names):
        example: Batch = {key: column[row] for key, column in batch.items()} | {"outputs": {}}
        pictures.append(experiment.task.picture(example, None, source).of(name))
    save_sheet(pictures, source.class_names(), path)
