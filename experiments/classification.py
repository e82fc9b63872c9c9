"""ViTs, and a ResNet, on labelled images. docs/experiments.md has what each scores."""

from dataclasses import replace

from kireji.data.augment import Augment
from kireji.data.folders.labels import LabelFolder, MultiLabelFolder, ValueFolder
from kireji.data.sources.fake import FakeLabels
from kireji.data.sources.food101 import Food101
from kireji.data.sources.imagenet import ImageNet
from kireji.data.sources.indexed import HuggingFace
from kireji.data.sources.mlperf import MLPerf
from kireji.data.sources.mnist import MNIST
from kireji.data.sources.tfds import TFDS
from kireji.experiments.segmentation import DINOV2
from kireji.models.encoder import Encoder
from kireji.models.resnet import ResNet
from kireji.models.vit import ViT
from kireji.training.experiment import Experiment, Plan, Train
from kireji.training.optimizer import Optimizer
from kireji.training.planning.classifier import ClassifierPlanner
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.multi_label import MultiLabelClassification
from kireji.training.tasks.regression import ValueRegression

VIT_B16 = "google/vit-base-patch16-224"
_BY_EPOCHS = Train(epochs=5, batch_size=32)
_MLPERF = MLPerf(random_crop=0.05, centre_crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def vit_fake() -> Experiment:
    """A tiny ViT on generated shapes. It downloads nothing."""
    return Experiment(
        data=FakeLabels(),
        model=ViT(encoder=Encoder(patch=8, width=32, depth=2, heads=2), pool="mean"),
        task=Classification(),
        augment=Augment(flip=(1,)),
        optimizer=Optimizer(learning_rate=3e-3),
        train=Train(steps=200, batch_size=32),
    )


def vit_mnist() -> Experiment:
    """A small ViT on MNIST, from scratch."""
    return Experiment(
        data=MNIST(),
        model=ViT(encoder=Encoder(patch=7, width=64, depth=4, heads=4, mlp=128, positions="sincos"), pool="mean"),
        task=Classification(),
        augment=Augment(rotate=10, zoom=0.1, shift=0.05, label_smoothing=0.1),
        optimizer=Optimizer(learning_rate=3e-3, weight_decay=0.05, clip=1, warmup=0.1, beta2=0.99),
        train=Train(steps=5000, batch_size=64, eval_batch_size=256, log_every=100),
    )


def vit_folder() -> Experiment:
    """Your own images, a folder a class or a CSV of labels, with a DINOv2-small encoder."""
    return Experiment(
        data=LabelFolder(),
        model=ViT(pretrained=DINOV2),
        task=Classification(),
        augment=Augment(flip=(1,), crop_area=0.5, brightness=0.2, contrast=0.2),
        optimizer=Optimizer(learning_rate=2e-3, encoder_learning_rate=5e-6, weight_decay=0.01, clip=1, warmup=0.1),
        train=Train(steps=300, batch_size=16),
    )


def vit_auto() -> Experiment:
    """Your own images or volumes with classes, labels or numbers, planned from the data and --train.minutes."""
    return Experiment(
        data=LabelFolder(),
        model=ViT(pool="blocks"),
        task=Classification(),
        optimizer=Optimizer(schedule="linear", weight_decay=0.05, clip=1, warmup=0.1, beta2=0.99),
        train=Train(log_every=50),
        plan=Plan(auto=True, planner=ClassifierPlanner()),
    )


def vit_multilabel() -> Experiment:
    """Your own images, with a table of any number of labels each, and a DINOv2-small encoder."""
    base = vit_folder()
    # A tight crop would cut away what a label names.
    augment = replace(base.augment, crop_area=0.85)
    return replace(base, data=MultiLabelFolder(), task=MultiLabelClassification(), augment=augment)


def vit_regression() -> Experiment:
    """Your own images, with a table of one or more numbers each, and a DINOv2-small encoder."""
    # No augmentation is safe for every quantity: a flip changes an angle, a crop a size, and brightness a density.
    return replace(vit_folder(), data=ValueFolder(), task=ValueRegression(), augment=Augment())


def vit_tfds() -> Experiment:
    """Any TFDS image dataset, by --data.name, with a DINOv2-small encoder."""
    base = vit_folder()
    return replace(
        base,
        data=TFDS(random_crop=0.5, centre_crop=0.875),
        augment=replace(base.augment, crop_area=1),
        train=_BY_EPOCHS,
    )


def vit_hugging_face() -> Experiment:
    """A Hugging Face dataset on disk, read through Grain, with a DINOv2-small encoder."""
    return replace(vit_folder(), data=HuggingFace(), train=_BY_EPOCHS)


def vit_food101() -> Experiment:
    """The first 20 classes of Food-101, fine-tuning an ImageNet ViT-B/16."""
    return Experiment(
        data=Food101(num_classes=20, random_crop=0.7),
        model=ViT(pretrained=VIT_B16),
        task=Classification(),
        augment=Augment(flip=(1,), brightness=0.2, contrast=0.2, saturation=0.2),
        optimizer=Optimizer(
            learning_rate=2e-3, encoder_learning_rate=5e-5, frozen_blocks=10, schedule="linear", clip=1
        ),
        train=Train(epochs=1, batch_size=8, eval_batch_size=4, eval_every=500, log_every=10),
    )


def vit_imagenet() -> Experiment:
    """ViT-S/16 on ImageNet from scratch, by big_vision's 90-epoch recipe (arXiv 2205.01580)."""
    return Experiment(
        data=ImageNet(random_crop=0.08, centre_crop=0.875),
        model=ViT(encoder=Encoder(size="S", positions="sincos", gelu="tanh"), pool="mean", mlp_head=True),
        task=Classification(),
        augment=Augment(flip=(1,), randaugment=2, randaugment_magnitude=10, mixup=0.2),
        optimizer=Optimizer(learning_rate=1e-3, weight_decay=0.1, warmup=0.089, clip=1),  # 10,000 of 112,600 steps.
        train=Train(epochs=90, batch_size=1024, log_every=50, eval_every=2500),
    )


def vit_imagenet_pretrained() -> Experiment:
    """google/vit-base-patch16-224 with its own head and preprocessing, to evaluate or to tune further."""
    return Experiment(
        data=ImageNet(random_crop=0.5),
        model=ViT(pretrained=VIT_B16),
        task=Classification(),
        augment=Augment(flip=(1,)),
        optimizer=Optimizer(learning_rate=1e-5, clip=1),
        train=Train(epochs=1, batch_size=64, eval_batch_size=40, log_every=50),
    )


def vit_mlperf() -> Experiment:
    """ViT-S/16 on MLPerf's ImageNet shards and preprocessing."""
    base = vit_imagenet()
    return replace(base, data=_MLPERF, augment=Augment(flip=(1,), label_smoothing=0.1))


def resnet_mlperf() -> Experiment:
    """ResNet-50 v1.5 with synchronised batch norm on MLPerf's ImageNet shards."""
    optimizer = Optimizer(name="sgd", learning_rate=0.4, nesterov=True, weight_decay=1e-4, warmup=0.055)
    return replace(vit_mlperf(), model=ResNet(), optimizer=optimizer)
