"""The classification sources."""

import gzip
import shutil
import tarfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import kireji
from kireji.data.dataset import Dataset
from kireji.data.formats import images, records
from kireji.data.formats.tfds_store import tensorflow, tfds
from kireji.data.sampler import Host
from kireji.data.sources import imagenet
from kireji.data.sources.imagenet import synsets
from tests import helpers
from tests.helpers import everything, ok, photo, prepare_tfds, save, source, write_imagenet


def by_file(splits, split):
    return {Path(name).name: value for name, value in everything(splits, split).items()}


def assert_same(ours, theirs, levels=0):
    assert ours.keys() == theirs.keys()
    for name, (inputs, label) in ours.items():
        assert label == theirs[name][1] and np.abs(inputs.astype(int) - theirs[name][0]).max() <= levels, name


def imagenet_through_tfds(raw, folder, labels, **options):
    """TFDS labels validation files by their place in the full set, so it is given the true list."""
    from tensorflow_datasets.datasets.imagenet2012 import imagenet_common

    (manual := folder / "manual").mkdir(parents=True)
    with tarfile.open(manual / "ILSVRC2012_img_val.tar", "w", dereference=True) as tar:
        for path in sorted((raw / "val").iterdir()):
            tar.add(path, path.name)
    with tarfile.open(manual / "ILSVRC2012_img_train.tar", "w") as tar:
        for wnid in sorted((raw / "train").iterdir()):
            with tarfile.open(folder / "inner.tar", "w", dereference=True) as inner:
                for path in wnid.iterdir():
                    inner.add(path, path.name)
            tar.add(folder / "inner.tar", f"{wnid.name}.tar")
    with mock.patch.object(
        imagenet_common, "get_validation_labels", return_value={n: synsets()[i] for n, i in labels.items()}
    ):
        return prepare_tfds("imagenet2012", folder / "tfds", manual_dir=manual, **options)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_imagenet_is_the_same_raw_and_from_tfds_and_a_truncated_shard_is_named(file_format, tmp_path):
    labels = write_imagenet(raw := tmp_path / "raw")
    prepared = imagenet_through_tfds(raw, tmp_path, labels, file_format=file_format)
    ours, theirs = (source("vit_imagenet", dir=folder, size=16).load() for folder in (raw, prepared))
    assert len(ours.classes) == 1000 and {name: label for name, (_, label) in by_file(ours, "valid").items()} == labels
    for split in ("valid", "eval_train"):
        assert_same(by_file(ours, split), by_file(theirs, split))
    (shard,) = prepared.glob("**/*validation*-of-*")
    shard.write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(kireji.UserError, match=f"(?s){shard.name}.*truncated.*again"):
        source("vit_imagenet", dir=prepared).load()


@pytest.mark.slow
def test_odd_files_decode_as_predict_decodes_them(tmp_path):
    names = list(write_imagenet(tmp_path))
    save(photo(1).convert("CMYK"), tmp_path / "val" / names[0], quality=95)
    save(photo(2).convert("L"), tmp_path / "val" / names[1])
    save(photo(3).convert("RGBA"), tmp_path / "val" / names[2], "PNG")
    data = source("vit_imagenet", dir=tmp_path, size=16)
    for name, (inputs, _) in everything(data.load(), "valid").items():
        assert np.abs(inputs.astype(int) - data.read_case(tmp_path / "val" / name).inputs[0]).max() <= 2
    expected = np.asarray(photo(3).crop((6, 2, 41, 37)).resize((16, 16), Image.Resampling.BILINEAR), int)
    assert np.abs(everything(data.load(), "valid")[names[2]][0] - expected).max() <= 1
    (tmp_path / "val" / names[9]).write_bytes(b"\xff\xd8\xff junk")
    with pytest.raises(kireji.UserError, match=names[9]):
        everything(data.load(), "valid")


def test_validation_by_class_subsets_and_missing_data(tmp_path):
    with pytest.raises(kireji.UserError, match="manual download"):
        source("vit_imagenet", dir=tmp_path).load()
    write_imagenet(tmp_path)
    shutil.rmtree(tmp_path / "val")
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    splits = source("vit_imagenet", dir=tmp_path, size=16, classes=(synsets()[7], synsets()[0])).load()
    assert {(name[:9], label) for name, (_, label) in everything(splits, "valid").items()} == {
        (synsets()[7], 0),
        (synsets()[0], 1),
    }


