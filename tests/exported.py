"""Writes small folders as scanners, viewers and labelling tools export them. All data is generated."""

import json
import locale

import numpy as np
from PIL import Image

N, H, W = 10, 64, 64


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save(array, path, **options):
    Image.fromarray(array).save(made(path), **options)


def tiff(array, path, **options):
    import tifffile

    tifffile.imwrite(made(path), array, **options)


def spots(i, h=H, w=W):
    """Discs of radius 4, about five to each 64 x 64 pixels."""
    rng, (y, x) = np.random.default_rng(i), np.mgrid[:h, :w]
    mask = np.zeros((h, w), bool)
    for cy, cx in rng.uniform(0, (h, w), (5 * h * w // 4096, 2)):
        mask |= (y - cy) ** 2 + (x - cx) ** 2 < 16
    return mask


def grey(i, h=H, w=W):
    """Floats in [0, 1]: noise, brighter on spots(i)."""
    return np.random.default_rng(i + 1000).uniform(0.1, 0.4, (h, w)) + 0.5 * spots(i, h, w)


def photo(i, h=H, w=W):
    return (grey(i, h, w)[..., None] * (255, 230, 200)).astype(np.uint8)


def binary(i, h=H, w=W):
    return spots(i, h, w).astype(np.uint8) * 255


def geo(east=500_000.0, north=4_200_000.0, metres=10.0, nodata=None):
    """GeoTIFF tags for UTM zone 33 north."""
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (metres, metres, 0.0)), (33922, "d", 6, (0, 0, 0, east, north, 0)), (34735, "H", 16, keys)]
    return tags + ([] if nodata is None else [(42113, "s", 0, str(nodata))])


def volume(i, shape=(24, 24, 20)):
    """Hounsfield values: air, a body, and two organs. The label has 1 for the larger organ and 2 for the smaller."""
    label = np.zeros(shape, np.uint8)
    label[4 + i % 2 : 12, 5:15, 4:14] = 1
    label[14:19, 8 + i % 3 : 14, 6:12] = 2
    image = np.full(shape, -1000.0)
    image[2:-2, 2:-2] = -60
    image += np.array([0, 160, 280])[label] + np.random.default_rng(i).normal(0, 10, shape)
    return image.astype(np.int16), label


def nii(array, path):
    import nibabel

    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), made(path))


def nrrd(array, path, origin=(0, 0, 0), **fields):
    """`array` is [x, y, z], or [x, y, z, layers]."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(array.swapaxes(0, 2)), isVector=array.ndim == 4)
    image.SetOrigin(tuple(map(float, origin)))
    for key, value in fields.items():
        image.SetMetaData(key, str(value))
    SimpleITK.WriteImage(image, str(made(path)), useCompression=True)


def segments(*named):
    """The header fields of a 3D Slicer segmentation, from (name, value, layer) for each segment."""
    fields = {"Segmentation_MasterRepresentation": "Binary labelmap"}
    for n, (name, value, layer) in enumerate(named):
        own = {"ID": f"Segment_{n + 1}", "Name": name, "LabelValue": value, "Layer": layer}
        fields |= {f"Segment{n}_{key}": text for key, text in own.items()}
    return fields


def dicom(plane, path, position=(0, 0, 0), cosines=(1, 0, 0, 0, 1, 0), number=1, modality="CT", series="1.2.3.4.5"):
    """One slice, from `plane` as [rows, columns], with pixels of 1 mm."""
    import SimpleITK

    image, spelled = SimpleITK.GetImageFromArray(plane), lambda values: "\\".join(f"{v:.6f}" for v in values)
    tags = {
        "0008|0060": modality,
        "0020|000d": "1.2.3.4",
        "0020|000e": series,
        "0008|0018": f"{series}.{number}",
        "0020|0013": str(number),
        "0020|0032": spelled(position),
        "0020|0037": spelled(cosines),
    }
    for key, value in tags.items():
        image.SetMetaData(key, value)
    writer = SimpleITK.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    writer.SetFileName(str(made(path)))
    encoding = locale.setlocale(locale.LC_CTYPE)
    writer.Execute(image)
    locale.setlocale(locale.LC_CTYPE, encoding)  # GDCM's writer leaves the process in the C locale.


def ct_cases(root):
    for i in range(N):
        image, label = volume(i)
        nii(image, root / f"imagesTr/case{i}_0000.nii.gz")
        nii(label, root / f"labelsTr/case{i}.nii.gz")
    labels = {"background": 0, "liver": 1, "spleen": 2}
    fields = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": N, "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(fields))


def slicer_segment_order(root):
    """3D Slicer segmentations; the liver is value 1 in odd files and 2 in even ones, as each header says."""
    for i in range(N):
        image, label = volume(i)
        names = ("liver", "spleen") if i % 2 else ("spleen", "liver")
        label = label if i % 2 else np.array([0, 2, 1], np.uint8)[label]
        nrrd(image, root / f"images/case{i}.nrrd")
        nrrd(label, root / f"labels/case{i}.seg.nrrd", **segments((names[0], 1, 0), (names[1], 2, 0)))


def slicer_cropped_extent(root):
    """Slicer labels cropped to their segments, on the image's grid, with their own origin."""
    for i in range(N):
        image, label = volume(i)
        nrrd(image, root / f"images/case{i}.nrrd")
        fields = segments(("liver", 1, 0), ("spleen", 2, 0)) | {"Segmentation_ReferenceImageExtentOffset": "4 5 4"}
        nrrd(label[4:19, 5:15, 4:14], root / f"labels/case{i}.nrrd", origin=(4, 5, 4), **fields)


