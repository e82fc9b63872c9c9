"""Decides which bands of a dataset's files become the network's channels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.formats.images import BandLayout

_DEFAULT_CHANNELS = 3


@dataclass(frozen=True)
class Bands:
    """The keys `data.bands`, `data.file_bands` and `data.channels`."""

    chosen: tuple[int, ...]
    """Counted from 1. With none, the files are pictures: grey and colour stand in for each other."""
    in_file: int | None
    channels: int

    def indices(self, layout: BandLayout) -> list[int] | None:
        """Returns where a file has the wanted bands, counted from 0, or None if it does not fit."""
        if not self.chosen:
            if layout.is_picture:
                return [0] if layout.bands == 1 else [0, 1, 2]
            return None
        available = list(range(layout.with_alpha))
        if layout.bands == 1 and self.in_file in (None, 3):  # Grey among colour.
            available = [0, 0, *available]
        elif self.in_file not in (None, layout.bands, layout.with_alpha):
            return None
        return [available[band - 1] for band in self.chosen] if max(self.chosen) <= len(available) else None

    def misfit(self, layout: BandLayout) -> str:
        """Says why `indices` gave None."""
        has = f"it has {_counted(layout.bands)}"
        if not self.chosen:
            return f"{has}, but this data is grey or RGB; --data.bands chooses bands that all files have"
        if max(self.chosen) > layout.with_alpha:
            return f"{has}, but --data.bands needs band {max(self.chosen)}"
        return f"{has}, but this data has {self.in_file}; --data.file_bands=none with --data.bands lets it pass"

    def decided(self, layouts: Sequence[BandLayout]) -> "Bands":
        """Fills in what was left open from the files."""
        counts = Counter(layout.bands for layout in layouts)
        if self.chosen:
            return self._as_chosen(counts, most=max(layout.with_alpha for layout in layouts))
        usual = self.in_file or counts.most_common(1)[0][0]
        pictures = all(layout.is_picture for layout in layouts)
        as_pictures = usual in (1, 3) or (pictures and (len(counts) > 1 or self.channels == 1))
        if as_pictures and self.channels in (1, 3):
            return Bands((), 3, self.channels)
        if self.channels in (_DEFAULT_CHANNELS, usual):
            return Bands(tuple(range(1, usual + 1)), usual, usual)
        if any(layout.bands == usual and layout.with_alpha == self.channels for layout in layouts):
            return Bands(tuple(range(1, self.channels + 1)), usual, self.channels)
        raise UserError(
            f"--data.channels={self.channels}, but the images have {_counted(usual)}. "
            "Leave it out to use them all, or choose some with --data.bands."
        )

    def _as_chosen(self, counts: Counter[int], most: int) -> "Bands":
        if max(self.chosen) > most:
            raise UserError(f"--data.bands names band {max(self.chosen)}, but the images have {_counted(most)}.")
        left_open = self.channels == _DEFAULT_CHANNELS and not self.in_file
        if self.channels != len(self.chosen) and not left_open:
            raise UserError(f"--data.bands names {_counted(len(self.chosen))}, but --data.channels is {self.channels}.")
        in_all = next(iter(counts)) if len(counts) == 1 else None
        return Bands(self.chosen, self.in_file or in_all, len(self.chosen))

    def report(self, layouts: Sequence[BandLayout]) -> None:
        """Says which bands are used and which are not, unless the files are plain grey or colour."""
        most = max(layout.bands for layout in layouts)
        if self.chosen:
            numbers = ",".join(map(str, self.chosen))
            log.info("Bands:      %d of %d are used; --data.bands=%s sets which", len(self.chosen), most, numbers)
        elif further := sum(layout.bands > 3 for layout in layouts):
            log.warning(
                "%d of the %d images have up to %d bands. Only red, green and blue are used; --data.bands sets which.",
                *(further, len(layouts), most),
            )
        dropped = [layout for layout in layouts if layout.alpha and layout.bands not in (self.indices(layout) or ())]
        if dropped:
            last = dropped[0].with_alpha
            log.info(
                "Alpha:      band %d of %d images is marked as opacity and is dropped; --data.bands=%s keeps it",
                *(last, len(dropped), ",".join(str(band + 1) for band in range(last))),
            )


def _counted(bands: int) -> str:
    return "1 band" if bands == 1 else f"{bands} bands"
