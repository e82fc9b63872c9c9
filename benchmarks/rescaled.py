"""Scores a segmenter on its validation cases at other scales: python -m benchmarks.rescaled WORKDIR

The cases keep their headers, as a file does whose spacing is wrong or missing. Thick slices keep their number.
"""

import sys
from dataclasses import replace

import numpy as np

import kireji
from kireji.data.formats.resample import resample, resize_mask
from kireji.training.evaluation import Evaluator
from kireji.training.hardware import runtime
from kireji.training.inference.predictor import Predictor
from kireji.training.network import Weights
from kireji.training.resolve import Setup, set_up

FACTORS = (0.5, 0.7, 1, 1.4, 2)


def dice_at(factor: float, setup: Setup, weights: Weights) -> float:
    cases, thick = list(setup.dataset.evaluation("valid")), setup.experiment.augment.thick_axis

    def rescaled(index: int, _: object) -> dict[str, np.ndarray]:
        inputs, targets = cases[index]["inputs"][0], cases[index]["targets"][0]
        shape = tuple(side if axis == thick else round(side * factor) for axis, side in enumerate(inputs.shape[:-1]))
        return {"inputs": resample(inputs, shape, True).astype(inputs.dtype), "targets": resize_mask(targets, shape)}

    valid = kireji.Computed(rescaled, [str(number) for number in range(len(cases))])
    dataset = replace(setup.dataset, splits=replace(setup.splits, valid=valid))
    evaluator = Evaluator(Predictor(setup.network, setup.devices), dataset)
    return evaluator(weights, "valid").metrics["valid/dice"]


def main(workdir: str) -> None:
    devices, trained = runtime.start(), kireji.load(workdir, changes={"task.surface": False})
    setup, weights = set_up(trained.experiment, devices, stored=True), devices.replicate(trained.weights)
    for factor in FACTORS:
        print(f"scale {factor}: Dice {dice_at(factor, setup, weights):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
