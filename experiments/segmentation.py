"""UNETRs on photographs, and one for any data. docs/experiments.md has what each scores."""

from dataclasses import replace

from kireji.data.augment import Augment
from kireji.data.folders.masks import MaskFolder, ObjectFolder
from kireji.data.sources.fake import FakeMasks
from kireji.data.sources.pets import Pets
from kireji.models.encoder import Encoder
from kireji.models.stem_unetr import StemUNETR
from kireji.models.unetr import UNETR
from kireji.training.experiment import Experiment, Plan, Train
from kireji.training.optimizer import Optimizer
from kireji.training.planning.segmenter import ObjectPlanner
from kireji.training.tasks.instances import Instances
from kireji.training.tasks.losses import CrossEntropy, DeepSupervision
from kireji.training.tasks.segmentation import Segmentation

DINOV2 = "facebook/dinov2-small"


def unetr_fake() -> Experiment:
    """A tiny UNETR on generated shapes. It downloads nothing."""
    return Experiment(
        data=FakeMasks(size=(32, 32)),
        model=UNETR(encoder=Encoder(patch=4, width=32, depth=2, heads=2), features=8),
        task=Segmentation(background=1),
        augment=Augment(flip=(1,)),
        optimizer=Optimizer(learning_rate=1e-2),
        train=Train(steps=200, batch_size=16),
    )


def unetr_pets() -> Experiment:
    """Oxford-IIIT Pet at 256×256: a DINOv2-small encoder with its last blocks fine-tuned, and a batch-norm decoder."""
    muon = Optimizer(name="muon", learning_rate=7e-3, schedule="linear", weight_decay=0.01, clip=1, muon_encoder=False)
    return Experiment(
        data=Pets(),
        model=UNETR(pretrained=DINOV2, stride=2),
        task=Segmentation(background=1),
        augment=Augment(flip=(1,), rotate=15, zoom=0.2, shift=0.08, brightness=0.2, contrast=0.2, saturation=0.2),
        optimizer=replace(muon, encoder_learning_rate=5e-5, frozen_blocks=8),
        train=Train(epochs=10, batch_size=4),
    )


def unetr_pets_small() -> Experiment:
    """The same for a laptop: smaller inputs, a frozen encoder and a fixed number of steps."""
    return replace(
        unetr_pets(),
        data=Pets(size=(192, 192)),
        optimizer=Optimizer(learning_rate=1e-2, encoder_learning_rate=0, weight_decay=0.01, clip=1),
        train=Train(steps=180, batch_size=4, eval_every=60),
    )


def unetr_pets_scratch() -> Experiment:
    """The JAX AI Stack tutorial's 87.7M network and recipe, with no pretraining."""
    return Experiment(
        data=Pets(),
        model=UNETR(encoder=Encoder(size="B", heads=4, qkv_bias=False), norm="instance"),
        task=Segmentation(background=1),
        augment=Augment(flip=(1,), rotate=35, crop_area=0.7, brightness=0.2, contrast=0.2),
        optimizer=Optimizer(name="adam", learning_rate=3e-3, schedule="linear", warmup=0),
        train=Train(epochs=50, batch_size=72, eval_batch_size=8),
    )


def unetr_folder() -> Experiment:
    """Your own images/ and masks/, with a DINOv2-small encoder."""
    base = unetr_pets_small()
    return replace(base, data=MaskFolder(), task=Segmentation(), train=Train(steps=500, batch_size=4))


def unetr_auto() -> Experiment:
    """Your own images or volumes with masks, planned from the data, the device and --train.minutes."""
    return Experiment(
        data=MaskFolder(),
        model=StemUNETR(deep_supervision=True),
        task=Segmentation(losses=(CrossEntropy(), DeepSupervision())),
        optimizer=Optimizer(name="muon", schedule="linear", weight_decay=0.05, clip=1, beta2=0.99),
        train=Train(best_metric="dice", log_every=50),
        plan=Plan(auto=True),
    )


def unetr_instances() -> Experiment:
    """Your own images or volumes with masks of objects, to count and outline them. It is planned like unetr_auto."""
    return replace(
        unetr_auto(),
        data=ObjectFolder(),
        task=Instances(losses=(CrossEntropy(), DeepSupervision())),
        train=Train(log_every=50),
        plan=Plan(auto=True, planner=ObjectPlanner()),
    )
