"""timm's pretrained ResNet-18, fine-tuned whole: python resnet.py FOLDER CLASSES MINUTES"""

import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional
from torchvision.transforms import v2

BATCH = 16
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def read(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a split's images as `[examples, 3, height, width]` bytes, and their labels."""
    examples = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
    images, labels = (torch.tensor(np.stack([each[key] for each in examples])) for key in ("inputs", "targets"))
    return images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1), labels.long()


def normalized(images: torch.Tensor) -> torch.Tensor:
    return v2.functional.normalize(images / 255, MEAN, STD).contiguous(memory_format=torch.channels_last)


def train(model: torch.nn.Module, folder: Path, seconds: float) -> None:
    """Draws the classes equally often, since the score is the balanced accuracy."""
    images, labels = read(folder / "train")
    chances, crop = 1 / labels.bincount()[labels], v2.RandomResizedCrop(images.shape[2:], scale=(0.7, 1))
    optimizer, began = torch.optim.AdamW(model.parameters(), weight_decay=0.05), time.monotonic()
    while (done := (time.monotonic() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * min(10 * done, (1 + math.cos(math.pi * done)) / 2)
        chosen = torch.multinomial(chances, BATCH, replacement=True)
        batch = normalized(torch.stack([crop(image) for image in images[chosen]]))
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = functional.cross_entropy(model(batch), labels[chosen])
        loss.backward()
        optimizer.step()


@torch.no_grad()
def predict(model: torch.nn.Module, folder: Path) -> None:
    images, _ = read(folder / "test")
    np.save(folder / "predicted", torch.cat([model(normalized(part)).argmax(1) for part in images.split(BATCH)]))


def main(folder: str, classes: str, minutes: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=int(classes))
    train(model.to(memory_format=torch.channels_last), Path(folder), 60 * float(minutes))
    predict(model.eval(), Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
