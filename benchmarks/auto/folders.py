"""Writes the benchmark's classification sets as a folder for each class, as a user would have them."""

import gzip
import importlib.resources
import shutil
from pathlib import Path

import numpy as np
from PIL import Image


def mnist(root: Path, folder: Path) -> None:
    """Writes the 10,000 official test digits."""
    images, labels = (
        np.frombuffer(gzip.decompress((root / "mnist" / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    for number, (image, label) in enumerate(zip(images.reshape(-1, 28, 28), labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number}.png")


def solar(root: Path, folder: Path) -> None:
    """Copies the solar cells of the package elpv-dataset, by their four grades of defect."""
    data = Path(str(importlib.resources.files("elpv_dataset"))) / "data"
    for file, probability, _ in map(str.split, (data / "labels.csv").read_text().splitlines()):
        (grade := folder / f"grade_{round(3 * float(probability))}").mkdir(parents=True, exist_ok=True)
        shutil.copy(data / file, grade)
