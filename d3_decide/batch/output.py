"""The output file: a stopped run goes on where it was, and an earlier file is replaced only by a complete one."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from d3_decide.batch.drafts import UPDATE, draft_of, is_begun, remove_drafts, take_answers, was_updating
from d3_decide.batch.job import Counts, Job, Result
from d3_decide.batch.journal import WAY_OUT, Journal, Mark, digest, journal_path
from d3_decide.batch.records import FORMAT_VERSION, Layout, Record, cell_text, fingerprint, read_record
from d3_decide.errors import D3Error, RequestError
from d3_decide.rows import Row, open_rows
from d3_decide.rows.media_paths import MEDIA_FIELDS
from d3_decide.store.local.files import require_folder_of
from d3_decide.store.local.lock import locked

SAVE_EVERY_S = 0.25


def file_to_write(output: Path, *, overwrite: bool) -> Path:
    """The output itself, or the draft that will replace it. Refuses an output that is not ours to replace."""
    if output.exists() and not output.is_file():
        raise RequestError(f"{output} is not a file; name a file, or leave out -o to write to stdout")
    require_folder_of(output)
    if not is_begun(output):
        return output
    if overwrite or (draft_of(output).exists() and journal_path(draft_of(output)).exists()):
        return draft_of(output)
    if not journal_path(output).exists():
        raise RequestError(f"{output} exists, and has no {journal_path(output).name} to resume from; {WAY_OUT}")
    return output


@contextmanager
def open_output(
    path: Path,
    layout_of_version: Callable[[int], Layout],
    job: Job,
    identity: dict[str, Any],
    rows: Iterator[Row],
    *,
    overwrite: bool,
    update: bool = False,
) -> Iterator[Output]:
    """Takes from `rows` those that the file already holds. `identity` names what else the results depend on."""
    with locked(path, waiting_message=f"Waiting for another d3 batch that is writing {path}."):
        written = file_to_write(path, overwrite=overwrite)
        update = is_begun(path) and not overwrite and (update or was_updating(path))
        saved = Journal.of(path if update else written) if update or (is_begun(written) and not overwrite) else None
        version = saved.format_version if saved else FORMAT_VERSION  # a resumed file keeps its own columns
        layout = layout_of_version(version)
        identity = identity | {"other input or output columns": layout.header.decode()}
        journal = Journal({name: digest(value) for name, value in identity.items()}, Mark(), True, version)
        kept = {}
        if update:
            written, saved, kept = draft_of(path), None, take_answers(path, journal, layout)
            journal.identity[UPDATE] = ""
        written.touch()
        if written != path:
            with suppress(OSError):  # some disks have no modes
                shutil.copymode(path, written)
            with path.open("rb") as earlier:  # --overwrite allowed replacing these bytes, and no later ones
                journal.identity[f"{path.name} as it was"] = digest(hashlib.file_digest(earlier, "sha256").hexdigest())
        with written.open("r+b") as file:
            output = Output(written, file, layout, job, journal, kept)
            if saved:
                output.resume(saved, rows)
            output.begin()
            try:
                yield output
            finally:
                output.end()
        if written != path:  # in this order, a kill at any step leaves a run that resumes
            Journal.of(written).save_beside(path)
            written.replace(path.resolve())
        remove_drafts(path)


class Output:
    """Rows reach the disk before the journal counts them, and a resumed run drops those that it does not count."""

    def __init__(
        self, path: Path, file: BinaryIO, layout: Layout, job: Job, journal: Journal, kept: Mapping[bytes, str]
    ) -> None:
        self.kept = kept  # earlier rows that need not be asked again, by their keys
        self.path, self._file, self.layout, self._job, self._journal = path, file, layout, job, journal
        self._read, self._written = hashlib.sha256(), hashlib.sha256()
        self._saved_at = 0.0
        self.counts, self.mark = Counts(), Mark()

    def resume(self, saved: Journal, rows: Iterator[Row]) -> None:
        mark, self._written = saved.mark, self._journal.require_same(saved, self.path, self.layout.opening)
        self.mark, self.counts = mark, Counts(mark.rows, mark.failed, mark.empty)
        done, matching = islice(rows, mark.rows), 0
        if saved.format_version == 1 and mark.rows:
            matching = self._count_stored(done)
        for row in done:
            self._read.update(fingerprint(row))
        if self._read.hexdigest() != mark.input_sha256 and matching < max(1, mark.rows):
            raise RequestError(
                f"{self.path} holds results for another input; add --update to ask only what is new, {WAY_OUT}"
            )
        self.mark = replace(mark, input_sha256=self._read.hexdigest())

    def begin(self) -> None:
        self._cut_to_mark()
        self._save(running=True)
        if not self.mark.size:
            self._append(self.layout.header)
            self.mark = replace(self.mark, size=self._file.tell(), output_sha256=self._written.hexdigest())

    def write(self, result: Result) -> None:
        self._append(self.layout.encode(result))
        self._read.update(fingerprint(result.row))
        self.counts = self.counts.after(result)
        if result.ends_group:
            self._file.flush()
            self.mark = Mark(*self.counts, self._file.tell(), self._read.hexdigest(), self._written.hexdigest())
            if time.monotonic() - self._saved_at >= SAVE_EVERY_S:
                self._save(running=True)

    def end(self) -> None:
        self._cut_to_mark()
        self._save(running=False)

    def _count_stored(self, rows: Iterator[Row]) -> int:
        """How many of these rows the output holds. Version 1 read failed rows otherwise, which changes their digest."""
        saved_at, matching = journal_path(self.path).stat().st_mtime, 0
        self._cut_to_mark()
        with closing(open_rows(self.path, input_format="csv" if self.layout.header else "jsonl")) as stored:
            for row, line in zip(rows, stored, strict=False):
                self._read.update(fingerprint(row))
                is_untouched = all(file.stat().st_mtime <= saved_at for file in _files(self._job, row))
                matching += is_untouched and _was_read_from(row, read_record(line.values))
        return matching

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._written.update(data)

    def _cut_to_mark(self) -> None:
        self._file.seek(self.mark.size)
        self._file.truncate()

    def _save(self, *, running: bool) -> None:
        os.fsync(self._file.fileno())
        replace(self._journal, mark=self.mark, running=running).save_beside(self.path)
        self._saved_at = time.monotonic()


def _was_read_from(row: Row, record: Record) -> bool:
    stored, cells = _cells(record.values), _cells(row.values)
    if re.search(rf"\blines? {row.line}\b", record.error or ""):  # unreadable, so only pieces of it were kept
        return all(any(piece in cell for cell in cells.values()) for piece in stored.values())
    return stored == cells


def _cells(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: text for name, value in values.items() if (text := cell_text(value))}


def _files(job: Job, row: Row) -> Iterator[Path]:
    with suppress(D3Error, OSError, ValueError):  # the row's result has the error
        request: dict[str, Any] = dict(job.request(row) or {})
        for field in MEDIA_FIELDS:
            sources = request[field] if isinstance(request.get(field), list) else ()
            yield from (source for source in sources if isinstance(source, Path) and source.is_file())


def with_digests(job: Job, row: Row) -> Row:
    digests = []
    for path in _files(job, row):
        with suppress(OSError), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return replace(row, files=tuple(digests)) if digests else row
