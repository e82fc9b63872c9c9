"""Cases whose channels are separate files, as `{channel}` in a pattern says."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kireji.common.cache import cached
from kireji.data.cache.decoded import VERSION, attempt_all, stamps
from kireji.data.folders.entries import Entry
from kireji.data.folders.patterns import Pattern
from kireji.data.formats import images


def stacked(files: Sequence[Path], upright: bool) -> np.ndarray:
    """The files' own values, side by side as `[height, width, bands]`. No-data becomes NaN."""
    planes: list[np.ndarray] = []
    for file in files:
        raster = images.read_raster(file, upright).shown()
        values = raster.values
        if raster.deep and raster.nodata is not None:
            values = np.where(raster.missing, np.float32("nan"), values)
        if planes and values.shape[:2] != planes[0].shape[:2]:
            raise images.BadFile(f"{file}: it is not of the same size as {files[0].name}, a channel of the same case")
        planes.append(values[..., :-1] if raster.alpha else values)
    return np.concatenate(planes, axis=-1)


def as_single_files(entries: Sequence[Entry], upright: bool) -> tuple[dict[str, Path], list[str]]:
    """One TIFF of all its bands for each entry's name, in the cache, and a line for each entry that has none.

    The bands, window and depth of such files are then decided like those of any other.
    """
    import tifffile

    def build(folder: Path) -> None:
        def write(entry: Entry) -> None:
            values = stacked(entry.files, upright)
            (path := folder / f"{entry.name}.tif").parent.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig", compression="zlib")

        errors = [error and str(error) for error in attempt_all(write, entries, "Stacking channels")]
        (folder / "errors.json").write_text(json.dumps(errors))

    key = [(entry.name, stamps(entry.files)) for entry in entries]
    folder = cached("stacks", (VERSION, key, upright), build)
    errors = json.loads((folder / "errors.json").read_text())
    whole = [entry.name for entry, error in zip(entries, errors, strict=True) if not error]
    return {name: folder / f"{name}.tif" for name in whole}, list(filter(None, errors))


class Channels(NamedTuple):
    id: str
    files: list[Path]


def case_of(path: Path, pattern: str, channels: Sequence[str]) -> Channels | None:
    """The case that `path` is one channel of, if the end of its path fits the end of `pattern`."""
    parts = pattern.replace("**/", "").replace("{split}", "*").split("/")
    first = next(at for at, part in enumerate(parts) if "{id}" in part or "{channel}" in part)
    ending = Pattern("/".join(parts[first:]), images.SUFFIXES)

    depth, whole = len(parts) - first, path.absolute().parts
    folder, name = Path(*whole[:-depth]), "/".join(whole[-depth:])
    fields = ending.match(name)
    if not fields or fields.get("channel") not in channels:
        return None
    siblings = [_with_channel(name, ending, fields, channel) for channel in channels]
    return Channels(fields["id"], [folder / sibling for sibling in siblings if sibling]) if all(siblings) else None


def _with_channel(name: str, pattern: Pattern, fields: dict[str, str], channel: str) -> str | None:
    """The channel's text may also occur in the id, so each way to replace it is checked against the pattern."""
    places = re.finditer(f"(?=({re.escape(fields['channel'])}))", name)
    options = [name[: place.start(1)] + channel + name[place.end(1) :] for place in places]
    options.append(name.replace(fields["channel"], channel))
    return next((option for option in options if pattern.match(option) == fields | {"channel": channel}), None)
