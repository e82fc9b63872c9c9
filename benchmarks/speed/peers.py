"""The contenders from PyTorch. They run in an environment of their own: see requirements.txt here."""

import os
import sys
from pathlib import Path

import torch

from benchmarks.speed.networks import LEARNING_RATE, NETWORKS, WEIGHT_DECAY, WINDOWED, Net
from benchmarks.speed.turns import serve
from kireji.training.hardware.cpu import keep_freed_memory


def _network(net: Net) -> tuple[torch.nn.Module, torch.nn.Module, tuple[int, ...]]:
    """The model, its loss, and the shape of one example's target."""
    if net.kind == "vit":
        import timm

        shape = {"embed_dim": net.width, "num_heads": net.heads, "num_classes": net.classes}
        model = timm.models.VisionTransformer(**shape, no_embed_class=True)
        return model, torch.nn.CrossEntropyLoss(), ()
    import monai

    sizes = net.size, 16, net.width, 4 * net.width, net.heads
    model = monai.networks.nets.UNETR(3, net.classes, *sizes, spatial_dims=net.rank)
    for block in model.vit.blocks:
        block.attn.use_flash_attention = True  # UNETR does not pass this option on.
    return model, monai.losses.DiceCELoss(to_onehot_y=True, softmax=True, jaccard=True), (1, *[net.size] * net.rank)


def step(name: str, batch_size: str, precision: str, mode: str, allocator: str = "stock") -> None:
    if allocator == "tuned":
        keep_freed_memory()
    net, size, device = NETWORKS[name], int(batch_size), "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model, criterion, shape = _network(net)
    model.to(device, memory_format=torch.channels_last if net.rank == 2 else torch.channels_last_3d)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    pixels = torch.randint(256, (size, *[net.size] * net.rank, 3), dtype=torch.uint8, device=device).movedim(-1, 1)
    targets = torch.randint(net.classes, (size, *shape), device=device)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            outputs = model(pixels / 127.5 - 1)
        return criterion(outputs.float(), targets)

    forward = torch.compile(loss) if mode == "compiled" else loss

    def work() -> int:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()
        return size

    def rest() -> float:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()  # The other contenders need the room.
        torch.cuda.reset_peak_memory_stats()  # The first peak includes cuDNN's trials.
        return peak

    work()  # MONAI creates parameters that it never uses, and they get no gradient.
    parameters = sum(p.numel() for p in model.parameters() if p.grad is not None)
    if device == "cpu":
        serve(work, parameters=parameters, platform="cpu")
    else:
        serve(work, torch.cuda.synchronize, rest, warm_each_turn=True, parameters=parameters, platform="gpu")


def windows(name: str, precision: str, mode: str, at_once: str) -> None:
    from monai.inferers import sliding_window_inference

    keep_freed_memory()
    (net, shape), device = WINDOWED[name], "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if net.rank == 2 else torch.channels_last_3d
    model, inputs = _network(net)[0].to(device, memory_format=layout).eval(), torch.randn(1, 3, *shape)
    model(torch.randn(1, 3, *[net.size] * net.rank, device=device)).sum().backward()
    parameters = sum(p.numel() for p in model.parameters() if p.grad is not None)
    forward = torch.compile(model, dynamic=False) if mode == "compiled" else model

    def work() -> int:
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            logits = sliding_window_inference(inputs.to(device), net.size, int(at_once), forward, 0.5, "gaussian")
            return logits.argmax(1).cpu().numel()

    serve(work, parameters=parameters, platform="cpu" if device == "cpu" else "gpu")


def images(folder: str, batch_size: str) -> None:
    import torchvision
    from torchvision.transforms import v2

    crop = v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()])
    files = torchvision.datasets.ImageFolder(Path(folder) / "train", crop)
    endless = torch.utils.data.RandomSampler(files, num_samples=10**9)
    workers = len(os.sched_getaffinity(0))
    batches = iter(torch.utils.data.DataLoader(files, int(batch_size), sampler=endless, num_workers=workers))
    serve(lambda: sum(len(next(batches)[0]) for _ in range(20)), warm_each_turn=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
