"""The short forms of a question and of its answer that `D3Engine.ask` uses."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from d3_decide.errors import RequestError
from d3_decide.types import Answer, ErrorAnswer, is_yes


def single_question(kind: str, instructions: Any, options: Any) -> dict[str, Any]:
    """A choice's options are names, (name, description) pairs or a mapping; a score's are its levels."""
    if kind == "choice" and isinstance(options, Iterable) and not isinstance(options, Mapping | str):
        pairs = [(option, None) if isinstance(option, str) else option for option in options]
        try:
            options = dict(pairs)
        except TypeError, ValueError:
            raise RequestError("a choice's options must be names or (name, description) pairs") from None
        if len(options) != len(pairs):
            raise RequestError("a choice's option names must be distinct")
    return {"type": kind, "instructions": instructions, "criteria": options}


def best_option(answer: Answer) -> bool | int:
    if "error" in answer:
        failure = cast(ErrorAnswer, answer)
        raise RequestError(f"{failure['error']}: {failure['message']}")
    if answer["type"] == "noul":
        return is_yes(answer["noul"])
    p = list(answer["probabilities"].values())
    return p.index(max(p))
