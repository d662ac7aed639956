"""Tables that stay on disk, in the checkpoint's own type. A request reads only the rows it needs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_decide.folder import ModelFolder
from d3_decide.types import Floats, Integers

_STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


class Table:
    def __init__(self, folder: ModelFolder, name: str) -> None:
        entry = folder.metadata.tables[name]
        self._is_bfloat16 = entry.dtype == "BF16"
        self.shape = tuple(entry.shape)
        self._values = np.asarray(
            np.memmap(folder.path / entry.file, _STORAGE[entry.dtype], "r", entry.offset, self.shape)
        )

    def rows(self, numbers: Integers) -> Floats:
        stored: NDArray[Any] = self._values[numbers]
        if self._is_bfloat16:
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)
