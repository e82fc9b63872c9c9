"""How a folder's files become pixels: decided once from all of them, said, and stored with the run."""

from kireji.data.folders.pixels.folder import PictureFolder

__all__ = ["PictureFolder"]
