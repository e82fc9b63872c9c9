"""Writes files in fastMRI's format from public data, since no real fastMRI file may be passed on.

    python benchmarks/fastmri_files.py HIPPOCAMPUS_FOLDER KSPACE.mat OUTPUT

Each 96×96 slice is a mosaic of six 32×48 crops of Task04_Hippocampus volumes at their own resolution, with a
smooth phase and noise. No volume is used twice. The last test volume is a real k-space slice (variable `data`),
cut to its central 96×96.
"""

import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import scipy.io

SIDE, SLICES = 96, 12


def centred(transform, array: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(transform(np.fft.ifftshift(array, (-2, -1)), norm="ortho"), (-2, -1))


def write(path: Path, kspace: np.ndarray) -> None:
    top, left = ((n - SIDE) // 2 for n in kspace.shape[1:])
    target = np.abs(centred(np.fft.ifft2, kspace))[:, top : top + SIDE, left : left + SIDE].astype(np.float32)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"], file["reconstruction_esc"], file.attrs["max"] = (
            kspace.astype(np.complex64),
            target,
            target.max(),
        )


def mosaic(paths: list[Path], rng: np.random.Generator) -> np.ndarray:
    tiles = []
    for path in paths:
        voxels = nibabel.load(path).get_fdata()
        voxels = np.pad(voxels, [(0, 8), (0, 12), (0, 0)], "reflect")[:32, :48, : 2 * SLICES : 2]
        tiles.append(np.moveaxis(voxels, -1, 0) / np.percentile(voxels, 99))
    extra = 2 * rng.integers(5)  # Widths vary, and the readout is oversampled twice.
    image = np.pad(np.block([tiles[0:2], tiles[2:4], tiles[4:6]]), [(0, 0), (SIDE // 2,) * 2, (extra,) * 2], "reflect")
    phase = np.tensordot(rng.normal(0, 0.005, 2), np.indices(image.shape[1:]), 1)
    noise = rng.normal(0, 0.01, (*image.shape, 2)) @ [1, 1j]
    return 1e-4 * centred(np.fft.fft2, image * np.exp(1j * phase) + noise)


def main(volumes: Path, real_slice: Path, output: Path) -> None:
    paths, rng = sorted(volumes.glob("imagesTr/[!.]*.nii.gz")), np.random.default_rng(0)
    for number in range(len(paths) // 6):
        split = "val" if number % 5 == 0 else "train"
        write(output / f"singlecoil_{split}/mosaic_{number:02d}.h5", mosaic(paths[6 * number : 6 * number + 6], rng))
    data = scipy.io.loadmat(real_slice)["data"]
    top, left = ((n - SIDE) // 2 for n in data.shape)
    write(output / "singlecoil_val/real.h5", data[None, top : top + SIDE, left : left + SIDE])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
