"""Reads and writes safetensors files one tensor at a time. numpy has no bfloat16, so the official reader won't do."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_export.errors import ExportError

Floats = NDArray[np.float32]
Shape = tuple[int, ...]

STORAGE: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
_BLOCK_VALUES = 1 << 24
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: Shape

    def raw_blocks(self) -> Iterator[NDArray[Any]]:
        """The values as stored, flat, in blocks of bounded size."""
        count = math.prod(self.shape)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, count, _BLOCK_VALUES):
                yield np.fromfile(file, STORAGE[self.dtype], min(_BLOCK_VALUES, count - start))

    def read(self) -> Floats:
        raw = np.fromfile(self.path, STORAGE[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False).reshape(self.shape)


def require_file(path: Path) -> None:
    if not path.is_file():
        raise ExportError(f"{path} is missing")


def read_header(path: Path) -> dict[str, StoredTensor]:
    require_file(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        start = 8 + header_size
        if header_size > _MAX_HEADER_BYTES:
            raise ExportError(f"{path} is not a safetensors file")
        if start > size:
            raise ExportError(f"{path} is cut short: it ends after {size:,} bytes, inside its header")
        try:
            header = json.loads(file.read(header_size))
            entries: list[tuple[Any, ...]] = [
                (name, str(entry["dtype"]), tuple(map(int, entry["shape"])), *map(int, entry["data_offsets"]))
                for name, entry in header.items()
                if name != "__metadata__"
            ]
            needed = start + max((end for _, _, _, _, end in entries), default=0)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ExportError(f"{path} is damaged: its safetensors header is unreadable ({error})") from error
    if needed > size:
        raise ExportError(f"{path} is cut short: it has {size:,} of {needed:,} bytes")
    for name, dtype, shape, begin, end in entries:
        if dtype not in STORAGE:
            raise ExportError(f"{path}: {name} has type {dtype}; quantised checkpoints are not supported")
        if begin < 0 or end - begin != math.prod(shape) * STORAGE[dtype].itemsize:
            raise ExportError(f"{path} is damaged: the offsets of {name} do not fit its shape")
    return {name: StoredTensor(path, start + begin, dtype, shape) for name, dtype, shape, begin, _ in entries}


def write(path: Path, shapes: Mapping[str, Shape], dtype: str, values: Callable[[str], Iterable[Floats]]) -> None:
    """`values(name)` yields a tensor's values in order, in as many pieces as it likes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        begin, end = end, end + math.prod(shape) * STORAGE[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (begin, end)}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in shapes:
            for piece in values(name):
                file.write((_to_bfloat16(piece) if dtype == "BF16" else piece.astype(STORAGE[dtype])).tobytes())


def _to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)  # rounds halves to even
