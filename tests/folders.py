"""Writes users' folders, and reads them as training would."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import kireji
from tests.helpers import everything, photo, save, source

NAMES = [(label, f"{label[0]} é.{i}") for label in ("cat", "dog") for i in range(10)]


def classes_folder(root, place=lambda label, stem: f"{label}/{stem}.png"):
    for seed, (label, stem) in enumerate(NAMES):
        save(photo(seed), root / place(label, stem), "PNG")
    return root


def loaded(experiment, root, **keys):
    """What training would see, without the names."""
    splits = source(experiment, dir=root, size=16, **keys).load()
    parts = ["eval_train", *list(splits.present())[1:]]
    return [name.lower() for name in splits.classes], {
        part: list(everything(splits, part, 1).values()) for part in parts
    }


def message(experiment, root, **keys):
    with pytest.raises(kireji.UserError) as error:
        source(experiment, dir=root, size=16, **keys).load()
    return str(error.value)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def mask(seed, classes=3):
    return np.random.default_rng(seed).integers(0, classes, (5, 6), np.uint8).repeat(8, 0).repeat(8, 1)


def masks_folder(root, encode=lambda m: m, classes=3, place="masks/{}.png", pictures="images/{}.png"):
    for i in range(10):
        save(photo(i), root / pictures.format(f"a.{i}"))
        save(encode(mask(i, classes)), root / place.format(f"a.{i}"))
    return root


COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [200, 0, 0]])


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def unresized(size=(40, 48), **keys):
    """A source that keeps images of this size as they are, which no model need accept."""
    return replace(source("unetr_folder", **({"tiles": False} | keys)), size=size)


def masks_by_name(root, **keys):
    """The splits of a folder of 40×48 images, and each split's masks at that size by the image's name."""
    splits = unresized(dir=root, **keys).load()
    parts = {"train": "eval_train", "valid": "valid", "test": "test"}
    return splits, {
        split: {name: target for name, (_, target) in everything(splits, parts[split]).items()}
        for split in splits.present()
    }


def assert_masks(root, expected, **keys):
    """Checks the masks against `expected(number in the file's name)`, also as the stored run would read them."""
    splits, found = masks_by_name(root, **keys)
    for name, target in (item for split in found.values() for item in split.items()):
        np.testing.assert_array_equal(target, expected(int(re.search(r"\d+", name.rpartition("/")[2])[0])), name)
    stored, again = masks_by_name(root, **(keys | splits.inferred | {"classes": splits.classes}))
    np.testing.assert_equal(again, found)
    assert stored.fingerprint() == splits.fingerprint() and stored.inferred == splits.inferred
    return splits, found
