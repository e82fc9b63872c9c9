"""Measures `predict` for objects on a mosaic of 10,000² pixels: python -m benchmarks.large_image RUN IMAGE FOLDER

It runs without mirroring, so that the network's share of the time is at its least.
"""

import cProfile
import pstats
import resource
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from kireji import cli

SIDE = 10_000
STAGES = {"infer": "network and decoding", "separated": "decoding", "write": "tables, outlines and overlay"}


def measure(run: str, image: str, folder: str) -> None:
    pixels, mosaic = np.array(Image.open(image).convert("L")), Path(folder, "mosaic.tif")
    mosaic.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(mosaic, np.pad(pixels, [(0, SIDE - side) for side in pixels.shape], "wrap"))
    with cProfile.Profile() as profile:
        cli.run(["predict", f"--workdir={run}", f"--input={mosaic}", f"--output={folder}/out", "--train.mirror=false"])
    for (file, _, name), (*_, seconds, _) in pstats.Stats(profile).stats.items():  # type: ignore[attr-defined]
        if name in STAGES and file.endswith(("instances.py", "objects.py")):
            print(f"{STAGES[name]}: {seconds:.0f} s")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    measure(*sys.argv[1:])
