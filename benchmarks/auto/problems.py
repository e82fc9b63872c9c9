"""The benchmark's datasets, and their splits as the peers get them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import kireji
from benchmarks.auto import folders
from kireji.data.dataset import Dataset
from kireji.data.formats.images import resize_mask
from kireji.data.source import Source
from kireji.training.checks import checked
from kireji.training.planning.fingerprint import first_look


@dataclass(frozen=True)
class Problem:
    title: str
    folder: str | Callable[[Path, Path], None]
    """Within the folder of the datasets, or a function that writes it from there."""
    minutes: tuple[float, ...]
    metric: str = "dice"
    layout: dict[str, str] = field(default_factory=dict)
    peer: str | None = "unet"
    thin: bool = False
    """Whether the U-Net takes crops at the images' own resolution. It needs to be told."""
    side: int = 0
    """Of the ResNet's inputs."""

    @property
    def experiment(self) -> str:
        return "vit_auto" if self.peer == "resnet" else "unetr_auto"

    def keys(self, root: Path, output: Path) -> dict[str, str]:
        folder = output / self.folder.__name__ if callable(self.folder) else root / self.folder
        if callable(self.folder) and not folder.exists():
            self.folder(root, folder)
        return {"data.dir": str(folder)} | {f"data.{key}": value for key, value in self.layout.items()}


def _classes(title: str, folder: str | Callable, test_fraction: str, side: int) -> Problem:
    layout = {"valid_fraction": "0.1", "test_fraction": test_fraction}
    return Problem(title, folder, (1, 3), "balanced_accuracy", layout, "resnet", side=side)


_DRIVE = {"images": "{split}/images/{id}_*.tif", "masks": "{split}/1st_manual/{id}_manual1.gif"}
_CAMVID = {"images": "{split}/{id}.*", "masks": "{split}annot/{id}.png", "ignore_values": "11"}
PROBLEMS = {
    "camvid": Problem("CamVid", "CamVid", (1, 15), "mean_iou", _CAMVID),
    "kvasir": Problem("Kvasir-SEG", "Kvasir-SEG", (1, 5, 15)),
    "drive": Problem("DRIVE", "DRIVE", (1, 10), layout=_DRIVE, thin=True),
    "pets": Problem("Pets", "oxford_iiit_pet", (1, 15), "mean_iou"),
    "acdc": Problem("ACDC", "Dataset027_ACDC", (1, 15), layout={"group_pattern": r"patient\d+"}, peer="nnunet"),
    "hippocampus": Problem("Hippocampus", "Task04_Hippocampus", (15,), peer=None),
    "food": _classes("Food-101", "food-101/images", "0.33", 224),
    "solar": _classes("Solar cells", folders.solar, "0.2", 224),
    "mnist": _classes("MNIST", folders.mnist, "0.1", 64),
}


def write_splits(problem: Problem, keys: dict[str, str], folder: Path) -> Source:
    """Kireji's own splits, as `SPLIT/NUMBER.npz` with `inputs` and `targets`. Returns the source that read them."""
    source, splits = first_look(checked(kireji.override(kireji.get(problem.experiment), keys)).data)
    if problem.side:
        splits = replace(source, size=(problem.side,) * 2).load()
    elif isinstance(source, kireji.MaskFolder) and source.pixels:
        splits = kireji.override(kireji.get("unetr_folder"), keys | {"data.tiles": True}).data.load()
    elif source.pixels:
        splits = kireji.override(kireji.get(problem.experiment), keys).data.load()
    for split in ("train", "valid", "test"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number, batch in enumerate(Dataset(splits, 1, 1).evaluation(split)):
            spacing = getattr(source, "spacing", ())
            example = {"inputs": batch["inputs"][0], "targets": batch["targets"][0], "spacing": spacing}
            np.savez(folder / split / f"{number:04d}.npz", **example)
    return source


def score(source: Source, folder: Path, metric: str) -> float:
    """Scores what a peer wrote, by the code that scores Kireji: `predicted/NUMBER.npy` masks, or `predicted.npy`."""
    if not source.target_type.dense:
        labels = np.array([np.load(path)["targets"] for path in sorted((folder / "test").glob("*.npz"))])
        stats = {"label": labels, "prediction": np.load(folder / "predicted.npy"), "in_top5": np.ones(1)}
        return kireji.Classification().finish(stats, source)[metric]
    task, matrices = kireji.Segmentation(), []
    for path in sorted((folder / "test").glob("*.npz")):
        targets, predicted = np.load(path)["targets"], np.load(folder / "predicted" / f"{path.stem}.npy")
        matrices.append(task.measure_whole(resize_mask(predicted, targets.shape), targets, source)["confusion"])
    return task.finish({"confusion": np.stack(matrices)}, source)[metric]