def labelme_folder_each(root):
    """A folder for each image, whose own label_names.txt numbers only the classes in that image."""
    for i in range(N):
        names = [["cat"], ["dog"], ["cat", "dog"]][i % 3]
        label = np.zeros((H, W), np.uint8)
        for value, name in enumerate(names, 1):
            label[slice(4, 24) if name == "cat" else slice(36, 60), 8:40] = value
        save(photo(i), root / f"{i}_json/img.png")
        mask = Image.fromarray(label)
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        mask.save(root / f"{i}_json/label.png")
        (root / f"{i}_json/label_names.txt").write_text("\n".join(["_background_", *names]) + "\n")


def imagej_inverting_lut(root):
    """ImageJ masks with an inverting table: objects are stored as 255 in a min-is-white TIFF."""
    for i in range(N):
        save(photo(i), root / f"images/{i}.png")
        options = {"photometric": "miniswhite", "description": "ImageJ=1.54f\n", "metadata": None}
        tiff(binary(i), root / f"masks/{i}.tif", **options)


def ink_on_transparency(root):
    """Black drawings on a transparent ground, as a canvas or a tablet saves them."""
    for name in ("cross", "ring"):
        for i in range(N):
            y, x = np.mgrid[:H, :W] - 28 - i
            ink = (abs(y) < 2) | (abs(x) < 2) if name == "cross" else abs(np.hypot(y, x) - 15) < 2
            drawing = np.zeros((H, W, 4), np.uint8)
            drawing[..., 3] = 255 * ink
            save(drawing, root / f"{name}/{i}.png")


