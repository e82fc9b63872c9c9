"""`predict` and `export`."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import kireji
from kireji.data.sources.fake import FakeLabels
from kireji.training.workdir.layout import Workdir
from tests.helpers import UNETR, contents, everything, in_process_of_its_own, ok, photo, refused, save


def test_masks_keep_their_inputs_names_and_displayed_size_and_a_bad_file_stops_nothing(segmenter, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(photo(0, (30, 50)), tmp_path / "in/a.jpg", exif=exif)
    save(photo(1, (21, 22)), tmp_path / "in/A.png")
    save(photo(2), tmp_path / "in/sub/b.v2.webp")
    (tmp_path / "in/bad.jpg").write_text("no image")
    message = refused("predict", f"--workdir={segmenter}", f"--input={tmp_path}/in", f"--output={tmp_path}/in/out")
    assert "3 of 4" in message and "bad.jpg" in message
    sizes = {"A.png": (22, 21), "a.jpg.png": (30, 50), "sub/b.v2.png": (48, 40)}
    (tmp_path / "in/out/measurements.csv").unlink()
    written = {str(name): Image.open(tmp_path / "in/out" / name) for name in contents(tmp_path / "in/out")}
    assert {name: image.size for name, image in written.items()} == sizes | {
        f"overlays/{name}": size for name, size in sizes.items()
    }
    assert written["A.png"].mode == "P"
    np.testing.assert_array_equal(written["A.png"], kireji.load(segmenter).predict(tmp_path / "in/A.png"))
    assert "3 of 4" in refused(
        "predict", f"--workdir={segmenter}", f"--input={tmp_path}/in", f"--output={tmp_path}/in/out"
    )


@pytest.mark.parametrize(
    ("given", "output"),
    [("overlays", "overlays"), ("overlays/a.png", "overlays"), ("overlays", "."), ("link", "overlays")],
)
def test_an_input_is_never_overwritten(given, output, segmenter, tmp_path):
    (tmp_path / "link").mkdir()
    (tmp_path / "link/a.png").symlink_to(save(photo(0), tmp_path / "overlays/a.png"))
    before = contents(tmp_path)
    assert "could overwrite" in refused(
        "predict", f"--workdir={segmenter}", f"--input={tmp_path / given}", f"--output={tmp_path / output}"
    )
    assert contents(tmp_path) == before


def test_true_masks_are_never_overwritten(segmenter, tmp_path):
    image, before = (
        save(photo(0), tmp_path / "images/a.jpg"),
        save(photo(1).convert("P"), tmp_path / "masks/a.png").read_bytes(),
    )
    assert "masks/a.png" in refused(
        "predict", f"--workdir={segmenter}", f"--input={image.parent}", f"--output={tmp_path}/masks"
    )
    assert (tmp_path / "masks/a.png").read_bytes() == before


def test_a_run_on_floats_is_not_given_whole_numbers(segmenter, tmp_path):
    run = shutil.copytree(segmenter, tmp_path / "run")
    np.save(Workdir(run).sample, np.float32(np.load(Workdir(run).sample) / 255))
    flags = f"--workdir={run}", f"--input={save(photo(0), tmp_path / 'a.jpg')}", f"--output={tmp_path}/out"
    assert "`prepare`" in refused("predict", *flags) and not list(tmp_path.glob("out/*"))


def test_class_names_go_in_a_csv_as_text(classifier, tmp_path):
    examples = list(everything(FakeLabels(size=(16, 16)).load(), "test").values())[:3]
    for name, (image, _) in zip(["=1+1.png", 'a, "b".png', "é.png"], examples, strict=True):
        save(image, tmp_path / name)
    ok("predict", f"--workdir={classifier}", f"--input={tmp_path}", f"--output={tmp_path}")
    header, *rows = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header[:3] == ["file", "label", "probability"]
    assert [row[:2] for row in rows] == [["'=1+1.png", "red"], ['a, "b".png', "blue"], ["é.png", "lime"]]
    assert all(sum(map(float, row[2::2])) == pytest.approx(1, abs=1e-4) for row in rows)


def test_safetensors_stands_in_for_the_workdir(segmenter, tmp_path):
    assert (
        "EMA weights of step 24"
        in in_process_of_its_own("export", f"--workdir={segmenter}", f"--output={tmp_path}/export").err
    )
    run, export = kireji.load(segmenter), kireji.load(tmp_path / "export")
    np.testing.assert_equal(export.weights.flat(), run.weights.flat())
    assert export.experiment == run.experiment and export.weights.state
    ok(
        "predict",
        f"--workdir={tmp_path}/export",
        f"--input={save(photo(0), tmp_path / 'a.jpg')}",
        f"--output={tmp_path}",
    )
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), run.predict(tmp_path / "a.jpg"))
    assert (
        "layers loaded"
        in ok(*UNETR, "--train.steps=1", f"--model.pretrained={tmp_path}/export", f"--workdir={tmp_path}/next").err
    )
    assert "is an export" in refused(f"--workdir={tmp_path}/export")
    assert run(np.zeros((2, 8, 24, 3), np.uint8)).shape == (2, 8, 24, 3)


@pytest.mark.usefixtures("tensorflows_xla")
def test_saved_models_give_predicts_result_without_this_project(segmenter, classifier, tmp_path):
    files = [
        save(Image.fromarray(x).resize((45, 37)), tmp_path / f"{i}.png")
        for i, (x, _) in enumerate(list(everything(FakeLabels().load(), "test").values())[:3])
    ]
    for name, workdir in {"masks": segmenter, "labels": classifier}.items():
        ok("export", f"--workdir={workdir}", f"--output={tmp_path / name}", "--format=saved_model")
    script = """if True:
        import json, sys
        sys.modules["jax"] = sys.modules["haiku"] = sys.modules["kireji"] = None
        import tensorflow as tf
        images = tf.stack([tf.io.decode_png(tf.io.read_file(f"{i}.png")) for i in range(3)])
        masks, labels = (tf.saved_model.load(name) for name in ("masks", "labels"))
        one, three = (labels.signatures["serving_default"](inputs=x) for x in (images[:1], images))
        results = [masks.serve(images)["mask"], three["probabilities"], one["probabilities"]]
        print(json.dumps([x.numpy().tolist() for x in results] + [one["label"].numpy()[0].decode()]))
    """
    outcome = in_process_of_its_own("-I", "-c", script, program=[sys.executable], cwd=tmp_path)
    assert outcome.status == 0, outcome.err
    masks, three, one, label = json.loads(outcome.out)
    segment, classify = (
        kireji.load(run, changes={"train.precision": "float32"}).predict for run in (segmenter, classifier)
    )
    assert np.mean(np.equal(masks, list(map(segment, files)))) > 0.999 and np.std(masks) > 0
    np.testing.assert_allclose(three + one, list(map(classify, files + files[:1])), atol=1e-3)
    assert label == "red"
