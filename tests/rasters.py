"""Deep and many-band images, and folders of them."""

from dataclasses import replace

import numpy as np
import tifffile

from kireji.data.folders.naming import FileEntry
from tests.helpers import save

COUNT, HEIGHT, WIDTH = 10, 24, 32


def disc(number):
    """In the upper left, so that a flip or a turn moves it."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return (y - 6 - number % 3) ** 2 + (x - 8 - number % 5) ** 2 < 16


def scene(number, bands=1):
    """Floats in [0, 1]: a texture that differs by band, brighter inside the disc."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    waves = [(np.sin(x / (2 + band) + number) * np.cos(y / (3 + 2 * band)) + 1) / 4 for band in range(bands)]
    return np.stack(waves, -1) + 0.5 * disc(number)[..., None]


def write_tiff(path, values, planar=False, nodata=None, **options):
    """`[height, width, bands]` as one page, whose further bands are not alpha unless `extrasamples` says so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = values.shape[-1]
    options = {"photometric": "minisblack", "metadata": None} | options
    if bands > 1:
        options["planarconfig"] = "separate" if planar else "contig"
        options.setdefault("extrasamples", [0] * (bands - (3 if options["photometric"] == "rgb" else 1)))
    if nodata is not None:
        options["extratags"] = [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(
        path, values[..., 0] if bands == 1 else np.moveaxis(values, -1, 0) if planar else values, **options
    )
    return path


def write_pairs(root, image, **options):
    """A folder for `unetr_folder`, whose n-th image is `image(n)`. Returns the images' paths."""
    for number in range(COUNT):
        save(disc(number).astype(np.uint8), root / f"masks/{number}.png")
    return [write_tiff(root / f"images/{number}.tif", image(number), **options) for number in range(COUNT)]


def decided_from(data, files):
    """The source with the keys that its reader decides from these images."""
    surveys, _ = data.survey([FileEntry(file, file.name, None) for file in files])
    return replace(data, **data.file_reader.decide(surveys, ()))
