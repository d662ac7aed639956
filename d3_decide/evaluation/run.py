"""An evaluation from start to end: checks all that it can before the model loads, then scores."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from d3_decide.batch.inputs import Input, columns_and_rows, job_for, require_fits
from d3_decide.batch.job import Counts, Job, Result, answer_rows, counted, is_blank
from d3_decide.batch.records import is_record, read_record
from d3_decide.engine import D3Engine
from d3_decide.errors import RequestError, UsageError
from d3_decide.evaluation.comparison import Comparison, compare
from d3_decide.evaluation.scoring import Evaluation
from d3_decide.evaluation.sources import Labelled, Scorer
from d3_decide.inference.questions import Question, valid_questions
from d3_decide.rows import Rows, find_name
from d3_decide.settings import DEFAULT_SIZE


@dataclass(frozen=True)
class Study:
    """What to score, and how."""

    given: dict[str, Any] | None
    labels: list[tuple[str, str]]  # pairs questions with their columns
    model: D3Engine | str | Path | None
    options: dict[str, Any]
    target_precision: float

    @classmethod
    def of(cls, questions: Any, labels: Any, engine: D3Engine | None, target_precision: float) -> Self:
        """From a caller in Python."""
        if not isinstance(labels, Mapping) or not labels:
            raise RequestError("labels must map each question to score to the column of its right answers")
        if not isinstance(questions, Mapping | None):
            raise RequestError(f"questions must map ids to questions, not be a {type(questions).__name__}")
        if not isinstance(target_precision, int | float) or not 0 < target_precision <= 1:
            raise RequestError(f"target_precision must be above 0 and up to 1, such as 0.95, not {target_precision!r}")
        pairs = [(name, str(column)) for name, column in labels.items()]
        return cls(dict(questions or {}) or None, pairs, engine, {}, target_precision)

    def questions_and_columns(self) -> tuple[dict[str, Question], dict[str, str]]:
        questions = valid_questions(self.given) if self.given else {}
        columns = {
            find_name(name, questions, "the request", "question") if questions else name: column
            for name, column in self.labels
        }
        if len(columns) < len(self.labels):
            raise UsageError("a question has more than one --label; keep one of them")
        return {name: questions[name] for name in columns if questions}, columns

    def open_engine(self) -> AbstractContextManager[D3Engine]:
        if isinstance(self.model, str | Path | None):
            return D3Engine(self.model or DEFAULT_SIZE, **self.options)
        return nullcontext(self.model)


@dataclass(frozen=True)
class Plan:
    job: Job
    scorer: Scorer  # has counted the rows that will not be asked
    columns: list[str]  # all but the labels
    rows: list[Labelled]

    def ask(self, engine: D3Engine) -> Generator[tuple[Labelled, Result]]:
        model = engine.folder.metadata
        self.scorer.origin = model.model_name, model.precision, model.stand_in
        results = answer_rows(engine, self.job, (each.row for each in self.rows))
        with closing(counted(results, len(self.rows), Counts())) as shown:
            yield from ((each, result) for each, (result, _) in zip(self.rows, shown, strict=True))


def run_evaluation(source: Input, study: Study) -> Evaluation:
    """Scores a batch's saved answers, or else the model's."""
    questions, columns = study.questions_and_columns()
    with source.open(*columns.values()) as rows:
        if (first := rows.first_readable()) and is_record(first.values):
            return _saved(source, rows, study).evaluation(study.target_precision)
        if not study.given:
            options_for = "questions" if rows.format == "table" else "--questions, --choice, --score or --noul"
            raise UsageError(f"{rows.name} is not the output of d3 batch; give {options_for}")
        plan = plan_for(source, rows, study.given, questions, columns)
    with study.open_engine() as engine, closing(plan.ask(engine)) as answered:
        require_fits(questions, plan.job, plan.columns, engine.folder, engine.settings)
        for each, result in answered:
            plan.scorer.add(each, result.answers, result.error, result.seen)
    return plan.scorer.evaluation(study.target_precision)


def run_comparison(sources: Sequence[Input], study: Study) -> Comparison:
    """Of two batches' saved answers. Rows are paired by the cells of the columns that both have."""
    with ExitStack() as stack:
        opened, columns = [stack.enter_context(source.open()) for source in sources], []
        for rows in opened:
            if not ((first := rows.first_readable()) and is_record(first.values)):
                raise UsageError(f"{rows.name} is not the output of d3 batch, and only two such runs can be compared")
            records = (read_record(row.values) for row in rows.first_rows() if row.error is None)
            columns.append({name for record in records if record.answers for name in record.values})
        shared = sorted(set.intersection(*columns))
        before, after = (_saved(source, rows, study, shared) for source, rows in zip(sources, opened, strict=True))
    return compare(before, after, study.target_precision)


def _saved(source: Input, rows: Rows, study: Study, paired_by: list[str] | None = None) -> Scorer:
    if study.model is not None or study.options:
        advice = "leave out the model and engine options, or give the original rows"
        raise UsageError(f"{rows.name} already holds answers; {advice}")
    questions, columns = study.questions_and_columns()
    scorer = Scorer(rows.name, columns, questions, (*source.state_columns, *source.image_columns), paired_by)
    scorer.add_saved(rows)
    return scorer


def plan_for(
    source: Input, rows: Rows, given: dict[str, Any], questions: dict[str, Question], columns: dict[str, str]
) -> Plan:
    """To ask about the rows that have a label."""
    columns = {name: rows.column(column) for name, column in columns.items()}
    job = job_for(source, rows, {name: given[name] for name in columns}, "jsonl")
    scorer = Scorer(rows.name, columns, questions, (*(job.state_columns or ()), *job.image_columns))
    if leaked := [*filter(scorer.holds_labels, scorer.shown)]:
        raise UsageError(f"the column {min(leaked)!r} holds labels, so the model must not see it")
    if rows.columns and all(map(scorer.holds_labels, rows.columns)):
        raise RequestError(f"{rows.name} has no column but the labels, so there is nothing to ask about")
    (names, each_row), wanted = columns_and_rows(rows, job), []
    for each in map(scorer.split, each_row):
        if each.row.error is None and not all(map(is_blank, each.labels.values())):
            wanted.append(each)
        else:
            scorer.add(each, {}, each.row.error, ())
    if not wanted:
        raise RequestError(f"{rows.name} has no readable row with a label")
    return Plan(job, scorer, [name for name in names if not scorer.holds_labels(name)], wanted)
