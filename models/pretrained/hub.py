"""Reads ViT and DINOv2 weights in the Hugging Face layout, without PyTorch."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, bullets
from models.encoder import Encoder
from models.layers.initialize import Tree
from models.pretrained.fetching import fetch, local_folder
from models.pretrained.transfer import Pretrained

_GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}
# Our name for each layer of a block, by model type.
_LAYERS = {
    "vit": {
        "attention_norm": "layernorm_before",
        "attention_out": "attention.output.dense",
        "mlp_norm": "layernorm_after",
        "mlp_in": "intermediate.dense",
        "mlp_out": "output.dense",
    },
    "dinov2": {
        "attention_norm": "norm1",
        "attention_out": "attention.output.dense",
        "mlp_norm": "norm2",
        "mlp_in": "mlp.fc1",
        "mlp_out": "mlp.fc2",
    },
}


def open_pretrained(name: str) -> Pretrained:
    """Opens a local folder, or a hub name with an optional `@revision`. Weights load on demand."""
    path = fetch(name, "config.json")
    try:
        config = json.loads(path.read_text())
        kind = config.get("model_type")
        if kind not in _LAYERS or config.get("use_swiglu_ffn") or config["hidden_act"] not in _GELUS:
            raise UserError(f"{name} is a {kind!r} model. Kireji imports ViT and DINOv2 with a GELU MLP.")
        encoder = _encoder(config)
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
        load=lambda: (_convert(_tensors(fetch(name, "model.safetensors")), kind, encoder, name), {}),
    )


def _encoder(config: dict[str, Any]) -> Encoder:
    size, patch = config["image_size"], config["patch_size"]
    return Encoder(
        patch=patch,
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp=config.get("intermediate_size") or int(config["mlp_ratio"] * config["hidden_size"]),
        class_token=True,
        grid=tuple(side // patch for side in ([size, size] if isinstance(size, int) else size)),
        layer_scale=config.get("layerscale_value"),
        qkv_bias=config.get("qkv_bias", True),
        gelu=_GELUS[config["hidden_act"]],  # type: ignore[arg-type]
        epsilon=config["layer_norm_eps"],
    )


def _tensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and download it again.") from error
    return {re.sub(r"^(vit|dinov2)\.", "", key): np.asarray(t, np.float32) for key, t in tensors.items()}


def _convert(tensors: dict[str, np.ndarray], kind: str, encoder: Encoder, name: str) -> Tree:
    def take(key: str) -> np.ndarray:
        if key not in tensors:
            raise UserError(f"{name} lacks the tensor {key}, which its config.json implies.")
        return tensors.pop(key)

    def layer(key: str, bias: bool = True) -> dict[str, np.ndarray]:
        weight = take(f"{key}.weight")
        if weight.ndim == 1:
            return {"scale": weight, "offset": take(f"{key}.bias")}
        kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
        return {"w": kernel} | ({"b": take(f"{key}.bias")} if bias else {})

    positions = take("embeddings.position_embeddings")[0]
    if len(positions) != 1 + np.prod(encoder.grid):
        raise UserError(f"{name} has {len(positions)} positions, but its config.json implies {encoder.grid} and 1.")
    params = {
        "encoder/patches": layer("embeddings.patch_embeddings.projection"),
        "encoder/positions": {"embedding": positions[1:].reshape(*encoder.grid, -1)},
        "encoder/class_token": {"embedding": take("embeddings.cls_token").ravel() + positions[0]},
        "encoder/norm": layer("layernorm"),
    }
    for index in range(encoder.dimensions[1]):
        ours, theirs = f"encoder/block_{index}", f"encoder.layer.{index}"
        params |= {f"{ours}/{to}": layer(f"{theirs}.{key}") for to, key in _LAYERS[kind].items()}
        qkv = [layer(f"{theirs}.attention.attention.{part}", encoder.qkv_bias) for part in ("query", "key", "value")]
        params[f"{ours}/qkv"] = {leaf: np.concatenate([part[leaf] for part in qkv], -1) for leaf in qkv[0]}
        if encoder.layer_scale is not None:
            params[f"{ours}/attention_scale"] = {"scale": take(f"{theirs}.layer_scale1.lambda1")}
            params[f"{ours}/mlp_scale"] = {"scale": take(f"{theirs}.layer_scale2.lambda1")}
    if "classifier.weight" in tensors:
        params["head"] = layer("classifier")
    # The mask token and the pooler serve only pre-training.
    if unknown := [key for key in tensors if not key.startswith(("embeddings.mask_token", "pooler."))]:
        raise UserError(f"{name} has tensors that a {kind} encoder has no place for:{bullets(unknown)}")
    return params
