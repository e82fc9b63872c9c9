"""Objects as a target, and the ways in which folders give them."""

import json

import jax
import numpy as np
import pytest
from PIL import Image
from skimage import draw
from skimage.segmentation import relabel_sequential

import kireji
from kireji.data import objects, shapes
from kireji.training.tasks.matching import Matching
from tests import exported
from tests.exported import photo, save, tiff
from tests.helpers import everything, refused, source


def awkward():
    """Ids of touching, ring-shaped, tiny, long and waisted objects, with a disc that fills the ring."""
    ids = np.zeros((96, 96), np.int32)
    discs = [((30, 30), 13, 1), ((30, 30), 7, 2), ((30, 52), 10, 3), ((62, 26), 7, 4), ((62, 46), 7, 4)]
    for centre, radius, number in discs:
        ids[draw.disk(centre, radius)] = number
    ids[61:64, 26:46], ids[74:77, 14:82], ids[77:80, 14:82], ids[50:53, 66:69], ids[50:53, 69:72] = 4, 5, 6, 7, 8
    return ids


def coded(ids):
    return ids << 8 | (ids > 0)


def same_objects(true, found):
    pairs = np.unique(np.stack([true.ravel(), found.ravel()]), axis=1)
    return len(pairs.T) == len(np.unique(true)) == len(np.unique(found))


def decoded(targets):
    return objects.Objects().decoded(np.asarray(objects.Objects().encode(targets[None], 2)))[0]


def test_true_targets_decode_to_the_true_objects():
    ids = awkward()
    ids[5, 5], ids[8, 2:90], ids[draw.line(95, 0, 83, 12)] = 9, 10, 11
    matching = Matching.of(coded(ids), found := decoded(objects.with_depths(coded(ids))))
    assert matching.counts()[:3].tolist() == [11, 11, 11] and matching.ious[matching.matches].min() > 0.8
    np.testing.assert_array_equal(found > 0, ids > 0)


def test_spheres_in_thick_slices_decode():
    _, mask = shapes.balls(np.random.default_rng(0), (48, 48, 12), 1, 2, (1, 1, 4))
    true, found, matched = Matching.of(mask, decoded(objects.with_depths(mask, (1, 1, 4)))).counts()[:3]
    assert true == found == matched > 15


@pytest.mark.slow
def test_targets_stay_right_under_every_warp():
    ids = awkward().repeat(2, 0).repeat(2, 1)
    augment = kireji.Augment(flip=(0, 1), rotate=180, zoom=0.1, shift=0.02, crop_area=0.95)

    @jax.jit
    def moved(key, target):
        sample = kireji.Sample(np.zeros((*ids.shape, 1), np.float32), target, objects.Objects(), True)
        return augment.example(key, sample).target

    for key in jax.random.split(jax.random.key(0), 6):
        true, found = (
            np.asarray(moved(key, coded(ids))),
            decoded(np.asarray(moved(key, objects.with_depths(coded(ids))))),
        )
        assert Matching.of(true, np.where(found == 255, 0, found)).counts()[:3].tolist() == [8, 8, 8]


def test_objects_that_cross_blocks_come_out_whole(monkeypatch):
    targets = objects.with_depths(shapes.balls(np.random.default_rng(0), (200, 200), 1, 2)[1])
    whole = decoded(targets)
    monkeypatch.setattr(objects, "_BLOCK", {2: 32})
    monkeypatch.setattr(objects, "_HALO", {2: 12})
    monkeypatch.setattr(objects, "_CHUNK", 1000)
    assert np.mean(decoded(targets) == whole) > 0.99 and decoded(targets).max() == whole.max()


def masks_of(root, **keys):
    splits = source("unetr_instances", dir=root, **keys).load()
    again = source("unetr_instances", dir=root, **(keys | splits.inferred | {"classes": splits.classes})).load()
    found, stored = (everything(each, "eval_train", 1) | everything(each, "valid", 1) for each in (splits, again))
    np.testing.assert_equal(stored, found)
    return splits.classes, [mask for _, mask in found.values()]


