"""Run the Decision 3.0 models on ONNX Runtime: typed questions in, a probability for every option out."""

from d3_decide.engine import D3Engine
from d3_decide.errors import D3Error, DeviceError, ModelError, RequestError
from d3_decide.evaluation import evaluate
from d3_decide.exporting import export_model
from d3_decide.inference.typed import questions_from
from d3_decide.types import Answer, ChoiceAnswer, ErrorAnswer, NoulAnswer, Request, Response, ScoreAnswer

__all__ = [
    "Answer",
    "ChoiceAnswer",
    "D3Engine",
    "D3Error",
    "DeviceError",
    "ErrorAnswer",
    "ModelError",
    "NoulAnswer",
    "Request",
    "RequestError",
    "Response",
    "ScoreAnswer",
    "evaluate",
    "export_model",
    "questions_from",
]
