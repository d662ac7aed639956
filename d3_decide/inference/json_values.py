"""Reads and checks users' JSON values, and writes them as the prompt shows them."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES


class BadJsonError(RequestError):
    """The value has no JSON form. That fails a question, where a broken limit fails the whole request."""


class JsonObject(dict[str, Any]):
    """Read from JSON text, where the protocol's rules hold and Python's short forms do not."""


class JsonChecker:
    """Checks the values of one request, and stops as soon as they add up to more than a request may hold."""

    def __init__(self) -> None:
        self._characters_left = MAX_CHARACTERS
        self._values_left = MAX_VALUES

    def check(self, value: Any, field: str) -> Any:
        """Returns a copy made of the built-in types alone."""
        return self._visit(value, field, set())

    def _visit(self, value: Any, field: str, ancestors: set[int]) -> Any:
        if not isinstance(value, str | int | float | dict | list | tuple | None):
            value = _converted(value, field)
        value = plain(value)
        if isinstance(value, str):
            self._spend(len(value), field)
            try:
                value.encode()
            except UnicodeEncodeError as error:
                half = ascii(value[error.start])
                raise RequestError(f"{field} holds a lone surrogate ({half}), which is half a character") from None
        elif isinstance(value, dict | list | tuple):
            return self._visit_members(value, field, ancestors)
        elif isinstance(value, int):
            self._spend(value.bit_length() // 4 + 1, field)
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise BadJsonError(f"{field} holds {value}, which JSON cannot express")
        elif value is not None:
            raise BadJsonError(f"{field} holds a value of type {type(value).__name__}, which JSON lacks")
        return value

    def _visit_members(self, container: Any, field: str, ancestors: set[int]) -> Any:
        if id(container) in ancestors:
            raise BadJsonError(f"{field} contains itself")
        if len(ancestors) == MAX_DEPTH:
            raise RequestError(f"{field} is nested deeper than the limit of {MAX_DEPTH} levels")
        is_object = isinstance(container, dict)
        self._values_left -= (2 if is_object else 1) * len(container)
        if self._values_left < 0:
            raise RequestError(f"{field} takes the request past the limit of {MAX_VALUES:,} JSON values")
        ancestors.add(id(container))
        copy: Any = [self._visit(member, field, ancestors) for member in container]
        if is_object:
            if any(isinstance(key, list | dict) for key in copy):
                raise BadJsonError(f"{field} has a tuple as a key, which JSON lacks")
            copy = dict(zip(copy, [self._visit(item, field, ancestors) for item in container.values()], strict=True))
            if len(copy) < len(container):
                raise BadJsonError(f"{field} has two keys with the same value")
        ancestors.remove(id(container))
        return copy

    def _spend(self, characters: int, field: str) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise RequestError(f"{field} takes the request past the limit of {MAX_CHARACTERS:,} characters")


def _converted(value: Any, field: str) -> Any:
    from d3_decide.inference.everyday import everyday

    try:
        return everyday(value)
    except ValueError as error:  # from a pydantic model
        raise BadJsonError(f"{field} cannot be written as JSON: {error}") from error


def plain(value: Any) -> Any:
    """A subclass of str, int or float as its value. It may print as something else, as an enum's member does."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__int__(value)
    return float.__float__(value) if isinstance(value, float) else value


def as_text(value: Any, **json_options: Any) -> str:
    """A checked value: a string as it is, anything else as one line of JSON."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, **json_options)
    except (ValueError, TypeError) as error:  # an integer too long to print; keys that can't be sorted
        raise BadJsonError(f"a value cannot be written as JSON: {error}") from error


def parse_json(text: str, source: str) -> Any:
    """Bad syntax raises JSONDecodeError; JSON that cannot be read without loss raises RequestError."""
    with lossless_decoder(source) as decoder:
        return decoder.decode(text)


@contextmanager
def lossless_decoder(source: str) -> Iterator[json.JSONDecoder]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = JsonObject(pairs)
        if len(mapping) < len(pairs):
            key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise RequestError(f"{source} has the key {key[:80]!r} more than once in one object")
        return mapping

    def whole_number(digits: str) -> int:
        try:
            return int(digits)
        except ValueError:
            raise RequestError(f"{source} has a number of {len(digits):,} digits; write it as a string") from None

    try:
        yield json.JSONDecoder(object_pairs_hook=without_repeats, parse_int=whole_number)
    except RecursionError:
        raise RequestError(f"{source} is nested more than {MAX_DEPTH} levels deep") from None
