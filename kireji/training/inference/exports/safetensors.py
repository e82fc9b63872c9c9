"""The export that Kireji itself can open again: weights, config and any code of the experiment's own."""

import shutil
from dataclasses import replace

import numpy as np

from kireji.common.config import flatten, override, to_dict
from kireji.common.errors import brief
from kireji.training.inference.trained import Trained
from kireji.training.network import Weights
from kireji.training.workdir.checkpoints import checksum
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest

_DECIDED_LATER = ("train.mirror", "task.largest_component", "task.try_largest_component")


def write(trained: Trained, manifest: Manifest, export: Workdir) -> None:
    from safetensors.numpy import save

    # How it predicts may have been decided after training.
    now = flatten(to_dict(trained.experiment))
    stored = manifest.resolved()
    predicting = override(stored, {key: now[key] for key in _DECIDED_LATER if key in now})
    if predicting != stored:
        manifest = replace(manifest, experiment=to_dict(predicting))
    export.path.mkdir(exist_ok=True)
    manifest.for_export().write(export)
    arrays = {name: np.array(leaf, order="C") for name, leaf in trained.weights.flat().items()}
    export.weights.write_bytes(save(arrays, {"origin": trained.origin, "checksum": str(checksum(arrays))}))
    if trained.experiment.code:
        shutil.copyfile(trained.experiment.code, export.code)


def read(export: Workdir) -> tuple[Weights, str]:
    """The weights, and which they are in words."""
    from safetensors import SafetensorError, safe_open

    remedy = "Copy or export it again."
    try:
        with safe_open(export.weights, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{export.weights} is damaged ({brief(error)}). {remedy}") from error
    if "checksum" in metadata and metadata["checksum"] != str(checksum(arrays)):  # The first release wrote none.
        raise Damaged(f"{export.weights} is damaged: its checksum does not match. {remedy}")
    return Weights.from_flat(arrays), metadata.get("origin", "exported weights")
