"""UNETRs on MRI and CT. docs/experiments.md has what each scores."""

from kireji.data.augment import Augment
from kireji.data.folders.masks import Decathlon
from kireji.data.sources.fastmri import FastMRI
from kireji.models.encoder import Encoder
from kireji.models.unetr import UNETR
from kireji.training.experiment import Experiment, Train
from kireji.training.optimizer import Optimizer
from kireji.training.tasks.losses import CrossEntropy, Dice
from kireji.training.tasks.reconstruction import Reconstruction
from kireji.training.tasks.segmentation import Segmentation

_BY_DICE = Segmentation(losses=(CrossEntropy(), Dice()))


def unetr_hippocampus() -> Experiment:
    """The Decathlon's Task04_Hippocampus, with a small 3-D UNETR."""
    classes = ("background", "Anterior", "Posterior")
    return Experiment(
        data=Decathlon(size=(32, 48, 32), foreground=0.5, classes=classes, group_numbers=2),  # Left and right.
        model=UNETR(encoder=Encoder(patch=8, width=96, depth=3, heads=3, mlp=192)),
        task=_BY_DICE,
        augment=Augment(flip=(0,), rotate=8, zoom=0.08, brightness=0.1, contrast=0.15),
        optimizer=Optimizer(learning_rate=1e-2, encoder_learning_rate=1e-3, weight_decay=0.01, clip=1, beta2=0.99),
        train=Train(steps=2400, batch_size=2, best_metric="dice", log_every=50, eval_every=800),
    )


def unetr_msd() -> Experiment:
    """Any folder of volumes with labels, with the paper's 92.8M UNETR on 96³ patches."""
    return Experiment(
        data=Decathlon(),
        model=UNETR(encoder=Encoder(size="B", qkv_bias=False), norm="instance"),
        task=_BY_DICE,
        augment=Augment(rotate=15, zoom=0.15, brightness=0.1, contrast=0.15, noise=0.1),
        optimizer=Optimizer(learning_rate=1e-3, encoder_learning_rate=1e-4, weight_decay=1e-5, clip=1),
        train=Train(steps=20_000, batch_size=8, best_metric="dice", log_every=50, eval_every=1000),
    )


def unetr_fastmri() -> Experiment:
    """fastMRI reconstruction at acceleration 4, single-coil or multi-coil."""
    return Experiment(
        data=FastMRI(),
        model=UNETR(encoder=Encoder(patch=8, width=128, depth=3, heads=4), add_input=True),
        task=Reconstruction(),
        optimizer=Optimizer(learning_rate=3e-3, encoder_learning_rate=5e-4, weight_decay=0.01, clip=1),
        train=Train(epochs=20, batch_size=8),
    )
