"""A folder's bands, window and depth are decided once from all its images, said, and kept."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import kireji
from kireji.common.errors import UserError
from kireji.data.augment.encoding import to_unit
from kireji.data.formats.images import BadFile
from tests.helpers import everything, photo, save, source
from tests.rasters import COUNT, HEIGHT, WIDTH, decided_from, scene, write_pairs, write_tiff


def decided(files, **keys):
    return decided_from(source("unetr_folder", **keys), files)


def unit(data, file):
    """What the network is given, before mean and std."""
    return np.asarray(to_unit(data.read_image(file), data))


def twelve_bit(bands):
    return lambda number: (scene(number, bands) * 4000).astype(np.uint16)


def with_corner(image, value):
    """`image`, but the odd ones have `value` in a corner."""

    def changed(number):
        values = image(number)
        values[:2, : 2 * (number % 2)] = value
        return values

    return changed


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (2, {}),
        (3, {"planar": True}),
        (4, {"photometric": "rgb"}),
        (6, {"planar": True, "compression": "zlib"}),
        (6, {}),
    ],
)
def test_all_bands_are_used(bands, options, tmp_path, capsys):
    files = write_pairs(tmp_path, twelve_bit(bands), **options)
    data = decided(files)
    assert (data.channels, data.window, data.bits) == (bands, (0, 4095), 16)
    np.testing.assert_allclose(unit(data, files[3]), twelve_bit(bands)(3) / 4095, atol=1e-5)
    said = capsys.readouterr().err
    assert "data.window=0,4095" in said and (bands == 3 or f"{bands} of {bands} are used; data.bands=1,2" in said)


def test_bands_are_chosen_in_the_flag_s_order(tmp_path):
    files = write_pairs(tmp_path, lambda number: (scene(number, 6) * 255).astype(np.uint8))
    for bands in ((4, 3, 2), (5,), (6, 1)):
        data = decided(files, bands=bands)
        expected = (scene(0, 6) * 255).astype(np.uint8)[..., np.array(bands) - 1]
        np.testing.assert_array_equal(data.read_image(files[0]), expected, strict=True)
        assert data.channels == len(bands)


def test_alpha_is_dropped_aloud_and_can_be_kept(tmp_path, capsys):
    values = (scene(0, 4) * 255).astype(np.uint8)
    files = [
        save(values, tmp_path / "a.png"),
        write_tiff(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[2]),
    ]
    assert decided(files).channels == 3
    assert re.search("band 4 of 2 images .* dropped; data.bands=1,2,3,4", capsys.readouterr().err)
    for data in (decided(files, bands=(1, 2, 3, 4)), decided(files, channels=4)):
        for file in files:
            np.testing.assert_array_equal(data.read_image(file), values)


def test_pictures_of_every_sort_mix(tmp_path, capsys):
    colour, grey = np.asarray(photo(0)), photo(0).convert("L")
    files = [
        save(grey, tmp_path / "grey.png"),
        write_tiff(tmp_path / "four.tif", np.dstack([colour, colour[..., 0]]), photometric="rgb"),
        write_tiff(tmp_path / "deep.tif", colour * np.uint16(257), photometric="rgb"),
    ]
    data = decided(files, window=(0, 65535))
    for file, expected in zip(files, (grey.convert("RGB"), colour, colour), strict=True):
        np.testing.assert_allclose(unit(data, file), np.asarray(expected) / 255, atol=1e-6)
        np.testing.assert_allclose(unit(replace(data, channels=1), file)[..., 0], np.asarray(grey) / 255, atol=0.003)
    assert re.search("(?s)1 of the 3 images have up to 4 bands.*The other 2 keep their 8 bits", capsys.readouterr().err)


def test_a_file_with_other_bands_is_named(tmp_path):
    files = write_pairs(tmp_path, twelve_bit(6))
    odd = [write_tiff(tmp_path / "seven.tif", twelve_bit(7)(0) * 16), save(photo(0).convert("L"), tmp_path / "one.png")]
    data = decided([*files, *odd])
    assert (data.channels, data.window) == (6, (0, 4095))
    for file, count in zip(odd, ("7 bands", "1 band"), strict=True):
        with pytest.raises(BadFile, match=f"{file.name}: it has {count}"):
            data.read_image(file)
    with pytest.raises(BadFile, match="6 bands, but this data is grey or RGB"):
        decided(odd[1:]).read_image(files[0])
    assert decided([*files, odd[0]], bands=(1, 2)).read_image(odd[0]).shape[-1] == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"channels": 4}, "data.channels=4, but the images have 6 bands"),
        ({"channels": 1}, "choose some with data.bands"),
        ({"bands": (7,)}, "band 7, but the images have 6"),
        ({"bands": (1, 2), "channels": 4}, "2 bands, but data.channels is 4"),
        ({"window": (5, 1)}, "LOW below HIGH"),
        ({"window": (5,)}, "LOW,HIGH"),
        ({"window": (0, 1, 0, 2)}, "a pair for each band that is used: 6"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        decided(write_pairs(tmp_path, twelve_bit(6)), **keys)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", -3, 3),
        ("i2", -1000, 0),
        ("u2", 29_000, 30_000),
        ("f4", 0, 1e-6),
        ("i4", 2**30, 2**30 + 999),
        ("i1", -99, 99),
    ],
)
def test_the_folder_s_range_runs_from_black_to_white(dtype, low, high, tmp_path):
    stack = np.stack([low + scene(number) * (high - low) * (1 - number / 20) for number in range(COUNT)]).astype(dtype)
    files = write_pairs(tmp_path, stack.__getitem__)
    data, values = decided(files, channels=1), stack.astype(float)
    found = np.stack([unit(data, file) for file in files])
    np.testing.assert_allclose(found, (values - values.min()) / np.ptp(values), atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "gap", "declared"),
    [
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", 5000, 5000),
        ("f4", np.nan, None),
        ("f4", np.finfo("f4").min, None),
        ("i2", -9999, None),
    ],
)
def test_no_data_is_black_and_leaves_the_window_alone(dtype, gap, declared, tmp_path, capsys):
    def heights(number):
        return (300 + scene(number) * 200).astype(dtype)

    clean = write_pairs(tmp_path / "clean", heights)
    files = write_pairs(tmp_path / "gaps", with_corner(heights, gap), nodata=declared)
    expected = decided(clean).read_image(clean[1])
    expected[:2, :2] = 0
    np.testing.assert_array_equal(decided(files).read_image(files[1]), expected)
    assert "5 images have no-data" in capsys.readouterr().err


@pytest.mark.parametrize(("hot", "high"), [(4200, 4200), (60_000, 4095)])
def test_a_hot_pixel_changes_no_other_pixel_s_meaning(hot, high, tmp_path):
    def counts(number):
        values = (100 + scene(0) * 2900).astype(np.uint16)
        values[0, 0] = hot if number % 2 else 100
        return values

    files = write_pairs(tmp_path, counts)
    data = decided(files)
    assert data.window[1] == high
    np.testing.assert_array_equal(data.read_image(files[0])[1:], data.read_image(files[1])[1:])


def test_small_bright_objects_are_not_clipped_and_the_faint_rest_is_mentioned(tmp_path, capsys):
    files = write_pairs(tmp_path, with_corner(lambda number: (100 + scene(number) * 50).astype(np.uint16), 20_000))
    assert decided(files).window[1] == 20_000
    assert re.search(r"faint; the furthest values are in .*1\.tif.*data.window=10\d.*,14\d", capsys.readouterr().err)


def test_bands_in_other_units_get_a_window_each(tmp_path):
    files = write_pairs(tmp_path, lambda number: (scene(number, 2) * [1, 4000]).astype(np.float32))
    data = decided(files)
    assert data.window == (0, 1, 0, 4095)
    np.testing.assert_allclose(unit(data, files[0]), scene(0, 2) * [1, 4000 / 4095], atol=1e-4)


def test_a_given_window_is_used_and_a_useless_one_is_refused(tmp_path, capsys):
    files = write_pairs(tmp_path, lambda number: (scene(number) * 1000 - 1000).astype(np.int16))
    expected = np.clip(((scene(0) * 1000 - 1000).astype(np.int16) + 600) / 400, 0, 1)
    np.testing.assert_allclose(unit(decided(files, window=(-600, -200), channels=1), files[0]), expected, atol=1e-5)
    assert "Warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match="Most images lie outside.*data.window=-99\\d,"):
        decided(files, white=400)
    assert not decided(files, white=400, allow="window").read_image(files[0]).any()


def test_levels_stay_apart_in_as_few_bits_as_they_need(tmp_path):
    for top, bits in ((255, 8), (256, 16), (60_000, 16)):
        ramp = np.arange(top + 1, dtype=np.uint16).reshape(1, -1, 1)
        data = decided([file := write_tiff(tmp_path / f"{top}.tif", ramp)])
        assert data.bits == bits and len(np.unique(unit(data, file))) == top + 1
    assert decided([file], bits=8).read_image(file).dtype == np.uint8
    np.testing.assert_array_equal(data.to_pixels(ramp), data.read_image(file))
    with pytest.raises(UserError, match="to_pixels"):
        to_unit(ramp.astype(np.int32), data)


def test_a_stored_decision_holds_for_other_files(tmp_path):
    data = decided(write_pairs(tmp_path / "first", twelve_bit(4)))
    others = write_pairs(tmp_path / "second", lambda number: twelve_bit(4)(number) // 8 + 5000)
    assert decided_from(replace(data, allow=("window",)), others).window == data.window
    with pytest.raises(BadFile, match="0.tif: its values, 5.* lie outside its window"):
        data.read_case(others[0])
    case = replace(data, allow=("window",)).read_case(others[0])
    assert (case.inputs == 65535).all() and case.picture.dtype == np.uint8 and case.picture.shape[-1] == 3
    with pytest.raises(BadFile, match="it is uint16, but the run's images are 8-bit"):
        source("unetr_folder").read_image(write_tiff(tmp_path / "deep.tif", twelve_bit(3)(0)))


def test_every_key_that_shapes_pixels_is_in_the_cache_key():
    changes = {"bands": (1,), "file_bands": 4, "channels": 1, "window": (0, 9), "white": 9, "bits": 16, "exif": False}
    plain = source("unetr_folder")
    for key, value in (changes | {"scale_each_image": True}).items():
        assert replace(plain, **{key: value}).input_keys != plain.input_keys


def test_turned_photos_are_counted_and_can_be_left_as_stored(tmp_path, capsys):
    exif = Image.Exif()
    exif[274] = 3
    files = [save(photo(0), tmp_path / "a.png", exif=exif), save(photo(0), tmp_path / "b.png")]
    with pytest.raises(UserError, match=r"1 of the 2 images are turned.*a\.png.*data.exif=false.*data.allow=exif"):
        decided(files)
    np.testing.assert_array_equal(decided(files, allow="exif").read_image(files[0]), np.asarray(photo(0))[::-1, ::-1])
    capsys.readouterr()
    np.testing.assert_array_equal(decided(files, exif=False).read_image(files[0]), photo(0))
    assert not capsys.readouterr().err


def test_an_indexed_source_takes_deep_arrays_of_any_bands_given_a_window(tmp_path):
    class Spectra(kireji.Indexed, kind="spectra_in_a_list"):
        def open(self):
            return {"train": [(twelve_bit(5)(0), number % 2) for number in range(20)]}

    data = Spectra(size=(HEIGHT, WIDTH), channels=5, window=(1000, 3550))
    expected = np.clip((twelve_bit(5)(0) - 1000.0) / 10, 0, 255)
    (inputs, _), *_ = everything(data.load(), "valid").values()
    np.testing.assert_allclose(inputs, expected, atol=0.51)
    np.testing.assert_array_equal(data.read_image(write_tiff(tmp_path / "a.tif", twelve_bit(5)(0))), inputs)
    for changes, message in (({"window": None}, "data.window=LOW,HIGH"), ({"channels": 3}, r"shape \(24, 32, 5\)")):
        with pytest.raises(UserError, match=message):
            replace(data, **changes).load()
