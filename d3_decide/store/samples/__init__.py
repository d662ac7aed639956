"""Built-in requests: one set calibrates int8, and another, which shares nothing with it, measures the drift."""

from collections.abc import Mapping
from typing import Any


def choice(instructions: Any, options: str | Mapping[str, Any]) -> dict[str, Any]:
    criteria = dict.fromkeys(options.split(", ")) if isinstance(options, str) else options
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


def score(instructions: str, levels: str) -> dict[str, Any]:
    return {"type": "score", "instructions": instructions, "criteria": levels.split(", ")}


def noul(instructions: str) -> dict[str, Any]:
    return {"type": "noul", "instructions": instructions}
