from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A fault stops something that should work; a note is a limit or a missing extra."""

    topic: str
    detail: str
    level: Literal["ok", "note", "fault"] = "ok"
    repair: str | None = None
