"""Decides at what scale a new image reaches a segmenter: by its pixel size, or else by its size in pixels."""

from collections.abc import Sequence

from kireji.data.folders.readers import FileKeys, usual
from kireji.data.formats.images import BadFile

_SAME, _FAR = 1.5, 3
"""Up to the first factor a scale passes for that of training. From the second, a size in pixels is in doubt."""
_MOST_ENLARGED, _MOST_SHRUNK = 8, 100


def tile_scale(keys: FileKeys, shape: Sequence[int], spacing: Sequence[float]) -> float | None:
    """Returns the factor to resize by before tiling, or None if the image is to be treated as training's were."""
    if not keys.usual_sides:
        return None
    side = usual.side(shape)
    if spacing and keys.usual_spacings and "spacing" not in keys.allow:
        pixel, ends = usual.side(spacing), keys.usual_spacings
        views = [length * size for length, size in zip(keys.usual_sides, ends, strict=True)]
        if usual.is_within(pixel, ends, _SAME) if keys.windowed else usual.is_within(pixel * side, views, _SAME):
            return None
        if not 1 / _MOST_SHRUNK < (factor := pixel / usual.side(ends)) < _MOST_ENLARGED:
            raise BadFile(
                f"its pixels are {factor:.3g} times the size of the run's. Mend its header, or to pass over that "
                "add --data.allow=spacing"
            )
        return of_training(keys) * (1 if ends[0] <= pixel <= ends[1] else factor)
    if keys.windowed or "size" in keys.allow or usual.is_within(side, keys.usual_sides, _FAR):
        return None
    raise BadFile(
        f"it is {shape[1]}×{shape[0]}, but the run's images had sides of about {usual.side(keys.usual_sides):.0f}. "
        f"If its objects have their usual size in pixels, add --data.tiles=true --data.scale={of_training(keys):.4g}, "
        "and if it is a usual view at another resolution, --data.allow=size"
    )


def of_training(keys: FileKeys) -> float:
    """Returns the factor by which the run's own images were resized."""
    return keys.tile_scale if keys.windowed else usual.side(keys.size) / usual.side(keys.usual_sides)
