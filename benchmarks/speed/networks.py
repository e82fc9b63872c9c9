"""The networks that are timed, as plain values that both sides build from."""

from typing import NamedTuple

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01


class Net(NamedTuple):
    title: str
    kind: str
    size: int
    width: int
    heads: int
    classes: int
    cpu_batch: int | None
    gpu_batch: int
    rank: int = 2


NETWORKS = {
    "unetr_small": Net("UNETR 6.57M, 128²", "unetr", 128, 192, 3, 3, 16, 256),
    "unetr_base": Net("UNETR 87.7M, 256²", "unetr", 256, 768, 4, 3, 4, 64),
    "unetr_3d": Net("UNETR in 3-D, 48³", "unetr", 48, 192, 3, 3, 2, 32, rank=3),
    "vit_s": Net("ViT-S/16, 224²", "vit", 224, 384, 6, 1000, 16, 256),
    "vit_b": Net("ViT-B/16, 224²", "vit", 224, 768, 12, 1000, None, 128),
}
WINDOWED = {
    "image": (NETWORKS["unetr_small"], (512, 512)),
    "volume": (NETWORKS["unetr_3d"], (96, 96, 72)),
}
"""A network, and the input over which it slides with half overlap."""
