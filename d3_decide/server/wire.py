"""From a client's document to the engine's request. Media leave here as bytes, so none can be taken for a path."""

import re
from collections.abc import Callable
from itertools import count, islice
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import JsonChecker
from d3_decide.inference.misnamed_fields import refuse_misnamed_fields
from d3_decide.inference.prepare import NumberedState
from d3_decide.inference.questions import validate
from d3_decide.limits import MAX_IMAGES
from d3_decide.media.sources import blamed_on, decode_data_url
from d3_decide.types import Request

_LONGEST_PLACEHOLDER = 256


def engine_request(document: Any, parts: dict[str, bytes], *, vendor_quirks: bool) -> Request:
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object with state and questions")
    if not vendor_quirks:
        refuse_misnamed_fields(document)
    images, videos = _media(document, "images"), _media(document, "videos")
    if "state" not in document and not images and not videos:
        raise RequestError('state is missing; send "" for none')
    state, questions = document.get("state"), document.get("questions", {})
    checker = JsonChecker()  # bounds what waits in the queue, and the search for placeholders
    checker.check(state, "state")
    try:
        checker.check(questions, "questions")
    except RequestError:
        validate(Request(state=state, questions=questions))  # the library's refusal names the question and field
        raise
    if assets := _assets(document.get("assets"), parts):
        state = _place_assets(state, questions, assets, images)
    return Request(state=state, questions=questions, images=images, videos=videos)


def _media(document: dict[str, Any], field: str) -> list[bytes]:
    if (urls := document.get(field)) is None:
        return []
    if not isinstance(urls, list):
        raise RequestError(f"{field} must be a list of data URLs")
    files = []
    for index, url in enumerate(urls):
        with blamed_on(f"{field}[{index}]"):
            if not isinstance(url, str) or url.lstrip()[:5].lower() != "data:":
                raise RequestError("it must be a data URL; the server opens no path and fetches no URL")
            if not (content := decode_data_url(url)):
                raise RequestError("the file is empty")
            files.append(content)
    return files


def _assets(entries: Any, parts: dict[str, bytes]) -> dict[str, bytes]:
    if entries is not None and not (isinstance(entries, dict) and 1 <= len(entries) <= MAX_IMAGES):
        raise RequestError(f"assets must map 1 to {MAX_IMAGES} placeholders to images")
    assets, unclaimed = {}, dict(parts)
    for placeholder, entry in (entries or {}).items():
        with blamed_on(f"assets[{placeholder[:80]!r}]"):
            if not 1 <= len(placeholder) <= _LONGEST_PLACEHOLDER:
                raise RequestError(f"a placeholder has 1 to {_LONGEST_PLACEHOLDER} characters")
            assets[placeholder] = _asset(entry, unclaimed)
    if unclaimed:
        raise RequestError(f"the part {next(iter(unclaimed))[:80]!r} belongs to no asset")
    return assets


def _asset(entry: Any, unclaimed: dict[str, bytes]) -> bytes:
    if not isinstance(entry, dict) or entry.get("type") != "image":
        raise RequestError('an asset must be an object whose type is "image"')
    if (part := entry.get("part")) is not None:
        if not isinstance(part, str) or part not in unclaimed:
            raise RequestError("its part is missing, or belongs to another asset")
        return unclaimed.pop(part)
    if not isinstance(encoded := entry.get("data_base64"), str):
        raise RequestError("an asset needs a part or data_base64")
    return decode_data_url(f"data:;base64,{encoded}")


def _place_assets(state: Any, questions: Any, assets: dict[str, bytes], images: list[bytes]) -> NumberedState:
    """The state with "[image k]" for each page of each placeholder, whose image is appended to `images`."""
    placeholders = re.compile("|".join(map(re.escape, sorted(assets, key=len, reverse=True))))
    unused, unplaced = dict(assets), len(images)

    def place(match: re.Match[str]) -> str:
        if len(images) >= MAX_IMAGES:
            raise RequestError(f"the request uses more than the limit of {MAX_IMAGES} images")
        images.append(assets[match[0]])
        unused.pop(match[0], None)
        return match[0]

    def write(pages: list[int]) -> Any:
        numbers = count(1 + sum(pages[:unplaced]))
        marks = (" ".join(f"[image {number}]" for number in islice(numbers, own)) for own in pages[unplaced:])
        return _map_strings(state, lambda text: placeholders.sub(lambda _: next(marks), text))

    def refuse(match: re.Match[str]) -> str:
        raise RequestError(f"a question holds the placeholder {match[0]!r}; images belong in the state")

    for question in questions.values() if isinstance(questions, dict) else ():
        if isinstance(question, dict):
            texts = [question.get("instructions"), question.get("criteria")]
            _map_strings(texts, lambda text: placeholders.sub(refuse, text))
    _map_strings(state, lambda text: placeholders.sub(place, text))
    if unused:
        raise RequestError(f"the asset {next(iter(unused))!r} is not used in the state")
    return NumberedState(write)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [_map_strings(member, change) for member in value]
    return change(value) if isinstance(value, str) else value
