"""A file's own values, whatever its sample type and layout, and what is said of a damaged one."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import kireji
from kireji.data.formats import images
from tests.helpers import photo, save
from tests.rasters import HEIGHT, WIDTH, scene, write_tiff


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 6])
def test_any_sample_type_in_any_layout(dtype, bands, tmp_path):
    values = (scene(0, bands) * 120 - (0 if dtype[0] == "u" else 60)).astype(dtype)
    for options in (
        {},
        {"planar": True, "byteorder": ">"},
        {"planar": True, "compression": "lzw", "tile": (16, 16)},
        {"compression": "zstd", "bigtiff": True, "byteorder": ">", "rowsperstrip": 5},
    ):
        found = images.read_raster(write_tiff(tmp_path / "a.png", values, **options)).values
        np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize(
    ("axis", "options"),
    [
        (0, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (0, {"ome": True, "metadata": {"axes": "CYX"}}),
        (0, {}),
        (2, {}),
    ],
)
def test_channels_that_are_stored_as_pages_are_bands(axis, options, tmp_path):
    values = (scene(0, 5) * 4000).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(values, -1, axis), **options)
    np.testing.assert_array_equal(images.read_raster(tmp_path / "a.tif").values, values)


@pytest.mark.parametrize(
    "options", [{"imagej": True, "metadata": {"axes": "ZYX"}}, {"metadata": {"axes": "TYX"}}, {"metadata": None}]
)
def test_slices_and_moments_are_not_bands(options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, HEIGHT, WIDTH), np.uint16), **options)
    with pytest.raises(images.BadFile, match=r"a\.tif: .*several pages"):
        images.read_raster(tmp_path / "a.tif")


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("order", [(1, 2, 4), (1, 5), (4, 1)])
def test_overviews_and_thumbnails_are_passed_over(order, metadata, tmp_path):
    colours = np.asarray(photo(0))
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in order:
            tiff.write(colours[::step, ::step], subfiletype=int(step > 1), metadata=metadata)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), colours)


def test_a_second_image_of_another_size_is_not_passed_over(tmp_path):
    photo(0).save(tmp_path / "a.tif", save_all=True, append_images=[photo(1, (20, 24))])
    with pytest.raises(images.BadFile, match="several pages"):
        images.read_raster(tmp_path / "a.tif")


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_shows_what_pillow_shows(mode, compression, tmp_path):
    image = photo(0).convert(mode)
    path = save(image, tmp_path / "a.tif", compression=compression)
    np.testing.assert_array_equal(images.read_image(path), image.convert("RGB"))
    np.testing.assert_array_equal(images.read_image(path, 1)[..., 0], image.convert("RGB").convert("L"))


def test_white_may_be_zero_and_samples_may_be_complex(tmp_path):
    grey = (scene(0) * 255).astype(np.uint8)
    for values, shown in ((grey, 255 - grey), (grey > 99, (grey <= 99) * 255)):
        path = write_tiff(tmp_path / "a.tif", values, photometric="miniswhite")
        np.testing.assert_array_equal(images.read_image(path, 1), shown)
    path = write_tiff(tmp_path / "a.tif", (grey * (3 + 4j)).astype(np.complex64))
    np.testing.assert_allclose(images.read_raster(path).values, 5.0 * grey, rtol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "mode"), [("png", "RGB"), ("tif", "L"), ("tif", "CMYK")])
def test_every_orientation(orientation, suffix, mode, tmp_path):
    image = photo(0).convert(mode)
    image.getexif()[274] = orientation
    path = save(image, tmp_path / f"a.{suffix}", exif=image.getexif())
    upright = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(images.read_image(path), upright.convert("RGB"))
    assert images.read_raster(path).shape == upright.size[::-1]
    stored = images.read_raster(path, upright=False).values
    np.testing.assert_array_equal(np.broadcast_to(stored, (40, 48, 3)), image.convert("RGB"))


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_a_deep_png_keeps_both_bytes(bands):
    values = (scene(0, bands) * 60000).astype(np.uint16)
    raster = images.read_raster(bytes(imagecodecs.png_encode(values)))
    np.testing.assert_array_equal(raster.values, values, strict=True)
    assert raster.alpha == (bands in (2, 4))


@pytest.mark.parametrize(
    ("dtype", "gap", "declared"),
    [
        ("i2", -1, "-1"),
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", -99.9, "-99.9"),
        ("f4", np.nan, "nan"),
        ("f8", np.inf, None),
    ],
)
def test_no_data_is_found(dtype, gap, declared, tmp_path):
    values = (scene(0) * 200).astype(dtype)
    values[2, 3] = gap
    raster = images.read_raster(write_tiff(tmp_path / "a.tif", values, nodata=declared))
    assert np.argwhere(raster.missing).tolist() == [[2, 3, 0]]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_tiff(path, scene(0, 6).astype("f4"), planar=True, compression="zlib"),
        lambda path: write_tiff(path, scene(0).astype("f4"), nodata=-9999),
        lambda path: write_tiff(path, np.asarray(photo(0)), photometric="rgb", compression="jpeg"),
        lambda path: save(photo(0), path, compression="tiff_lzw"),
        lambda path: path.write_bytes(imagecodecs.png_encode((scene(0, 3) * 4000).astype("u2"))),
    ],
)
def test_a_damaged_file_gets_one_message_that_names_it(write, tmp_path, capfd):
    write(path := tmp_path / "a.tif")
    whole, values = path.read_bytes(), images.read_raster(path).values
    for length in [*range(0, len(whole), len(whole) // 20), *range(len(whole) - 40, len(whole), 4)]:
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(images.read_raster(path).values, values)
        except images.BadFile as error:
            assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
    assert capfd.readouterr().err == ""


def test_a_vast_tiff_is_refused_from_its_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(10_001, 10_000), dtype=np.uint8)
    with pytest.raises(images.BadFile, match="100,000,000 pixels"):
        images.read_raster(tmp_path / "a.tif")


def test_public_files_agree_with_tifffile(samples):
    paths = sorted((samples.parent / "cases/public").glob("*.tif*"))
    assert paths
    for path in paths:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages[0]
            expected = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else np.atleast_3d(page.asarray())
        np.testing.assert_array_equal(images.read_raster(path).values, expected, strict=True)


def test_a_deep_image_can_be_scaled_by_its_own_depth(tmp_path):
    deep = (scene(0, 3) * 4000).astype(np.uint16)
    path = write_tiff(tmp_path / "a.tif", deep, photometric="rgb")
    found = kireji.LabelFolder(scale_each_image=True).read_image(path)
    np.testing.assert_array_equal(found, np.rint(deep * np.float32(255 / 4095)))


def test_resizing_keeps_sixteen_bits():
    ramp = np.arange(30_000, 30_064, dtype=np.uint16)[None, :, None].repeat(4, 0)
    expected = Image.fromarray(ramp[..., 0]).resize((16, 4), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(images.resize(ramp, (4, 16))[..., 0], expected, atol=1)
