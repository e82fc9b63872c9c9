"""Masks that are published as shapes: COCO, LabelMe, Label Studio, YOLO and run-length tables."""
