"""The OpenAPI document. It only describes: the library validates."""

from importlib.metadata import version
from typing import Any

from d3_decide.inference.questions import MAX_LEVELS, MAX_OPTIONS, MIN_LEVELS
from d3_decide.limits import MAX_IMAGES, MAX_QUESTIONS, MAX_VIDEOS

_STRING, _COUNT = {"type": "string"}, {"type": "integer"}
_SHARE = {"type": "number", "minimum": 0, "maximum": 1}
_TEXT = {"type": ["string", "object", "array", "null"]}


def _object(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _map(values: Any, **rules: Any) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": values, **rules}


def _array(items: Any, **rules: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **rules}


def _json(description: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _request() -> dict[str, Any]:
    options = _map(_TEXT, minProperties=1, maxProperties=MAX_OPTIONS)
    levels = _array(_TEXT, minItems=MIN_LEVELS, maxItems=MAX_LEVELS, uniqueItems=True)
    sides = {"type": ["object", "null"], "properties": {"true": _TEXT, "false": _TEXT}, "additionalProperties": False}
    fit = {"type": "object", "description": "As d3 fit wrote it."}
    common = {"instructions": _TEXT, "x_threshold": _SHARE, "x_fit": fit}
    kinds = [
        _object({"type": {"const": "noul"}}, criteria=sides, **common),
        _object({"type": {"const": "choice"}, "criteria": options}, **common),
        _object({"type": {"const": "score"}, "criteria": levels}, **common),
    ]
    data_url = {"type": "string", "pattern": "^data:"}
    return _object(
        {"questions": _map({"oneOf": kinds}, minProperties=1, maxProperties=MAX_QUESTIONS)},
        state=_TEXT | {"description": "Required unless there are images or videos."},
        model=_STRING,
        images=_array(data_url, maxItems=MAX_IMAGES),
        videos=_array(data_url, maxItems=MAX_VIDEOS),
        assets=_map(_object({"type": {"const": "image"}}, part=_STRING, data_base64=_STRING), minProperties=1),
    )


def _response() -> dict[str, Any]:
    spread = {"probabilities": _map(_SHARE), "confidence": _SHARE, "x_entropy_confidence": _SHARE}
    own = {"x_accepted": {"type": "boolean"}, "x_fit": _STRING}
    kinds = [
        _object({"type": {"const": "noul"}, "noul": _SHARE}, **own),
        _object({"type": {"const": "choice"}, "choice": _STRING, **spread}, **own),
        _object({"type": {"const": "score"}, "score": {"type": "number"}, "legend": _map(_STRING), **spread}, **own),
    ]
    usage = _object({"input_tokens": _COUNT, "output_tokens": _COUNT})
    return _object({"model": _STRING, "answers": _map({"oneOf": kinds}), "usage": usage}, x_notice=_STRING)


def document(has_key: bool, root: str) -> dict[str, Any]:
    error = _json("Refused or failed", _object({"detail": _object({"error_type": _STRING, "message": _STRING})}))
    invalid = _object({"detail": _array(_object({"loc": _array(_STRING), "msg": _STRING, "type": _STRING}))})
    models = _object({"models": _array(_object({"name": _STRING, "description": _STRING, "release_date": _STRING}))})
    content = {
        "application/json": {"schema": _request()},
        "multipart/form-data": {"schema": _object({"request": _STRING})},
    }
    ask = {
        "requestBody": {"required": True, "content": content},
        "responses": {"200": _json("Answers", _response()), "422": _json("Invalid", invalid), "default": error},
    }
    health = {"security": [], "responses": {"200": _json("Ready", _object({"status": _STRING}))}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "d3-decide", "version": version("d3-decide")},
        "servers": [{"url": root or "/"}],
        "security": [{"key": []}] if has_key else [],
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "paths": {
            "/v1/systemone": {"post": ask},
            "/v1/models": {"get": {"responses": {"200": _json("The one model", models), "default": error}}},
            "/health": {"get": health},
        },
    }
