"""Validates a request, and turns its state and questions into the text that the model reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import BadJsonError, JsonChecker, JsonObject, as_text, plain
from d3_decide.inference.media_in_text import notice_media_in
from d3_decide.inference.misnamed_fields import misnamed_question_field, refuse_misnamed_fields
from d3_decide.limits import MAX_QUESTIONS
from d3_decide.types import ErrorAnswer, Kind, Request

if TYPE_CHECKING:
    from d3_decide.inference.fits import Fit

OWN_FIELDS = ("x_threshold", "x_fit")
RECORD: Any = object()  # as `x_fit`, it puts what fitting needs into the answer, under this same key
DEFAULT_INSTRUCTIONS = "Choose the best matching option."
MAX_OPTIONS = 255
MIN_LEVELS, MAX_LEVELS = 2, 10
_NOUL_DEFAULTS = {"false": "No / false", "true": "Yes / true"}


@dataclass(frozen=True)
class Question:
    kind: Kind
    instructions: str
    options: dict[str, str]  # the key in the answer -> the text in the prompt
    legend: dict[str, str] | None = None
    threshold: float | None = None
    fit: Fit | None = None
    records: bool = False

    @property
    def needs_features(self) -> bool:
        return self.records or bool(self.fit and len(self.fit.correction.centre))


@dataclass(frozen=True)
class ValidRequest:
    state: str
    questions: dict[str, Question | ErrorAnswer]
    images: tuple[Any, ...]
    videos: tuple[Any, ...]
    notice: str | None = None


class _InvalidQuestionError(ValueError):
    pass


def validate(request: Request, *, vendor_quirks: bool = False) -> ValidRequest:
    if not isinstance(request, Mapping):
        raise RequestError(f"a request must be a mapping with state and questions, not {type(request).__name__}")
    refuse_misnamed_fields(request)
    for field in request:
        if field not in Request.__annotations__:
            raise RequestError(
                f"a request has no field {field!r:.80}; its fields are {', '.join(Request.__annotations__)}"
            )
    questions = request.get("questions")
    if not isinstance(questions, Mapping) or not questions:
        raise RequestError("questions must be a non-empty mapping of ids to questions")
    if len(questions) > MAX_QUESTIONS:
        raise RequestError(f"the request has {len(questions):,} questions; the limit is {MAX_QUESTIONS:,}")
    checker = JsonChecker()
    state = checker.check(request.get("state"), "state")
    valid = ValidRequest(
        state="(empty)" if state is None or state == "" else as_text(state),
        questions={
            plain(name): _question_or_error(plain(name), question, checker, vendor_quirks)
            for name, question in questions.items()
        },
        images=_media_list(request.get("images"), "images"),
        videos=_media_list(request.get("videos"), "videos"),
    )
    if len(valid.questions) < len(questions):
        raise RequestError("two question ids have the same value")
    asked = [item for item in valid.questions.values() if isinstance(item, Question)]
    texts = (text for item in asked for text in (item.instructions, *item.options.values()))
    return replace(valid, notice=notice_media_in([valid.state, *texts]))


def require_a_valid_question(request: Request) -> None:
    questions = validate(request).questions
    faults = [f"{name}: {item['message']}" for name, item in questions.items() if not isinstance(item, Question)]
    if len(faults) == len(questions):
        raise RequestError(f"no question is valid; {'; '.join(faults[:5])}")


def valid_questions(given: Mapping[str, Any]) -> dict[str, Question]:
    """Raises for an invalid question, which would otherwise fail in every request."""
    questions = validate({"questions": given}).questions
    if faults := failures({name: item for name, item in questions.items() if not isinstance(item, Question)}):
        raise RequestError(f"invalid question {faults}")
    return cast(dict[str, Question], questions)


def failures(answers: Mapping[str, Any]) -> str | None:
    return "; ".join(f"{name}: {answer['message']}" for name, answer in answers.items() if "error" in answer) or None


def as_json(question: Any) -> dict[str, Any]:
    """A valid question, as a file can hold it."""
    fields = dict(question) if isinstance(question, Mapping) else JsonChecker().check(question, "a question")
    copy = {key: value if key == "x_fit" else JsonChecker().check(value, key) for key, value in fields.items()}
    if copy["type"] == "choice" and isinstance(copy["criteria"], list):
        copy["criteria"] = _undescribed(copy["criteria"])
    return copy


def _media_list(media: Any, field: str) -> tuple[Any, ...]:
    if media is not None and not isinstance(media, list | tuple):
        raise RequestError(f"{field} must be a list, even for one item, not {type(media).__name__}")
    return tuple(map(plain, media or ()))


def _question_or_error(name: Any, question: Any, checker: JsonChecker, vendor_quirks: bool) -> Question | ErrorAnswer:
    if not isinstance(name, str) or not name:
        raise RequestError(f"a question id must be a non-empty string, not {name!r:.80}")
    checker.check(name, f"the question id {name[:80]!r}")
    field, sent_type = f"questions[{name[:80]!r}]", None
    try:
        if hasattr(question, "model_dump"):  # typesafe-sdk's Choice, Noul and Score
            question = checker.check(question, field)
        if not isinstance(question, Mapping):
            raise _InvalidQuestionError(f"a question must be a mapping, not {type(question).__name__}")
        sent_type = checker.check(question.get("type"), f"{field}.type")
        instructions = checker.check(question.get("instructions"), f"{field}.instructions")
        criteria = question.get("criteria")
        criteria = checker.check(dict(criteria) if isinstance(criteria, Mapping) else criteria, f"{field}.criteria")
        if sent_type == "choice" and isinstance(criteria, list) and not isinstance(question, JsonObject):
            criteria = _undescribed(criteria)
        if not vendor_quirks and (fault := misnamed_question_field(question)):
            raise _InvalidQuestionError(fault)
        plain_question = _question(sent_type, as_text(instructions or DEFAULT_INSTRUCTIONS), criteria)
        return _with_own_fields(plain_question, question, checker)
    except (_InvalidQuestionError, BadJsonError) as error:
        return {"type": sent_type, "error": "invalid_question", "message": str(error)}


def _question(kind: Any, instructions: str, criteria: Any) -> Question:
    if kind == "choice":
        return Question(kind, instructions, _choice_options(criteria))
    if kind == "noul":
        return Question(kind, instructions, _noul_options(criteria))
    if kind == "score":
        options = _score_options(criteria)
        legend = [as_text(level, sort_keys=True, separators=(",", ":")) for level in criteria]
        return Question(kind, instructions, options, dict(zip(options, legend, strict=True)))
    raise _InvalidQuestionError(f"type must be choice, noul or score, not {as_text(kind)[:80]!r}")


def _with_own_fields(question: Question, sent: Mapping[str, Any], checker: JsonChecker) -> Question:
    if (threshold := checker.check(sent.get("x_threshold"), "x_threshold")) is not None:
        if type(threshold) not in (int, float) or not 0 <= threshold <= 1:
            raise _InvalidQuestionError("x_threshold must be a number from 0 to 1, such as 0.9")
        question = replace(question, threshold=threshold)
    if (fit := sent.get("x_fit")) is None:
        return question
    if fit is RECORD:
        return replace(question, records=True)
    from d3_decide.inference.fits import read_fit  # late, as it imports numpy

    return replace(question, fit=read_fit(fit, question.instructions, list(question.options.values()), checker))


def _undescribed(names: list[Any]) -> dict[str, None]:
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise _InvalidQuestionError("a choice's list of options must hold distinct strings")
    return dict.fromkeys(names)


def _choice_options(criteria: Any) -> dict[str, str]:
    if not isinstance(criteria, dict):
        raise _InvalidQuestionError("a choice's criteria must map each option's name to a description or null")
    if not 1 <= len(criteria) <= MAX_OPTIONS:
        raise _InvalidQuestionError(f"a choice takes 1 to {MAX_OPTIONS} options, not {len(criteria)}")
    if not all(isinstance(key, str) and key for key in criteria):
        raise _InvalidQuestionError("a choice's option names must be non-empty strings")
    return {key: key if value is None else f"{key}: {as_text(value)}" for key, value in criteria.items()}


def _noul_options(criteria: Any) -> dict[str, str]:
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, dict) or not criteria.keys() <= _NOUL_DEFAULTS.keys():
        raise _InvalidQuestionError(
            'a noul\'s criteria must be a mapping with no keys but the strings "false" and "true"'
        )
    return {key: as_text(criteria.get(key) or default) for key, default in _NOUL_DEFAULTS.items()}


def _score_options(criteria: Any) -> dict[str, str]:
    if not isinstance(criteria, list) or not MIN_LEVELS <= len(criteria) <= MAX_LEVELS:
        raise _InvalidQuestionError(
            f"a score's criteria must be a list of {MIN_LEVELS} to {MAX_LEVELS} levels, lowest first"
        )
    levels = [as_text(level) for level in criteria]
    if not all(levels) or len(set(levels)) != len(levels):
        raise _InvalidQuestionError("a score's levels must be non-empty and distinct")
    return {str(index): level for index, level in enumerate(levels)}
