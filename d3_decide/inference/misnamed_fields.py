"""Notices a stray field that stands in for an absent one, whose content would otherwise go unread."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from d3_decide.errors import RequestError

# Each field's other names, matched in lower case and without separators.
_FORM = "s?((url|uri|path|file|filename|name|data|bytes|base64|b64|list)s?)?"
_REQUEST_FIELDS = {
    "state": "(input|text|content|context|document|doc|message|prompt|body|query|passage|sentence|data|state)s?(text)?",
    "questions": "question|query|queries",
    "images": f"(input)?(image|img|pic|picture|photo|screenshot|attachment|media){_FORM}",
    "videos": f"(input)?(video|clip|movie){_FORM}",
}
_QUESTION_FIELDS = {
    "type": "kind|questiontype",
    "instructions": "(instruction|question|prompt|query|text|description|task)s?(text)?",
    "criteria": "criterion|options|choices|levels|labels|classes|categories|candidates|answers|values|scale|rubric",
}
_LIKENESS = 0.82  # takes "imgaes" and "stat" for slips, but not "stage" or "stats"
_WORDS = re.compile(r"[\w -]{1,40}")
_SEPARATORS = re.compile(r"[\W_]+")


def refuse_misnamed_fields(document: Mapping[Any, Any]) -> None:
    """Refuses a top-level field that resembles a missing one, as `image` does `images`. Other extras pass."""
    if fault := _fault(document, _REQUEST_FIELDS, "request"):
        raise RequestError(fault)
    if all(document.get(field) is None for field in ("state", "images", "videos")):
        for name, value in document.items():
            if name not in _REQUEST_FIELDS and isinstance(value, str) and len(value.split(maxsplit=2)) > 2:
                raise RequestError(f"a request has no field {name!r:.80}; did you mean 'state'?")


def misnamed_question_field(question: Mapping[Any, Any]) -> str | None:
    return _fault(question, _QUESTION_FIELDS, "question")


def _fault(document: Mapping[Any, Any], fields: dict[str, str], whole: str) -> str | None:
    strays = {
        _SEPARATORS.sub("", name[:80]).lower(): name
        for name, value in document.items()
        if isinstance(name, str) and name not in fields and _has_content(value)
    }
    for field, other_names in fields.items():
        names = [name for name in strays if not name.endswith(("id", "ids")) and _fits(field, document[strays[name]])]
        if names and document.get(field) is None:
            alike = [*filter(re.compile(other_names).fullmatch, names)]
            if alike := alike or difflib.get_close_matches(field, names, 1, _LIKENESS):
                return f"a {whole} has no field {strays[alike[0]][:80]!r}; did you mean {field!r}?"
    return None


def _fits(field: str, value: Any) -> bool:
    """A count, a flag or a word, as in `"photos": 2` or `"media": "email"`, is no picture."""
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and _WORDS.fullmatch(value) is not None)
    return field not in ("images", "videos") or not is_plain


def _has_content(value: Any) -> bool:
    return bool(value) if isinstance(value, str | list | tuple | dict) else value is not None
