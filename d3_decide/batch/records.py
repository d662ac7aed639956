"""An output row in CSV and in JSON Lines, written and read back.

People keep these files. docs/batch.md describes the format: add to it, but change nothing that it has.
"""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from d3_decide.errors import RequestError
from d3_decide.inference.questions import Question
from d3_decide.messages import STAND_IN
from d3_decide.metadata import Metadata
from d3_decide.types import is_yes

if TYPE_CHECKING:
    from d3_decide.batch.job import Result
    from d3_decide.rows import Row

FORMAT_VERSION = 2  # version 1 lacks `seen`, `probability`, `precision` and `sha256`
BYTE_ORDER_MARK = "\ufeff".encode()  # without it, Excel reads UTF-8 as the local code page
STAND_IN_NOTE = f" ({STAND_IN})"
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*(?![+-]\d+(?:\.\d+)?\Z)[=+\-@＝＋－＠])")  # but not a signed number
_TYPES = {"": str, "answer": str, "fit": str, "accepted": bool}  # by field; the others are numbers
_ERROR_COLUMN = re.compile(r"(d3(?:_\d+)?\.)error")


def escape(text: str) -> str:
    """A spreadsheet shows the result as text. What already looks escaped is escaped again, so none is ambiguous."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


class JsonLinesLayout:
    header = b""
    opening = b'{"row": '

    def __init__(self, model: Metadata, version: int = FORMAT_VERSION) -> None:
        self._origin, self._version = {"model": model.model_name, "stand_in": model.stand_in}, version
        if version > 1:
            self._origin["precision"] = model.precision

    def encode(self, result: Result) -> bytes:
        if result.kept:
            return _utf8(f'{{"row": {result.row.number},{result.kept.partition(",")[2]}')
        record = {"row": result.row.number, "input": result.row.values, "answers": result.answers}
        if self._version > 1:
            record |= {"seen": result.seen} | ({"sha256": _sha256(result.row)} if result.row.files else {})
        return json_line(record | self._origin | {"error": result.error})

    def key(self, row: Row) -> bytes:
        """The same for a row and for its stored record, if and only if it has not changed."""
        return _key(row.values, _sha256(row) if row.files else None)

    def answered(self, lines: Iterable[str]) -> Iterator[tuple[bytes, str | None]]:
        """Each stored row's key and, if it was answered with no error, its text."""
        for line in lines:
            record = json.loads(line)
            yield (
                _key(record["input"], record.get("sha256")),
                line if record["answers"] and not record["error"] else None,
            )


class CsvLayout:
    """With `open_ended`, rows may have fields beyond `columns`; those go to one more column, as JSON."""

    def __init__(
        self,
        columns: Sequence[str],
        questions: Mapping[str, Question],
        model: Metadata,
        version: int = FORMAT_VERSION,
        *,
        probabilities: bool = False,
        open_ended: bool = False,
        names_files: bool = False,
    ) -> None:
        self._columns, self._questions, self._open_ended = dict.fromkeys(columns), questions, open_ended
        self._model, self._has_seen = model.model_name + STAND_IN_NOTE * model.stand_in, version > 1
        self._precision = model.precision
        self._fields = {name: _fields(question, probabilities, version) for name, question in questions.items()}
        own = [f"{_without_dots(name)}.{field}" for name, fields in self._fields.items() for field in fields]
        self._answer_count, self._needs_digest = len(own), open_ended or names_files  # or cells would not tell a change
        self._has_digest = self._needs_digest and version > 1
        own += (
            ["other_fields"] * open_ended
            + ["precision", "seen"] * self._has_seen
            + ["sha256"] * self._has_digest
            + ["model", "error"]
        )
        prefix = _free_prefix(columns)
        self.added = [prefix + name for name in own]
        self.types = {prefix + name: _TYPES.get(name.partition(".")[2], float) for name in own}
        self.header = self.opening = BYTE_ORDER_MARK + csv_line([*self._columns, *self.added])

    def encode(self, result: Result) -> bytes:
        if result.kept:
            return csv_line(json.loads(result.kept))
        return csv_line([*map(result.row.values.get, self._columns), *self.added_cells(result)])

    def added_cells(self, result: Result) -> list[Any]:
        values, cells = result.row.values, []
        for name, fields in self._fields.items():
            found = _answer_cells(self._questions[name], result.answers.get(name))
            cells += [found.get(field) for field in fields]
        if self._open_ended:
            cells.append({key: value for key, value in values.items() if key not in self._columns} or None)
        digest = [_sha256(result.row)] if self._has_digest else []
        return [*cells, *[self._precision, result.seen] * self._has_seen, *digest, self._model, result.error]

    def key(self, row: Row) -> bytes:
        return _key(_sha256(row) if self._needs_digest else [cell_text(row.values.get(name)) for name in self._columns])

    def answered(self, lines: Iterable[str]) -> Iterator[tuple[bytes, str | None]]:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        count = len(self._columns)
        for escaped in islice(csv.reader(lines), 1, None):
            cells = list(map(unescape, escaped))
            is_answered = not cells[-1] and any(cells[count : count + self._answer_count])
            yield _key(cells[-3] if self._has_digest else cells[:count]), json.dumps(cells) if is_answered else None


