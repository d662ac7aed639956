"""ncnn's two files: a text with a line for each layer, and the layers' weights end to end in the same order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from d3_export.safetensors import Shape

Settings = Mapping[int, int | float | list[int]]

_MAGIC = 7767517
_ARRAY_KEYS = -23300
_FP32_TAG = bytes(4)
_SIZE_KEYS = {2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}  # of channels, depth, height and width


@dataclass(frozen=True)
class Blob:
    name: str
    shape: Shape  # outermost first, as in NumPy


@dataclass(frozen=True)
class _Layer:
    kind: str
    inputs: Sequence[str]
    output: str
    settings: Settings


def size_settings(shape: Shape) -> Settings:
    return dict(zip(_SIZE_KEYS[len(shape)], shape, strict=True))


class NetWriter:
    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._layers: list[_Layer] = []

    def layer(self, kind: str, inputs: Sequence[Blob], shape: Shape, settings: Settings, name: str = "") -> Blob:
        # Names are short because ncnn's loader compares each with all those before it.
        output = Blob(name or str(len(self._layers)), shape)
        self._layers.append(_Layer(kind, [blob.name for blob in inputs], output.name, settings))
        return output

    def store(self, values: NDArray[Any], tagged: bool = False) -> None:
        """Appends a weight of the newest layer. Layers that also accept other number types expect a tag."""
        if tagged:
            self._weights.write(_FP32_TAG)
        self._weights.write(np.ascontiguousarray(values, "<f4").data)

    def param_text(self) -> str:
        """ncnn frees a blob once it is read, so one with several readers goes through a Split."""
        readers = Counter(name for layer in self._layers for name in layer.inputs)
        copies = {name: [f"{name}_{index}" for index in range(count)] for name, count in readers.items() if count > 1}
        unread = {name: iter(names) for name, names in copies.items()}
        lines = []
        for layer in self._layers:
            inputs = [next(unread[name]) if name in unread else name for name in layer.inputs]
            lines.append(_line(layer.kind, inputs, [layer.output], layer.settings))
            if layer.output in copies:
                lines.append(_line("Split", [layer.output], copies[layer.output], {}))
        blobs = len(self._layers) + sum(map(len, copies.values()))
        return "\n".join([str(_MAGIC), f"{len(lines)} {blobs}", *lines, ""])


def _line(kind: str, inputs: Sequence[str], outputs: Sequence[str], settings: Settings) -> str:
    words = [kind, f"{kind}_{outputs[0]}", len(inputs), len(outputs), *inputs, *outputs]
    return " ".join([*map(str, words), *(_setting(key, value) for key, value in sorted(settings.items()))])


def _setting(key: int, value: int | float | list[int]) -> str:
    if isinstance(value, list):
        return f"{_ARRAY_KEYS - key}={','.join(map(str, [len(value), *value]))}"
    # Nine digits tell any two fp32 numbers apart, and just fit the 15 characters that ncnn reads.
    return f"{key}={value:.8e}" if isinstance(value, float) else f"{key}={value}"
