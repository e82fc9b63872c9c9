"""Finds weights in a local folder or on the Hugging Face hub, and opens them without PyTorch."""

import json
import re
from pathlib import Path

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.models.pretrained.converters import CONVERTERS, Tensors
from kireji.models.pretrained.transfer import Pretrained

REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "facebook/vit-mae-base": "25b184bea5538bf5c4c852c79d221195fdd2778d",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}


class Unavailable(UserError):
    def __init__(self, name: str, file: str, cause: str) -> None:
        remedy = "Pass --model.pretrained=FOLDER for a local copy, or --model.pretrained=none."
        super().__init__(f"Could not download {file} of {name}: {cause}\n{remedy}")
        self.cause = cause


def is_hub_name(name: str) -> bool:
    """Tells whether it reads `owner/model[@revision]`, and does not start with a local folder."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", name)) and not Path(name.split("/")[0]).is_dir()


def local_folder(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path if path.is_dir() else None


def fetch(name: str, file: str) -> Path:
    if folder := local_folder(name):
        if not (folder / file).exists():
            raise UserError(f"--model.pretrained: {folder} has no {file}. It needs config.json and model.safetensors.")
        return folder / file
    if not is_hub_name(name):
        raise UserError(f"--model.pretrained: there is no folder {name}. Give a folder, a hub name or `none`.")
    import huggingface_hub as hub

    repo, _, revision = name.partition("@")
    pinned = revision or REVISIONS.get(repo)
    if isinstance(found := hub.try_to_load_from_cache(repo, file, revision=pinned), str):
        return Path(found)
    log.info("Downloading %s of %s", file, name)
    try:
        return Path(hub.hf_hub_download(repo, file, revision=pinned))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise Unavailable(name, file, brief(error)) from error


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
    """Returns one file, or else the shards that an index names."""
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
