"""Gives the operator's fits and thresholds to the questions of clients that know nothing of them."""

from collections.abc import Mapping
from typing import Any

from d3_decide.engine import D3Engine
from d3_decide.errors import RequestError
from d3_decide.inference.questions import OWN_FIELDS, Question, as_json, valid_questions, validate
from d3_decide.messages import printable, warn
from d3_decide.types import Request


class StoredFits:
    def __init__(self, given: Mapping[str, Any], engine: D3Engine) -> None:
        self._by_text: dict[tuple[str, ...], tuple[Question, dict[str, Any]]] = {}
        for name, question in valid_questions(given).items() if given else ():
            if question.fit and (fault := question.fit.engine_fault(engine.folder, engine.settings)):
                raise RequestError(f"question {name!r}: {fault}")
            own = {key: value for key, value in as_json(given[name]).items() if key in OWN_FIELDS and value is not None}
            if not own:
                warn(printable(f"Question {name!r} has no x_fit or x_threshold, so the server has no use for it."))
            elif self._by_text.setdefault(_text(question), (question, own))[1] != own:
                raise RequestError(f"question {name!r} has the wording of another, with another fit or threshold")

    def apply(self, request: Request) -> Request:
        """A client's own threshold or fit comes first. A stored threshold does not hold for another fit."""
        if not self._by_text:
            return request
        sent, questions = request["questions"], {}
        has_media = bool(request.get("images") or request.get("videos"))
        for name, question in validate({"questions": sent}).questions.items():
            if isinstance(question, Question) and not question.fit and _text(question) in self._by_text:
                stored, fields = self._by_text[_text(question)]
                if not (stored.fit and stored.fit.media_fault(has_media)):
                    questions[name] = fields | {key: value for key, value in sent[name].items() if value is not None}
        return {**request, "questions": {**sent, **questions}}


def _text(question: Question) -> tuple[str, ...]:
    return question.instructions, *question.options.values()
