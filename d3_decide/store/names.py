"""The names that models are released and stored under: a size, a variant such as `lite-int8`, or a fine-tune's."""

import re
from typing import get_args

from d3_decide.errors import RequestError
from d3_decide.store.local.places import variant
from d3_decide.types import Precision

# Names that GitHub and Windows keep as they are: no device name such as `nul`, and no dot at the end.
_PORTABLE = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9]([\w.-]{0,78}[a-z0-9])?", re.I | re.ASCII)


def is_file_name(name: object) -> bool:
    """Whether it names one visible file, inside its folder, on every system."""
    return isinstance(name, str) and bool(_PORTABLE.fullmatch(name))


def is_model_name(name: object) -> bool:
    """Lower case only, or `Lite` would take the place of `lite` on macOS and Windows."""
    return isinstance(name, str) and is_file_name(name) and name == name.lower() and "__" not in name


def split(name: str, precision: str | None = None) -> tuple[str, str | None]:
    """`lite-int8` is lite in int8. A `precision` given beside the name must agree with it."""
    base, _, suffix = name.rpartition("-")
    if not base or suffix not in get_args(Precision):
        return name, precision
    if precision not in (None, suffix):
        raise RequestError(f"{name} names an {suffix} model, but the precision is {precision}")
    return base, suffix


def full_name(name: str, precision: str | None) -> str:
    if not is_model_name(name):
        raise RequestError(
            f"{name!r} cannot name a model: use up to 80 lower-case letters and digits, with - . or _ between them"
        )
    return variant(*split(name, precision))
