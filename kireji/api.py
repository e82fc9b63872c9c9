"""The Python API. Everything in `__all__` is kept working from release to release."""

import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import stopwatch
from common.errors import UserError
from data.augment import Augment
from data.augment.sample import Sample
from data.dataset import Dataset
from data.examples import Computed, InMemory
from data.folders.labels import LabelFolder, MultiLabelFolder, ValueFolder
from data.folders.masks import MaskFolder
from data.source import Source, Splits
from data.sources.decathlon import Decathlon
from data.sources.fake import FakeLabels, FakeMasks
from data.sources.fastmri import FastMRI
from data.sources.food101 import Food101
from data.sources.imagenet import ImageNet
from data.sources.indexed import HuggingFace, Indexed
from data.sources.mlperf import MLPerf
from data.sources.mnist import MNIST
from data.sources.pets import Pets
from data.sources.tfds import TFDS
from data.unlabelled.sources import UnlabelledImages, UnlabelledVolumes
from experiments import get
from kireji import flags
from models.base import Model
from models.decoder import Block, Decoder, Residual, Skips
from models.encoder import Encoder, Features
from models.layers.linear import conv, dense, dropout, upsample
from models.layers.norms import BatchNorm, layer_norm
from models.mae import MaskedAutoencoder
from models.mode import Mode
from models.resnet import ResNet
from models.stem_unetr import StemUNETR
from models.unetr import UNETR
from models.vit import ViT
from training import run
from training.checks import checked
from training.experiment import Experiment, Train
from training.hardware import runtime
from training.hardware.signals import Stopped
from training.inference.loading import load
from training.inference.trained import Trained
from training.objectives.base import Objective
from training.objectives.distillation import Distillation
from training.objectives.masked import Masked
from training.objectives.self_training import SelfTraining
from training.objectives.supervised import Supervised
from training.optimizer import Optimizer
from training.planning.planner import planned
from training.resolve import set_up
from training.run import Run
from training.tasks.autoencoding import Autoencoding
from training.tasks.base import Loss, Picture, Task
from training.tasks.classification import Classification
from training.tasks.losses import BatchDice, CrossEntropy, DeepSupervision, Dice, Focal, Jaccard
from training.tasks.multi_label import MultiLabelClassification, SigmoidCrossEntropy
from training.tasks.reconstruction import L1, SSIM, Reconstruction
from training.tasks.regression import ScaledAbsoluteError, ScaledSquaredError, ValueRegression
from training.tasks.segmentation import Segmentation
from training.workdir import own_code

__all__ = [
    "get", "override", "train", "load", "dataset", "Run", "Trained", "UserError",
    "Experiment", "Train", "Optimizer", "Augment", "Sample", "Objective", "Supervised",
    "Source", "Splits", "InMemory", "Computed", "Indexed",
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
    "UnlabelledImages", "UnlabelledVolumes",
]  # fmt: skip


def override(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """A copy with dotted keys changed, as flags change them: `{"optimizer.learning_rate": 1e-4}`."""
    return flags.apply(experiment, dict(changes))


def train(
    experiment: Experiment,
    workdir: str | Path | None = None,
    *,
    devices: int | None = None,
    accept_changes: bool = False,
    run_code: bool = True,
) -> Run:
    """Trains, or resumes `workdir`, as the command line does. An interrupt saves first."""
    stopwatch.restart()
    try:
        with own_code.allowed(run_code):
            return run.train(experiment, workdir, runtime.start(runtime.Hardware(devices)), accept_changes)
    except Stopped as stop:
        raise (KeyboardInterrupt() if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None


def dataset(experiment: Experiment) -> Dataset:
    """The run's data. `.train(start=0)` and `.evaluation(split)` yield NumPy batches, before augmentation."""
    if experiment.is_unplanned:
        experiment = planned(checked(experiment), runtime.start())
    without_weights = replace(experiment, model=replace(experiment.model, pretrained="none"))
    return replace(set_up(without_weights).training_data, keys=True)
