"""Sources of examples, the sampler that batches them, and augmentation on the device."""

if __name__ != "kireji.data":  # Under two names, its parts would register twice.
    raise ModuleNotFoundError("Import Kireji's `data` as `kireji.data`.", name=__name__)
