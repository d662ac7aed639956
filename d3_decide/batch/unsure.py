"""The rows that a batch did not accept, with the input's columns only."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from d3_decide.batch.job import Job
from d3_decide.batch.records import BYTE_ORDER_MARK, csv_line, json_line, read_record
from d3_decide.errors import RequestError
from d3_decide.messages import muted
from d3_decide.rows import open_rows
from d3_decide.rows.media_paths import MEDIA_FIELDS, under
from d3_decide.rows.names import alike
from d3_decide.store.local.files import write_whole


class UnsureRows:
    def __init__(self, path: Path, file_format: str, job: Job, columns: list[str]) -> None:
        self._path, self._format, self._job, self._columns = path, file_format, job, columns
        self._rows: list[Mapping[str, Any]] = []
        self._earlier = self._on_disk()

    def add(self, values: Mapping[str, Any], answers: Mapping[str, Any], error: str | None) -> None:
        if error or not answers or not all(answer.get("x_accepted", True) for answer in answers.values()):
            self._rows.append(self._with_paths_from_here(values))

    def take_from(self, output: Path, output_format: str) -> None:
        """The output also has the rows of earlier runs that were resumed or kept."""
        self._rows.clear()
        with muted(), open_rows(output, input_format=output_format) as rows:
            for row in rows:
                record = read_record(row.values)
                self.add(record.values, record.answers, record.error)

    def require_replaceable(self, output: Path | None, output_format: str) -> None:
        """A person may have begun to work in the file. It is safe to replace only if the output could restore it."""
        if not self._earlier:
            return
        with suppress(RequestError, OSError):  # a stopped run may end in half a row
            if output:
                self.take_from(output, output_format)
        is_ours = self._encoded().startswith(self._earlier)
        self._rows.clear()
        if not is_ours:
            raise RequestError(
                f"{self._path} has been edited, or is from another run; move or delete it, or name another file"
            )

    def save(self) -> int:
        if self._on_disk() not in (self._earlier, b""):
            raise RequestError(f"{self._path} was edited during the run, so it is kept; move it, and run this again")
        write_whole(self._path, self._encoded())
        return len(self._rows)

    def _on_disk(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _encoded(self) -> bytes:
        if self._format == "jsonl":
            return b"".join(map(json_line, self._rows))
        columns = list(dict.fromkeys([*self._columns, *(name for row in self._rows for name in row)]))
        return BYTE_ORDER_MARK + csv_line(columns) + b"".join(csv_line([*map(row.get, columns)]) for row in self._rows)

    def _with_paths_from_here(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        here = self._path.parent.resolve()

        def moved(cell: Any) -> Any:
            if isinstance(cell, list):
                return list(map(moved, cell))
            if not isinstance(cell, str) or Path(cell).is_absolute():
                return cell
            if not isinstance(file := under(self._job.base, cell.strip()), Path):
                return cell
            with suppress(ValueError):  # on Windows, a file on another drive has no relative path
                file = Path(os.path.relpath(file.resolve(), here))
            return file.as_posix()

        names = self._job.image_columns if self._job.questions else MEDIA_FIELDS
        if here == self._job.base.resolve():
            return values
        return {**values, **{key: moved(values[key]) for name in names for key in alike(name, values)}}
