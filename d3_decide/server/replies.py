"""What the server sends: answers in the protocol's terms, and its two shapes of error."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from d3_decide import types

REQUEST_ID = "x-typesafe-request-id"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "method_not_allowed",
    408: "timeout_error",
    413: "request_too_large",
    415: "unsupported_media_type",
    429: "rate_limit_error",
    500: "api_error",
}


def common_headers() -> dict[str, str]:
    return {REQUEST_ID: uuid.uuid4().hex, "x-content-type-options": "nosniff"}


def reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, even an error that quotes half a character can be sent.
    text = json.dumps(body, allow_nan=False, separators=(",", ":"))
    return Response(text, status, {**common_headers(), **(headers or {})}, "application/json")


def error_reply(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    detail = {"error_type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    return reply({"detail": detail}, status, headers)


def invalid_reply(faults: Sequence[tuple[Sequence[str], str]]) -> Response:
    detail = [{"loc": ["body", *place], "msg": message, "type": "value_error"} for place, message in faults]
    return reply({"detail": detail}, 422)


def answers_reply(response: types.Response, entropy_confidence: bool) -> Response:
    answers: dict[str, dict[str, Any]] = {name: dict(answer) for name, answer in response["answers"].items()}
    for answer in answers.values():
        if "error" in answer:
            return error_reply(500, answer["message"])
        if "confidence" in answer:
            answer["x_entropy_confidence"] = answer["confidence"]
            if not entropy_confidence:
                answer["confidence"] = typesafe_confidence(answer["type"], list(answer["probabilities"].values()))
    return reply({**response, "answers": answers})


def typesafe_confidence(kind: str, shares: Sequence[float]) -> float:
    count, top = len(shares), max(shares)
    if count == 1:
        return 1.0
    if kind == "choice":
        return max(0.0, (count * top - 1) / (count - 1))
    likeliest = shares.index(top)
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - sum(share * abs(level - likeliest) for level, share in enumerate(shares)) / even_spread)
