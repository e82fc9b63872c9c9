"""Folders of images and masks: untidy ones equal clean ones, and broken ones get one message."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import kireji
from kireji.data.formats import images
from tests.folders import COLOURS, classes_folder, loaded, mask, masks_folder, message, with_palette
from tests.helpers import EXACT, TINY, everything, ok, photo, refused, save, source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "encode"),
    [
        (3, lambda m: with_palette(m, COLOURS[::-1])),
        (3, lambda m: with_palette((m + m[0, 0]) % 3, np.roll(COLOURS, m[0, 0], 0))),
        (3, lambda m: COLOURS[m]),
        (
            3,
            lambda m: np.dstack(
                [COLOURS[m] + 9 * (m == 0)[..., None].astype(np.uint8), 255 * (m > 0).astype(np.uint8)]
            ),
        ),
        (3, lambda m: np.dstack([m] * 3)),
        (3, lambda m: m.astype(np.uint16)),
        (3, lambda m: m + 1),
        (3, lambda m: np.uint8([0, 128, 255])[m]),
        (2, lambda m: m * 255),
        (2, lambda m: m > 0),
        (2, lambda m: m > 0 if m[0, 0] else m),
        (2, lambda m: with_palette(1 - m, np.uint8([[255] * 3, [0] * 3]))),
        (2, lambda m: np.dstack([m * 255] * 3)),
    ],
)
def test_masks_in_any_spelling_equal_indices(classes, encode, tmp_path):
    untidy = masks_folder(tmp_path / "untidy", encode, classes, "Masks/{}_MASK.PNG", "IMAGES/{}.bmp")
    clean = loaded("unetr_folder", masks_folder(tmp_path / "clean", classes=classes))
    np.testing.assert_equal(loaded("unetr_folder", untidy), clean)
    np.testing.assert_array_equal(clean[1]["valid"][0][1].max(), classes - 1)
    inferred = source("unetr_folder", dir=untidy, size=16).load()
    np.testing.assert_equal(loaded("unetr_folder", untidy, classes=inferred.classes, **inferred.inferred), clean)


def test_255_among_indices_is_ignored(tmp_path):
    classes, found = loaded("unetr_folder", masks_folder(tmp_path, lambda m: np.where(m == 2, 255, m)))
    assert len(classes) == 2 and set(np.unique(found["valid"][0][1])) == {0, 1, 255}


def test_every_bad_mask_is_named_in_one_message(tmp_path):
    root = masks_folder(tmp_path, lambda m: 255 * m, 2)
    (root / "masks/a.1.png").unlink()
    save(255 * mask(2, 2)[:-1], root / "masks/a.2.png")
    save(127 * np.roll(mask(3, 3), 3), root / "masks/a.3.png", "JPEG")
    (root / "images/a.4.png").write_bytes(b"junk")
    assert re.search(
        r"\(4\):\n.*a.1.png: it has no mask\n.*a.2.png: it is 48×39.*\n.*a.3.png.*JPEG smear.*\n.*a.4.png: it is not",
        message("unetr_folder", root),
    )


def test_instance_ids_and_stray_values(tmp_path):
    sizes = iter([3, 4, 5, 6, 7, 8, 9, 3, 4, 5])
    root = masks_folder(tmp_path, lambda m: (np.arange(m.size).reshape(m.shape) % next(sizes)).astype(np.uint8))
    assert "a.6.png: its 9 values look like instance ids" in message("unetr_folder", root)
    assert "a.6.png: it has the values 8" in message("unetr_folder", root, classes=list("abcdefgh"))
    assert len(loaded("unetr_folder", root, classes=list("abcdefghi"))[0]) == 9


def test_a_wrong_layout_shows_the_right_one(tmp_path):
    assert "DIR/masks/1.png" in message("unetr_folder", classes_folder(tmp_path / "classes"))
    assert "unetr_auto" in message("vit_folder", masks_folder(tmp_path / "masks"))
    assert "DIR/cat/1.jpg" in message("vit_folder", tmp_path / "classes/cat")
    assert "--data.dir" in refused("--experiment=vit_folder", "--model.pretrained=none", f"--workdir={tmp_path}/run")


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflows_xla")
def test_large_images_train_on_crops_and_score_against_the_original_mask(tmp_path):
    from kireji.data.formats.tfds_store import tensorflow

    for i in range(5):
        labels = np.zeros((60 + i, 70), np.uint8)
        labels[10 + i : 25, 30:50] = 1
        save(
            np.where(labels[..., None], np.uint8([250, 20, 20]), photo(i, labels.shape)) // 2,
            tmp_path / f"data/images/{i}.png",
        )
        save(255 * labels, tmp_path / f"data/masks/{i}.png")
    flags = [
        "--experiment=unetr_folder",
        f"--data.dir={tmp_path}/data",
        "--model.pretrained=none",
        *TINY,
        EXACT,
        "--model.encoder.patch=4",
        "--model.features=4",
        "--data.size=16",
    ]
    ok("show", *flags, f"--output={tmp_path}/batch.png")
    assert Image.open(tmp_path / "batch.png").width > 1000
    rare = ["--task.balance_classes=true", "--task.losses.focal.weight=1"]
    assert (
        "cut into 16×16 crops"
        in ok(
            *flags, *rare, "--train.steps=60", "--train.eval_every=60", "--devices=1", f"--workdir={tmp_path}/run"
        ).err
    )
    model = kireji.load(tmp_path / "run")
    assert model.experiment.data.mask_values == ("0", "255") and model.experiment.task.class_weights[1] > 5
    (name,) = everything(model.experiment.data.load(), "valid", 1)
    truth, guess = (
        np.asarray(Image.open(tmp_path / "data" / name.replace("images", "masks"))),
        model.predict(tmp_path / "data" / name),
    )
    expected = jaccard_score(truth.ravel(), guess.ravel(), average="macro")
    assert (
        json.loads((tmp_path / "run/summary.json").read_text())["valid/mean_iou"] == pytest.approx(expected)
        and expected > 0.6
    )
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/saved", "--format=saved_model")
    served = tensorflow().saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_array_equal(served.serve(images.read_image(tmp_path / "data" / name)[None])["mask"][0], guess)


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda m: m * (255 if m[0, 0] else 1), "0 and 255 where others have 0 and 1"),
        (lambda m: np.where(m != np.roll(m, 1, 1), np.uint8(128), 255 * m), "or a resize"),
        (lambda m: 0 * m, "No mask marks anything"),
    ],
)
def test_naming_the_classes_switches_no_check_off(encode, cause, tmp_path):
    for classes in ("", "background,tumour"):
        assert cause in message("unetr_folder", masks_folder(tmp_path, encode, 2), classes=classes)
