"""Encoders from inputs without labels. docs/unlabelled.md has what they are worth."""

from kireji.data.augment import Augment
from kireji.data.unlabelled.folder import UnlabelledImages
from kireji.models.mae import MaskedAutoencoder
from kireji.training.experiment import Experiment, Train
from kireji.training.objectives.masked import Masked
from kireji.training.optimizer import Optimizer
from kireji.training.tasks.autoencoding import Autoencoding


def vit_mae() -> Experiment:
    """Masked pretraining of a ViT-S/16 on any folder of images or volumes. Its workdir serves as --model.pretrained."""
    return Experiment(
        data=UnlabelledImages(),
        model=MaskedAutoencoder(),
        task=Autoencoding(),
        objective=Masked(),
        augment=Augment(flip=(1,), crop_area=0.3),
        optimizer=Optimizer(learning_rate=1e-3, weight_decay=0.05, beta2=0.95, clip=1),
        train=Train(epochs=400, batch_size=64, log_every=50),
    )