def test_random_crops_depend_on_the_step_and_row_not_the_host(tmp_path):
    write_imagenet(tmp_path, classes=(3,), each=1)
    splits = source("vit_imagenet", dir=tmp_path, size=16).load()
    stream = Dataset(splits, 4, 4).train()
    first, second = next(stream)["inputs"], next(stream)["inputs"]
    assert len({image.tobytes() for image in [*first, *second]}) == 8
    np.testing.assert_array_equal(next(Dataset(splits, 4, 4, host=Host(1, 2)).train(1))["inputs"], second[2:])


@pytest.mark.slow
def test_the_listing_is_made_once_and_memory_holds_only_an_index(tmp_path):
    peaks = []
    for count in (1000, 10_000):
        first = save(photo(0, (300, 300)), tmp_path / f"{count}/train/{synsets()[0]}/0.JPEG")
        for i in range(1, count):
            first.with_name(f"{i}.JPEG").hardlink_to(first)
        data = source("vit_imagenet", dir=tmp_path / str(count), size=16)
        next(Dataset(data.load(), 4, 4).train())
        with mock.patch.object(imagenet, "_pictures", side_effect=AssertionError("listed again")):
            tracemalloc.start()
            next(Dataset(data.load(), 4, 4).train())
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 9000 < 400 < first.stat().st_size / 10


@pytest.mark.slow
def test_mlperf_shards_from_the_converter(tmp_path):
    labels = write_imagenet(raw := tmp_path / "raw", each=12)
    ok("convert", f"--input={raw}", f"--output={tmp_path}/shards")
    shards, tf = sorted((tmp_path / "shards").iterdir()), tensorflow()
    assert [path.name for path in shards] == [
        f"{split}-0000{i}-of-00002" for split in ("train", "validation") for i in (0, 1)
    ]
    features = [
        tf.train.Example.FromString(r).features.feature
        for r in tf.data.TFRecordDataset(list(map(str, shards[2:]))).as_numpy_iterator()
    ]
    assert {
        f["image/filename"].bytes_list.value[0].decode(): f["image/class/label"].int64_list.value[0] - 1
        for f in features
    } == labels
    data = source("vit_mlperf", dir=tmp_path / "shards", size=16)
    assert_same(
        by_file(data.load(), "valid"),
        {name: (data.read_case(raw / "val" / name).inputs[0], i) for name, i in labels.items()},
        2,
    )
    with mock.patch.object(records.Shards, "_scan", side_effect=AssertionError("indexed again")):
        assert len(data.load().train) == 36
    shards[1].unlink()
    with pytest.raises(kireji.UserError, match="train-00001-of-00002"):
        data.load()


def test_any_tfds_dataset_with_split_expressions(tmp_path):
    tensorflow()
    features = tfds().features.FeaturesDict(
        {"picture": tfds().features.Image(), "label": tfds().features.ClassLabel(names=list("abc"))}
    )
    rows = [(i, {"picture": np.asarray(photo(i, (16, 16))), "label": i % 3}) for i in range(20)]
    builder = tfds().dataset_builders.store_as_tfds_dataset(
        "toy", "1.0.0", features, {"train": rows}, data_dir=tmp_path, disable_shuffling=True
    )
    keys = {"dir": tmp_path, "name": "toy", "size": 16, "centre_crop": None, "image_key": "picture"}
    splits = source("vit_tfds", **keys, train_split="train[:90%]", valid_split="train[90%:]").load()
    theirs = list(builder.as_dataset("train[90%:]").as_numpy_iterator())
    assert (len(splits.train), len(theirs), splits.classes) == (18, 2, ("a", "b", "c"))
    for (inputs, label), example in zip(everything(splits, "valid").values(), theirs, strict=True):
        assert label == example["label"] and (inputs == example["picture"]).all()
    assert len(source("vit_tfds", **keys, num_classes=2).load().valid) == 2
    for wrong, message in [
        ({"valid_split": "dev"}, "It has: train"),
        ({"image_key": "image"}, "picture"),
        ({"name": "no_such_set", "dir": None}, "TFDS has no"),
    ]:
        with pytest.raises(kireji.UserError, match=message):
            source("vit_tfds", **keys | wrong).load()


