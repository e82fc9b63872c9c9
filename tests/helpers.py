"""Ways to run Kireji, and to make the files that it reads."""

import contextlib
import dataclasses
import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
TINY = ["--model.encoder.width=16", "--model.encoder.depth=1", "--model.encoder.heads=2", "--model.encoder.mlp=16"]
EXACT = "--train.precision=float32"  # `auto` would make tolerances depend on the CPU.
_SHORT = [
    "--train.steps=24",
    "--train.batch_size=8",
    "--train.log_every=5",
    "--train.eval_every=12",
    "--devices=1",
    EXACT,
]
UNETR = [
    "--experiment=unetr_fake", *TINY, *_SHORT, "--data.size=16", "--model.features=4", "--model.stride=2",
    "--model.encoder.dropout=0.1", "--train.ema=0.5", "--train.eval_batch_size=24",
]  # fmt: skip
VIT = [
    "--experiment=vit_fake",
    *TINY,
    *_SHORT,
    "--data.size=16",
    "--optimizer.learning_rate=0.02",
    "--train.batch_size=32",
]
AS_RELEASED = {
    "unetr_pets": {
        "optimizer.name": "adamw", "optimizer.muon_encoder": True, "optimizer.schedule": "cosine",
        "optimizer.frozen_blocks": 0, "optimizer.encoder_learning_rate": 2e-5, "train.epochs": 12,
    },
    "unetr_auto": {"model.probe": 0, "augment.rescale": 1},
}  # fmt: skip
"""The changelog's upgrade step for each recipe that has changed since a release."""


