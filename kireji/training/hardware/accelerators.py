"""Lists accelerators with the figures that their makers publish."""

from typing import NamedTuple


class Accelerator(NamedTuple):
    teraflops: int
    """Dense bfloat16 TFLOP/s of one JAX device."""
    gigabytes: int
    """Its memory. Of a device that comes in several sizes, the least."""


_FIGURES = {
    "H100 PCIe": (756, 80), "H100 NVL": (835, 94), "H200 NVL": (835, 141), "H100": (989, 80), "H200": (989, 141),
    "GH200": (989, 96), "B200": (2250, 180), "GB200": (2500, 186), "A100": (312, 40), "L40S": (362, 48),
    "L4": (121, 24), "TPU v4 lite": (138, 8), "TPU v4": (275, 32), "TPU v5 lite": (197, 16), "TPU v5e": (197, 16),
    "TPU v5p": (459, 95), "TPU v5": (459, 95), "TPU v6 lite": (918, 32), "TPU v6e": (918, 32),
}  # fmt: skip
ACCELERATORS = {name: Accelerator(*figures) for name, figures in _FIGURES.items()}
"""By the words in a device's kind. The first that match count."""
