"""One converter for each layout of `transformers`: from its config to an `Encoder`, and its tensors to parameters."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from kireji.common.errors import UserError, bullets
from kireji.models.encoder import Encoder
from kireji.models.layers.initialize import Tree


class Tensors:
    """A checkpoint's tensors, taken one by one, so that what is missing or left over is noticed."""

    def __init__(self, name: str, arrays: dict[str, np.ndarray], prefix: str) -> None:
        """Strips `prefix`, which a checkpoint with a head has before the encoder's names."""
        self.name = name
        self._left = {key.removeprefix(prefix): array for key, array in arrays.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str) -> np.ndarray:
        if key not in self._left:
            raise UserError(f"{self.name} lacks the tensor {key}, which its config.json implies.")
        return np.asarray(self._left.pop(key), np.float32)

    def layer(self, key: str, bias: bool = True) -> dict[str, np.ndarray]:
        """Takes a norm, a linear layer or a convolution, with our names and axes."""
        weight = self.take(f"{key}.weight")
        if weight.ndim == 1:
            return {"scale": weight, "offset": self.take(f"{key}.bias")}
        kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
        return {"w": kernel} | ({"b": self.take(f"{key}.bias")} if bias else {})

    def check_none_left(self, but: tuple[str, ...]) -> None:
        if unknown := [key for key in self._left if not key.startswith(but)]:
            raise UserError(f"{self.name} has tensors that its encoder has no place for:{bullets(unknown)}")


_GELUS: dict[str, Literal["exact", "tanh"]] = {
    "gelu": "exact",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu_fast": "tanh",
}