def as_released(name):
    return [f"--{key}={value}" for key, value in AS_RELEASED.get(name, {}).items()]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def cli(*arguments):
    """Runs a command in this process."""
    from kireji.cli import run

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = run([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def ok(*arguments):
    outcome = cli(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def refused(*arguments):
    """The message of a command that must end with the status for wrong input."""
    outcome = cli(*arguments)
    assert outcome.status == 2, outcome.err
    return outcome.err


@contextlib.contextmanager
def spawned(*arguments, program=(sys.executable, ROOT / "run.py"), **options):
    """Starts `run.py` in a process group of its own, and leaves nothing running."""
    command = [str(part) for part in (*program, *arguments)]
    if [part for part in command if part.startswith("--devices")][-1:] == ["--devices=1"]:
        # XLA sizes its thread pool by the devices that exist, so this gives the very program that this process runs.
        options["env"] = options.get("env", os.environ) | {"JAX_NUM_CPU_DEVICES": "4"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=400)
    return Outcome(process.returncode, out, err)


def in_process_of_its_own(*arguments, **options):
    with spawned(*arguments, **options) as process:
        return finish(process)


def wait_for(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, finish(process).err
        assert time.monotonic() < deadline
        time.sleep(0.003)


def record(workdir):
    """The lines of metrics.jsonl, without what depends on the clock or the machine."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    timed = ("train/examples_per_second", "train/input_wait", "train/peak_host_memory_gb")
    return [{key: value for key, value in row.items() if key not in timed} for row in rows]


def saved_steps(workdir):
    from kireji.training.workdir.layout import Workdir

    return Workdir(workdir).saved_steps()


def saved_weights(workdir, step):
    from kireji.training.workdir.checkpoints import read_weights

    return read_weights(workdir / f"checkpoints/{step}", ema=False)[0]


def checksums(workdir):
    """They stand for every bit of the newest checkpoint."""
    return json.loads((workdir / f"checkpoints/{saved_steps(workdir)[-1]}/progress/metadata").read_text())["checksums"]


def assert_resumes_exactly(run):
    """For a finished run of eight steps, saved at the fourth too."""
    whole = record(run), checksums(run)
    shutil.rmtree(run / "checkpoints/8")
    (run / "summary.json").unlink()
    assert "Resuming from step 4" in ok(f"--workdir={run}", "--devices=1").err
    assert (record(run), checksums(run)) == whole


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def source(experiment, /, **keys):
    """The checked source of an experiment, with `data.` keys changed."""
    import kireji
    from kireji.training.checks import checked

    return checked(kireji.override(kireji.get(experiment), {f"data.{key}": value for key, value in keys.items()})).data


def everything(splits, split, batch_size=7):
    """A split's examples by name, as (inputs, targets)."""
    from kireji.data.dataset import Dataset

    found = {}
    for batch in Dataset(splits, batch_size, batch_size, keys=True).evaluation(split):
        for row in np.flatnonzero(batch["weights"]):
            assert batch["keys"][row] not in found
            found[batch["keys"][row]] = (batch["inputs"][row], batch["targets"][row])
    return found


def photo(seed, size=(40, 48)):
    """A smooth RGB image, which survives JPEG."""
    coarse = np.random.default_rng(seed).integers(30, 226, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BILINEAR)


def save(image, path, *args, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, *args, **options)
    return path


def write_imagenet(root, classes=(0, 1, 7), each=4):
    """Raw folders with a flat val/. Returns the validation labels by file name."""
    from kireji.data.sources.imagenet import synsets

    labels = {}
    for label in classes:
        for i in range(each):
            save(photo(10 * label + i), root / f"train/{synsets()[label]}/{synsets()[label]}_{i}.JPEG", quality=95)
            labels[name := f"ILSVRC2012_val_{len(labels) + 1:08d}.JPEG"] = label
            save(photo(1000 + len(labels)), root / "val" / name, quality=95)
    (root / "val_map.txt").write_text("".join(f"{name} {label}\n" for name, label in labels.items()))
    return labels


def write_idx(root, part, count):
    digits, labels = (
        np.random.default_rng(count).integers(0, 256, (count, 28, 28), np.uint8),
        np.arange(count, dtype=np.uint8) % 10,
    )
    root.mkdir(parents=True, exist_ok=True)
    for name, array in {"images-idx3": digits, "labels-idx1": labels}.items():
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (root / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return digits, labels


def write_hugging_face(root, count=30):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b", "c"])})
    columns = {"image": [photo(i) for i in range(count)], "label": [i % 3 for i in range(count)]}
    split = datasets.Dataset.from_dict(columns, features)
    datasets.DatasetDict(train=split, test=split.select(range(9))).save_to_disk(root)


def prepare_tfds(name, data_dir, downloaded=None, manual_dir=None, **options):
    """Has TFDS's own builder prepare a dataset, handing it `downloaded` in place of a download."""
    from unittest import mock

    from kireji.data.formats.tfds_store import tensorflow, tfds

    tensorflow()
    config = tfds().download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
    with mock.patch.object(tfds().download.DownloadManager, "download_and_extract", return_value=downloaded):
        tfds().builder(name, data_dir=data_dir, **options).download_and_prepare(download_config=config)
    return data_dir


def tiny(experiment, keys=None):
    """The experiment with a very small encoder, for eight steps and two evaluations."""
    import kireji

    small = dict(flag[2:].split("=") for flag in [*TINY, EXACT]) if hasattr(experiment.model, "encoder") else {}
    short = {"train.steps": 8, "train.batch_size": 8, "train.log_every": 2, "train.eval_every": 4}
    return kireji.override(experiment, small | short | {"data.size": 16, "train.eval_batch_size": 32} | (keys or {}))


def documented(page):
    """A page's Python examples: the files by name, and the other blocks."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    files = {match[1]: block for block in blocks if (match := re.match(r"# (\w+\.py)\n", block))}
    return files, [block for block in blocks if block not in files.values()]


def write_hub_folder(folder, kind="vit", labels="abc"):
    """Two random blocks in the hub's layout: a ViT with a head, or a DINOv2 with LayerScale. Returns the tensors."""
    from safetensors.numpy import save_file

    config = {
        "model_type": kind, "image_size": 8, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 2,
        "num_attention_heads": 2, "intermediate_size": 12, "layer_norm_eps": 1e-12, "hidden_act": "gelu_new",
    }  # fmt: skip
    layers = {f"{kind}.embeddings.patch_embeddings.projection": (8, 3, 4, 4), f"{kind}.layernorm": (8,)}
    shapes = {f"{kind}.embeddings.cls_token": (1, 1, 8), f"{kind}.embeddings.position_embeddings": (1, 5, 8)}
    if kind == "vit":
        config["id2label"], layers["classifier"] = dict(enumerate(labels)), (len(labels), 8)
        names = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
    else:
        config["layerscale_value"], names = 1.0, ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
        shapes |= {f"{kind}.encoder.layer.{i}.layer_scale{j}.lambda1": (8,) for i in (0, 1) for j in (1, 2)}
    block = dict(zip(names, [(8,), (8,), (12, 8), (8, 12)], strict=True))
    block |= {
        f"attention.{name}": (8, 8) for name in ("attention.query", "attention.key", "attention.value", "output.dense")
    }
    layers |= {f"{kind}.encoder.layer.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def public_surface(added=()):
    """Every public name and member, with the names of its arguments if it can be called.

    `added` arguments are left out where they are keyword-only, since they then move no other.
    """
    import inspect

    import kireji

    def arguments(value):
        is_ours = inspect.isfunction(value) or dataclasses.is_dataclass(value) and isinstance(value, type)
        found = inspect.signature(value).parameters.values() if is_ours else ()
        return [each.name for each in found if not (each.name in added and each.kind is each.KEYWORD_ONLY)]

    surface = {name: arguments(getattr(kireji, name)) for name in kireji.__all__}
    for name in kireji.__all__:
        if isinstance(cls := getattr(kireji, name), type):
            members = [
                member for member in dir(cls) if not member.startswith("_") or member in ("__call__", "__init__")
            ]
            surface |= {f"{name}.{member}": arguments(getattr(cls, member)) for member in members}
    return surface
