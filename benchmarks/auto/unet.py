"""A plain, untuned U-Net on a pretrained ResNet-18: python unet.py FOLDER CLASSES MINUTES [crops]"""

import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch.nn import functional

SIDE, BATCH, IGNORE = 256, 4, 255
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalised image and the mask, each as `[1, channels, height, width]`."""
    example = np.load(path)
    image = (torch.tensor(example["inputs"]) / 255 - MEAN) / STD
    return image.permute(2, 0, 1)[None], torch.tensor(example["targets"]).float()[None, None]


def resized(image: torch.Tensor, size: tuple[int, ...] = (SIDE, SIDE)) -> torch.Tensor:
    return functional.interpolate(image, size, mode="bilinear", antialias=True)


def warped(image: torch.Tensor, mask: torch.Tensor, crops: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """One affine map does the crop or the resize, a flip, a rotation and a zoom."""
    flip, angle, zoom = np.random.choice([-1, 1]), np.random.uniform(-0.26, 0.26), np.random.uniform(0.85, 1.15)
    extent = SIDE / np.array(mask.shape[:1:-1]) if crops else np.ones(2)
    turn = zoom * np.array([[flip * math.cos(angle), -math.sin(angle)], [flip * math.sin(angle), math.cos(angle)]])
    shift = np.random.uniform(-1, 1, 2) * np.maximum(1 - extent, 0.05)
    matrix = torch.tensor(np.column_stack([extent[:, None] * turn, shift])).float()
    grid = functional.affine_grid(matrix[None], [1, 1, SIDE, SIDE], align_corners=False)
    labels = functional.grid_sample(mask + 1, grid, "nearest", align_corners=False)[:, 0].long() - 1
    return functional.grid_sample(image, grid, align_corners=False), labels.where(labels >= 0, IGNORE)


def train(model: torch.nn.Module, folder: Path, seconds: float, crops: bool) -> None:
    examples = [read(path) for path in sorted((folder / "train").glob("*.npz"))]
    examples = [(image if crops else resized(image), mask) for image, mask in examples]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    dice, began = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE), time.monotonic()
    while (done := (time.monotonic() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * done)) / 2
        batch = [warped(*examples[index], crops) for index in np.random.randint(len(examples), size=BATCH)]
        images, labels = map(torch.cat, zip(*batch, strict=True))
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            logits = model(images.contiguous(memory_format=torch.channels_last)).float()
        optimizer.zero_grad()
        (functional.cross_entropy(logits, labels, ignore_index=IGNORE) + dice(logits.contiguous(), labels)).backward()
        optimizer.step()


@torch.no_grad()
def predict(model: torch.nn.Module, folder: Path, crops: bool) -> None:
    (folder / "predicted").mkdir(exist_ok=True)
    for path in sorted((folder / "test").glob("*.npz")):
        image, mask = read(path)
        height, width = mask.shape[2:]
        if crops:
            logits = model(functional.pad(image, (0, -width % 32, 0, -height % 32)))[..., :height, :width]
        else:
            logits = resized(model(resized(image)), (height, width))
        np.save(folder / "predicted" / path.stem, logits[0].argmax(0).byte().numpy())


def main(folder: str, classes: str, minutes: str, *how: str) -> None:
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=int(classes))
    model.to(memory_format=torch.channels_last)
    train(model, Path(folder), 60 * float(minutes), "crops" in how)
    predict(model.eval(), Path(folder), "crops" in how)


if __name__ == "__main__":
    main(*sys.argv[1:])
