"""The Python twin of `d3 export`. Like the engine, it imports the heavy modules only when it is called."""

import os
from collections.abc import Sequence
from pathlib import Path

from d3_decide.inference.json_values import plain
from d3_decide.types import Precision

DEFAULT_SEQ_LEN = 512  # holds a 640x480 image and a short question


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str = "onnx",
    seq_len: int | Sequence[int] = DEFAULT_SEQ_LEN,
    precision: Precision = "fp32",
    max_pixels: int | None = None,
) -> Path:
    """Write a size, "tiny" or a model's folder to `output` as a self-contained folder, and return its path.

    The export is loaded and compared with the default engine first; if they differ, `output` stays as it was.
    docs/export.md describes the formats.
    """
    from d3_decide.store.export import export

    lengths = [*map(plain, seq_len if isinstance(seq_len, list | tuple | range) else [seq_len])]
    out = Path(plain(output)).expanduser().resolve()
    return export(plain(model), out, plain(format), lengths, plain(precision), plain(max_pixels)).path
