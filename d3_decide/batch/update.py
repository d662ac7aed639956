"""Keeps the answers of an earlier output for the rows that have not changed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing

from d3_decide.batch.job import Result, Results
from d3_decide.batch.records import Layout
from d3_decide.rows import Row


def keeping(
    earlier: Mapping[bytes, str],
    layout: Layout,
    answer: Callable[[Iterable[Row]], Results],
    rows: Iterable[Row],
) -> Results:
    """One result a row, in order. Only rows that `earlier` lacks are passed to `answer`."""
    line: deque[Result | None] = deque()  # None holds the place of a row that is being asked

    def new_rows() -> Iterator[Row]:
        for row in rows:
            kept = None if row.error else earlier.get(layout.key(row))
            line.append(Result(row, {}, (), kept=kept) if kept else None)
            if not kept:
                yield row

    with closing(answer(new_rows())) as results:
        for result in results:
            yield from iter(line.popleft, None)
            yield result
    yield from filter(None, line)
