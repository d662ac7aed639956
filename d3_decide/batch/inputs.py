"""From the rows and questions that batch and evaluation share to a job."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

from d3_decide.batch.job import Job
from d3_decide.batch.records import csv_prefix, escape, unescape, unescaped
from d3_decide.errors import RequestError, UsageError
from d3_decide.inference.questions import Question
from d3_decide.rows import Row, Rows, open_rows
from d3_decide.rows.names import folded, listed
from d3_decide.settings import Settings

if TYPE_CHECKING:
    from d3_decide.folder import ModelFolder

Columns = str | Sequence[str] | None


@dataclass(frozen=True)
class Input:
    """A file, folder or table of rows, and which of its columns the model sees."""

    source: Any  # a path, or a table in memory
    format: str | None = None
    encoding: str | None = None
    state_columns: Sequence[str] = ()
    image_columns: Sequence[str] = ()
    sheet: str | None = None

    @classmethod
    def of(cls, source: Any, state: Columns, images: Columns) -> Self:
        def names(given: Any) -> list[str]:
            return [] if given is None else [str(given)] if isinstance(given, str | int) else list(map(str, given))

        return cls(source, state_columns=names(state), image_columns=names(images))

    def open(self, *other_columns: str) -> Rows:
        if not isinstance(self.source, str | os.PathLike):
            from d3_decide.rows.frames import table_rows

            return table_rows(self.source)
        wanted = [*other_columns, *self.state_columns, *self.image_columns]
        return open_rows(
            os.fspath(self.source),
            input_format=self.format,
            encoding=self.encoding,
            sheet=self.sheet,
            wanted_columns=wanted,
        )


def job_for(given: Input, rows: Rows, questions: dict[str, Any] | None, output_format: str) -> Job:
    if questions is None:
        if rows.format != "jsonl" or given.state_columns or given.image_columns:
            raise UsageError("nothing to ask; give --questions FILE, or --choice, --score or --noul")
        if output_format == "csv":
            raise UsageError("CSV output needs --questions; for rows that are whole requests, write to a .jsonl file")
        return Job(None, base=rows.base.absolute())
    state, images = _find_columns(rows, given.state_columns), _find_columns(rows, given.image_columns)
    if rows.format == "lines" and not images:
        state = ("text",)
    elif rows.format == "text":
        state = state or ("text",)
    elif rows.format == "images":
        images = ("image",)
    return Job(questions, state or None, images, rows.base.absolute())


def state_form(job: Job, columns: Sequence[str]) -> tuple[list[str], bool]:
    """The columns that make the state, and whether they make an object rather than one text."""
    if job.state_columns is None:
        names = [name for name in columns if name not in job.image_columns]
        return names, bool(names)
    return list(job.state_columns), len(job.state_columns) > 1


def require_fits(
    questions: Mapping[str, Question], job: Job, columns: Sequence[str], folder: ModelFolder, settings: Settings
) -> None:
    """Refuses a fit that is for another model, or for states of another form."""
    names, as_object = state_form(job, columns)
    for name, question in questions.items():
        if not (fit := question.fit):
            continue
        fault = fit.engine_fault(folder, settings) or (None if job.image_columns else fit.media_fault(False))
        fitted = fit.binding.columns, fit.binding.as_object
        # The model reads an object's keys. A lone column's name only shows that it is the same text, in any case.
        if not fault and (as_object != fitted[1] or (names != fitted[0] if as_object else _differ(names, fitted[0]))):
            fault = f"x_fit is for {_described(*fitted)}, not {_described(names, as_object)}; "
            fault += "name the same state columns, or run d3 fit again"
        if fault:
            raise RequestError(f"question {name!r}: {fault}")


def _differ(names: list[str], others: list[str]) -> bool:
    return [*map(folded, names)] != [*map(folded, others)]


def _described(columns: list[str], as_object: bool) -> str:
    if not columns:
        return "no state"
    return f"a state that is {'an object of' if as_object else 'the text of the column'} {listed(columns)}"


def _find_columns(rows: Rows, names: Sequence[str]) -> tuple[str, ...]:
    if csv_prefix(rows.columns):
        names = [escape(unescape(name)) for name in names]
        return tuple(dict.fromkeys(unescape(rows.column(name)) for name in names))
    return tuple(dict.fromkeys(map(rows.column, names)))


def columns_and_rows(source: Rows, job: Job) -> tuple[list[str], Iterator[Row]]:
    readable = source.first_readable()
    rows = iter(source)
    first = list(islice(rows, 1))
    if not first:
        raise RequestError(f"{source.name} has no rows")
    if job.questions is None and first[0].error is None and "questions" not in first[0].values:
        raise UsageError("nothing to ask, as the first row has no 'questions'; give --questions FILE")
    rows = chain(first, rows)
    if csv_prefix(source.columns) and source.format != "table":  # the output of an earlier run
        return [*map(unescape, source.columns)], (replace(row, values=unescaped(row.values)) for row in rows)
    return source.columns or list((readable or first[0]).values), rows