def test_mnist_from_idx_files(tmp_path):
    digits, labels = helpers.write_idx(tmp_path, "t10k", 200)
    splits = source("vit_mnist", dir=tmp_path).load()
    found = [everything(splits, split) for split in ("eval_train", "valid", "test")]
    assert list(map(len, found)) == [160, 20, 20]
    assert_same(found[0] | found[1] | found[2], {f"t10k/{i}": (digits[i, ..., None], labels[i]) for i in range(200)})
    helpers.write_idx(tmp_path, "train", 100)
    packed = tmp_path / "train-images-idx3-ubyte.gz"
    (plain := tmp_path / "train-images.idx3-ubyte").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert [len(split) for split in source("vit_mnist", dir=tmp_path).load().present().values()] == [90, 10, 200]
    plain.write_bytes(plain.read_bytes()[:-1])
    with pytest.raises(kireji.UserError, match="train-images.idx3-ubyte is truncated"):
        source("vit_mnist", dir=tmp_path).load()


@pytest.mark.slow
def test_a_hugging_face_dataset_through_workers(tmp_path):
    helpers.write_hugging_face(tmp_path)
    alone, workers = (source("vit_hugging_face", dir=tmp_path, size=16, workers=n).load() for n in (0, 2))
    assert alone.classes == ("a", "b", "c")
    assert_same(
        everything(alone, "test"),
        {f"test/{i}": (images.resize(np.asarray(photo(i)), (16, 16)), i % 3) for i in range(9)},
    )
    for _, ours, theirs in zip(range(9), Dataset(alone, 4, 4).train(3), Dataset(workers, 4, 4).train(3), strict=False):
        np.testing.assert_equal(ours, theirs)


def test_a_plain_list_of_pairs():
    class Pairs(kireji.Indexed):
        def open(self):
            return {"train": [(np.full((5, 5), i, np.uint8), i % 2) for i in range(20)]}

    splits = Pairs(size=(4, 4)).load()
    assert splits.classes == ("0", "1") and all(
        x.shape == (4, 4, 3) and x[0, 0, 0] % 2 == y for x, y in everything(splits, "valid").values()
    )


def test_the_food_sample_raw_and_through_tfds(samples, tmp_path):
    classes = (samples / "food-101/meta/classes.txt").read_text().split()[::2]
    prepared = prepare_tfds("food101:2.1.0", tmp_path, str(samples))
    ours, theirs = (
        source("vit_food101", dir=folder, size=16, classes=classes).load()
        for folder in (samples / "food-101", prepared)
    )
    assert [len(split) for split in ours.present().values()] == [108, 12, 60]
    for split in ("valid", "test"):
        assert_same(everything(ours, split), everything(theirs, split))


def test_the_mnist_sample_through_tfds(samples, tmp_path):
    from tensorflow_datasets.image_classification import mnist

    paths = {}
    for key, name in {"data": "images-idx3", "labels": "labels-idx1"}.items():
        (tmp_path / key).write_bytes(gzip.decompress((samples / f"mnist/t10k-{name}-ubyte.gz").read_bytes()))
        paths |= {f"{split}_{key}": str(tmp_path / key) for split in ("train", "test")}
    with mock.patch.multiple(mnist, _TRAIN_EXAMPLES=100, _TEST_EXAMPLES=50):
        splits = source("vit_mnist", dir=prepare_tfds("mnist", tmp_path / "tfds", paths)).load()
    raw, labels = (tmp_path / "data").read_bytes()[16:], (tmp_path / "labels").read_bytes()[8:]
    assert {(x.tobytes(), y) for x, y in everything(splits, "test").values()} == {
        (raw[784 * i : 784 * (i + 1)], labels[i]) for i in range(50)
    }


def test_the_imagenet_sample_raw_through_tfds_and_through_the_converter(samples, tmp_path):
    raw = samples / "imagenet"
    labels = {name: int(label) for name, label in map(str.split, (raw / "val_map.txt").read_text().splitlines())}
    ok("convert", f"--input={raw}", f"--output={tmp_path}/shards")
    assert {
        name: y for name, (_, y) in by_file(source("vit_mlperf", dir=tmp_path / "shards").load(), "valid").items()
    } == labels
    ours, theirs = (
        source("vit_imagenet_pretrained", dir=folder).load()
        for folder in (raw, imagenet_through_tfds(raw, tmp_path, labels))
    )
    assert_same(by_file(ours, "valid"), by_file(theirs, "valid"))
    assert ours.inferred["words"][0] == "tench"
