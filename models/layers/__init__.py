"""What networks are built from."""

from kireji.models.layers.linear import conv, dense, dropout, embed_patches, parameter, patchify, unpatchify, upsample

__all__ = ["conv", "dense", "dropout", "embed_patches", "parameter", "patchify", "unpatchify", "upsample"]
