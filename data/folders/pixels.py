"""How a folder's files become pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from common.config import Range
from data.folders.splitting import Folder
from data.formats import images


@dataclass(frozen=True)
class PictureFolder(Folder, abstract=True):
    white: Annotated[float, Range(1e-9)] | None = None
    """The value that is white in 16-bit and float images. By default what each image needs: 255, 4095 or 65535."""

    def read_image(self, file: Path) -> np.ndarray:
        return images.read_image(file, self.channels, white=self.white)
