"""The shapes of requests, of responses, and of the arrays that pass between the steps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

if TYPE_CHECKING:  # importing numpy starts threads
    import numpy as np
    from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Integers = NDArray[np.int64]
Kind = Literal["choice", "noul", "score"]
Precision = Literal["fp32", "int8", "fp16"]
ErrorCode = Literal["invalid_question", "max_length_exceeded", "invalid_model_output"]


def is_yes(noul: float) -> bool:
    return noul > 0.5


class Request(TypedDict):
    state: NotRequired[Any]
    questions: Mapping[str, Any]
    images: NotRequired[Sequence[Any] | None]
    videos: NotRequired[Sequence[Any] | None]


class _Decided(TypedDict, total=False):
    x_accepted: bool  # if the question has an x_threshold
    x_fit: str  # the id of the question's fit


class ChoiceAnswer(_Decided):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, float]
    confidence: float


class NoulAnswer(_Decided):
    type: Literal["noul"]
    noul: float


class ScoreAnswer(_Decided):
    type: Literal["score"]
    score: float
    probabilities: dict[str, float]
    confidence: float
    legend: dict[str, str]


class ErrorAnswer(TypedDict):
    type: Any
    error: ErrorCode
    message: str


Answer = ChoiceAnswer | NoulAnswer | ScoreAnswer | ErrorAnswer


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int


class Response(TypedDict):
    model: str
    answers: dict[str, Answer]
    usage: Usage


class Timing(TypedDict):
    prepare_s: float
    vision_s: float
    decode_s: float
    total_s: float
