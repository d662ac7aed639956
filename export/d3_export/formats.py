"""What each format can hold, for checking options and for `d3 formats`. Importing this needs no optional package."""

from collections.abc import Sequence
from dataclasses import dataclass

from d3_export.errors import ExportError

PRECISIONS = ("fp32", "int8", "fp16")
DEFAULT_FORMAT = "onnx"
DEFAULT_PATCHES = 1200  # of a 640x480 image
LENGTHS = range(16, 8193)  # a fixed-length graph's memory grows with the square of its length
SHORTEST_EXPORT = 80  # tokens; the prompt's template alone takes that many


@dataclass(frozen=True)
class Format:
    runs_on: str
    precisions: tuple[str, ...] = ("fp32",)
    is_fixed: bool = True  # it has no graph for prompts and images of any size
    several_lengths: bool = True
    longest: int = LENGTHS[-1]
    maps_weights: bool = True  # otherwise they must all fit in memory
    extra: str = "convert"


FORMATS = {
    "onnx": Format("onnxruntime 1.32 or later, on a CPU or CUDA", PRECISIONS, is_fixed=False),
    "onnx-portable": Format("ONNX runtimes with opset 17, such as OpenVINO and onnxruntime-web"),
    # ncnn recurses once for each layer, and the chain grows with the length: longer could overflow a 1 MiB stack.
    "ncnn": Format(
        "ncnn, with its stock layers", several_lengths=False, longest=2048, maps_weights=False, extra="ncnn"
    ),
}


def check_options(precision: str, seq_lens: Sequence[int], format: str = DEFAULT_FORMAT) -> None:
    if format not in FORMATS:
        raise ExportError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    chosen = FORMATS[format]
    if precision not in chosen.precisions:
        allowed = " or ".join(chosen.precisions)
        if others := [name for name, other in FORMATS.items() if precision in other.precisions]:
            raise ExportError(
                f"{format} holds {allowed} only, as {precision} needs onnxruntime's own kernels; "
                f"use {allowed}, or the format {' or '.join(others)}"
            )
        raise ExportError(f"precision must be {allowed}, not {precision!r}")
    for length in seq_lens:
        if length not in LENGTHS:
            raise ExportError(f"a bucket must be {LENGTHS[0]} to {chosen.longest} tokens long, not {length}")
        if length > chosen.longest:
            others = [name for name, other in FORMATS.items() if other.longest >= length]
            raise ExportError(
                f"{format} takes at most {chosen.longest} tokens, as a longer graph may overflow its runtime's stack; "
                f"use a shorter length, or the format {' or '.join(others)}"
            )
    if chosen.is_fixed and not seq_lens:
        raise ExportError(f"{format} has fixed lengths only, so it needs one")
    if len(set(seq_lens)) > 1 and not chosen.several_lengths:
        others = [name for name, other in FORMATS.items() if other.several_lengths]
        raise ExportError(
            f"{format} takes one length, as its graphs cannot share weights; "
            f"give only {max(seq_lens)}, or use the format {' or '.join(others)}"
        )


def size_refusal(format: str, weight_bytes: int, memory_bytes: int) -> str | None:
    """Why a model with this many bytes in its graphs cannot be exported and checked in this much memory."""
    if FORMATS[format].maps_weights or weight_bytes < memory_bytes:
        return None
    others = [name for name, other in FORMATS.items() if other.maps_weights]
    return (
        f"{format} reads all {weight_bytes / 1e9:.1f} GB of the weights into memory, and this machine has "
        f"{memory_bytes / 1e9:.1f} GB; use a smaller size, or the format {' or '.join(others)}"
    )
