"""Weights as the network hands them to its kernels. They are read only when a kernel stores them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from d3_export.safetensors import Floats, Shape


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    read: Callable[[], Floats]

    def derive(self, suffix: str, change: Callable[[Floats], Floats], shape: Shape | None = None) -> Parameter:
        return Parameter(f"{self.name}.{suffix}", shape or self.shape, lambda: change(self.read()))

    def part(self, suffix: str, index: int, parts: int, groups: int = 1) -> Parameter:
        """With the rows viewed as [groups, parts, rest], those at [:, index]."""
        shape = (self.shape[0] // parts, *self.shape[1:])
        return self.derive(suffix, lambda values: values.reshape(groups, parts, -1)[:, index].reshape(shape), shape)


@dataclass(frozen=True)
class Linear:
    weight: Parameter  # [out, in]
    bias: Parameter | None = None
    sensitive: bool = False  # never quantised

    def part(self, suffix: str, index: int, parts: int, groups: int = 1) -> Linear:
        weight = self.weight.part(suffix, index, parts, groups)
        return Linear(weight, self.bias and self.bias.part(suffix, index, parts, groups), self.sensitive)


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a LayerNorm when it has a bias."""

    weight: Parameter
    epsilon: float
    bias: Parameter | None = None


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class DeltaRule:
    """What a linear-attention layer does between its input and output projections."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Parameter  # [channels, 1, taps]
    a_log: Parameter
    dt_bias: Parameter
    norm: Norm

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """A head's values do not interact, so it runs as several narrower heads, whose states fit the fastest cache."""
        size = math.gcd(self.value_size, 64)
        return self.value_heads * self.value_size // size, self.key_size, size
