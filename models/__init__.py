"""Haiku networks, channels-last and for any spatial rank, and the import of pretrained weights."""

import common.moved  # noqa: F401  It answers for the paths that modules had in earlier releases.
