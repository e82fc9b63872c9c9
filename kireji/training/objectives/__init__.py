"""An objective says what a step minimises. Importing one makes its kind known."""

from kireji.training.objectives import distillation, masked, self_training, supervised

__all__ = ["distillation", "masked", "self_training", "supervised"]
