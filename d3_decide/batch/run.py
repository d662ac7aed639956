"""A batch from start to end: checks all that it can before the model loads, then streams rows to the output."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from d3_decide import store
from d3_decide.batch.inputs import Input, columns_and_rows, job_for, require_fits
from d3_decide.batch.job import Counts, Job, Result, Results, answer_rows, counted
from d3_decide.batch.output import Output, file_to_write, open_output, with_digests
from d3_decide.batch.records import CsvLayout, JsonLinesLayout, Layout
from d3_decide.batch.unsure import UnsureRows
from d3_decide.batch.update import keeping
from d3_decide.engine import D3Engine
from d3_decide.folder import ModelFolder
from d3_decide.inference.questions import valid_questions
from d3_decide.messages import muted, say, stand_in_notice, warn
from d3_decide.metadata import Metadata
from d3_decide.rows import Row
from d3_decide.settings import Settings

Answerer = Callable[[Job, Iterable[Row]], Results]
_OPTIONS_THAT_CHANGE_ANSWERS = ("max_tokens", "max_image_pixels", "permutation_average")


@dataclass
class Summary:
    counts: Counts
    kept: int = 0  # rows whose answers an earlier output had
    unsure: int = 0
    first_failure: Result | None = None
    seen: dict[str, None] = field(default_factory=dict)  # the columns that the model saw, in order


def run_batch(
    source: Input,
    given: dict[str, Any] | None,
    model: str | Path,
    options: dict[str, Any],
    output: Path | Callable[[bytes], None],
    output_format: str,
    *,
    probabilities: bool = False,
    overwrite: bool = False,
    update: bool = False,
    ray: str | None = None,
    unsure: tuple[Path, str] | None = None,
) -> Summary:
    """Asks the `given` questions of each row. `options` are the engine's. Output to a file resumes after a stop.

    `unsure` is the path and the format of a file for the rows that are not accepted.
    """
    questions = valid_questions(given) if given else {}
    if isinstance(output, Path):
        file_to_write(output, overwrite=overwrite)
    total = _count_rows(source)
    with ExitStack() as stack:
        opened = stack.enter_context(source.open())
        job = job_for(source, opened, given, output_format)
        columns, rows = columns_and_rows(opened, job)
        rows = map(partial(with_digests, job), rows)
        aside = UnsureRows(*unsure, job, columns) if unsure else None
        if aside:
            aside.require_replaceable(output if isinstance(output, Path) else None, output_format)
        folder, answer = _open_model(model, options, ray, stack)
        settings = Settings(**{name: options[name] for name in _OPTIONS_THAT_CHANGE_ANSWERS if name in options})
        require_fits(questions, job, columns, folder, settings)
        layout: Callable[..., Layout] = partial(JsonLinesLayout, folder.metadata)
        if output_format == "csv":
            shape = {"probabilities": probabilities, "open_ended": opened.format == "jsonl"}
            shape["names_files"] = bool(job.image_columns)
            layout = partial(CsvLayout, columns, questions, folder.metadata, **shape)
        if isinstance(output, Path):
            identity = _identity(job, folder.metadata, options)
            with open_output(output, layout, job, identity, rows, overwrite=overwrite, update=update) as file:
                summary = _to_file(file, partial(answer, job), rows, total, overwrite)
            if aside:
                aside.take_from(output, output_format)
        else:
            summary = _to_stream(output, layout(), answer(job, rows), total, aside)
        summary.unsure = aside.save() if aside else 0
        return summary


def _to_file(
    file: Output, answer: Callable[[Iterable[Row]], Results], rows: Iterable[Row], total: int | None, overwrite: bool
) -> Summary:
    if file.mark.rows:
        say(f"Resuming: {file.path} already holds {file.mark.rows:,} rows.")
    try:
        results = keeping(file.kept, file.layout, answer, rows) if file.kept else answer(rows)
        return _write_all(results, file.write, total, file.counts)
    except KeyboardInterrupt:
        command = "the same command, without --overwrite," if overwrite else "the same command"
        say(f"Stopped after {file.mark.rows:,} rows, in {file.path}. Run {command} to go on.")
        raise


def _to_stream(
    output: Callable[[bytes], None], layout: Layout, results: Results, total: int | None, aside: UnsureRows | None
) -> Summary:
    def write(result: Result) -> None:
        output(layout.encode(result))
        if aside:
            aside.add(result.row.values, result.answers, result.error)

    output(layout.header)
    return _write_all(results, write, total, Counts())


def _write_all(results: Results, write: Callable[[Result], None], total: int | None, done: Counts) -> Summary:
    summary = Summary(done)
    with closing(results), closing(counted(results, total, done)) as shown:
        for result, summary.counts in shown:
            write(result)
            summary.kept += result.kept is not None
            summary.seen.update(dict.fromkeys(result.seen))
            if result.error is not None:
                summary.first_failure = summary.first_failure or result
    return summary


def _count_rows(source: Input) -> int | None:
    """A first pass gives the time left, and finds a wrong encoding before any work. A pipe can be read only once."""
    if source.source == "-" or not (Path(source.source).is_file() or Path(source.source).is_dir()):
        return None
    with muted(), source.open() as rows:  # the second pass warns
        return sum(1 for _ in rows)


def _open_model(
    model: str | Path, options: dict[str, Any], ray: str | None, stack: ExitStack
) -> tuple[ModelFolder, Answerer]:
    if not ray:
        engine = stack.enter_context(D3Engine(model, **options))
        return engine.folder, partial(answer_rows, engine)
    from d3_decide.batch.on_ray import answer_rows_on_ray

    folder = store.locate(model, options.get("precision"))  # converts once, rather than in every worker
    if folder.metadata.stand_in:
        warn(stand_in_notice(folder.metadata.model_name))
    return folder, partial(answer_rows_on_ray, ray, folder.path if Path(model).is_dir() else model, options)


def _identity(job: Job, metadata: Metadata, options: dict[str, Any]) -> dict[str, Any]:
    """Each key ends the sentence "... holds results for"."""
    files = sorted(entry.sha256 for entry in metadata.files.values())
    return {
        "another model": [metadata.model_name, metadata.precision, metadata.temperature, files],
        "other questions": job.questions,
        "another input, or other state or image columns": [job.state_columns, job.image_columns],
        "other engine options": [options.get(name) for name in _OPTIONS_THAT_CHANGE_ANSWERS],
    }
