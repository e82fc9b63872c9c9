from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import kireji
from kireji.data.sources.imagenet import synsets
from kireji.models.layers.positions import cubic_matrix
from kireji.models.pretrained.hub import REVISIONS
from kireji.training.resolve import set_up
from tests.helpers import UNETR, ok, refused, write_hub_folder, write_imagenet


@pytest.fixture
def folder(tmp_path):
    return tmp_path, write_hub_folder(tmp_path)


def imported(name, **keys):
    keys = {"model.pretrained": str(name), "data.fake": True, "train.precision": "float32"} | keys
    setup = set_up(kireji.override(kireji.get("vit_folder"), keys))
    return setup.network, setup.first_weights()


def test_hub_weights_open_in_float32_whatever_the_hardware(folder, monkeypatch):
    monkeypatch.setattr("kireji.training.inference.loading.bfloat16_is_faster", lambda: True)
    assert kireji.load(folder[0]).experiment.train.precision == "float32"
    assert kireji.load(folder[0], changes={"train.precision": "auto"}).experiment.train.precision == "bfloat16"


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


def test_classes_that_share_a_name_take_their_own_row_or_none(tmp_path, capsys):
    names = ["crane" if number in (134, 517) else f"class {number}" for number in range(1000)]
    rows = write_hub_folder(tmp_path / "hub", labels=names)["classifier.weight"]
    write_imagenet(tmp_path / "data", classes=(7, 517), each=2)
    subset = {"data.kind": "imagenet", "data.dir": tmp_path / "data", "data.classes": [synsets()[517], synsets()[7]]}
    _, (params, _) = imported(tmp_path / "hub", **subset, **{"data.fake": False, "data.size": 16})
    np.testing.assert_array_equal(params["head"]["w"], rows[[517, 7]].T)
    _, (params, _) = imported(tmp_path / "hub", **{"data.classes": "crane,class 7", "data.size": 16})
    assert not params["head"]["w"].any() and "several classes called 'crane'" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_a_grey_image_gives_the_same_embedding_with_any_number_of_channels(channels, folder):
    path, tensors = folder
    _, (params, _) = imported(path, **{"data.size": 8, "model.encoder.patch": 4, "data.channels": channels})
    theirs = tensors["vit.embeddings.patch_embeddings.projection.weight"].sum(1).transpose(1, 2, 0)
    assert params["encoder/patches"]["w"].shape == (4, 4, channels, 8)
    np.testing.assert_allclose(params["encoder/patches"]["w"].sum(2), theirs, atol=1e-5)


def test_an_encoder_may_gain_layers_but_not_lose_any(tmp_path, capsys):
    class Adapted(kireji.Encoder):
        def attention(self, q, k, v, mode):
            return super().attention(q, k, v + kireji.dense(v, v.shape[-1], mode, "adapter", std=0.0), mode)

    class Hidden(kireji.Model):
        def __call__(self, x, outputs, mode):
            features = kireji.Encoder(width=8, depth=2, heads=2, mlp=12).features(x, mode)
            return kireji.dense(features.pooled, outputs, mode, "head")

    class Siamese(kireji.ViT):
        def __call__(self, x, outputs, mode):
            return super().__call__(x, outputs, mode) + self.represent(-x, mode).pooled[:, :outputs]

    write_hub_folder(tmp_path, "dinov2")
    base = kireji.get("vit_fake")
    set_up(replace(base, model=kireji.ViT(str(tmp_path), Adapted()))).first_weights()
    assert "fresh: encoder/block_0/adapter, encoder/block_1/adapter, head" in capsys.readouterr().err
    with pytest.raises(kireji.UserError, match="no place for encoder/class_token"):
        set_up(replace(base, model=Hidden(str(tmp_path)))).first_weights()
    with pytest.raises(kireji.UserError, match="calls its encoder twice"):
        set_up(replace(base, model=Siamese(str(tmp_path)))).first_weights()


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
        np.testing.assert_allclose(kireji.load(name).features(x), theirs.pooler_output, atol=1e-3)
        assert network.experiment.data.mean == (0.485, 0.456, 0.406)
    else:
        np.testing.assert_allclose(kireji.Trained(network.experiment, weights, "")(x), theirs.logits, atol=1e-3)
        np.testing.assert_allclose(kireji.load(name)(x), theirs.logits, atol=1e-3)
