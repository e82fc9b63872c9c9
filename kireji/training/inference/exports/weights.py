"""Writes one model as Kireji opens it again: weights, config, what it has seen and its own code."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from kireji.common.config import flatten, override, to_dict
from kireji.common.parts import has_own_parts
from kireji.data.seen import Seen
from kireji.training.inference.trained import Trained
from kireji.training.network import Network
from kireji.training.workdir import own_code
from kireji.training.workdir.checkpoints import check_fit, checksum
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest

_DECIDED_LATER = ("train.mirror", "task.")
"""The starts of the keys that may change how a model predicts after it has trained."""


def write_model(trained: Trained, run: Workdir, folder: Path) -> None:
    now, manifest, export = flatten(to_dict(trained.experiment)), Manifest.read(run), Workdir(folder)
    stored, code = manifest.resolved(), trained.experiment.code
    predicting = override(stored, {key: now[key] for key in now if key.startswith(_DECIDED_LATER)})
    model, params = predicting.model.merged(trained.weights.params)
    weights = trained.weights._replace(params=params)
    if model != predicting.model:
        predicting = replace(predicting, model=model)
        check_fit(weights.flat(), Network(predicting).spec.flat(), "weights, once merged,")
        if not has_own_parts(predicting):
            code, predicting = None, replace(predicting, code=None)
        hashes = manifest.code | ({} if code else {"own": None})
        manifest = replace(manifest, requested=to_dict(predicting), code=hashes)
    if predicting != stored:
        manifest = replace(manifest, experiment=to_dict(predicting))
    folder.mkdir(exist_ok=True)
    manifest.for_export().write(export)
    if seen := Seen.read(run.seen):
        export.seen.write_bytes(replace(seen, split=None).to_bytes())
    arrays = {name: np.array(leaf, order="C") for name, leaf in weights.flat().items()}
    export.weights.write_bytes(save(arrays, {"origin": trained.origin, "checksum": str(checksum(arrays))}))
    if code:
        own_code.keep(code, export)
