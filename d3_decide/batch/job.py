"""From rows to requests to results. A job holds plain values, so it can be sent to other processes."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from d3_decide.errors import RequestError
from d3_decide.inference.misnamed_fields import refuse_misnamed_fields
from d3_decide.inference.questions import failures
from d3_decide.messages import Progress
from d3_decide.rows import Row, find_name
from d3_decide.rows.media_paths import with_media_under
from d3_decide.types import Request

if TYPE_CHECKING:
    from d3_decide.engine import D3Engine


@dataclass(frozen=True)
class Job:
    questions: Mapping[str, Any] | None  # None: each row is a whole request
    state_columns: tuple[str, ...] | None = None  # None: all but the image columns, as an object
    image_columns: tuple[str, ...] = ()
    base: Path = Path()

    def request(self, row: Row) -> Request | None:
        """None for a row with nothing to ask about."""
        if row.error is not None:
            raise RequestError(row.error)
        if self.questions is None:
            refuse_misnamed_fields(row.values)
            request = {field: row.values[field] for field in self.seen(row)}
        else:
            request = {
                "state": self._state(_without_nan(row.values)),
                "questions": self.questions,
                "images": self._images(row),
            }
            if not request["images"] and is_blank(request["state"]):
                return None
        return cast(Request, with_media_under(self.base, request))

    def seen(self, row: Row) -> list[str]:
        """The columns that the row's request is made from, as the row spells them."""
        if self.questions is None:
            return [field for field in Request.__annotations__ if field in row.values]
        if self.state_columns is None:
            return list(row.values)
        return [_key(row.values, name) for name in (*self.state_columns, *self.image_columns)]

    def _state(self, values: dict[str, Any]) -> Any:
        if self.state_columns is None:
            if "state" in values and isinstance(values.get("questions"), dict):
                raise RequestError("the row has its own questions; give none, or ask about it with --state-column")
            return {name: value for name, value in values.items() if name not in self.image_columns} or None
        cells = {name: values[_key(values, name)] for name in self.state_columns}
        return next(iter(cells.values())) if len(cells) == 1 else cells or None

    def _images(self, row: Row) -> list[Any]:
        cells = [row.values[_key(row.values, name)] for name in self.image_columns]
        images = [image for cell in cells for image in (cell if isinstance(cell, list) else [cell])]
        return [image.strip() if isinstance(image, str) else image for image in images if not is_blank(image)]


@dataclass(frozen=True)
class Result:
    row: Row
    answers: Mapping[str, Any]  # empty if the row was refused, or is itself empty
    seen: Sequence[str]
    error: str | None = None  # also set if only some questions failed
    # Rows that run together can differ in their last digits from the same rows grouped otherwise.
    # A run that resumes after the end of a group forms the groups of an unbroken run.
    ends_group: bool = True
    kept: str | None = None  # the row as an earlier output has it, in place of `answers`


Results = Generator[Result]  # closing it stops the work, a cluster's too


class Counts(NamedTuple):
    rows: int = 0
    failed: int = 0
    empty: int = 0

    def after(self, result: Result) -> Counts:
        failed = result.error is not None
        return Counts(self.rows + 1, self.failed + failed, self.empty + (not (failed or result.answers or result.kept)))


def counted(results: Iterable[Result], total: int | None, counts: Counts) -> Generator[tuple[Result, Counts]]:
    """Each result with the counts so far, while the progress shows."""
    with Progress(total, "rows", counts.rows) as progress:
        for result in results:
            yield result, (counts := counts.after(result))
            if result.ends_group:
                progress.show(counts.rows, f", {counts.failed:,} failed" * bool(counts.failed))


def answer_rows(engine: D3Engine, job: Job, rows: Iterable[Row]) -> Results:
    """One result a row, lazily and in order."""
    waiting: deque[tuple[Row, bool, str | None]] = deque()

    def requests() -> Iterator[Request]:
        for row in rows:
            try:
                request, refusal = job.request(row), None
            except RequestError as error:
                request, refusal = None, str(error)
            waiting.append((row, request is not None, refusal))
            yield request or Request(questions={})  # refused in turn, which keeps the row's place

    for response in engine.system_one_many(requests(), return_errors=True):
        row, was_asked, refusal = waiting.popleft()
        if isinstance(response, RequestError):
            yield Result(row, {}, (), str(response) if was_asked else refusal, not waiting)
        else:
            yield Result(row, response["answers"], job.seen(row), failures(response["answers"]), not waiting)


def is_blank(value: Any) -> bool:
    """Whether a cell, or an object of cells, holds nothing. pandas writes a missing cell as NaN."""
    pending = [value]
    while pending:
        cell = pending.pop()
        if isinstance(cell, dict | list):
            pending.extend(cell.values() if isinstance(cell, dict) else cell)
        elif cell.strip() if isinstance(cell, str) else cell is not None and not _is_nan(cell):
            return False
    return True


def _without_nan(values: dict[str, Any]) -> dict[str, Any]:
    return {name: None if _is_nan(cell) else cell for name, cell in values.items()}


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and cell != cell


def _key(values: dict[str, Any], name: str) -> str:
    """JSON Lines has no header, so a column's name is matched against each row's own keys."""
    return find_name(name, values, "the row", "field")
