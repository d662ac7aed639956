"""Shows a response: probability bars for people, or JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.terminal import encodable, show, write_error
from d3_decide.messages import printable, stand_in_notice
from d3_decide.types import Response, is_yes

BAR_WIDTH = 24
BLOCKS, ASCII_BLOCKS = "█░", "#."


def show_response(response: Response, *, as_json: bool, is_stand_in: bool) -> int:
    """Print the response and return the exit code, which is a failure if any question was refused."""
    show(response, _lines(response, is_stand_in), as_json=as_json)
    answers: Mapping[str, Mapping[str, Any]] = response["answers"]
    failed = [name for name, answer in answers.items() if "error" in answer]
    if not failed:
        return SUCCESS
    first = printable(f"{failed[0]!r}: {answers[failed[0]]['message']}")
    write_error(f"{len(failed)} of {len(answers)} questions got no answer, starting with {first}")
    return FAILURE


def _lines(response: Response, is_stand_in: bool) -> Iterator[str]:
    blocks = BLOCKS if encodable(BLOCKS) == BLOCKS else ASCII_BLOCKS
    for name, answer in response["answers"].items():
        yield f"{name}: {_verdict(answer)}{_remarks(answer)}"
        yield from (f"  {_bar(p, blocks)} {p:6.1%}  {label}" for label, p in _rows(answer))
        yield ""
    yield f"{response['model']}, {response['usage']['input_tokens']:,} input tokens"
    if is_stand_in:
        yield stand_in_notice()


def _verdict(answer: Mapping[str, Any]) -> str:
    if "error" in answer:
        return f"no answer ({answer['error']}): {answer['message']}"
    if answer["type"] == "noul":
        return "yes" if is_yes(answer["noul"]) else "no"
    if answer["type"] == "score":
        return f"{answer['score']:.2f} on a scale of 0 to {len(answer['legend']) - 1}"
    return str(answer["choice"])


def _remarks(answer: Mapping[str, Any]) -> str:
    remarks = ["accepted" if answer["x_accepted"] else "not accepted"] if "x_accepted" in answer else []
    remarks += [f"fit {answer['x_fit']}"] if "x_fit" in answer else []
    return f" ({'; '.join(remarks)})" if remarks else ""


def _rows(answer: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    if "noul" in answer:
        yield "yes", answer["noul"]
        yield "no", 1 - answer["noul"]
    for key, probability in answer.get("probabilities", {}).items():
        yield (f"{key} {answer['legend'][key]}" if "legend" in answer else key), probability


def _bar(probability: float, blocks: str) -> str:
    return (blocks[0] * round(probability * BAR_WIDTH)).ljust(BAR_WIDTH, blocks[1])
