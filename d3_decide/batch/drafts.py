"""The files that an output's replacement is written to, and the answers that stopped updates left in them."""

import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from d3_decide.batch.journal import Journal, journal_path
from d3_decide.batch.records import Layout
from d3_decide.errors import RequestError

UPDATE = "an update"  # marks the identity of its draft


def draft_of(output: Path) -> Path:
    target = output.resolve() if output.is_symlink() else output
    return target.with_name(f"{target.name}.d3-part")


def is_begun(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def was_updating(output: Path) -> bool:
    return is_begun(draft := draft_of(output)) and journal_path(draft).exists() and UPDATE in Journal.of(draft).identity


def take_answers(output: Path, wanted: Journal, layout: Layout) -> dict[bytes, str]:
    """Those of the output and of its drafts. The last draft is set aside, so that its own outlast another stop."""
    draft = draft_of(output)
    if is_begun(draft) and Journal.of(draft) == Journal.of(output):
        draft.replace(output.resolve())  # it was complete, and stopped as it took the output's place
    answers = dict(_answered(output, wanted, layout))
    for file in filter(is_begun, (*_set_aside(output), draft)):
        try:
            answers.update(_answered(file, wanted, layout))
        except RequestError:
            raise RequestError(f"{file} is from another run, or was edited; finish that run, or delete it") from None
    if is_begun(draft):
        spare = next(name for number in count(1) if not (name := Path(f"{draft}-{number}")).exists())
        Journal.of(draft).save_beside(spare)
        draft.replace(spare)
    return answers


def remove_drafts(output: Path) -> None:
    for file in (draft_of(output), *_set_aside(output)):
        file.unlink(missing_ok=True)
        journal_path(file).unlink(missing_ok=True)


def _answered(file: Path, wanted: Journal, layout: Layout) -> Iterator[tuple[bytes, str]]:
    wanted.require_same(saved := Journal.of(file), file, layout.opening)
    with file.open(encoding="utf-8-sig", errors="replace", newline="\n") as lines:
        yield from ((key, text) for key, text in islice(layout.answered(lines), saved.mark.rows) if text)


def _set_aside(output: Path) -> list[Path]:
    draft = draft_of(output)
    return [file for file in draft.parent.iterdir() if re.fullmatch(rf"{re.escape(draft.name)}-\d+", file.name)]
