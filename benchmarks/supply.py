"""Sets the host's rate of batches against what an H100 would consume: python -m benchmarks.supply --help"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import tyro
from tabulate import tabulate

import kireji
from kireji.common.console import quiet
from kireji.training.checks import checked
from kireji.training.hardware import flops, runtime
from kireji.training.planning import rules
from kireji.training.planning.planner import named_budget
from kireji.training.resolve import planned, set_up

MFU, SECONDS = 0.4, 3
CASES = {
    "unetr_pets": ("unetr_pets", "oxford_iiit_pet", {"train.batch_size": 64}),
    "unetr_auto in 2-D": ("unetr_auto", "Dataset027_ACDC", {"data.group_pattern": r"patient\d+"}),
    "unetr_auto in 3-D": ("unetr_auto", None, {}),
    "vit_imagenet": ("vit_imagenet", "imagenet", {"train.batch_size": 256}),
}
"""Each with its experiment, folder and keys. Plans are for an hour of an H100."""


@dataclass(frozen=True)
class Options:
    data: Path
    """The folder that holds the datasets."""
    case: str | None = None
    """Measure only this case, and print its rate, its demand and the shape of a batch."""


def write_volumes(folder: Path) -> None:
    radius = np.linalg.norm(np.indices((176,) * 3, np.float32) - 88, axis=0)
    for number in range(5):
        mask = (radius < 10 + number).astype(np.uint8)
        image = np.random.default_rng(number).integers(1, 200, mask.shape, np.int16) + 100 * mask
        for name, array in (("imagesTr", image), ("labelsTr", mask)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), folder / name / f"case_{number}.nii")


def measure(case: str, data: Path) -> None:
    name, folder, keys = CASES[case]
    experiment = kireji.override(kireji.get(name), keys | {"data.dir": str(data / (folder or ""))})
    if experiment.is_unplanned:
        experiment = kireji.override(experiment, {"train.minutes": 60})
        experiment = planned(checked(experiment), runtime.start(), named_budget(60, "H100"))
        if size := rules.ENCODERS.get(experiment.model.pretrained):  # Its size is enough, so nothing is downloaded.
            experiment = kireji.override(experiment, {"model.pretrained": "none", "model.encoder.size": size[1].size})
    setup = set_up(experiment)
    batches = setup.dataset.train()
    *_, batch = itertools.islice(batches, 3)
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        count += len(next(batches)["inputs"])
    demand = MFU * flops.peak_of("H100") / flops.step_flops(setup.network)
    print(count / seconds, demand, "×".join(map(str, batch["inputs"].shape)), flush=True)


def main(options: Options) -> None:
    if options.case:
        with quiet():
            measure(options.case, options.data)
        os._exit(0)  # The readers are still at work.
    cores, rows = sorted(os.sched_getaffinity(0)), []
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(cores)]
    with tempfile.TemporaryDirectory() as volumes:
        write_volumes(Path(volumes))
        for case, (_, folder, _) in CASES.items():
            row = {"Recipe": case}
            for count in counts:
                command = ["taskset", "-c", ",".join(map(str, cores[:count])), sys.executable, "-m", __spec__.name]
                flags = ["--case", case, "--data", str(options.data if folder else volumes)]
                rate, demand, shape = subprocess.check_output([*command, *flags], text=True).split()
                row |= {
                    "Batch": shape,
                    "An H100 takes": f"{float(demand):,.0f}",
                    f"{count} cores": f"{float(rate):,.0f}",
                }
            rows.append(row)
    print("Examples a second:\n\n" + tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main(tyro.cli(Options))