Layout = CsvLayout | JsonLinesLayout


@dataclass(frozen=True)
class Record:
    """A stored row. `answers` has the response's form, and from CSV lacks the questions that failed.

    From CSV without every option's column, a choice or a score has the answer's `probability`, if the file does, in
    place of `probabilities` and `legend`.
    From any CSV, a score also has `level`: the text of its likeliest level.
    """

    values: dict[str, Any]
    answers: dict[str, Any]
    seen: list[str] | None  # None if the file does not say
    model: str
    precision: str | None  # likewise
    stand_in: bool
    error: str | None


def is_record(values: Mapping[str, Any]) -> bool:
    """Whether a row, as `open_rows` gives it, is batch output."""
    return _is_json_record(values) or csv_prefix(list(values)) is not None


def read_record(values: Mapping[str, Any]) -> Record:
    if _is_json_record(values):
        origin = values["model"], values.get("precision"), values["stand_in"]
        return Record(values["input"], values["answers"], values.get("seen"), *origin, values.get("error"))
    if (prefix := csv_prefix(list(values))) is None:
        raise RequestError("this is not the output of d3 batch")
    cells = unescaped(values)
    own = {name.removeprefix(prefix): cell_text(cell) for name, cell in cells.items() if name.startswith(prefix)}
    given = {name: cell for name, cell in cells.items() if not name.startswith(prefix)}
    try:
        given |= json.loads(own.get("other_fields") or "{}")
        answers, seen = dict(_read_answers(own)), json.loads(own.get("seen") or "null")
    except (ValueError, KeyError, TypeError) as error:
        raise RequestError(f"the {prefix}* columns are no longer as d3 batch wrote them ({error})") from None
    model = own["model"].removesuffix(STAND_IN_NOTE)
    return Record(given, answers, seen, model, own.get("precision"), model != own["model"], own["error"] or None)


def csv_prefix(columns: Sequence[str]) -> str | None:
    """What starts the names of the latest run's columns, if this is batch output."""
    prefixes = [match[1] for column in columns if (match := _ERROR_COLUMN.fullmatch(column))]
    return next((prefix for prefix in reversed(prefixes) if f"{prefix}model" in columns), None)


def unescaped(values: Mapping[str, Any]) -> dict[str, Any]:
    return {unescape(name): unescape(cell) if isinstance(cell, str) else cell for name, cell in values.items()}


def fingerprint(row: Row) -> bytes:
    """Of the row's cells and the files that they name."""
    return json.dumps([row.values, row.files]).encode()


def _sha256(row: Row) -> str:
    return hashlib.sha256(fingerprint(row)).hexdigest()


def _key(*parts: Any) -> bytes:
    return hashlib.sha256(_utf8(_strict_json(parts))).digest()


