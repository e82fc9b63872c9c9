import http.server
import shutil
import socket
import threading
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import kireji
from kireji.data.formats import images, tfds_store
from tests.helpers import everything, photo, prepare_tfds, refused, save, source


def write_pets(root):
    for split, numbers in {"trainval": range(30, 50), "test": range(50, 54)}.items():
        for i in numbers:
            save(photo(i), root / f"images/Bengal_{i}.jpg")
            save(np.tile(np.uint8([1, 2, 3]).repeat(16), (40, 1)), root / f"annotations/trimaps/Bengal_{i}.png")
        (root / f"annotations/{split}.txt").write_text("".join(f"Bengal_{i} 6 1 2\n" for i in numbers))
    return root


def test_files_are_decoded_by_content_once_and_anew_when_they_change(tmp_path):
    root = write_pets(tmp_path)
    save(photo(50).convert("RGBA"), root / "images/Bengal_50.jpg", "PNG")
    save(photo(51), root / "images/Bengal_51.jpg", "GIF")
    (root / "images/._Bengal_52.jpg").write_bytes(b"junk")
    pets = source("unetr_pets", dir=root, size=32)
    splits = pets.load()
    assert [len(split) for split in splits.present().values()] == [18, 2, 4]
    inputs, targets = everything(splits, "test")["Bengal_50"]
    assert np.abs(inputs - np.asarray(photo(50).resize((32, 32), Image.Resampling.BILINEAR), int)).max() <= 1
    assert targets.shape == (256, 256) and targets[0, [0, 128, 255]].tolist() == [0, 1, 2]
    with mock.patch.object(images, "opened", side_effect=AssertionError("decoded again")):
        assert pets.load().fingerprint() == splits.fingerprint()
    other_size = source("unetr_pets", dir=root, size=16).load()
    assert (
        everything(other_size, "test")["Bengal_50"][0].shape == (16, 16, 3)
        and other_size.fingerprint() == splits.fingerprint()
    )
    save(photo(0), root / "images/Bengal_50.jpg")
    assert pets.load().fingerprint() != splits.fingerprint()


def test_bad_files_and_folders_are_named(tmp_path):
    with pytest.raises(kireji.UserError, match="images/ and annotations/"):
        source("unetr_pets", dir=tmp_path).load()
    root = write_pets(tmp_path)
    (root / "images/Bengal_31.jpg").unlink()
    (root / "images/Bengal_32.jpg").write_bytes((root / "images/Bengal_32.jpg").read_bytes()[:700])
    with pytest.raises(kireji.UserError, match=r"Bengal_31.jpg.*\n.*Bengal_32.jpg"):
        source("unetr_pets", dir=root).load()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Points TFDS's Pets builder at a loopback server of `tmp_path/www`, with an empty cache."""
    from tensorflow_datasets.datasets.oxford_iiit_pet import oxford_iiit_pet_dataset_builder as module

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path / "www")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("KIREJI_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(module, "_BASE_URL", url)
        monkeypatch.setattr(tfds_store, "_urls", lambda builder: [f"{url}/images.tar.gz"])
        yield tmp_path / "www"
        httpd.shutdown()


@pytest.mark.slow
def test_without_a_flag_tfds_downloads_the_same_splits(server, tmp_path):
    raw = write_pets(tmp_path / "raw")
    for part in ("images", "annotations"):
        (server / f"{part}.tar.gz").parent.mkdir(exist_ok=True)
        shutil.move(shutil.make_archive(server / part, "tar", raw, part), server / f"{part}.tar.gz")
    assert (
        source("unetr_pets", size=32).load().fingerprint()
        == source("unetr_pets", size=32, dir=raw).load().fingerprint()
    )


def test_a_failed_download_names_the_ways_out(server, tmp_path):
    message = refused("--experiment=unetr_pets", "--model.pretrained=none", f"--workdir={tmp_path}/run")
    assert "404" in message and "--data.dir" in message and "--data.fake" in message


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OSError, match="no answer|timed out"):
        tfds_store._probe(f"http://127.0.0.1:{silent.getsockname()[1]}/images.tar.gz", seconds=0.2)


def test_the_sample_gives_the_same_splits_raw_and_through_tfds(samples, tmp_path):
    raw = samples / "oxford_iiit_pet"
    prepared = prepare_tfds("oxford_iiit_pet", tmp_path, {"images": str(raw), "annotations": str(raw)})
    ours, theirs = (source("unetr_pets", dir=folder, size=32).load() for folder in (raw, prepared))
    for split, size in {"eval_train": 320, "valid": 36, "test": 195}.items():
        a, b = everything(ours, split), everything(theirs, split)
        assert list(a) == list(b) and len(a) == size
        assert all(
            (a[name][1] == b[name][1]).all() and np.abs(a[name][0] - b[name][0].astype(int)).mean() < 1 for name in a
        )
