import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import kireji
from models.layers.positions import cubic_matrix
from models.pretrained.fetching import REVISIONS
from tests.helpers import UNETR, ok, refused
from training.resolve import set_up


@pytest.fixture
def folder(tmp_path):
    """A two-block ViT with a head for a, b and c, in the hub's layout."""
    config = {
        "model_type": "vit", "image_size": 8, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 2,
        "num_attention_heads": 2, "intermediate_size": 12, "layer_norm_eps": 1e-12, "id2label": dict(enumerate("abc")),
        "hidden_act": "gelu_new",
    }  # fmt: skip
    weights = {"vit.embeddings.patch_embeddings.projection": (8, 3, 4, 4), "vit.layernorm": (8,), "classifier": (3, 8)}
    block = {"layernorm_before": (8,), "layernorm_after": (8,), "intermediate.dense": (12, 8), "output.dense": (8, 12)}
    block |= {
        f"attention.{name}": (8, 8) for name in ("attention.query", "attention.key", "attention.value", "output.dense")
    }
    weights |= {f"vit.encoder.layer.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()} | {
        f"{name}.bias": shape[:1] for name, shape in weights.items()
    }
    shapes |= {"vit.embeddings.cls_token": (1, 1, 8), "vit.embeddings.position_embeddings": (1, 5, 8)}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, tensors


def imported(name, **keys):
    keys = {"model.pretrained": str(name), "data.fake": True, "train.precision": "float32"} | keys
    setup = set_up(kireji.override(kireji.get("vit_folder"), keys))
    return setup.network, setup.first_weights()


def test_the_weights_decide_the_architecture_and_the_rest_is_adapted(folder, capsys):
    path, tensors = folder
    network, (params, _) = imported(path, **{"data.size": "24,32", "model.encoder.patch": 8, "model.encoder.depth": 1})
    encoder = network.experiment.model.encoder
    assert (encoder.dimensions, encoder.gelu, encoder.epsilon, encoder.grid) == ((8, 1, 2, 12), "tanh", 1e-12, (3, 4))
    assert (
        "resized: encoder/patches, encoder/positions; fresh: head; unused: encoder/block_1" in capsys.readouterr().err
    )
    patch, shrink = np.random.default_rng(1).normal(size=(8, 8, 3)), cubic_matrix(8, 4)
    expected = np.einsum(
        "ai,bj,ijc,ocab->o", shrink, shrink, patch, tensors["vit.embeddings.patch_embeddings.projection.weight"]
    )
    np.testing.assert_allclose(np.einsum("ijc,ijco->o", patch, params["encoder/patches"]["w"]), expected, atol=1e-4)


def test_a_head_is_kept_for_its_own_classes_only(folder):
    path, tensors = folder
    heads = [
        imported(path, **{"data.size": 16, "data.classes": names})[1].params["head"]["w"] for names in ("c,a", "x,y,z")
    ]
    np.testing.assert_array_equal(heads[0], tensors["classifier.weight"][[2, 0]].T)
    assert not heads[1].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("vit.layernorm.bias"), "lacks the tensor layernorm.bias"),
        (lambda t: t.update({"vit.registers": np.zeros(2, np.float32)}), "registers"),
        (
            lambda t: t.update({"vit.layernorm.bias": np.zeros(9, np.float32)}),
            r"encoder/norm/offset: the model needs \(8,\)",
        ),
    ],
)
def test_an_unexplained_mismatch_is_an_error(folder, change, message):
    path, tensors = folder
    change(tensors)
    save_file(tensors, path / "model.safetensors")
    with pytest.raises(kireji.UserError, match=message):
        imported(path, **{"data.size": 16})


def test_wrong_settings_and_files_are_named(folder):
    path, _ = folder
    with pytest.raises(kireji.UserError, match="width is 768, but the pretrained weights have 8"):
        imported(path, **{"model.encoder.size": "B"})
    (path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(kireji.UserError, match="model.safetensors is damaged"):
        imported(path)
    assert "there is no folder" in refused(
        "--experiment=vit_fake", f"--model.pretrained={path}/missing", f"--workdir={path}/run"
    )


def test_a_run_starts_from_another_runs_weights(segmenter, tmp_path):
    flags = [
        "--train.steps=1",
        "--optimizer.learning_rate=0",
        f"--model.pretrained={segmenter}",
        f"--workdir={tmp_path}",
    ]
    assert "EMA weights of step 24" in ok(*UNETR, *flags).err
    jax.tree.map(
        np.testing.assert_array_equal, kireji.load(tmp_path).weights.params, kireji.load(segmenter).weights.params
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "patch", "size"),
    [("facebook/dinov2-small", 14, (112, 154)), ("google/vit-base-patch16-224", 16, (224, 224))],
)
def test_outputs_agree_with_transformers(name, patch, size):
    import haiku as hk
    import torch
    import transformers

    network, weights = imported(name, **{"data.size": size, "model.encoder.patch": patch, "data.num_classes": 1000})
    x = np.random.default_rng(0).normal(size=(1, *size, 3)).astype(np.float32)
    auto = transformers.AutoModel if "dinov2" in name else transformers.AutoModelForImageClassification
    with torch.no_grad():
        theirs = auto.from_pretrained(name, revision=REVISIONS[name])(torch.from_numpy(x).permute(0, 3, 1, 2))
    if "dinov2" in name:
        encode = hk.transform(lambda x: network.experiment.model.encoder(x, kireji.Mode())[0]).apply
        np.testing.assert_allclose(jax.jit(encode)(weights.params, None, x), theirs.last_hidden_state, atol=1e-3)
        assert network.experiment.data.mean == (0.485, 0.456, 0.406)
    else:
        np.testing.assert_allclose(kireji.Trained(network.experiment, weights, "")(x), theirs.logits, atol=1e-3)
