"""Measures the peak memory of `predict` on a 512×512×300 CT volume with 14 classes.

    python benchmarks/large_volume.py FOLDER [--KEY=VALUE ...]

The keys change the `unetr_msd` model, which is trained for one step on generated data.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np

RUN = [sys.executable, str(Path(__file__).parents[1] / "run.py")]


def main(folder: Path, keys: list[str]) -> None:
    data = ["--data.fake=true", "--data.modalities=CT", "--data.classes=" + ",".join("abcdefghijklmn")]
    train = ["--train.steps=1", "--train.batch_size=1", "--train.eval_batches=1", "--wandb.mode=disabled"]
    subprocess.run([*RUN, "--experiment=unetr_msd", *data, *train, *keys, f"--workdir={folder}/run"], check=True)
    voxels = np.random.default_rng(0).integers(-1000, 1000, (512, 512, 300), np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / "volume.nii")
    began = time.monotonic()
    process = subprocess.Popen(
        [*RUN, "predict", f"--workdir={folder}/run", f"--input={folder}/volume.nii", f"--output={folder}/out"]
    )
    _, status, usage = os.wait4(process.pid, 0)
    print(f"Exit status {status}, peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
