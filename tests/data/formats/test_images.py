"""Image files, whatever their format and depth."""

import struct
import zlib

import numpy as np
import pytest

from kireji.data.formats import images
from tests.folders import turned
from tests.helpers import photo, save


@pytest.mark.parametrize(
    ("form", "change", "levels"),
    [
        ("BMP", lambda x: (x, {}), 0),
        ("TIFF", lambda x: (x.convert("CMYK"), {}), 0),
        ("WEBP", lambda x: (x, {"lossless": True}), 0),
        ("PNG", lambda x: (x.convert("RGBA"), {}), 0),
        ("PNG", lambda x: (x.quantize(256), {}), 4),
        ("JPEG", lambda x: (x.convert("CMYK"), {"quality": 98}), 2),
        ("JPEG", turned, 3),
        ("PNG", turned, 0),
        ("TIFF", turned, 0),
    ],
)
def test_any_format_under_any_name(form, change, levels, tmp_path):
    image, options = change(photo(0))
    assert (
        np.abs(images.read_image(save(image, tmp_path / "a.JPG", form, **options)) - np.asarray(photo(0), int)).mean()
        <= levels
    )


@pytest.mark.parametrize(
    ("form", "dtype", "top"),
    [
        ("PNG", np.uint16, 65535),
        ("PNG", np.uint16, 4095),
        ("TIFF", ">u2", 4095),
        ("TIFF", np.float32, 1),
        ("PNG", np.uint8, 255),
    ],
)
def test_deep_grey_images_keep_their_contrast(form, dtype, top, tmp_path):
    grey = np.asarray(photo(0).convert("L"))
    found = images.read_image(save((grey / 255 * top).astype(dtype), tmp_path / "a", form))
    assert found.shape == (40, 48, 3) and np.abs(found[..., 1] - grey.astype(int)).max() <= 1


@pytest.mark.parametrize("order", "<>")
def test_twelve_bit_colour_keeps_its_contrast(order, tmp_path):
    import tifffile

    deep = np.rint(np.asarray(photo(0)) / 255 * 4095).astype(np.uint16)
    tifffile.imwrite(
        tmp_path / "a.tif", deep, photometric="rgb", byteorder=order, compression="zlib" if order == "<" else None
    )
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 48, 40, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)),
        b"IEND",
    ]
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    )
    for name in ("a.tif", "a.png"):
        np.testing.assert_array_equal(images.read_image(tmp_path / name), photo(0))
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png", white=65535), np.rint(deep / 257))