def _is_json_record(values: Mapping[str, Any]) -> bool:
    has_objects = all(isinstance(values.get(key), dict) for key in ("input", "answers"))
    return has_objects and {"model", "stand_in"} <= values.keys()


def _read_answers(own: Mapping[str, str]) -> Iterator[tuple[str, dict[str, Any]]]:
    questions: dict[str, dict[str, str]] = {}
    for column, cell in own.items():
        name, _, field = column.partition(".")
        if field:
            questions.setdefault(unquote(name), {})[field] = cell
    for name, cells in questions.items():
        if cells.get("confidence"):
            accepted = {"x_accepted": cells["accepted"].lower() == "true"} if "accepted" in cells else {}
            yield name, _read_answer(cells) | accepted | ({"x_fit": cells["fit"]} if "fit" in cells else {})


def _read_answer(cells: Mapping[str, str]) -> dict[str, Any]:
    if "noul" in cells:
        return {"type": "noul", "noul": float(cells["noul"])}
    shares = {field[2:]: float(cell) for field, cell in cells.items() if field.startswith("p.")}
    answer: dict[str, Any] = {"confidence": float(cells["confidence"])}
    if not shares and "probability" in cells:
        answer["probability"] = float(cells["probability"])
    if "score" not in cells:
        return answer | {"type": "choice", "choice": cells["answer"]} | ({"probabilities": shares} if shares else {})
    if shares:
        answer["legend"] = {str(index): level for index, level in enumerate(shares)}
        answer["probabilities"] = {key: shares[level] for key, level in answer["legend"].items()}
    return answer | {"type": "score", "score": float(cells["score"]), "level": cells["answer"]}


def _fields(question: Question, probabilities: bool, version: int) -> list[str]:
    fields = (
        ["answer"] + ["probability"] * (version > 1) + ["confidence"] + [question.kind] * (question.kind != "choice")
    )
    fields += ["accepted"] * (question.threshold is not None) + ["fit"] * bool(question.fit)
    if probabilities and question.kind != "noul":
        fields += [f"p.{label}" for label in _labels(question)]
    return fields


def _labels(question: Question) -> list[str]:
    return list(question.legend.values() if question.legend else question.options)


def _answer_cells(question: Question, answer: Mapping[str, Any] | None) -> dict[str, Any]:
    from d3_decide.inference.answers import confidence  # late, as it imports numpy

    if answer is None or "error" in answer:
        return {}
    if question.kind == "noul":
        shares = {"no": 1 - answer["noul"], "yes": answer["noul"]}
        answer = {**answer, "confidence": confidence(list(shares.values()))}
        best = "yes" if is_yes(answer["noul"]) else "no"
    else:
        shares = dict(zip(_labels(question), answer["probabilities"].values(), strict=True))
        best = max(shares, key=shares.__getitem__)
    own = {"accepted": answer.get("x_accepted"), "fit": answer.get("x_fit"), "answer": best}
    return {**answer, **own, "probability": shares[best]} | {f"p.{name}": p for name, p in shares.items()}


def _without_dots(name: str) -> str:
    return name.replace("%", "%25").replace(".", "%2E")


def _free_prefix(columns: Sequence[str]) -> str:
    taken = {column.strip().casefold().partition(".")[0] for column in columns if "." in column}
    names = ("d3" if number == 1 else f"d3_{number}" for number in count(1))
    return next(name for name in names if name not in taken) + "."


def csv_line(cells: Sequence[Any]) -> bytes:
    # All quoted, so that where semicolons or tabs separate cells, those in users' text are still inside quotes.
    writer = csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL)
    writer.writerow(escape(cell_text(cell)) for cell in cells)
    return _utf8(line.getvalue())


def json_line(value: Any) -> bytes:
    return _utf8(_strict_json(value) + "\n")


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = _strict_json(value)
    return "" if text == "null" else text.strip('"')


def _strict_json(value: Any) -> str:
    """JSON has no NaN, which stands for a missing cell and becomes null, and no infinity, which becomes text."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _strict_json(json.loads(json.dumps(value), parse_constant=lambda word: None if word == "NaN" else word))


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # half a character becomes its JSON escape
