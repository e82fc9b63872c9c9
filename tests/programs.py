"""Shares compiled train and evaluation steps between the tests of one process.

Tracing, lowering and loading a tiny model's step take far longer than running it, and many tests run the same one.
"""

import inspect
from collections import OrderedDict
from dataclasses import replace

from kireji.common.parts import has_own_parts
from kireji.training.evaluation import Evaluator
from kireji.training.experiment import Plan, Train, Wandb
from kireji.training.hardware.devices import Devices
from kireji.training.inference.predictor import Predictor
from kireji.training.step import Step

_MOST = 24
_pmap = Devices.pmap
compiled = OrderedDict()
enabled = True


def _key(owner):
    """All that a step is compiled from, or None if it must not be shared. What is left out reaches it as arrays."""
    is_training = type(owner) is Step and not owner.experiment.objective.teachers()
    is_scoring = type(owner) is Evaluator and any(type(value) is Predictor for value in vars(owner).values())
    if not (is_training or is_scoring) or has_own_parts(experiment := owner.experiment):
        return None
    train = Train(
        **{name: getattr(experiment.train, name) for name in ("accumulate", "ema", "precision", "mirror", "watch")}
    )
    optimizer = replace(experiment.optimizer, learning_rate=1, schedule="constant", warmup=0)
    parts = {"data": replace(experiment.data, dir=None), "train": train, "optimizer": is_training and optimizer}
    return replace(experiment, name="", wandb=Wandb(), plan=Plan(), **parts)


def pmap(devices, function, donate=()):
    if not (enabled and inspect.ismethod(function) and (experiment := _key(function.__self__))):
        return _pmap(devices, function, donate)
    key = function.__qualname__, repr(experiment), tuple(devices.local), devices.platform
    compiled[key] = compiled.pop(key, None) or _pmap(devices, function, donate)
    while len(compiled) > _MOST:
        compiled.popitem(last=False)
    return compiled[key]
