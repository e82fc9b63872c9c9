"""Lets experiment files import a module by the path that it had in an earlier release."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "data.carve": ("data.splitting",),
    "data.colour": ("data.augment.colour",),
    "data.decathlon": ("data.sources.decathlon",),
    "data.decoded": ("data.cache.decoded",),
    "data.fake": ("data.sources.fake", "data.shapes"),
    "data.fastmri": ("data.sources.fastmri",),
    "data.food101": ("data.sources.food101",),
    "data.folders.listing": ("data.folders.labels.listing",),
    "data.geometry": ("data.augment.geometry",),
    "data.imagenet": ("data.sources.imagenet",),
    "data.images": ("data.formats.images",),
    "data.indexed": ("data.sources.indexed",),
    "data.kspace": ("data.formats.kspace",),
    "data.labelled": ("data.sources.labelled",),
    "data.mixing": ("data.augment.mixing",),
    "data.mlperf": ("data.sources.mlperf",),
    "data.mnist": ("data.sources.mnist",),
    "data.nifti": ("data.formats.volumes.scan", "data.formats.volumes.nifti"),
    "data.patches": ("data.cache.patches",),
    "data.pets": ("data.sources.pets",),
    "data.randaugment": ("data.augment.randaugment",),
    "data.records": ("data.formats.records",),
    "data.resample": ("data.formats.resample",),
    "data.streaming": ("data.sources.streamed",),
    "data.tfds": ("data.sources.tfds",),
    "data.tfds_store": ("data.formats.tfds_store",),
    "models.hub": ("models.pretrained.hub", "models.pretrained.fetching"),
    "models.initialize": ("models.layers.initialize",),
    "models.kernels": ("models.layers.kernels",),
    "models.norms": ("models.layers.norms",),
    "models.positions": ("models.layers.positions",),
    "models.transfer": ("models.pretrained.transfer",),
    "training.checkpoints": ("training.workdir.checkpoints",),
    "training.cpu": ("training.hardware.cpu",),
    "training.devices": ("training.hardware.devices",),
    "training.endings": ("training.stages.endings",),
    "training.flops": ("training.hardware.flops",),
    "training.manifest": ("training.workdir.manifest",),
    "training.meter": ("training.reporting.meter",),
    "training.own_code": ("training.workdir.own_code",),
    "training.prefetch": ("training.hardware.prefetch",),
    "training.preview": ("training.reporting.preview",),
    "training.record": ("training.workdir.history",),
    "training.report": ("training.reporting.report",),
    "training.resume": ("training.workdir.resume",),
    "training.runtime": ("training.hardware.runtime",),
    "training.saved_model": ("training.inference.exports.saved_model",),
    "training.signals": ("training.hardware.signals",),
    "training.tracker": ("training.reporting.tracker",),
    "training.pictures": ("training.reporting.pictures",),
    "training.tasks.classes": ("training.tasks.by_class", "training.tasks.losses", "training.tasks.metrics"),
    "training.trained": ("training.inference.trained", "training.inference.loading"),
    "training.windows": ("training.inference.windows",),
}
"""Each old path, and the modules that hold its names now."""


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__]:
            names: dict[str, Any] = vars(importlib.import_module(home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


sys.meta_path.append(_Forwarder())
