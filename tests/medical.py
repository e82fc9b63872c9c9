"""Writes files in the formats of fastMRI, the Decathlon, nnU-Net and DICOM."""

import json
import locale

import h5py
import nibabel
import numpy as np
import SimpleITK
from scipy import ndimage


def centred(transform, array):
    return np.fft.fftshift(transform(np.fft.ifftshift(array, (-2, -1)), norm="ortho"), (-2, -1))


def crop(image, height, width):
    top, left = (image.shape[-2] - height) // 2, (image.shape[-1] - width) // 2
    return image[..., top : top + height, left : left + width]


def write_scan(path, seed, slices=3, width=21, coils=0, empty=False):
    """Values are as tiny as the real ones. Returns the k-space and the target."""
    rng = np.random.default_rng(seed)
    shape = (slices, *([coils] if coils else []), 32, width)
    image = 1e-4 * ndimage.gaussian_filter(rng.random(shape) ** 4, 1, axes=(-2, -1)) * np.exp(1j * rng.random(shape))
    image[0] *= not empty
    kspace = centred(np.fft.fft2, image).astype(np.complex64)
    target = crop(np.sqrt((np.abs(image) ** 2).sum(1)) if coils else np.abs(image), 16, min(16, width)).astype(
        np.float32
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"], file["reconstruction_rss" if coils else "reconstruction_esc"] = kspace, target
        file.attrs["max"] = target.max()
    return kspace, target


def write_fastmri(root, coils=0):
    folder = f"{'multi' if coils else 'single'}coil"
    options = [{"slices": 2, "width": 13}, {"slices": 5, "empty": True}, {"width": 24}]
    write_scan(root / f"{folder}_train/train.h5", 9, coils=coils, empty=True)
    (root / f"{folder}_train/._train.h5").write_bytes(b"junk")
    return {f"{i}.h5": write_scan(root / f"{folder}_val/{i}.h5", i, coils=coils, **o) for i, o in enumerate(options)}


def write_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def write_decathlon(root, modalities=("MRI",)):
    """Eight cases: a bright and a dark box in noise. Case 0 has half as many voxels along R, twice as long."""
    cases = []
    for i in range(8):
        rng, labels = np.random.default_rng(i), np.zeros((12, 10 + i, 6), np.float32)
        labels[2:6, 1:5, 1:4], labels[8:10, 5:9, 2:6] = 1, 2
        image = np.stack(
            [np.float32([100, 200, 20])[labels.astype(int)] + rng.normal(0, 5, labels.shape) for _ in modalities], -1
        )
        step = 2 if i == 0 else 1
        write_nifti(
            root / f"imagesTr/case_{i}.nii.gz", image[::step].squeeze().astype(np.int16), np.diag([step, 1, 1, 1])
        )
        write_nifti(root / f"labelsTr/case_{i}.nii.gz", labels[::step], np.diag([step, 1, 1, 1]))
        cases.append({"image": f"./imagesTr/case_{i}.nii.gz", "label": f"./labelsTr/case_{i}.nii.gz"})
    cases.append({"image": "./imagesTr/._case_0.nii.gz", "label": "./labelsTr/._case_0.nii.gz"})
    labels = {"0": "background", "1": "bright", "2": "dark"}
    (root / "dataset.json").write_text(
        json.dumps({"modality": dict(enumerate(modalities)), "labels": labels, "training": cases})
    )
    return root


def box(seed, values=(1,), dtype=np.uint8):
    """Hounsfield-like noise, and its label: for each of `values` a brighter box, off centre on every axis."""
    label = np.zeros((8, 10, 6), dtype)
    for place, value in enumerate(values):
        label[1 + 2 * place : 3 + 2 * place, 2 : 5 + seed % 2, 1:3] = value
    image = np.random.default_rng(seed).normal(30, 10, label.shape).round() + 100 * (label != 0)
    return image.astype(np.float32), label


def write_pairs(root, image="imagesTr/c{}.nii.gz", label="labelsTr/c{}.nii.gz", count=8, affine=None, **options):
    for i in range(count):
        for name, array in zip((image, label), box(i, **options), strict=True):
            write_nifti(root / name.format(i, i // 2), array, affine)
    return root


def listed(numbers):
    return [{"image": f"./imagesTr/c{i}.nii.gz", "label": f"./labelsTr/c{i}.nii.gz"} for i in numbers]


def describe(root, **fields):
    (root / "dataset.json").write_text(json.dumps(fields))
    return root


def write_series(folder, image, name="{}.dcm", series="1.2.3", patient=""):
    """A CT series from a SimpleITK image in Hounsfield units. The files' names do not follow the slices' order."""
    folder.mkdir(parents=True, exist_ok=True)
    writer, encoding = SimpleITK.ImageFileWriter(), locale.setlocale(locale.LC_CTYPE)
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for z, number in enumerate(np.random.default_rng(0).permutation(image.GetDepth())):
        plane = SimpleITK.Cast(image[:, :, z], SimpleITK.sitkFloat32)
        tags = {
            "0008|0060": "CT",
            "0020|000e": series,
            "0010|0020": patient,
            "0020|0032": "\\".join(f"{x:.6f}" for x in image.TransformIndexToPhysicalPoint((0, 0, z))),
            "0020|0037": "\\".join(f"{x:.8f}" for x in np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()),
            "0028|1052": "-1024",
            "0028|1053": "1",
            **{"0028|0100": "16", "0028|0101": "16", "0028|0102": "15", "0028|0103": "0"},
        }
        for key, value in tags.items():
            plane.SetMetaData(key, value)
        writer.SetFileName(str(folder / name.format(number)))
        writer.Execute(plane)
    locale.setlocale(locale.LC_CTYPE, encoding)  # GDCM's writer leaves the process in the C locale.
    return folder
