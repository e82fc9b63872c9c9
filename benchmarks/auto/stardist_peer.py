"""Trains StarDist for some CPU minutes, and scores it by its own `matching`: stardist_peer.py DATA CPU_MINUTES

DATA has train/, val/ and test/, each with images/ and masks/ of one name. The settings are those of StarDist's example
for nuclei. Tuning its thresholds comes on top of the minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from csbdeep.utils import normalize
from PIL import Image
from stardist import fill_label_holes
from stardist.matching import matching_dataset
from stardist.models import Config2D, StarDist2D

RNG = np.random.default_rng(0)


def split(folder: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    names = sorted(path.name for path in (folder / "images").iterdir())
    images, masks = ([np.array(Image.open(folder / kind / name)) for name in names] for kind in ("images", "masks"))
    return [normalize(image, 1, 99.8) for image in images], masks


def augmented(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    turns, step = RNG.integers(4), RNG.choice([1, -1])
    image, mask = (np.rot90(array, turns)[::step] for array in (image, mask))
    return image * RNG.uniform(0.6, 2) + RNG.uniform(-0.2, 0.2) + RNG.normal(0, 0.02 * RNG.random(), image.shape), mask


class Budget(keras.callbacks.Callback):
    """Lowers the learning rate to zero over the second half of the CPU time, and then stops."""

    def __init__(self, seconds: float, rate: float) -> None:
        super().__init__()
        self.seconds, self.rate, self.steps = seconds, rate, 0

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        left, self.steps = 1 - time.process_time() / self.seconds, self.steps + 1
        self.model.optimizer.learning_rate.assign(self.rate * min(max(2 * left, 0), 1))
        self.model.stop_training = left <= 0


def main(root: Path, cpu_minutes: float) -> None:
    (images, masks), valid, test = (split(root / name) for name in ("train", "val", "test"))
    config = Config2D(grid=(2, 2), train_tensorboard=False, train_reduce_lr=None)
    with tempfile.TemporaryDirectory() as folder:
        model = StarDist2D(config, "peer", folder)
        model.prepare_for_training()
        model.callbacks.append(budget := Budget(60 * cpu_minutes, config.train_learning_rate))
        few = valid[0][:4], valid[1][:4]
        model.train(
            images, list(map(fill_label_holes, masks)), few, augmenter=augmented, epochs=1, steps_per_epoch=10**5
        )
        model.optimize_thresholds(*valid, iou_threshs=[0.5], nms_threshs=[0.3])
    for name, (images, masks) in {"valid": valid, "test": test}.items():
        found = [model.predict_instances(image)[0] for image in images]
        accuracy = matching_dataset(masks, found, by_image=True, show_progress=False).accuracy
        print(f"{name}: object accuracy {accuracy:.3f}, after {budget.steps} steps")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
