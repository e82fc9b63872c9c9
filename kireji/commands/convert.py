"""Writes raw ImageNet folders as MLPerf's TFRecord shards."""

from dataclasses import dataclass
from pathlib import Path

from kireji.common.console import log
from kireji.common.outputs import Output, Replacing
from kireji.data.sources.mlperf import SHARDS, convert
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    input: str
    """A folder with train/<wnid>/ and val/."""
    output: str
    """The folder for the shards."""


OPTIONS = (Options, Replacing)


def main(options: Options, replacing: Replacing) -> None:
    output = Output(local_path(options.output, "output"), "convert", replacing.overwrite)
    shards = [path for split in SHARDS for path in output.folder.glob(f"{split}-*-of-*")]
    output.check(shards)
    with output.draft(superseded=shards) as draft:
        counts = convert(str(Path(options.input).expanduser().absolute()), draft)
    log.info(
        "Wrote %s to %s.", " and ".join(f"{count:,} {split} images" for split, count in counts.items()), options.output
    )
