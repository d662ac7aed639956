"""Streams a Parquet file. Plain cells become text, as in CSV; lists and structs become JSON values."""

import base64
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from d3_decide.errors import RequestError, missing_extra
from d3_decide.inference.everyday import everyday
from d3_decide.inference.json_values import as_text
from d3_decide.rows.names import distinct
from d3_decide.rows.row import Entry

MAX_GROUP_BYTES = 4 << 30  # unpacked
_BATCH_ROWS, _BUFFER_BYTES = 64, 1 << 20


def read_parquet(path: Path, opened: ExitStack) -> tuple[list[str], Iterator[Entry]]:
    try:
        from pyarrow.parquet import ParquetFile
    except ModuleNotFoundError as error:
        raise missing_extra("tables", "Reading Parquet") from error
    with _reading(path):
        file = ParquetFile(opened.enter_context(path.open("rb")), buffer_size=_BUFFER_BYTES, pre_buffer=False)
        sizes = [file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups)]
        columns = distinct(file.schema_arrow.names)
    for field in file.schema_arrow:
        if "pandas.period" in f"{field.type}{field.metadata}":  # stored as bare numbers
            raise RequestError(f"{path}: the column {field.name!r:.80} holds pandas periods; save it as text or dates")
    if max(sizes, default=0) > MAX_GROUP_BYTES:
        raise RequestError(
            f"{path} has a row group that unpacks to over {MAX_GROUP_BYTES >> 30} GiB; save smaller ones"
        )

    def entries() -> Iterator[Entry]:
        with _reading(path):
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in zip(*map(_cells, batch.columns), strict=True))
            for number, cells in enumerate(rows, 1):
                yield number, dict(zip(columns, cells, strict=True)), None

    return columns, entries()


def _cells(column: Any) -> list[Any]:
    # As a Python float, float32's 0.1 would be 0.10000000149011612.
    values = column.to_numpy(zero_copy_only=False) if column.type in ("float32", "float16") else column.to_pylist()
    return [value if isinstance(value, list | dict) else _text(value) for value in map(_json, values)]


def _json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_json, value))
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # a picture in a Hugging Face data set
        return _json(value["bytes"] or value["path"])
    if isinstance(value, dict):
        return {key: _json(member) for key, member in value.items()}
    if isinstance(value, bytes):  # such as a picture
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    return value if isinstance(value, str) else everyday(value)


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    return as_text(value).removesuffix(".0") if isinstance(value, float) else as_text(value)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or f"{str(error).splitlines()[0]:.200}; save it again"
        raise RequestError(f"cannot read {path} as Parquet: {cause}") from None
