"""Writes raw ImageNet folders as MLPerf's TFRecord shards."""

from dataclasses import dataclass
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.sources.mlperf import convert


@dataclass(frozen=True)
class Options:
    input: str
    """A folder with train/<wnid>/ and val/."""
    output: str
    """The folder for the shards."""


OPTIONS = (Options,)


def main(options: Options) -> None:
    try:
        counts = convert(str(Path(options.input).expanduser().absolute()), Path(options.output).expanduser())
    except OSError as error:
        raise UserError(f"Cannot write to --output: {error}") from error
    log.info(
        "Wrote %s to %s.", " and ".join(f"{count:,} {split} images" for split, count in counts.items()), options.output
    )
