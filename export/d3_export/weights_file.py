"""The one file that holds the weights of every graph in a model folder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from d3_export.safetensors import Shape

WEIGHTS_FILE = "weights.bin"
TABLES_FILE = "tables.bin"  # holds the embedding tables where a runtime would load all of the weights file
_ALIGNMENT = 4096  # whole pages, so that a runtime can map each tensor by itself


@dataclass(frozen=True)
class Slot:
    offset: int
    dtype: np.dtype[Any]
    shape: Shape


class WeightsFile:
    def __init__(self, file: BinaryIO) -> None:
        self.name = Path(file.name).name
        self._file = file
        self._slots: dict[str, Slot] = {}

    def store(self, name: str, shape: Shape, pieces: Callable[[], Iterable[NDArray[Any]]]) -> Slot:
        """Appends a tensor, unless an earlier graph stored it under this name."""
        if name not in self._slots:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            offset = self._file.tell()
            for piece in pieces():
                self._file.write(np.ascontiguousarray(piece).data)
            self._slots[name] = Slot(offset, piece.dtype, shape)
        return self._slots[name]


class DeferredWeights(WeightsFile):
    """Keeps the way to read each weight, so that it is in memory only while its layer needs it."""

    def __init__(self) -> None:
        self.readers: dict[str, Callable[[], Iterable[NDArray[Any]]]] = {}

    def store(self, name: str, shape: Shape, pieces: Callable[[], Iterable[NDArray[Any]]]) -> Slot:
        self.readers[name] = pieces
        return Slot(0, np.dtype(np.float32), shape)
