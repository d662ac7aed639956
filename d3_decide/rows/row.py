from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    number: int  # from 1, counting neither the header nor blank rows
    line: int  # where it starts in the file
    values: dict[str, Any]
    error: str | None = None  # why the values cannot be trusted
    files: tuple[str, ...] = ()  # in a batch, the digests of the files that it names


Entry = tuple[int, dict[str, Any], str | None]  # a row that has no number yet
