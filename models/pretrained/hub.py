"""Opens weights in the Hugging Face layout, without PyTorch."""

import json
from pathlib import Path

import numpy as np

from kireji.common.errors import UserError
from kireji.models.pretrained.converters import CONVERTERS, Tensors
from kireji.models.pretrained.fetching import fetch, local_folder
from kireji.models.pretrained.transfer import Pretrained

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"


def open_pretrained(name: str) -> Pretrained:
    """Opens a local folder, or a hub name with an optional `@revision`. Weights load on demand."""
    path = fetch(name, "config.json")
    try:
        config = json.loads(path.read_text())
        if (kind := config.get("model_type")) not in CONVERTERS:
            raise UserError(f"{name} is a {kind!r} model. Kireji imports these: {', '.join(CONVERTERS)}.")
        converter = CONVERTERS[kind](config)
        encoder = converter.encoder()
        processor = {}
        if not local_folder(name) or (path.parent / "preprocessor_config.json").exists():
            processor = json.loads(fetch(name, "preprocessor_config.json").read_text())
    except (ValueError, KeyError) as error:
        raise UserError(f"The config files in {path.parent} are damaged: {error!r}.") from error
    labels = config.get("id2label", {})
    return Pretrained(
        name=name,
        encoder=encoder,
        mean=tuple(processor.get("image_mean", ())),
        std=tuple(processor.get("image_std", ())),
        class_names=tuple(labels[key].split(",")[0] for key in sorted(labels, key=int)),
        load=lambda: (converter.params(Tensors(name, _read(name), converter.prefix)), {}),
    )


def _read(name: str) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    tensors: dict[str, np.ndarray] = {}
    for path in _weight_files(name):
        try:
            tensors |= load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and download it again.") from error
    return tensors


def _weight_files(name: str) -> list[Path]:
    """One file, or else the shards that an index names."""
    try:
        return [fetch(name, WEIGHTS)]
    except UserError as no_single_file:
        try:
            index = fetch(name, SHARDS)
        except UserError:
            raise no_single_file from None
    try:
        shards = set(json.loads(index.read_text())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise UserError(f"{index} is damaged: {error!r}.") from error
    return [fetch(name, shard) for shard in sorted(shards)]
