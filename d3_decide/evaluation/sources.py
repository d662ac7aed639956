"""Pairs labels with answers: those of a model, or those that `d3 batch` saved."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from d3_decide.batch.job import is_blank
from d3_decide.batch.records import cell_text, read_record, unescape
from d3_decide.errors import RequestError, naming
from d3_decide.evaluation.labels import Classes
from d3_decide.evaluation.predictions import prediction, question_behind
from d3_decide.evaluation.scoring import Evaluation, Tally
from d3_decide.inference.json_values import as_text
from d3_decide.inference.questions import Question
from d3_decide.rows import Row, find_name
from d3_decide.rows.names import alike, stem

EXCERPT_CHARACTERS = 400


@dataclass(frozen=True)
class Labelled:
    row: Row  # without its labels, which the model must not see
    labels: dict[str, Any]  # by question


class Scored(NamedTuple):
    key: bytes
    line: int
    text: str
    label: str
    answer: str


class Scorer:
    """`columns` has each question's label column. Without `questions`, the answers tell their options.

    With `paired_by`, it keeps every row for a comparison, known by its label and its cells in those columns.
    """

    def __init__(
        self,
        source: str,
        columns: Mapping[str, str],
        questions: Mapping[str, Question],
        shown: tuple[str, ...],
        paired_by: list[str] | None = None,
    ) -> None:
        self._source, self._columns, self.shown, self.paired_by = source, columns, shown, paired_by
        self.scored: dict[str, list[Scored]] = {name: [] for name in columns}
        self.origin: tuple[str, str | None, bool] = "", None, False  # the model, its precision, and if a stand-in
        self._label_stems = set(map(stem, columns.values()))
        self._tallies = {name: Tally(name) for name in columns}
        self._classes = {name: Classes(question) for name, question in questions.items()}
        self._seen: dict[str, None] = {}
        self._is_seen_known, self._is_saved, self._is_fitted = True, False, False

    def holds_labels(self, column: str) -> bool:
        """Also true of a column that repeats a label column's name."""
        return stem(column) in self._label_stems

    def split(self, row: Row) -> Labelled:
        """A label that is no option is refused here, before any model has run."""
        with self._naming(row):
            labels = {name: row.values.get(_key(row.values, column)) for name, column in self._columns.items()}
            for name, label in labels.items():
                if row.error is None and name in self._classes and not is_blank(label):
                    self._classes[name].index(label)
        rest = {key: value for key, value in row.values.items() if not self.holds_labels(key)}
        return Labelled(replace(row, values=rest), labels)

    def add(self, labelled: Labelled, answers: Mapping[str, Any], error: str | None, seen: Sequence[str]) -> None:
        row = labelled.row
        self._seen.update(dict.fromkeys(seen))
        cells = [row.values[key] for name in self.shown or seen for key in alike(name, row.values)]
        text = " | ".join(as_text(cell, default=str) for cell in cells or row.values.values())
        text = text if len(text) <= EXCERPT_CHARACTERS else f"{text[:EXCERPT_CHARACTERS]}..."
        for name, tally in self._tallies.items():
            label, answer = labelled.labels[name], answers.get(_key(answers, name))
            if row.error is None and is_blank(label):
                tally.unlabelled += 1
            elif not answers and error is None:
                tally.empty += 1
            elif answer is None or "error" in answer:
                tally.add_error(row.line, error or f"there is no answer to {name!r}, only to {list(answers)!r:.200}")
            else:
                with self._naming(row):
                    if name not in self._classes:
                        self._classes[name] = Classes(question_behind(answer))
                    classes = self._classes[name]
                    index, predicted = classes.index(label), prediction(answer, classes)
                self._is_fitted |= "x_fit" in answer
                tally.add(row.line, text, classes, index, predicted)
                if self.paired_by is not None:
                    label, chosen = classes.names[index], classes.names[predicted.answer]
                    same = [label, *(unescape(cell_text(row.values.get(column))) for column in self.paired_by)]
                    key = hashlib.sha256(ascii(same).encode()).digest()
                    self.scored[name].append(Scored(key, row.line, text, label, chosen))

    def add_saved(self, rows: Iterable[Row]) -> None:
        origins, self._is_saved = set[object](), True
        for row in rows:
            if row.error is not None:
                self.add(self.split(row), {}, row.error, ())
                continue
            with self._naming(row):
                record = read_record(row.values)
                if not origins and record.values and record.error is None:
                    for column in (*self._columns.values(), *self.shown):
                        find_name(column, record.values, "the first row", "column")
                self.origin = record.model, record.precision, record.stand_in
                origins.add(self.origin)
                if len(origins) > 1:
                    raise RequestError(f"answers of {record.model!r:.80} follow another model's; score them apart")
                self._is_seen_known &= record.seen is not None
                seen = record.seen or []
                if leaked := [*filter(self.holds_labels, seen)]:
                    raise RequestError(
                        f"the model saw the labels in {min(leaked)!r}, so its answers cannot be scored against them; "
                        "run d3 batch again, with --state-column naming only what it may see"
                    )
            refused = None if record.answers else record.error
            labelled = self.split(replace(row, values=record.values, error=refused))
            self.add(labelled, record.answers, record.error, seen)

    def evaluation(self, wanted_precision: float) -> Evaluation:
        scores = {
            name: tally.scores(self._classes.get(name), wanted_precision) for name, tally in self._tallies.items()
        }
        return Evaluation(
            self._source,
            *self.origin,
            list(self._seen) if self._is_seen_known else None,
            self._is_saved,
            self._is_fitted,
            scores,
        )

    @contextmanager
    def _naming(self, row: Row) -> Iterator[None]:
        with naming(f"{self._source}, line {row.line}"):
            try:
                yield
            except (KeyError, TypeError, AttributeError) as error:
                raise RequestError(f"the saved answer is damaged ({error!r})") from None


def _key(values: Mapping[str, Any], name: str) -> str:
    """The rows of JSON Lines may each spell a name their own way, or lack it."""
    return find_name(name, values, "the row", "field") if alike(name, values) else name