class ViTConverter:
    """Converts the ViT layout. The other layouts say how they differ from it."""

    prefix: ClassVar[str] = "vit."
    unused: ClassVar[tuple[str, ...]] = ("embeddings.mask_token", "pooler.")
    """What served only their pretraining."""
    block: ClassVar[str] = "encoder.layer"
    qkv: ClassVar[tuple[str, ...]] = tuple(f"attention.attention.{part}" for part in ("query", "key", "value"))

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def encoder(self) -> Encoder:
        config = self.config
        if config["hidden_act"] not in _GELUS:
            raise UserError(f"These weights use the activation {config['hidden_act']!r}. Kireji imports GELU.")
        size, patch = config["image_size"], config["patch_size"]
        return Encoder(
            patch=patch,
            width=config["hidden_size"],
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            mlp=config.get("intermediate_size") or int(config["mlp_ratio"] * config["hidden_size"]),
            class_token=True,
            grid=tuple(side // patch for side in ([size, size] if isinstance(size, int) else size)),
            qkv_bias=config.get("qkv_bias", True),
            gelu=_GELUS[config["hidden_act"]],
            epsilon=config["layer_norm_eps"],
        )

    def params(self, tensors: Tensors) -> Tree:
        params = {f"encoder/{name}": leaves for name, leaves in self.outer_layers(tensors).items()}
        for index in range(self.config["num_hidden_layers"]):
            layers = self.block_layers(tensors, f"{self.block}.{index}")
            params |= {f"encoder/block_{index}/{name}": leaves for name, leaves in layers.items()}
        if "classifier.weight" in tensors:
            params["head"] = tensors.layer("classifier")
        tensors.check_none_left(but=self.unused)
        return params

    def outer_layers(self, tensors: Tensors) -> Tree:
        """Converts the layers outside the blocks. The class token's position is folded into the token."""
        positions = tensors.take("embeddings.position_embeddings")[0]
        return {
            "patches": tensors.layer("embeddings.patch_embeddings.projection"),
            "positions": self.on_grid(positions[1:], tensors.name),
            "class_token": {"embedding": tensors.take("embeddings.cls_token").ravel() + positions[0]},
            "norm": tensors.layer("layernorm"),
        }

    def block_layers(self, tensors: Tensors, block: str) -> Tree:
        layers = {ours: tensors.layer(f"{block}.{theirs}") for ours, theirs in self.layer_names().items()}
        parts = [tensors.layer(f"{block}.{part}", self.encoder().qkv_bias) for part in self.qkv]
        return layers | {"qkv": {leaf: np.concatenate([part[leaf] for part in parts], -1) for leaf in parts[0]}}

    def layer_names(self) -> dict[str, str]:
        return {
            "attention_norm": "layernorm_before",
            "attention_out": "attention.output.dense",
            "mlp_norm": "layernorm_after",
            "mlp_in": "intermediate.dense",
            "mlp_out": "output.dense",
        }

    def on_grid(self, positions: np.ndarray, name: str) -> dict[str, np.ndarray]:
        grid = self.encoder().grid
        if len(positions) != math.prod(grid):
            raise UserError(f"{name} has positions for {len(positions)} patches, but its config.json implies {grid}.")
        return {"embedding": positions.reshape(*grid, -1)}


class MAEConverter(ViTConverter):
    unused: ClassVar = ("decoder.",)


class DINOv2Converter(ViTConverter):
    prefix: ClassVar = "dinov2."

    def encoder(self) -> Encoder:
        encoder = replace(super().encoder(), layer_scale=self.config.get("layerscale_value"))
        if not self.config.get("use_swiglu_ffn"):
            return encoder
        two_thirds = int(self.config["mlp_ratio"] * self.config["hidden_size"] * 2 / 3)
        return replace(encoder, swiglu=True, mlp=8 * math.ceil(two_thirds / 8))

    def block_layers(self, tensors: Tensors, block: str) -> Tree:
        return super().block_layers(tensors, block) | {
            "attention_scale": {"scale": tensors.take(f"{block}.layer_scale1.lambda1")},
            "mlp_scale": {"scale": tensors.take(f"{block}.layer_scale2.lambda1")},
        }

    def layer_names(self) -> dict[str, str]:
        first, second = ("weights_in", "weights_out") if self.encoder().swiglu else ("fc1", "fc2")
        norms = {"attention_norm": "norm1", "mlp_norm": "norm2"}
        return super().layer_names() | norms | {"mlp_in": f"mlp.{first}", "mlp_out": f"mlp.{second}"}


class DINOv2WithRegistersConverter(DINOv2Converter):
    prefix: ClassVar = "dinov2_with_registers."

    def encoder(self) -> Encoder:
        return replace(super().encoder(), registers=self.config["num_register_tokens"], antialias=True)

    def outer_layers(self, tensors: Tensors) -> Tree:
        registers = {"embedding": tensors.take("embeddings.register_tokens")[0]}
        return super().outer_layers(tensors) | {"registers": registers}


class SigLIPConverter(ViTConverter):
    """Converts SigLIP's image tower, without the attention pooling that aligns it with text."""

    prefix: ClassVar = "vision_model."
    unused: ClassVar = ("text_model.", "head.", "logit_")
    block: ClassVar = "encoder.layers"
    qkv: ClassVar = tuple(f"self_attn.{part}_proj" for part in "qkv")
    base_size: ClassVar = {
        "image_size": 224, "patch_size": 16, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    }  # fmt: skip
    """Its configs leave out whatever has these values."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(self.base_size | config.get("vision_config", config))

    def encoder(self) -> Encoder:
        return replace(super().encoder(), class_token=False)

    def outer_layers(self, tensors: Tensors) -> Tree:
        return {
            "patches": tensors.layer("embeddings.patch_embedding"),
            "positions": self.on_grid(tensors.take("embeddings.position_embedding.weight"), tensors.name),
            "norm": tensors.layer("post_layernorm"),
        }

    def layer_names(self) -> dict[str, str]:
        return {
            "attention_norm": "layer_norm1",
            "attention_out": "self_attn.out_proj",
            "mlp_norm": "layer_norm2",
            "mlp_in": "mlp.fc1",
            "mlp_out": "mlp.fc2",
        }


CONVERTERS: dict[str, type[ViTConverter]] = {
    "vit": ViTConverter,
    "vit_mae": MAEConverter,
    "dinov2": DINOv2Converter,
    "dinov2_with_registers": DINOv2WithRegistersConverter,
    "siglip": SigLIPConverter,
    "siglip_vision_model": SigLIPConverter,
}
"""By the `model_type` in config.json."""
