"""Opens every image and mask once, before anything is decided, so that one message can name all that is wrong."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kireji.common.cache import cached
from kireji.data.cache.decoded import VERSION, attempt_all, hashed
from kireji.data.folders.annotations.drawing import Drawing
from kireji.data.folders.entries import Entry
from kireji.data.folders.segmentation.survey import Survey, survey
from kireji.data.formats.images import BadFile


@dataclass(frozen=True)
class Checked:
    """An image, with a mask of its size."""

    entry: Entry
    size: tuple[int, int]
    hash: str
    survey: Survey | None
    """Of its mask, if that is a file."""


def check_once(
    key: object,
    entries: Sequence[Entry],
    size_of: Callable[[Entry], tuple[int, int]],
    drawings: Mapping[str, Drawing],
    upright: bool,
) -> tuple[list[Checked], list[str], list[str]]:
    """The sound pairs, a line for each that differs in size, and a line for each that cannot be read."""

    def look(entry: Entry) -> dict[str, object]:
        size = size_of(entry)
        found = None
        if drawing := drawings.get(entry.name):
            mask, mask_size = f"{drawing.file}: the mask of {drawing.image}", drawing.size or size
        elif entry.mask:
            found = survey(entry.mask, upright)
            mask, mask_size = f"{entry.mask}: it", (found.shape[0], found.shape[1])
        if entry.mask and mask_size != size:
            turned = "; one of them may carry an EXIF rotation" if mask_size == size[::-1] else ""
            return {"problem": f"{mask} is {_spelled(mask_size)}, but its image is {_spelled(size)}{turned}"}
        return {"size": size, "hash": hashed(*entry.files).item().decode(), "survey": found and asdict(found)}

    def build(folder: Path) -> None:
        looks = attempt_all(look, entries, "Checking files")
        rows = [{"unreadable": str(row)} if isinstance(row, BadFile) else row for row in looks]
        (folder / "looks.json").write_text(json.dumps(rows))

    rows = json.loads((cached("pairs", (VERSION, key), build) / "looks.json").read_text())
    checked = [
        Checked(entry, tuple(row["size"]), row["hash"], row["survey"] and Survey(**row["survey"]))
        for entry, row in zip(entries, rows, strict=True)
        if "size" in row
    ]
    problems = [row["problem"] for row in rows if "problem" in row]
    return checked, problems, [row["unreadable"] for row in rows if "unreadable" in row]


def _spelled(size: tuple[int, int]) -> str:
    return f"{size[1]}×{size[0]}"
