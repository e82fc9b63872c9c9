"""What the values in mask files become: smear, values to ignore, instance ids, and label maps."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter
from scipy import ndimage

from tests.folders import COLOURS, assert_masks, mask, masks_by_name, masks_folder, message, with_palette
from tests.helpers import photo, save

RED, BLUE = (250, 50, 83), (51, 221, 255)


def disc(i):
    y, x = np.mgrid[:40, :48]
    return ((y - 15 - i % 3) ** 2 + (x - 17 - i) ** 2 < 120).astype(np.uint8)


def discs(root, write):
    for i in range(10):
        save(photo(i), root / f"images/{i}.png")
        (root / "masks").mkdir(exist_ok=True)
        write(i, root / f"masks/{i}")
    return root


def as_jpeg(array, quality):
    Image.fromarray(array).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def blurred(array, radius):
    return np.asarray(Image.fromarray(array).filter(ImageFilter.GaussianBlur(radius)))


def as_tiff(encode, **options):
    return lambda i, path: tifffile.imwrite(f"{path}.tif", encode(mask(i)), **options)


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value))]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "levels", "spoil"),
    [
        (".jpg", (0, 255), lambda m: m),
        (".jpg", (0, 255), lambda m: np.dstack([blurred(m, 1)] * 3)),
        (".jpg", (0, 128), lambda m: m),
        (".png", (0, 255), lambda m: as_jpeg(m, 40)),
        (".png", (0, 255), lambda m: blurred(m, 2)),
        (".png", (0, 255), lambda m: Image.fromarray(m[::2, ::2]).resize((48, 40), Image.Resampling.BILINEAR)),
        (".png", (40, 200), lambda m: blurred(m, 1)),
        (".gif", (0, 255), lambda m: blurred(m, 1)),
        (".png", (0, 65535), lambda m: blurred((m // 257).astype(np.uint8), 1).astype(np.uint16) * 257),
    ],
)
def test_two_levels_with_smear_are_cut_halfway(suffix, levels, spoil, tmp_path, capsys):
    values = np.array(levels, np.min_scalar_type(levels[1]))
    root = discs(tmp_path, lambda i, path: save(spoil(values[disc(i)]), path.with_suffix(suffix)))

    def cut(i):
        return np.asarray(Image.open(root / f"masks/{i}{suffix}").convert("F")) > sum(levels) / 2

    splits, _ = assert_masks(root, cut)
    assert splits.inferred["mask_values"] == tuple(map(str, levels))
    assert "10 masks have JPEG smear or soft edges" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("palette", "values"),
    [([0, 128, 255], "0,128,255"), ([(0, 0, 0), RED, BLUE], "#000000,#fa3253,#33ddff"), ([(0, 0, 0), RED, RED], "")],
)
def test_any_jpeg_mask_snaps_to_values_that_are_given(palette, values, tmp_path):
    def truth(i):
        return np.where(np.arange(48) > 39, 2, disc(i))

    root = discs(tmp_path, lambda i, path: save(np.uint8(palette)[truth(i)], path.with_suffix(".jpg"), quality=85))
    if values:
        assert "JPEG smear" in (refusal := message("unetr_folder", root)) and "data.mask_values" in refusal
    for name, found in masks_by_name(root, mask_values=values)[1]["train"].items():
        assert (found == np.minimum(truth(int(name[7])), 2 if values else 1)).mean() > 0.98


@pytest.mark.parametrize(
    ("encode", "values", "stray"),
    [
        (lambda m: np.uint8([0, 128, 255])[m], "0,255", "128"),
        (lambda m: m, "1,2", "0"),
        (lambda m: m % 2, "0,255", "1"),
        (lambda m: np.where(np.arange(48) == 9, 3, np.uint8([1, 2, 4])[m]).astype(np.uint8), "1,2,4", "3"),
        (lambda m: as_jpeg(np.roll(np.uint8([0, 128, 255])[m], 3), 90), "0,255", "128"),
    ],
)
def test_a_class_that_was_not_listed_never_snaps(encode, values, stray, tmp_path):
    refusal = message("unetr_folder", masks_folder(tmp_path, encode), mask_values=values)
    assert stray in refusal.split("it has the values")[1].split("which")[0] and "data.ignore_values" in refusal


def test_classes_of_thin_lines_are_not_taken_for_soft_edges(tmp_path):
    lines = np.zeros((40, 48), np.uint8)
    lines[3], lines[6], lines[9], lines[20:] = 1, 2, 3, 4
    levels = np.uint8([0, 64, 128, 192, 255])
    root = discs(tmp_path, lambda i, path: save(levels[lines], path.with_suffix(".png")))
    assert "data.mask_values" in message("unetr_folder", root)
    assert_masks(root, lambda i: lines, mask_values="0,64,128,192,255")


def test_indices_beside_255_are_not_taken_for_smear(tmp_path):
    def indices(i):
        return np.uint8([*range(18), 255, 0])[np.arange(40) // 2][:, None].repeat(48, 1)

    assert_masks(discs(tmp_path, lambda i, path: save(indices(i), path.with_suffix(".png"))), indices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (as_tiff(lambda m: np.uint8([1, 2, 0])[m]), {"ignore_values": 0}),
        (as_tiff(lambda m: np.uint8([1, 2, 0])[m]), {"ignore_values": 0, "classes": "a,b"}),
        (as_tiff(lambda m: np.uint8([0, 2, 1])[m]), {"ignore_values": 1}),
        (as_tiff(lambda m: np.uint8([50, 90, 255])[m]), {"ignore_values": 255}),
        (as_tiff(lambda m: np.uint8([50, 90, 255])[m]), {"classes": "a,b"}),
        (as_tiff(lambda m: np.uint8([50, 90, 7])[m], **no_data(7)), {}),
        (as_tiff(lambda m: np.uint16([0, 1, 65535])[m]), {}),
        (as_tiff(lambda m: np.uint32([0, 1, 2**32 - 1])[m]), {}),
        (as_tiff(lambda m: np.int16([0, 1, -1])[m], **no_data(-1)), {}),
        (as_tiff(lambda m: np.int64([0, 1, -100])[m]), {}),
        (as_tiff(lambda m: np.float32([0, 1, np.nan])[m]), {}),
        (as_tiff(lambda m: np.float32([0, 1, -3e38])[m], **no_data(-3e38)), {}),
        (as_tiff(lambda m: COLOURS[m]), {"ignore_values": "#c80000"}),
    ],
)
def test_values_that_are_ignored(write, keys, tmp_path):
    splits, _ = assert_masks(discs(tmp_path, write), lambda i: np.uint8([0, 1, 255])[mask(i)], **keys)
    assert len(splits.classes) == 2


@pytest.mark.parametrize(
    ("encode", "labels"),
    [
        (lambda m: np.dstack([m.astype(np.uint16)] * 3), [0, 1, 2]),
        (lambda m: COLOURS[m].astype(np.uint16) * 257, [0, 1, 2]),
        (lambda m: np.uint16([0, 65535, 65535])[m], [0, 1, 1]),
        (lambda m: np.int8([-1, 1, 1])[m], [0, 1, 1]),
    ],
)
def test_deep_and_signed_masks(encode, labels, tmp_path):
    assert_masks(discs(tmp_path, as_tiff(encode)), lambda i: np.array(labels)[mask(i)])


@pytest.mark.parametrize(
    ("values", "options", "doubted"),
    [([10, 40, 255], {}, 255), ([0, 1, 2], no_data(0), 0), ([0, 128, 255], {}, None)],
)
def test_a_class_that_may_mean_no_label_needs_a_flag(values, options, doubted, tmp_path):
    root, keys = discs(tmp_path, as_tiff(lambda m: np.uint8(values)[m], **options)), {}
    if doubted is not None:
        keys = {"mask_values": ",".join(map(str, values))}
        refusal = message("unetr_folder", root)
        assert f"data.ignore_values='{doubted}'" in refusal and f"data.mask_values='{keys['mask_values']}'" in refusal
        assert len(masks_by_name(root, ignore_values=doubted)[0].classes) == 2
    assert_masks(root, mask, **keys)


def test_every_id_can_be_foreground(tmp_path):
    ids = np.arange(40 * 48, dtype=np.uint16).reshape(40, 48) // 4 + 1
    root = discs(tmp_path, lambda i, path: save(ids * disc(i), path.with_suffix(".png")))
    assert "data.nonzero_is_foreground=true" in message("unetr_folder", root)
    splits, _ = assert_masks(root, disc, nonzero_is_foreground=True)
    assert splits.classes == ("background", "foreground") and 255 in ids * disc(0)
    save(disc(0) * 255, root / "masks/0.png", "JPEG")
    assert "0.png: its JPEG smear" in message("unetr_folder", root, nonzero_is_foreground=True)


def test_white_paper_is_the_background(tmp_path):
    paint = np.uint8([(255, 255, 255), RED])
    root = discs(tmp_path / "paint", lambda i, path: save(paint[disc(i)], path.with_suffix(".png")))
    assert_masks(root, disc, classes="background,tumour")
    assert_masks(root, lambda i: 1 - disc(i), classes="tumour,background")
    ink = discs(tmp_path / "ink", lambda i, path: save(disc(i) == 0, path.with_suffix(".png")))
    assert "data.mask_values='255,0'" in message("unetr_folder", ink)
    assert_masks(ink, disc, mask_values="255,0")


LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncrack:250,50,83::\nrust:51,221,255::\n"
PAINTS = np.uint8([(0, 0, 0), RED, BLUE])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text", "encode"),
    [
        ("labelmap.txt", LABEL_MAP, lambda m: PAINTS[m]),
        ("labelmap.txt", LABEL_MAP, lambda m: with_palette(2 - m, PAINTS[::-1])),
        ("labelmap.txt", LABEL_MAP, lambda m: m),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\ncrack, 250, 50, 83\nrust,51,221,255", lambda m: PAINTS[m]),
        ("class_names.txt", "__ignore__\r\n_background_\r\ncrack\r\nrust", lambda m: with_palette(m, COLOURS)),
    ],
)
def test_a_label_map_names_and_orders_the_classes(file, text, encode, tmp_path):
    root = discs(tmp_path, lambda i, path: save(encode(mask(i)), path.with_suffix(".png")))
    (root / file).write_text(text)
    assert assert_masks(root, mask)[0].classes == ("background", "crack", "rust")
    assert_masks(root, lambda i: np.uint8([0, 2, 1])[mask(i)], classes="background,rust,crack")
    assert_masks(root, mask, classes="a,b,c")
    assert_masks(root, lambda i: np.uint8([0, 255, 1])[mask(i)], ignore_values="crack")


def test_a_label_map_that_does_not_fit_or_is_damaged(tmp_path):
    root = discs(tmp_path, lambda i, path: save(COLOURS[mask(i)], path.with_suffix(".png")))
    (root / "labelmap.txt").write_text(LABEL_MAP)
    assert "labelmap.txt does not fit" in message("unetr_folder", root)
    assert assert_masks(root, mask, allow="masks")[0].classes[0] == "class_0"
    for text in ("crack 1 2 3", "a:0,0,0\nb:0,0,0", "a:0,0,999", ""):
        (root / "labelmap.txt").write_text(text)
        assert "labelmap.txt: it cannot be read as a label map" in message("unetr_folder", root)


def test_a_class_keeps_its_value_where_others_are_renamed(tmp_path):
    (masks_folder(tmp_path) / "class_names.txt").write_text("background\ncrack\nrust\n")
    assert_masks(tmp_path, lambda i: np.uint8([0, 2, 1])[mask(i)], classes="steel,rust,crack")


def test_objects_that_are_255_in_some_masks_are_not_ignored_in_silence(tmp_path):
    save(mask(3, 2) * 255, masks_folder(tmp_path, classes=2) / "masks/a.3.png")
    assert "1 masks have only 255" in message("unetr_folder", tmp_path, mask_values="0,1")
    masks_by_name(tmp_path, mask_values="0,1", ignore_values="255")
    assert_masks(tmp_path, lambda i: mask(i, 2), nonzero_is_foreground=True)


@pytest.mark.parametrize("top", [1, 255])
def test_floats_with_soft_edges_are_cut_halfway(top, tmp_path, capsys):
    def soft(i):
        return ndimage.gaussian_filter(np.float32(mask(i, 2)), 0.8)

    for i in range(10):
        save(photo(i), tmp_path / f"images/{i}.png")
        save(soft(i) * top, tmp_path / f"masks/{i}.tif")
    assert_masks(tmp_path, lambda i: soft(i) > 0.5)
    assert "Snapped:    10 masks" in capsys.readouterr().err
    for other in (np.float32(mask(0)) / 2, ndimage.gaussian_filter(np.float32(mask(0)), 0.8)):
        save(other, tmp_path / "masks/0.tif")
        assert "0.tif: a mask must hold whole numbers" in message("unetr_folder", tmp_path)
