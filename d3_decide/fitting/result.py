"""What fitting gives."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from d3_decide.evaluation.comparison import Comparison
from d3_decide.store.local.files import write_whole

Kept = Literal["readout", "calibration", "nothing"]
VERDICTS: dict[Kept, str] = {
    "readout": "Learnt a readout from the labels.",
    "calibration": "A readout did not help, so the fit only calibrates: it rescales and shifts the probabilities.",
    "nothing": "No fit was better than the model alone, so the question has none.",
}


@dataclass(frozen=True)
class Fitted:
    questions: dict[str, Any] = field(repr=False)
    kept: dict[str, Kept]
    comparison: Comparison = field(repr=False)

    @property
    def report(self) -> dict[str, Any]:
        """What `d3 fit --json` prints."""
        return {"kept": self.kept, **asdict(self.comparison)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a questions file."""
        write_whole(Path(path), (json.dumps(self.questions, ensure_ascii=False, indent=2) + "\n").encode())
