"""Masks that are published as shapes: COCO, LabelMe and run-length tables."""
