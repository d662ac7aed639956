"""A batch on a table in memory."""

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from d3_decide.batch.inputs import Columns, Input, job_for, require_fits
from d3_decide.batch.job import Counts, answer_rows, counted
from d3_decide.batch.records import CsvLayout, cell_text
from d3_decide.inference.questions import valid_questions
from d3_decide.messages import printable, warn
from d3_decide.rows.frames import table_rows, with_columns

if TYPE_CHECKING:
    from d3_decide.engine import D3Engine


def label_table(
    engine: D3Engine, table: Any, questions: Mapping[str, Any], state: Columns, images: Columns, probabilities: bool
) -> Any:
    rows, valid = table_rows(table), valid_questions(questions)
    layout = CsvLayout(rows.columns, valid, engine.folder.metadata, probabilities=probabilities)
    columns: dict[str, list[Any]] = {name: [] for name in layout.added}
    if len(table):
        job, first_failure = job_for(Input.of(table, state, images), rows, dict(questions), "csv"), ""
        require_fits(valid, job, rows.columns, engine.folder, engine.settings)
        with closing(counted(answer_rows(engine, job, rows), len(table), Counts())) as results:
            for result, counts in results:
                for cells, cell in zip(columns.values(), layout.added_cells(result), strict=True):
                    cells.append(cell if cell is None or isinstance(cell, float | bool) else cell_text(cell))
                if result.error and counts.failed == 1:
                    first_failure = f"Row {result.row.number:,}: {result.error:.300}"
        if counts.failed:
            warn(printable(f"{counts.failed:,} of {counts.rows:,} rows failed. {first_failure}"))
    return with_columns(table, columns, layout.types)
