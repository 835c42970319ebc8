"""Value functions: how weights and a state's features give a value, its gradient and its curvature."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

# NumPy's arrays and floats when a rule runs as Python, and their stand-ins when it is traced.
Vector = Any
Scalar = Any


@dataclass(frozen=True)
class Linear:
    """v = w·x."""

    is_linear: ClassVar[bool] = True

    def layers(self, n_features: int) -> list[tuple[int, ...]]:
        """The shapes of the arrays that lie end to end in w."""
        return [(n_features,)]

    def value(self, w: Vector, x: Vector) -> Scalar:
        return w @ x

    def gradient(self, w: Vector, x: Vector) -> Vector:
        return x

    def curvature(self, w: Vector, x: Vector, h: Vector) -> Vector:
        return np.zeros_like(h)

    def last_layer(self, gradient: Vector) -> Vector:
        return gradient


@dataclass(frozen=True)
class Network:
    """v = u·σ(xW + c), with one hidden layer. The weights are W row by row, then c, then u."""

    width: int
    smooth: bool  # tanh in place of the rectifier
    is_linear: ClassVar[bool] = False

    def layers(self, n_features: int) -> list[tuple[int, ...]]:
        return [(n_features, self.width), (self.width,), (self.width,)]

    def spread(self, n_features: int) -> np.ndarray:
        """Initial weights are uniform within ±1/√fan-in."""
        return np.repeat(np.array([n_features] * (n_features + 1) + [self.width]) ** -0.5, self.width)

    def value(self, w: Vector, x: Vector) -> Scalar:
        return self._output(w) @ self._activation(w, x)[0]

    def gradient(self, w: Vector, x: Vector) -> Vector:
        hidden, slope, _ = self._activation(w, x)
        return self._through_first_layer(self._output(w) * slope, x, hidden)

    def curvature(self, w: Vector, x: Vector, h: Vector) -> Vector:
        _, slope, bend = self._activation(w, x)
        shift = self._first_layer(h, x)
        return self._through_first_layer(self._output(h) * slope + self._output(w) * bend * shift, x, slope * shift)

    def last_layer(self, gradient: Vector) -> Vector:
        return np.concatenate([np.zeros_like(gradient[: -self.width]), self._output(gradient)])

    def _activation(self, w: Vector, x: Vector) -> tuple[Vector, Vector, Vector]:
        """σ and its first two derivatives."""
        drive = self._first_layer(w, x)
        if not self.smooth:
            return np.maximum(drive, 0.0), np.where(drive > 0, 1.0, 0.0), 0.0
        hidden = np.tanh(drive)
        slope = 1 - hidden * hidden
        return hidden, slope, -2 * hidden * slope

    def _output(self, w: Vector) -> Vector:
        return w[-self.width :]

    def _first_layer(self, w: Vector, x: Vector) -> Vector:
        return x @ w[: -2 * self.width].reshape(-1, self.width) + w[-2 * self.width : -self.width]

    @staticmethod
    def _through_first_layer(signal: Vector, x: Vector, output: Vector) -> Vector:
        return np.concatenate([np.outer(x, signal).ravel(), signal, output])


@dataclass(frozen=True)
class Spiral:
    """v = exp(εθ)(a cos λθ − b sin λθ) for the one weight θ, where a state's features are (a, b)."""

    growth: float
    frequency: float
    is_linear: ClassVar[bool] = False

    def layers(self, n_features: int) -> list[tuple[int, ...]]:
        return [(1,)]

    def value(self, w: Vector, x: Vector) -> Scalar:
        return self._derivative(w[0], x, order=0)

    def gradient(self, w: Vector, x: Vector) -> Vector:
        return self._derivative(w[0], x, order=1) * np.ones_like(w)

    def curvature(self, w: Vector, x: Vector, h: Vector) -> Vector:
        return self._derivative(w[0], x, order=2) * h

    def last_layer(self, gradient: Vector) -> Vector:
        return gradient

    def _derivative(self, theta: Scalar, x: Vector, order: int) -> Scalar:
        a, b = x[0], x[1]
        for _ in range(order):
            a, b = self.growth * a - self.frequency * b, self.growth * b + self.frequency * a
        angle = self.frequency * theta
        return np.exp(self.growth * theta) * (a * np.cos(angle) - b * np.sin(angle))


Model = Linear | Network | Spiral


def n_weights(model: Model, n_features: int) -> int:
    return sum(int(np.prod(shape)) for shape in model.layers(n_features))
