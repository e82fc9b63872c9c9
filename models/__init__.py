"""Haiku networks, channels-last and for any spatial rank, and the import of pretrained weights."""
