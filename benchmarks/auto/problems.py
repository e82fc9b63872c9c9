"""The benchmark's datasets, and their splits as the peers get them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import kireji
from kireji.data.dataset import Dataset
from kireji.data.formats.images import resize_mask
from kireji.data.source import Source
from kireji.training.checks import checked
from kireji.training.planning.fingerprint import first_look


@dataclass(frozen=True)
class Problem:
    folder: str
    minutes: float
    metric: str = "dice"
    layout: dict[str, str] = field(default_factory=dict)
    peer: str | None = "unet"
    thin: bool = False
    """Whether the U-Net takes crops at the images' own resolution. It needs to be told."""

    def keys(self, root: Path) -> dict[str, str]:
        return {"data.dir": str(root / self.folder)} | {f"data.{key}": value for key, value in self.layout.items()}


PROBLEMS = {
    "drive": Problem(
        "DRIVE",
        10,
        layout={"images": "{split}/images/{id}_*.tif", "masks": "{split}/1st_manual/{id}_manual1.gif"},
        thin=True,
    ),
    "kvasir": Problem("Kvasir-SEG", 15),
    "camvid": Problem(
        "CamVid", 15, "mean_iou", {"images": "{split}/{id}.*", "masks": "{split}annot/{id}.png", "ignore_values": "11"}
    ),
    "acdc": Problem("Dataset027_ACDC", 15, layout={"group_pattern": r"patient\d+"}, peer="nnunet"),
    "hippocampus": Problem("Task04_Hippocampus", 15, peer=None),
    "pets": Problem("oxford_iiit_pet", 15, "mean_iou"),
}


def write_splits(problem: Problem, root: Path, folder: Path) -> Source:
    """Kireji's own splits, as `SPLIT/NUMBER.npz` with `inputs` and `targets`. Returns the source that read them."""
    source, splits = first_look(checked(kireji.override(kireji.get("unetr_auto"), problem.keys(root))).data)
    if isinstance(source, kireji.MaskFolder):
        splits = kireji.override(kireji.get("unetr_folder"), problem.keys(root) | {"data.tiles": True}).data.load()
    for split in ("train", "valid", "test"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number, batch in enumerate(Dataset(splits, 1, 1).evaluation(split)):
            spacing = getattr(source, "spacing", ())
            example = {"inputs": batch["inputs"][0], "targets": batch["targets"][0], "spacing": spacing}
            np.savez(folder / split / f"{number:04d}.npz", **example)
    return source


def score(source: Source, folder: Path, metric: str) -> float:
    """Of the masks that a peer wrote as `predicted/NUMBER.npy`, by the code that scores Kireji."""
    task, matrices = kireji.Segmentation(), []
    for path in sorted((folder / "test").glob("*.npz")):
        targets, predicted = np.load(path)["targets"], np.load(folder / "predicted" / f"{path.stem}.npy")
        matrices.append(task.measure_whole(resize_mask(predicted, targets.shape), targets, source)["confusion"])
    return task.finish({"confusion": np.stack(matrices)}, source)[metric]
