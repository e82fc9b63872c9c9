import tracemalloc

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import ndimage, special
from sklearn import metrics

import kireji
from kireji.data.examples import InMemory
from kireji.data.formats.resample import best_class, resample
from kireji.data.source import Splits
from kireji.data.sources.fake import FakeLabels, FakeMasks
from kireji.training.inference.windows import sliding_window
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.losses import CrossEntropy, Dice, Focal, Jaccard
from kireji.training.tasks.segmentation import Segmentation

RNG = np.random.default_rng(0)
LOGITS, MASKS = RNG.normal(size=(3, 6, 7, 3)).astype(np.float32), RNG.choice(np.uint8([0, 1, 2, 255]), (3, 6, 7))


def scored(task, data, outputs, targets):
    batch = {"targets": targets, "weights": np.ones(len(targets))}
    return task.finish(jax.device_get(jax.jit(lambda o, b: task.measure(o, b, data))(outputs, batch)), data)


def test_loss_terms_follow_their_formulas_and_skip_ignored_pixels():
    task = Segmentation(losses=(CrossEntropy(0.5), Focal(gamma=1.5), Jaccard(2), Dice()), class_weights=(1, 2, 3))
    terms = jax.jit(task.loss)(LOGITS, {"targets": jax.nn.one_hot(MASKS, 3), "weights": np.ones(3)})
    for i in range(3):
        labels, p = MASKS[i][MASKS[i] != 255], special.softmax(LOGITS[i][MASKS[i] != 255], -1)
        truth, right = np.eye(3)[labels], p[np.arange(len(p)), labels]
        both, total = (p * truth).sum(0), (p + truth).sum(0)
        expected = {
            "cross_entropy": np.mean((labels + 1) * -np.log(right)),
            "focal": np.mean((labels + 1) * (1 - right) ** 1.5 * -np.log(right)),
            "jaccard": 1 - np.mean((both + 1) / (total - both + 1)),
            "dice": 1 - np.mean((2 * both + 1) / (total + 1)),
        }
        expected["loss"] = np.dot([0.5, 1, 2, 1], list(expected.values()))
        assert {name: float(values[i]) for name, values in terms.items()} == pytest.approx(expected, rel=1e-5)


def test_segmentation_metrics_agree_with_scikit_learn():
    found, keep, guess = scored(Segmentation(), FakeMasks(), LOGITS, MASKS), MASKS != 255, LOGITS.argmax(-1)
    iou = metrics.jaccard_score(MASKS[keep], guess[keep], average=None)
    dice = np.mean([metrics.f1_score(m[k], g[k], average=None) for m, g, k in zip(MASKS, guess, keep, strict=True)], 0)
    assert [found[f"iou/{name}"] for name in FakeMasks().classes] == pytest.approx(iou)
    assert (found["mean_iou"], found["dice"]) == pytest.approx(
        (iou.mean(), dice[[0, 2]].mean())
    )  # 1 is named background.
    assert scored(Segmentation(background=2), FakeMasks(), LOGITS, MASKS)["dice"] == pytest.approx(dice[:2].mean())
    assert found["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(MASKS[keep], guess[keep]))
    whole = Segmentation().measure_whole(guess[0].astype(np.uint8), MASKS[0], FakeMasks())
    np.testing.assert_array_equal(whole["confusion"], metrics.confusion_matrix(MASKS[0][keep[0]], guess[0][keep[0]]))


def test_where_zero_is_ignored_no_class_is_left_out_of_the_dice():
    data = kireji.MaskFolder(classes=("a", "b", "c"), ignore_values=("0",))
    found = scored(Segmentation(), data, LOGITS, MASKS)
    assert found["dice"] == pytest.approx(np.mean([found[f"dice/{name}"] for name in "abc"]))


def test_an_absent_class_counts_only_when_it_is_predicted():
    truth = np.uint8([[[0, 0, 1, 1]]])
    assert scored(Segmentation(), FakeMasks(), np.eye(3)[truth], truth)["mean_iou"] == 1
    assert scored(Segmentation(), FakeMasks(), np.eye(3)[[[[0, 0, 1, 2]]]], truth)["mean_iou"] == pytest.approx(
        (1 + 0.5 + 0) / 3
    )


def test_classification_metrics_agree_with_scikit_learn():
    logits, labels = RNG.normal(size=(200, 8)).astype(np.float32), RNG.choice(8, 200, p=np.arange(1, 9) / 36)
    confidence, is_right = np.max(np.exp(logits), -1) / np.exp(logits).sum(-1), logits.argmax(-1) == labels
    bins = np.digitize(confidence, np.linspace(0, 1, 16))
    gaps = [np.mean(bins == b) * abs(confidence[bins == b].mean() - is_right[bins == b].mean()) for b in set(bins)]
    assert scored(Classification(), FakeLabels(classes=tuple("abcdefgh")), logits, labels) == pytest.approx(
        {
            "calibration_error": float(sum(gaps)),
            "accuracy": metrics.accuracy_score(labels, logits.argmax(-1)),
            "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, logits.argmax(-1)),
        }
    )


def test_balanced_class_weights():
    train = InMemory({"inputs": np.zeros((8, 1)), "targets": np.array([0] * 6 + [1] * 2)})
    task = Classification(balance_classes=True).resolve(Splits(train, None, classes=("a", "b", "c")))
    assert task.class_weights == pytest.approx((8 / 12, 2, 0), abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "window"), [((37, 50), (16, 16)), ((9, 40), (16, 16)), ((16, 16), (16, 16)), ((21, 7, 30), (8, 8, 12))]
)
@pytest.mark.parametrize("overlap", [0, 0.25, 0.75])
def test_sliding_an_identity_model_reproduces_its_input(shape, window, overlap):
    x = RNG.normal(size=(*shape, 2)).astype(np.float32)

    def identity(batch):
        assert batch.shape == (1, *window, 2)
        return batch

    slabs = list(sliding_window(identity, x, window, overlap))
    np.testing.assert_allclose(np.concatenate(slabs), x, atol=1e-5)
    assert max(map(len, slabs)) <= window[0]


