"""A fit's numbers: applying them to the model's probabilities, and storing them as bytes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from d3_decide.metadata import require
from d3_decide.types import Doubles, Floats


@dataclass(frozen=True)
class Correction:
    known: NDArray[np.bool_]  # the options that had a labelled row
    scale: float
    bias: Floats  # [known options]
    centre: Floats  # [features]; empty if the fit only calibrates
    spread: Floats  # [features]
    weights: Floats  # [known options, features]

    def apply(self, p: list[float], features: Floats) -> list[float]:
        shift = self.bias
        if len(self.centre):  # einsum, as BLAS would wake threads that then compete with the model's
            shift = shift + np.einsum("of,f->o", self.weights, directions(features, self.centre, self.spread))
        shares: list[float] = corrected(np.array(p), self.known, self.scale, shift).tolist()
        return shares

    def to_bytes(self) -> bytes:
        parts = (self.known, [self.scale], self.bias, self.centre, self.spread, self.weights.ravel())
        return np.concatenate(parts).astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, options: int) -> Self:
        """A ValueError names the fault."""
        numbers = np.frombuffer(data, "<f4")
        known, rest = numbers[:options] == 1, numbers[options + 1 :]
        require(known.any() and len(rest) >= (count := int(known.sum())), "it has too few numbers")
        require(np.abs(numbers).max() < 1e12, "a number is out of range")
        rows = rest[count:].reshape(count + 2, -1)
        require((rows[1] > 1e-12).all(), "a spread is not above 0")
        return cls(known, float(numbers[options]), rest[:count], rows[0], rows[1], rows[2:])


def directions(features: Floats, centre: Floats, spread: Floats) -> Floats:
    """Standardised, and each of the two states at unit length: that bounds what an odd row can do to its answer."""
    states = ((features - centre) / spread).reshape(*features.shape[:-1], 2, -1)
    states /= np.maximum(np.linalg.norm(states, axis=-1, keepdims=True), 1e-6)
    return states.reshape(features.shape)


def corrected(p: Doubles, known: NDArray[np.bool_], scale: float, shift: NDArray[Any]) -> Doubles:
    """For one row or many. The known options share out anew what the model gave them; the others keep their own."""
    logits = scale * logarithm(p[..., known]) + shift
    weights, result = np.exp(logits - logits.max(-1, keepdims=True)), p.copy()
    result[..., known] = weights / weights.sum(-1, keepdims=True) * p[..., known].sum(-1, keepdims=True)
    return result


def logarithm(p: Doubles) -> Doubles:
    return np.log(np.maximum(p, 1e-300))
