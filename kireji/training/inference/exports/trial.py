"""Runs an export on one example, and refuses it unless it gives what `predict` does."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kireji.common.console import log
from kireji.common.errors import Fault, UserError
from kireji.common.files import write_atomically
from kireji.data.dataset import Dataset
from kireji.data.examples import IGNORE
from kireji.data.formats import images
from kireji.data.formats.resample import resample
from kireji.data.preparation import AsGiven, FromValues, Resized, Slices, Standardized
from kireji.data.source import Source
from kireji.training.inference.trained import Trained
from kireji.training.workdir.layout import Workdir

Results = dict[str, np.ndarray]
_WRONG_PIXELS, _TOLERANCE = 0.01, 0.02
"""Resizing rounds to whole pixel values, and two libraries may round a tie differently."""
_WRONG_MARKS, _TIES = 0.1, 4
"""A small object must not get lost among the rest, though a few pixels may differ in any mask."""


def keep_sample(dataset: Dataset, source: Source, workdir: Workdir) -> None:
    """Saves a validation input, or one window of it, so that an export needs no dataset."""
    batch = next(dataset.evaluation("valid", limit=1))
    inputs = batch["inputs"][0]
    if source.windowed and source.scored_whole:
        inputs = inputs[_window_on_a_mark(batch["targets"][0], inputs.shape[:-1], source.size)]
    np.save(buffer := io.BytesIO(), inputs)
    write_atomically(workdir.sample, buffer.getvalue())


def _window_on_a_mark(mask: np.ndarray, shape: tuple[int, ...], size: tuple[int, ...]) -> tuple[slice, ...]:
    """Picks a window that holds some foreground. `mask` may be on another grid than the input of this `shape`."""
    mark = np.unravel_index(np.argmax((mask != 0) & (mask != IGNORE)), mask.shape)
    centre = np.multiply(mark, shape) // mask.shape
    starts = np.clip(centre - np.floor_divide(size, 2), 0, np.maximum(np.subtract(shape, size), 0))
    return tuple(map(slice, starts, starts + size))


def kept_sample(workdirs: Sequence[Workdir]) -> np.ndarray | None:
    for workdir in workdirs:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(workdir.sample)
    return None


def sample_for(source: Source, workdirs: Sequence[Workdir]) -> np.ndarray:
    if (sample := kept_sample(workdirs)) is not None:
        return sample
    log.info("Only a finished run keeps an example of its data, so this export is tried on a generated one.")
    noise = np.random.default_rng(0).random((*source.size, source.channels), np.float32)
    return (noise * np.iinfo(source.pixel_type).max).astype(source.pixel_type) if source.pixels else noise


class Example(NamedTuple):
    raw: np.ndarray
    """As a served export takes it."""
    inputs: np.ndarray
    """What `predict` makes of that for the network."""


def check_served(trained: Trained, sample: np.ndarray, run: Callable[[np.ndarray], Results]) -> None:
    """Refuses an export unless `run`, which takes a batch of raw inputs, gives what `predict` does."""
    source, task = trained.experiment.data, trained.experiment.task
    example = _example(source.preparation(), sample, source)
    if task.served_as == "mask":
        logits = np.random.default_rng(0).normal(size=(1024, task.outputs(source))).astype(np.float32)
        if not np.array_equal(task.target_type.decide(jnp.asarray(logits)), logits.argmax(-1)):
            raise UserError(
                "This format decides masks by argmax, and the run's target does not. Use --format=safetensors."
            )
        shape = example.raw.shape[:-1]
        expected = {
            "mask": source.in_own_values(trained.predictor.whole(trained.weights, example.inputs[None], shape))[None]
        }
    elif task.served_as == "maps":
        slabs: list[np.ndarray] = []
        trained.predictor.whole(trained.weights, example.inputs[None], example.inputs.shape[:-1], slabs.append)
        expected = {"logits": resample(np.concatenate(slabs), example.raw.shape[:-1])[None]}
    else:
        outputs = trained.predictor.compiled(trained.weights, example.inputs[None])
        expected = {name: np.asarray(value) for name, value in task.exported(outputs, source).items()}
    if isinstance(source.preparation(), Slices):
        expected = {"reconstruction": (expected["outputs"] * example.raw.std(ddof=1) + example.raw.mean())[..., 0]}
    check_agrees(run(example.raw[None]), expected)


def check_agrees(found: Results, expected: Results) -> None:
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            difference = f"has the shape {found[name].shape}, not {wanted.shape}"
        elif name == "mask":
            wrong, marked = np.sum(found[name] != wanted), wanted.size - np.unique(wanted, return_counts=True)[1].max()
            allowed = min(_WRONG_PIXELS * wanted.size, _WRONG_MARKS * marked + _TIES)
            difference = f"differs in {wrong:,} of {wanted.size:,} pixels" if wrong > allowed else ""
        else:
            gap = np.abs(found[name].astype(float) - wanted).max()
            difference = "" if gap <= _TOLERANCE * np.abs(wanted).max() else f"differs by {gap:.3g}"
        if difference:
            raise Fault(f"The export does not agree with `predict`, so nothing was written: its {name} {difference}.")


@functools.singledispatch
def _example(preparation: object, sample: np.ndarray, source: Any) -> Example:
    """Goes back from a prepared input to a raw one, and then forward as `predict` would."""
    raise NotImplementedError


@_example.register
def _as_given(preparation: AsGiven, sample: np.ndarray, source: Any) -> Example:
    if preparation.scale == 1:
        raw = sample if source.pixels else sample.astype(np.float32)
        return Example(raw.astype(np.uint8) if source.pixels and source.pixel_type == np.uint8 else raw, raw)
    raw = images.resize(sample, tuple(max(round(side / preparation.scale), 1) for side in sample.shape[:2]))
    return Example(raw, source.prepare(raw))


@_example.register
def _resized(preparation: Resized, sample: np.ndarray, source: Any) -> Example:
    if source.rank != 2:
        return Example(sample, sample)
    raw = images.resize(sample, (sample.shape[0] * 5 // 4, sample.shape[1] * 3 // 2))
    return Example(raw, source.prepare(raw))


@_example.register
def _from_values(preparation: FromValues, sample: np.ndarray, source: Any) -> Example:
    pixels = _example(preparation.then, sample, source).raw
    low, high = np.reshape(preparation.window or (0.0, 255.0), (-1, 2)).T
    values = low + pixels / (2**preparation.bits - 1) * (high - low)
    if preparation.bands:
        bands = np.zeros((*values.shape[:-1], preparation.file_bands or max(preparation.bands)))
        bands[..., np.subtract(preparation.bands, 1)] = values
        values = bands
    raw = values.astype(np.float32) if preparation.window else values.round().astype(np.uint8)
    return Example(raw, source.prepare(source.to_pixels(raw)))


@_example.register
def _standardized(preparation: Standardized, sample: np.ndarray, source: Any) -> Example:
    low, high = np.transpose([window or (50.0, 150.0) for window in preparation.windows])
    raw = (low + (sample.astype(np.float32) + 1) / 2 * (high - low)).astype(np.float32)
    return Example(raw, source.file_reader.standardize(raw.copy()).astype(np.float16))


@_example.register
def _slices(preparation: Slices, sample: np.ndarray, source: Any) -> Example:
    raw = (sample - sample.min()).astype(np.float32)
    return Example(raw, np.clip((raw - raw.mean()) / (raw.std(ddof=1) or 1), -preparation.clip, preparation.clip))