def test_windows_blend_by_a_gaussian():
    values = iter([0.0, 1.0])
    (row,) = np.concatenate(list(sliding_window(lambda x: x + next(values), np.zeros((1, 24, 1), np.float32), (1, 16))))
    first, second = (np.exp(-0.5 * ((np.arange(8, 16) - centre) / 2) ** 2) for centre in (7.5, 15.5))
    np.testing.assert_allclose(row[8:16, 0], second / (first + second), atol=1e-6)


def test_resampling_agrees_with_scipy():
    x, shape = RNG.normal(size=(3, 6, 9, 4)), (13, 5, 8)
    expected = np.stack(
        [ndimage.zoom(c, np.divide(shape, c.shape), order=1, mode="nearest", grid_mode=True) for c in x]
    )
    np.testing.assert_allclose(resample(x[0], shape), expected[0], atol=1e-5)
    np.testing.assert_array_equal(best_class(x, shape), expected.argmax(0))


LOSSES = {kind: cls for kind, cls in kireji.Loss.family.items() if cls.__module__.startswith("kireji.")}


@pytest.mark.slow
class LossTest(chex.TestCase):
    compiled = {}  # The variants of a loss share one program for the second measurement.

    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    @parameterized.named_parameters(*LOSSES.items())
    def test_one_value_an_example_and_a_lower_one_down_its_gradient(self, loss):
        outputs = np.random.default_rng(1).normal(size=(2, 8, 8, 3)).astype(np.float32)
        targets = np.eye(3, dtype=np.float32)[outputs.argmin(-1)]
        if not loss.__module__.endswith(("losses", "reconstruction")):  # It takes a row an example.
            outputs, targets = outputs[:, 0, 0], targets[:, 0, 0]
        ones = np.ones((2, 1, 1, 1), np.float32)
        batch = {"targets": targets, "class_weights": 1.0, "mean": 0 * ones, "std": ones, "inside": targets >= 0}

        def measure(x):
            return loss()(x, batch | {"outputs": {"coarse": [x]}})

        values, gradient = self.variant(lambda x: (measure(x), jax.grad(lambda x: measure(x).sum())(x)))(outputs)
        chex.assert_shape(values, (2,))
        assert (self.compiled.setdefault(loss, jax.jit(measure))(outputs - 0.1 * gradient) < values).all()


def test_scoring_keeps_a_few_numbers_a_class_for_each_mask():
    task, data = Segmentation(), FakeMasks(classes=tuple(map(str, range(150))))
    stats = {"confusion": RNG.integers(0, 2, (4, 150, 150), np.int32)}
    rows, sums = task.condense(stats)
    assert sum(column[0].size for column in rows.values()) == 3 * 150
    assert task.finish(rows | {"confusion": sums["confusion"][None]}, data) == task.finish(stats, data)


def test_ten_thousand_classes_need_no_dense_table():
    data, labels = FakeLabels(classes=tuple(map(str, range(10_000)))), RNG.integers(0, 10_000, 300)
    stats = {"label": labels, "prediction": np.where(np.arange(300) % 3, labels, labels[0]), "in_top5": labels > 0}
    Classification().finish(stats, data)  # Imports do not count.
    tracemalloc.start()
    found = Classification().finish(stats, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, stats["prediction"]))
    assert peak < 10e6
