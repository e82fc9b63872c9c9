"""Writes a table of ACDC's phases and left-ventricle volumes, from its masks: python acdc_table.py DATASET TABLE.csv"""

import csv
import sys
from pathlib import Path

import nibabel
import numpy as np

CAVITY = 3


def main(dataset: Path, table: Path) -> None:
    with table.open("w", newline="") as file:
        writer, previous = csv.writer(file), None
        writer.writerow(["file", "phase", "millilitres"])
        for path in sorted(dataset.glob("labelsTr/*.nii.gz")):  # A patient's first frame is the end of diastole.
            mask, case = nibabel.load(path), path.name.removesuffix(".nii.gz")
            volume = np.sum(np.asarray(mask.dataobj) == CAVITY) * np.prod(mask.header.get_zooms()) / 1000
            patient = case.partition("_")[0]
            writer.writerow([f"{case}_0000", "systole" if patient == previous else "diastole", f"{volume:.1f}"])
            previous = patient


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
