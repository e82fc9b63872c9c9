"""A PyTorch checkpoint's tensors, taken one by one, so that what is missing or left over is noticed."""

import numpy as np

from kireji.common.errors import UserError, bullets


class Tensors:
    def __init__(self, name: str, arrays: dict[str, np.ndarray], prefix: str) -> None:
        """A checkpoint with a head has `prefix` before the encoder's names, and a bare one may not."""
        self.name = name
        self._left = {key.removeprefix(prefix): array for key, array in arrays.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str) -> np.ndarray:
        if key not in self._left:
            raise UserError(f"{self.name} lacks the tensor {key}, which its config.json implies.")
        return np.asarray(self._left.pop(key), np.float32)

    def layer(self, key: str, bias: bool = True) -> dict[str, np.ndarray]:
        """A norm, a linear layer or a convolution, with our names and axes."""
        weight = self.take(f"{key}.weight")
        if weight.ndim == 1:
            return {"scale": weight, "offset": self.take(f"{key}.bias")}
        kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
        return {"w": kernel} | ({"b": self.take(f"{key}.bias")} if bias else {})

    def check_none_left(self, but: tuple[str, ...]) -> None:
        if unknown := [key for key in self._left if not key.startswith(but)]:
            raise UserError(f"{self.name} has tensors that its encoder has no place for:{bullets(unknown)}")
