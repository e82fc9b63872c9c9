"""Each layout against `transformers`: tiny random models that it saves, and the hub's own weights."""

import json

import haiku as hk
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import kireji
from kireji.models.pretrained.hub import REVISIONS
from tests.helpers import write_hub_folder
from tests.models.test_models import noise
from tests.models.test_pretrained import imported

SMALL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24, "patch_size": 4}


def our_tokens(name, x, patch, visible=None):
    network, weights = imported(name, **{"data.size": x.shape[1:3], "model.encoder.patch": patch})
    encode = hk.transform(lambda x: network.experiment.model.encoder(x, kireji.Mode(), visible)[0]).apply
    return jax.jit(encode)(weights.params, None, x)


def their_outputs(model, x, **arrays):
    import torch

    with torch.no_grad():
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return model.eval()(torch.from_numpy(x).permute(0, 3, 1, 2), **tensors)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("layout", "settings", "size"),
    [
        ("Dinov2", {"use_swiglu_ffn": True}, (16, 32)),
        ("Dinov2WithRegisters", {"num_register_tokens": 3}, (16, 32)),
        ("SiglipVision", {"intermediate_size": 20}, (24, 24)),
    ],
)
def test_a_random_model_in_shards(layout, settings, size, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{layout}Model")(getattr(transformers, f"{layout}Config")(**SMALL, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    x = noise(2, *size, 3)
    theirs = their_outputs(model, x).last_hidden_state.numpy()
    np.testing.assert_allclose(our_tokens(tmp_path, x, 4), theirs, atol=1e-4)
    grid = kireji.load(tmp_path).features(x, grid=True).reshape(2, -1, 24)
    np.testing.assert_allclose(grid, theirs[:, -size[0] * size[1] // 16 :], atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "layout", "patch", "size"),
    [
        ("facebook/dinov2-base", "Dinov2", 14, (56, 84)),
        ("facebook/dinov2-with-registers-small", "Dinov2WithRegisters", 14, (112, 154)),
        ("google/siglip-base-patch16-224", "SiglipVision", 16, (224, 224)),
    ],
)
def test_hub_weights(name, layout, patch, size):
    import transformers

    model = getattr(transformers, f"{layout}Model").from_pretrained(name, revision=REVISIONS[name])
    x = noise(1, *size, 3)
    np.testing.assert_allclose(our_tokens(name, x, patch), their_outputs(model, x).last_hidden_state, atol=1e-3)


@pytest.mark.hub
def test_the_mae_encoder_under_one_mask():
    import transformers

    name, x, ranks = "facebook/vit-mae-base", noise(1, 224, 224, 3), noise(1, 196)
    model = transformers.ViTMAEModel.from_pretrained(name, revision=REVISIONS[name])
    theirs = their_outputs(model, x, noise=ranks).last_hidden_state
    np.testing.assert_allclose(our_tokens(name, x, 16, visible=ranks.argsort(1)[:, :49]), theirs, atol=1e-3)


def test_a_missing_shard_and_an_unknown_layout_are_named(tmp_path):
    tensors = write_hub_folder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    places = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(tensors)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    save_file({key: tensors[key] for key in list(tensors)[::2]}, tmp_path / "part-0.safetensors")
    with pytest.raises(kireji.UserError, match="has no part-1.safetensors"):
        kireji.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "swin"}))
    with pytest.raises(kireji.UserError, match="a 'swin' model. Kireji imports these: vit, vit_mae"):
        kireji.load(tmp_path)
