"""The parts of `MaskFolder`: layouts that pair images with masks, and what the masks' values mean."""