ENCODINGS = {
    "16 bits, with gaps": lambda ids: (ids * 700).astype(np.uint16),
    "32 bits": lambda ids: np.where(ids, 4_000_000_000 - 7 * ids.astype(np.int64), 0).astype(np.uint32),
    "bytes up to 255": lambda ids: np.where(ids, 263 - 8 * ids, 0).astype(np.uint8),
    "floats": lambda ids: ids.astype(np.float32),
    "colours": lambda ids: np.random.default_rng(0).integers(1, 256, (9, 3), np.uint8)[ids] * (ids > 0)[..., None],
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_masks_of_ids(encoding, tmp_path):
    for i in range(5):
        save(photo(i, 96, 96), tmp_path / f"images/{i}.png")
        tiff(ENCODINGS[encoding](awkward()), tmp_path / f"masks/{i}.tif")
    classes, masks = masks_of(tmp_path)
    assert classes == ("background", "object") and all(same_objects(awkward(), mask) for mask in masks)


@pytest.mark.parametrize(("dtype", "void"), [(np.uint8, 255), (np.uint16, 65535), (np.int32, -1)])
def test_unlabelled_areas_are_ignored(dtype, void, tmp_path):
    ids = awkward()
    ids[:9] = void
    for i in range(5):
        save(photo(i, 96, 96), tmp_path / f"images/{i}.png")
        tiff(ids.astype(dtype), tmp_path / f"masks/{i}.tif")
    assert all(same_objects(ids, mask) and (mask[:9] == 255).all() for mask in masks_of(tmp_path)[1])


def test_values_that_recur_are_classes_or_only_tell_neighbours_apart(tmp_path):
    ids = relabel_sequential(np.kron(np.arange(1, 37).reshape(6, 6), np.pad(np.ones((6, 6), int), 2)))[0]
    for i in range(5):
        save(photo(i, 60, 60), tmp_path / f"images/{i}.png")
        save(np.where(ids, 1 + ids % 2, 0).astype(np.uint8), tmp_path / f"masks/{i}.png")
    with pytest.raises(kireji.UserError, match="data.ids=false.*data.ids=true"):
        masks_of(tmp_path)
    for by_id, count in ((True, 2), (False, 3)):
        classes, masks = masks_of(tmp_path, ids=by_id)
        assert len(classes) == len(np.unique(masks[0] & 255)) == count and same_objects(ids, masks[0])


def test_a_file_for_each_object(tmp_path):
    for i in range(5):
        save(photo(i, 96, 96), tmp_path / f"{i}/images/{i}.png")
        for number in range(1, 9):
            save(awkward() == number, tmp_path / f"{i}/masks/{number}.png")
    assert all(same_objects(awkward(), mask) for mask in masks_of(tmp_path)[1])


@pytest.mark.parametrize("form", ["coco", "labelme", "yolo"])
def test_each_shape_is_an_object_with_its_class(form, tmp_path):
    squares = [np.array([[x, 8], [x + 16, 8], [x + 16, 24], [x, 24]]) for x in (0, 16, 32, 48)]
    names, coco = ["cell", "cell", "dust", "dust"], {"images": [], "annotations": []}
    for i in range(5):
        save(photo(i), tmp_path / f"images/{i}.png")
        coco["images"].append({"id": i, "file_name": f"{i}.png"})
        for at, square in enumerate(squares):
            about = {"image_id": i, "category_id": at // 2, "iscrowd": int(at == 3)}
            coco["annotations"].append(about | {"segmentation": [square.ravel().tolist()]})
        drawn = [
            {"label": n, "points": s.tolist(), "group_id": 1 if n == "dust" else None}
            for n, s in zip(names, squares, strict=True)
        ]
        lines = (f"{at // 2} {' '.join(map(str, square.ravel() / 64))}\n" for at, square in enumerate(squares))
        if form != "coco":
            text = json.dumps({"shapes": drawn}) if form == "labelme" else "".join(lines)
            exported.made(tmp_path / f"labels/{i}.{'json' if form == 'labelme' else 'txt'}").write_text(text)
    if form == "coco":
        categories = [{"id": 0, "name": "cell"}, {"id": 1, "name": "dust"}]
        (tmp_path / "all.json").write_text(json.dumps(coco | {"categories": categories}))
    (tmp_path / "classes.txt").write_text("cell\ndust")
    classes, masks = masks_of(tmp_path)
    last = {"coco": 255, "labelme": 3 << 8 | 2, "yolo": 4 << 8 | 2}[form]
    row = masks[0][16, 8::16] - 256 * (form == "coco") * np.array([1, 1, 1, 0])  # Its crowd is drawn first.
    assert classes == ("background", "cell", "dust") and row.tolist() == [1 << 8 | 1, 2 << 8 | 1, 3 << 8 | 2, last]


def test_the_semantic_planner_names_the_experiment_for_ids(tmp_path):
    for i in range(8):
        pixels, mask = shapes.balls(np.random.default_rng(i), (64, 64), 3, 2)
        save(pixels, tmp_path / f"images/{i}.png")
        save(relabel_sequential(mask >> 8)[0].astype(np.uint16), tmp_path / f"masks/{i}.png")
    assert "--experiment=unetr_instances" in refused("show", "--experiment=unetr_auto", f"--data.dir={tmp_path}")


def test_ids_that_are_reused_part_the_objects_of_sparse_masks_too(tmp_path):
    ids = np.kron(np.arange(1, 37).reshape(6, 6), np.pad(np.ones((6, 6), int), 2))
    for i, most in enumerate((36, 36, 36, 3, 3)):
        save(photo(i, 60, 60), tmp_path / f"images/{i}.png")
        save(np.where((ids > 0) & (ids <= most), 1 + ids % 2, 0).astype(np.uint8), tmp_path / f"masks/{i}.png")
    assert {mask.max() >> 8 for mask in masks_of(tmp_path, ids=True)[1]} == {3, 36}


def test_black_is_the_background_wherever_a_palette_has_it(tmp_path):
    for i in range(5):
        save(photo(i, 96, 96), tmp_path / f"images/{i}.png")
        mask = Image.fromarray(((awkward() + i) % 9).astype(np.uint8))
        mask.putpalette(np.roll(np.arange(9)[:, None] * [28, 9, 3], i, 0).ravel().tolist())
        mask.save(exported.made(tmp_path / f"masks/{i}.png"))
    assert all(same_objects(awkward(), mask) and mask[0, 0] == 0 for mask in masks_of(tmp_path)[1])


def test_files_of_classes_hold_ids(tmp_path):
    ids = awkward()
    for i in range(5):
        save(photo(i, 96, 96), tmp_path / f"images/{i}.png")
        for name, is_in in (("cell", ids < 5), ("dust", ids >= 5)):
            save((ids * is_in * 40).astype(np.uint16), tmp_path / f"masks/{name}/{i}.png")
    classes, masks = masks_of(tmp_path, images="images/{id}.png", masks="masks/{class}/{id}.png")
    assert classes == ("background", "cell", "dust") and all(same_objects(ids, mask) for mask in masks)
    np.testing.assert_array_equal(masks[0] & 255, np.digitize(ids, [1, 5]))


def test_numbered_files_are_objects_of_the_class_that_they_name(tmp_path):
    ids = awkward()
    for i in range(6):
        save(photo(i, 96, 96), tmp_path / f"{i}/images/{i}.png")
        for number in range(1, 8 + i % 2):
            save(ids == number, tmp_path / f"{i}/masks/{f'cell_{number}' if number < 5 else f'dust_{number - 4}'}.png")
        save(ids == 8, tmp_path / f"{i}/masks/{'dust_4' if i % 2 else 'cell_5'}.png")
    classes, masks = masks_of(tmp_path)
    assert classes == ("background", "cell", "dust") and all(same_objects(ids, mask) for mask in masks)


def test_an_object_grows_from_a_seed_that_is_many_blocks_away(monkeypatch):
    monkeypatch.setattr(objects, "_BLOCK", {2: 16})
    monkeypatch.setattr(objects, "_HALO", {2: 4})
    foreground, depth = np.full((2, 8, 100), -100, np.int8)
    foreground[2:5], depth[3, 95] = 100, 100
    np.testing.assert_array_equal(objects.separated(objects.Maps(foreground, depth, None)) >> 8, foreground > 0)


@pytest.mark.parametrize(("dip", "prominence", "count"), [(0.25, 0.1, 2), (0.25, 0.35, 1), (0.44, 0.1, 1)])
def test_low_peaks_are_parted_by_their_prominence(dip, prominence, count):
    depth = np.interp(np.arange(41), [0, 10, 20, 30, 40], [0.01, 0.48, dip, 0.45, 0.01])[None].repeat(3, 0)
    maps = objects.Maps(np.full(depth.shape, 100), np.rint(objects.LEVELS * np.log(depth / (1 - depth))), None)
    found = objects.separated(maps, prominence=prominence) >> 8
    assert found.max() == count == found[0, 21] and found[0, 19] == 1