def nodata_is_scored(root):
    """The right 37.5% of each GeoTIFF is declared no-data, and the masks go on beneath it."""
    for i in range(N):
        scene = (grey(i) * 4000).astype(np.int16)
        scene[:, 40:] = -9999
        tiff(scene, root / f"images/{i}.tif", extratags=geo(nodata=-9999))
        tiff(binary(i) // 255, root / f"masks/{i}.tif", extratags=geo())


def ct_not_hounsfield(root):
    """New CT stored as HU + 1024, and as 0 to 1, for a run trained in HU."""
    ct_cases(root / "data")
    image, label = volume(99)
    nii(image, root / "new/hounsfield.nii.gz")
    nii(image + 1024, root / "new/offset.nii.gz")
    nii((image.clip(-175, 250) + 175).astype(np.float32) / 425, root / "new/unit_range.nii.gz")
    nii(label, root / "truth.nii.gz")


def localizer_in_series(root):
    """One localizer, 0.dcm, lies in the series."""
    ct_cases(root / "data")
    planes = volume(99)[0].T
    for k, plane in enumerate(planes):
        dicom(plane, root / f"new/abdomen/{k + 1}.dcm", (0, 0, k), number=k + 2)
    dicom(planes[0], root / "new/abdomen/0.dcm", (0, 12, 30), (1, 0, 0, 0, 0, -1))


def index_file_in_series(root):
    """A scanner's export: slices named I10, I20, ... beside an index named DIRFILE."""
    ct_cases(root / "data")
    for k, plane in enumerate(volume(99)[0].T):
        dicom(plane, root / f"new/S2010/I{10 * k + 10}", (0, 0, k), number=k + 1)
    # Only a file header, of the class "media storage directory".
    meta = b"\2\0\2\0UI\x14\x001.2.840.10008.1.3.10" + b"\2\0\x10\0UI\x14\x001.2.840.10008.1.2.1\0"
    length = b"\2\0\0\0UL\4\0" + len(meta).to_bytes(4, "little")
    (root / "new/S2010/DIRFILE").write_bytes(bytes(128) + b"DICM" + length + meta + b"\4\0\x30\x11CS\2\0A ")


def radiographs_in_dicom(root):
    """One 12-bit DICOM radiograph for each row of a table."""
    rows = ["image_id,label"]
    for i in range(N):
        dicom((grey(i) * 4095).astype(np.uint16), root / f"images/p{i}.dcm", modality="DX", series=f"1.2.3.4.{i + 1}")
        rows.append(f"p{i},{('normal', 'opacity')[i % 2]}")
    (root / "labels.csv").write_text("\n".join(rows) + "\n")


def yolo_polygons(root):
    """YOLO polygons in text files, with data.yaml."""
    for i in range(N):
        split = "train" if i < 8 else "val"
        save(photo(i), root / f"images/{split}/{i}.jpg")
        made(root / f"labels/{split}/{i}.txt").write_text(f"{i % 2} 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5\n")
    (root / "data.yaml").write_text("path: .\ntrain: images/train\nval: images/val\nnames:\n  0: crack\n  1: rust\n")


def file_for_each_organ(root):
    """A binary volume for each organ, as TotalSegmentator writes them."""
    for i in range(N):
        image, label = volume(i)
        nii(image, root / f"s{i:04}/ct.nii.gz")
        for value, name in enumerate(("liver", "spleen"), 1):
            nii((label == value).astype(np.uint8), root / f"s{i:04}/segmentations/{name}.nii.gz")


def file_for_each_nucleus(root):
    """A folder for each image, with a mask file for each nucleus."""
    for i in range(N):
        save(photo(i), root / f"f{i}/images/f{i}.png")
        for n in range(3):
            mask = np.zeros((H, W), np.uint8)
            mask[8 + 16 * n : 16 + 16 * n, 10 + i : 18 + i] = 255
            save(mask, root / f"f{i}/masks/{np.random.default_rng([i, n]).bytes(6).hex()}.png")


def second_lesion_mask(root):
    """x_mask.png and, for a second lesion, x_mask_1.png."""
    for i in range(N):
        save(photo(i), root / f"benign/benign ({i}).png")
        for n, suffix in enumerate(("_mask", "_mask_1")[: 1 + (i < 3)]):
            mask = np.zeros((H, W), bool)
            mask[8 + 32 * n : 24 + 32 * n, 16:32] = True
            save(mask, root / f"benign/benign ({i}){suffix}.png")


def label_studio_polygons(root):
    """Label Studio's JSON export, with polygons in per cent."""
    tasks = []
    for i in range(N):
        save(photo(i), root / f"images/{i:08x}-part{i}.jpg")
        value = {"points": [[25, 25], [75, 25], [75, 50], [25, 50]], "polygonlabels": [("crack", "rust")[i % 2]]}
        shape = {
            "type": "polygonlabels",
            "from_name": "label",
            "to_name": "image",
            "value": value,
            "original_width": W,
            "original_height": H,
        }
        image = f"/data/upload/1/{i:08x}-part{i}.jpg"
        tasks.append({"id": i + 1, "data": {"image": image}, "annotations": [{"id": i + 1, "result": [shape]}]})
    (root / "project-1.json").write_text(json.dumps(tasks))


def tiff_stacks(root):
    """nnU-Net's 3-D TIFF layout, with spacing in JSON files."""
    for i in range(N):
        image, label = volume(i)
        tiff((image.T + 1100).astype(np.uint16), root / f"imagesTr/cell{i}_0000.tif")
        tiff(label.T, root / f"labelsTr/cell{i}.tif")
        for folder in ("imagesTr", "labelsTr"):
            (root / f"{folder}/cell{i}.json").write_text('{"spacing": [2.0, 0.5, 0.5]}')
    labels = {"background": 0, "cell": 1, "nucleus": 2}
    fields = {"channel_names": {"0": "dapi"}, "labels": labels, "numTraining": N, "file_ending": ".tif"}
    (root / "dataset.json").write_text(json.dumps(fields))


def table_without_header(root):
    """A list of path and label, parted by spaces, with no header."""
    for i in range(N):
        save(photo(i), root / f"images/cell{i}.png")
    (root / "labels.csv").write_text("".join(f"images/cell{i}.png  {i % 2}\n" for i in range(N)))


def matlab_masks(root):
    """Masks as MATLAB structures, with 1 for background and 2 for the object."""
    from scipy.io import savemat

    for i in range(N):
        save(photo(i), root / f"image/{i:03}.jpg")
        savemat(made(root / f"groundTruth/{i:03}.mat"), {"groundTruth": {"Segmentation": spots(i) + np.uint8(1)}})
