"""Questions from the fields of a dataclass, a TypedDict or a pydantic model, and an instance from their answers."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum, Flag, IntEnum
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from d3_decide.errors import RequestError, naming
from d3_decide.inference.single_question import best_option, single_question
from d3_decide.types import Answer

_QUALIFIERS = ("Required", "NotRequired", "ReadOnly")  # by name, as typing_extensions has its own


class _Field(NamedTuple):
    name: str
    kind: Literal["noul", "choice", "score", "tags"]
    wording: str
    options: dict[str, Any]  # what the model sees -> the field's value


def questions_from(decision: type) -> dict[str, dict[str, Any]]:
    """The questions that `D3Engine.decide` asks: one for each field, and `FIELD.TAG` for each tag of a list."""
    questions = {}
    for name, kind, wording, options in _fields(decision):
        if kind == "tags":
            for tag in options:
                questions[f"{name}.{tag}"] = single_question("noul", f'{wording}\nDoes "{tag}" apply?', None)
        else:
            questions[name] = single_question(kind, wording, list(options) or None)
    return questions


def decision_from[Decision](decision: type[Decision], answers: Mapping[str, Answer]) -> Decision:
    values: dict[str, Any] = {}
    for name, kind, _, options in _fields(decision):
        with naming(f"{decision.__name__}.{name}"):
            if kind == "tags":
                values[name] = [value for tag, value in options.items() if best_option(answers[f"{name}.{tag}"])]
            else:
                best = best_option(answers[name])
                values[name] = best if kind == "noul" else list(options.values())[best]
    if validate := getattr(decision, "model_validate", None):
        instance: Decision = validate(values, by_alias=False, by_name=True)
        return instance
    return decision(**values)


def _fields(decision: Any) -> Iterator[_Field]:
    if not (declared := _declared(decision)):
        raise RequestError(f"{decision.__name__} has no fields to decide")
    for name, (hint, notes) in declared.items():
        hint = _unwrapped(hint, notes)
        is_list = get_origin(hint) is list and len(get_args(hint)) == 1
        member = _unwrapped(get_args(hint)[0], notes) if is_list else hint
        texts = (note if isinstance(note, str) else getattr(note, "description", None) for note in notes)
        wording = next(filter(None, texts), name.replace("_", " "))
        if hint is bool:
            yield _Field(name, "noul", wording, {})
            continue
        with naming(f"{decision.__name__}.{name}"):
            options = _options(member, hint)
        is_score = isinstance(member, type) and issubclass(member, IntEnum)
        yield _Field(name, "tags" if is_list else "score" if is_score else "choice", wording, options)


def _declared(decision: Any) -> dict[str, tuple[Any, list[Any]]]:
    """Each field's type, and what may hold its wording."""
    if isinstance(decision, type) and hasattr(decision, "model_fields"):
        if getattr(decision, "__pydantic_root_model__", False):
            raise RequestError(f"{decision.__name__} is a RootModel; use a model with named fields")
        return {name: (info.annotation, [info, *info.metadata]) for name, info in decision.model_fields.items()}
    if not isinstance(decision, type) or not (dataclasses.is_dataclass(decision) or hasattr(decision, "__total__")):
        raise RequestError(f"a decision is a dataclass, a TypedDict or a pydantic model class, not {decision!r:.80}")
    try:
        hints = get_type_hints(decision, include_extras=True)
    except NameError as error:
        raise RequestError(f"{decision.__name__}: {error}; define its fields' types at a module's top level") from None
    if not dataclasses.is_dataclass(decision):
        return {name: (hint, []) for name, hint in hints.items()}
    fields = [field for field in dataclasses.fields(decision) if field.init]
    declared = {each.name: (hints[each.name], [each.default] * hasattr(each.default, "annotation")) for each in fields}
    return declared | {name: (hint, []) for name, hint in hints.items() if isinstance(hint, dataclasses.InitVar)}


def _unwrapped(hint: Any, notes: list[Any]) -> Any:
    """The type itself. What `Annotated` adds goes to `notes`."""
    if type(hint).__name__ == "TypeAliasType":
        return _unwrapped(hint.__value__, notes)
    if get_origin(hint) is Annotated or getattr(get_origin(hint), "_name", None) in _QUALIFIERS:
        inner, *added = get_args(hint)
        notes += reversed(added)  # the outermost wording wins
        return _unwrapped(inner, notes)
    return hint


def _options(member: Any, hint: Any) -> dict[str, Any]:
    if get_origin(member) is Literal:
        values = list(get_args(member))
    elif isinstance(member, type) and issubclass(member, Enum) and not issubclass(member, Flag) and len(member):
        values = sorted(member) if issubclass(member, IntEnum) else list(member)
    else:
        shown = hint.__name__ if isinstance(hint, type) else hint
        raise RequestError(f"cannot decide a {shown}; use bool, a Literal, an Enum, an IntEnum, or a list of tags")
    options = {option_name(value): value for value in values}
    if len(options) < len(values):
        raise RequestError("two of its options are spelled alike")
    return options


def option_name(value: Any) -> str:
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    return str(value)
