"""The engine's options, checked before any model is fetched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_PROMPT_TOKENS

DEFAULT_SIZE = "lite"


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    require_gpu: bool = False
    providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None
    seq_len: int | None = None
    intra_op_threads: int | None = None
    max_tokens: int = MAX_PROMPT_TOKENS
    max_image_pixels: int | None = None
    media_cache_bytes: int = 64_000_000
    state_cache_bytes: int = 512_000_000
    permutation_average: bool = False
    model_name: str | None = None
    vendor_quirks: bool = False

    def __post_init__(self) -> None:
        for name in ("seq_len", "intra_op_threads", "max_tokens"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise RequestError(f"{name} must be a positive integer, not {value!r}")
        if self.max_image_pixels is not None and (
            type(self.max_image_pixels) is not int or self.max_image_pixels < 1024
        ):
            raise RequestError(f"max_image_pixels must be an integer of 1,024 or more, not {self.max_image_pixels!r}")
        for name in ("media_cache_bytes", "state_cache_bytes"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise RequestError(f"{name} must be an integer of 0 or more, not {value!r}")
        for name in ("require_gpu", "permutation_average", "vendor_quirks"):
            if (value := getattr(self, name)) not in (True, False):
                raise RequestError(f"{name} must be True or False, not {value!r}")
        if not re.fullmatch(r"cpu|auto|cuda(:[0-9]{1,3})?", str(self.device)):
            raise RequestError(f"device must be cpu, cuda, cuda:N or auto, not {self.device!r}")
