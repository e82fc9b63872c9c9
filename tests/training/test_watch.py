"""`train.watch`, against NumPy on the checkpoints."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kireji
from kireji.training.stages import Diverged
from tests.helpers import UNETR, VIT, cli, ok, record, saved_weights, tiny

pytestmark = pytest.mark.slow


def test_watching_changes_no_loss_and_gives_each_blocks_norms(segmenter, tmp_path):
    ok(*UNETR, "--train.watch", f"--workdir={tmp_path}/on")
    rows = record(tmp_path / "on")
    assert [{key: row[key] for key in row if "/watch/" not in key} for row in rows] == record(segmenter)
    assert not any("watch" in key for row in record(segmenter) for key in row)

    every = ["--train.steps=2", "--train.log_every=1", "--train.checkpoint_every=1", "--train.eval_every=2"]
    ok(*UNETR, *every, "--train.watch", f"--workdir={tmp_path}/two")
    row, (old, new) = record(tmp_path / "two")[-1], (saved_weights(tmp_path / "two", step).flat() for step in (1, 2))

    def joined(weights, prefix, suffix=""):
        return np.concatenate(
            [x for key, x in weights.items() if key.startswith(prefix) and key.endswith(suffix)], None
        )

    before, after = (joined(weights, "params/encoder/block_0/") for weights in (old, new))
    expected = {"weight_norm": np.linalg.norm(after), "update_norm": np.linalg.norm(after - before)}
    expected["update_ratio"] = expected["update_norm"] / expected["weight_norm"]
    assert {name: row[f"train/watch/{name}/encoder/block_0"] for name in expected} == pytest.approx(expected, rel=1e-4)
    variance = joined(new, "state/decoder/level_0/", "variance").mean()
    assert row["train/watch/batch_norm_variance/decoder/level_0"] == pytest.approx(variance, rel=1e-5)
    gradients = [value for key, value in row.items() if key.startswith("train/watch/gradient_norm/")]
    assert np.linalg.norm(gradients) == pytest.approx(row["train/gradient_norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("forward", "arises in or just after second"), ("backward", "first non-finite gradient norm is that of second")],
)
def test_a_divergence_names_the_first_layer_that_went_non_finite(fault, message, tmp_path):
    @dataclass(frozen=True)
    class Faulty(kireji.Model, kind=f"faulty_{fault}"):
        def __call__(self, x, outputs, mode):
            x = kireji.dense(kireji.dense(x.reshape(len(x), -1), 4, mode, "first"), 4, mode, "second")
            x = jnp.log(x) if fault == "forward" else jnp.sqrt(x - jax.lax.stop_gradient(x))
            return kireji.dense(x, outputs, mode, "head")

    experiment = tiny(replace(kireji.get("vit_fake"), model=Faulty()), {"train.watch": True})
    with pytest.raises(Diverged, match=message):
        kireji.train(experiment, tmp_path, devices=2)


def test_the_replay_that_a_divergence_suggests_names_a_layer_of_the_encoder(tmp_path):
    assert "--train.watch=true" in cli(*VIT, f"--workdir={tmp_path}", "--optimizer.learning_rate=1e15").err
    outcome = cli(f"--workdir={tmp_path}", "--devices=1", "--train.watch=true")
    assert outcome.status == 3 and "encoder/" in outcome.err.partition("The first non-finite")[2]
