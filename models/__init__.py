"""Haiku networks, channels-last and for any spatial rank, and the import of pretrained weights."""

if __name__ != "kireji.models":  # Under two names, its parts would register twice.
    raise ModuleNotFoundError("Import Kireji's `models` as `kireji.models`.", name=__name__)
