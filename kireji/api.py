"""The Python API. Everything in `__all__` is kept working from release to release."""

import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kireji import flags
from kireji.common import stopwatch
from kireji.common.config import setting
from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.augment.sample import Sample
from kireji.data.dataset import Dataset
from kireji.data.examples import Computed, InMemory
from kireji.data.folders.labels import LabelFolder, MultiLabelFolder, ValueFolder
from kireji.data.folders.masks import Decathlon, MaskFolder, ObjectFolder
from kireji.data.folders.readers import ImageReader, Reader, VolumeReader
from kireji.data.formats.images import Raster
from kireji.data.source import Source, Splits
from kireji.data.sources.arrays import Arrays
from kireji.data.sources.fake import FakeLabels, FakeMasks
from kireji.data.sources.fastmri import FastMRI
from kireji.data.sources.food101 import Food101
from kireji.data.sources.imagenet import ImageNet
from kireji.data.sources.indexed import HuggingFace, Indexed
from kireji.data.sources.mlperf import MLPerf
from kireji.data.sources.mnist import MNIST
from kireji.data.sources.pets import Pets
from kireji.data.sources.tfds import TFDS
from kireji.data.targets import Target
from kireji.data.unlabelled.folder import UnlabelledImages, UnlabelledVolumes
from kireji.experiments import get
from kireji.models.base import Model
from kireji.models.encoder import Encoder, Features
from kireji.models.layers.linear import conv, dense, dropout, upsample
from kireji.models.layers.norms import BatchNorm, layer_norm
from kireji.models.mae import MaskedAutoencoder
from kireji.models.mode import Mode
from kireji.models.resnet import ResNet
from kireji.models.stem_unetr import StemUNETR
from kireji.models.unetr import UNETR, Block, Decoder, Residual, Skips
from kireji.models.vit import ViT
from kireji.training import run
from kireji.training.checks import checked
from kireji.training.experiment import Experiment, Plan, Train
from kireji.training.hardware import runtime
from kireji.training.hardware.signals import Stopped
from kireji.training.inference.loading import load
from kireji.training.inference.trained import Trained
from kireji.training.objectives.base import Objective
from kireji.training.objectives.distillation import Distillation
from kireji.training.objectives.masked import Masked
from kireji.training.objectives.self_training import SelfTraining
from kireji.training.objectives.supervised import Supervised
from kireji.training.optimizer import Optimizer
from kireji.training.planning.classifier import ClassifierPlanner
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget, Draft, Planner
from kireji.training.planning.segmenter import ObjectPlanner, SegmentationPlanner
from kireji.training.resolve import planned, set_up
from kireji.training.run import Run
from kireji.training.tasks.autoencoding import Autoencoding
from kireji.training.tasks.base import Loss, Picture, Task
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.instances import Instances
from kireji.training.tasks.losses import BatchDice, CrossEntropy, DeepSupervision, Dice, Focal, Jaccard
from kireji.training.tasks.multi_label import MultiLabelClassification, SigmoidCrossEntropy
from kireji.training.tasks.reconstruction import L1, SSIM, Reconstruction
from kireji.training.tasks.regression import ScaledAbsoluteError, ScaledSquaredError, ValueRegression
from kireji.training.tasks.segmentation import Segmentation
from kireji.training.workdir import own_code

__all__ = [
    "get", "override", "setting", "train", "load", "dataset", "Run", "Trained", "UserError",
    "Experiment", "Train", "Optimizer", "Augment", "Sample", "Objective", "Supervised",
    "Source", "Splits", "InMemory", "Computed", "Indexed", "Target",
    "Model", "Mode", "UNETR", "ViT", "ResNet", "Encoder", "Features", "Decoder", "Skips", "Block", "Residual",
    "BatchNorm", "conv", "dense", "dropout", "layer_norm", "upsample",
    "Task", "Loss", "Picture", "Classification", "Segmentation", "Reconstruction",
    "CrossEntropy", "Focal", "Jaccard", "Dice", "L1", "SSIM",
    "FakeLabels", "FakeMasks", "Pets", "Food101", "ImageNet", "MLPerf", "MNIST", "TFDS", "HuggingFace",
    "LabelFolder", "MaskFolder", "Decathlon", "FastMRI",
    "MultiLabelFolder", "MultiLabelClassification", "SigmoidCrossEntropy",
    "ValueFolder", "ValueRegression", "ScaledSquaredError", "ScaledAbsoluteError",
    "StemUNETR", "BatchDice", "DeepSupervision",
    "SelfTraining", "Distillation", "Masked", "MaskedAutoencoder", "Autoencoding",
    "UnlabelledImages", "UnlabelledVolumes", "Arrays", "Reader", "ImageReader", "VolumeReader", "Raster",
    "Plan", "Planner", "SegmentationPlanner", "Draft", "Fingerprint", "ComputeBudget",
    "ObjectFolder", "Instances", "ObjectPlanner", "ClassifierPlanner",
]  # fmt: skip


def override(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """Returns a copy of an experiment with some keys changed, as flags change them.

    Args:
        experiment: The experiment to copy.
        changes: New values by dotted key. Text is parsed as a flag's is.

    Example:
        >>> kireji.override(kireji.get("vit_fake"), {"optimizer.learning_rate": 1e-4})
    """
    return flags.apply(experiment, dict(changes))


def train(
    experiment: Experiment,
    workdir: str | Path | None = None,
    *,
    devices: int | None = None,
    accept_changes: bool = False,
    run_code: bool | None = None,
) -> Run:
    """Trains an experiment, or resumes its run, as the command line does. An interrupt saves first.

    Args:
        experiment: What to train.
        workdir: The run's folder. By default it is named after the experiment.
        devices: How many devices to use. By default as many as the batch allows.
        accept_changes: Resume even if the settings or the data differ from the stored run's.
        run_code: Whether to run the code of a stored run or a teacher. By default, only if a run of yours wrote it.

    Example:
        >>> kireji.train(kireji.get("vit_fake"), "runs/first").summary["test/accuracy"]
    """
    stopwatch.restart()
    try:
        with own_code.allowed(run_code):
            return run.train(experiment, workdir, runtime.start(runtime.Hardware(devices)), accept_changes)
    except Stopped as stop:
        raise (KeyboardInterrupt() if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None


def dataset(experiment: Experiment) -> Dataset:
    """Opens an experiment's data. `.train(start=0)` and `.evaluation(split)` yield NumPy batches, unaugmented.

    Args:
        experiment: It gives the source, the batch sizes and the seed.

    Example:
        >>> batch = next(kireji.dataset(kireji.get("vit_fake")).train())
    """
    if experiment.is_unplanned:
        experiment = planned(checked(experiment), runtime.start())
    without_weights = replace(experiment, model=replace(experiment.model, pretrained="none"))
    return replace(set_up(without_weights).training_data, keys=True)
