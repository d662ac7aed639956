"""Python's everyday values, as JSON has them."""

import dataclasses
import os
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np


def everyday(value: Any) -> Any:
    """One level is converted. A value of any other type comes back as it is."""
    match value:
        case Enum():
            return everyday(value.value)
        case np.datetime64() | np.timedelta64():
            return everyday(value.astype(value.dtype.str.replace("[ns]", "[us]")).item())
        case np.floating():
            return float(str(value))  # float32's 0.1 stays 0.1
        case np.generic():
            return value.item()
        case np.ndarray(ndim=1):
            return list(value)
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return None
        case date() | time():
            return value.isoformat()
        case Decimal():
            return format(value, "f" if abs(value.adjusted()) < 100 else "")
        case _ if type(value).__name__ in ("Interval", "Period"):
            return str(value)
        case UUID() | timedelta() | os.PathLike():
            return str(value)
        case type():
            return value
        case _ if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        case _ if hasattr(value, "model_dump"):  # pydantic
            return value.model_dump(mode="json")
    return value
