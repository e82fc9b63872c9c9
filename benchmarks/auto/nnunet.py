"""nnU-Net v2's 2-D plan, with its schedule cut to the clock: python nnunet.py FOLDER CLASSES MINUTES"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
import torch

DATASET = "Dataset001_Benchmark"


def write_raw(folder: Path, classes: int) -> dict[str, list[str]]:
    """The splits in nnU-Net's layout. Returns each split's cases."""
    raw, cases = folder / "raw" / DATASET, {}
    for split, ending in {"train": "Tr", "valid": "Tr", "test": "Ts"}.items():
        for path in sorted((folder / split).glob("*.npz")):
            example, case = np.load(path), f"{split}_{path.stem}"
            cases.setdefault(split, []).append(case)
            inputs = example["inputs"][..., 0].astype(np.float32)
            arrays = {f"images{ending}/{case}_0000": inputs, f"labels{ending}/{case}": example["targets"]}
            for name, array in arrays.items():
                volume = SimpleITK.GetImageFromArray(array.T)
                volume.SetSpacing(example["spacing"].tolist())
                (raw / name).parent.mkdir(parents=True, exist_ok=True)
                SimpleITK.WriteImage(volume, str(raw / f"{name}.nii.gz"))
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0} | {f"class_{label}": label for label in range(1, classes)},
        "numTraining": len(cases["train"]) + len(cases["valid"]),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    return cases


def train(folder: Path, cases: dict[str, list[str]], seconds: float) -> Any:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=("2d",), num_processes=(1,))
    split = {"train": cases["train"], "val": cases["valid"]}
    (folder / "preprocessed" / DATASET / "splits_final.json").write_text(json.dumps([split]))
    os.environ.update(nnUNet_n_proc_DA="0")  # Planning needs a process, and training has no core to spare for one.
    trainer = get_trainer_from_args(DATASET, "2d", 0, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    began = time.monotonic()
    while (done := (time.monotonic() - began) / seconds) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - done) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
    return trainer


def predict(trainer: Any, folder: Path, cases: list[str]) -> None:
    """Without mirroring, which on a CPU would take longer than the training did."""
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    plans = trainer.plans_manager, trainer.configuration_manager
    weights = [trainer.network.state_dict()]
    predictor.manual_initialization(trainer.network, *plans, weights, trainer.dataset_json, "nnUNetTrainer", None)
    (folder / "predicted").mkdir(exist_ok=True)
    for case in cases:
        image, properties = SimpleITKIO().read_images([str(folder / "raw" / DATASET / f"imagesTs/{case}_0000.nii.gz")])
        mask = predictor.predict_single_npy_array(image, properties)
        np.save(folder / "predicted" / case.removeprefix("test_"), mask.T.astype(np.uint8))


def main(folder: Path, classes: int, minutes: float) -> None:
    # nnU-Net reads these as it is imported.
    os.environ.update({f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_compile="false")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    cases = write_raw(folder, classes)
    predict(train(folder, cases, 60 * minutes), folder, cases["test"])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]), float(sys.argv[3]))
