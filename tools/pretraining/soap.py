"""SOAP (Vyas and others 2024): Adam along the principal axes of each matrix's gradients.

The network's inputs are strongly correlated, so it learns faster this way than by plain Adam.
"""

import numpy as np

from lstmfast.checks import Array
from lstmfast.layers import Layer

MOMENTUM, MEMORY = 0.95, 0.99
# The axes are found again after so many updates.
REFRESH = 20
# Gradients are clipped to this many times their usual norm.
CLIP = 2.0


class Moments:
    """Of one weight's gradients, as (blocks, rows, columns). An LSTM's gates are four blocks."""

    def __init__(self, shape: tuple[int, ...], block: int) -> None:
        rows, columns = shape if len(shape) == 2 else (*shape, 1)
        blocks = 1 if rows % block else rows // block
        self.mean = np.zeros((blocks, rows // blocks, columns), np.float32)
        # In the axes' coordinates.
        self.square = np.zeros_like(self.mean)
        self.covariances = [np.zeros((blocks, n, n), np.float32) for n in self.mean.shape[1:]]
        self.axes = [np.eye(n, dtype=np.float32) for n in self.mean.shape[1:]]

    def direction(self, gradient: Array, step: int) -> Array:
        blocks = gradient.reshape(self.mean.shape)
        for covariance, side in zip(self.covariances, (blocks, blocks.mT), strict=True):
            covariance += (1 - MEMORY) * (side @ side.mT - covariance)
        if step % REFRESH == 0:
            self._turn()
        left, right = self.axes
        self.mean += (1 - MOMENTUM) * (blocks - self.mean)
        self.square += (1 - MEMORY) * ((left.mT @ blocks @ right) ** 2 - self.square)
        deviation = np.sqrt(self.square / (1 - MEMORY**step)) + 1e-9
        scaled = left.mT @ self.mean @ right / ((1 - MOMENTUM**step) * deviation)
        return np.reshape(left @ scaled @ right.mT, gradient.shape)

    def _turn(self) -> None:
        """Finds the axes anew, and carries the mean squares over to them."""
        axes = [np.linalg.eigh(covariance)[1] for covariance in self.covariances]
        left, right = ((old.mT @ new) ** 2 for old, new in zip(self.axes, axes, strict=True))
        self.axes, self.square = axes, left.mT @ self.square @ right


class Soap:
    """Trains one layer. Its matrices are cut into blocks of `block` rows, for cheaper axes."""

    def __init__(self, layer: Layer, weight_decay: float, block: int) -> None:
        self.layer, self.weight_decay, self.steps, self.usual_norm = layer, weight_decay, 0, 1.0
        self.moments = {name: Moments(w.shape, block) for name, w in layer.parameters().items()}

    def step(self, gradients: dict[str, Array], rate: float) -> None:
        self.steps += 1
        norm = float(np.sqrt(sum(np.vdot(own, own) for own in gradients.values()))) + 1e-12
        share = min(CLIP * self.usual_norm / norm, 1)
        self.usual_norm += 0.05 * (share * norm - self.usual_norm)
        weights = {
            name: (1 - rate * self.weight_decay) * weight
            - rate * self.moments[name].direction(share * gradients[name], self.steps)
            for name, weight in self.layer.parameters().items()
        }
        self.layer.load_parameters(weights)
