"""Making an export: refuse what cannot work, convert, compare with the default engine, and only then install."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from d3_decide.errors import ModelError, RequestError, missing_extra
from d3_decide.folder import ModelFolder
from d3_decide.media.sizes import BLOCK, MOST_IMAGE_PIXELS, PATCH
from d3_decide.messages import say
from d3_decide.runtime.machine import usable_memory
from d3_decide.store import lookup, published
from d3_decide.store.checks import export_check
from d3_decide.store.local import origin, staging
from d3_decide.store.local.lock import locked
from d3_export.errors import ExportError
from d3_export.formats import DEFAULT_FORMAT, DEFAULT_PATCHES, FORMATS, SHORTEST_EXPORT, check_options, size_refusal


def export(
    model: str | os.PathLike[str],
    out: Path,
    format: str,
    lengths: Sequence[Any],
    precision: str,
    max_pixels: int | None,
) -> ModelFolder:
    _check_options(format, lengths, precision)
    patches = _patches(format, max_pixels)
    with lookup.system_errors(model):
        source = lookup.exportable(model)
        if refusal := refusal_of_size(source, format):
            raise RequestError(f"cannot export {source}: {refusal}")
        if FORMATS[format].extra == "ncnn" and not find_spec("ncnn"):
            raise missing_extra("ncnn", "Exporting to ncnn")
        from d3_decide.store import building, conversion

        with locked(out), conversion.started(source, out, precision, lengths) as job:
            if (format, precision) == (DEFAULT_FORMAT, "fp32"):  # it holds the default engine's own graphs
                say(f"Exporting {source} to {format}.")
                default = staged = building.converted_and_checked(job)
                trials = export_check.ask_default(default, lengths, patches)
            else:
                say(f"Asking the default engine first, from {job.twin.path if job.twin else 'a temporary conversion'}.")
                default = job.twin or building.converted_and_checked(replace(job, precision="fp32", seq_lens=()))
                trials = export_check.ask_default(default, lengths, patches)
                say(f"Exporting {source} to {format}.")
                if FORMATS[format].is_fixed:  # the test vectors may not fit, so it reuses the default's self-check
                    staged = replace(job, format=format, patches=patches).convert()
                    staged = staged.amended(source=job.made_from, check=default.metadata.check)
                else:
                    staged = building.converted_and_checked(job)
            gap = export_check.compare(staged, trials)
            say(f"The export's answers are within {gap:.2g} of the default engine's.")
            checked = staged.amended(check=replace(staged.metadata.check, export_gap=gap))
            return staging.install(origin.public(checked, "export"), out)


def refusal_of_size(source: str | Path, format: str) -> str | None:
    """Nothing is fetched for this, and no weights are read."""
    return size_refusal(format, graph_bytes(source), usable_memory())


def graph_bytes(source: str | Path) -> int:
    """Of the weights in fp32, without the embedding table, which stays on disk in every format."""
    if isinstance(source, str):
        pin = published.pins().get(source)
        return 4 * (pin.parameters - pin.embedding_parameters) if pin else 0
    from d3_decide.store.conversion import converted_bytes

    try:
        return converted_bytes(source, "fp32")[0]
    except ExportError as error:
        raise ModelError(f"cannot convert {source}: {error}") from error


def _check_options(format: str, lengths: Sequence[Any], precision: str) -> None:
    if not lengths or any(type(length) is not int for length in lengths):
        raise RequestError(f"seq_len must be an integer, or a list of one or more, not {lengths!r}")
    if min(lengths) < SHORTEST_EXPORT:
        raise RequestError(f"a length of {min(lengths)} is too short to hold a prompt; use 128 or more")
    try:
        check_options(precision, lengths, format)
    except ExportError as error:
        raise RequestError(str(error)) from None


def _patches(format: str, max_pixels: int | None) -> int:
    if max_pixels is None:
        return DEFAULT_PATCHES
    if not FORMATS[format].is_fixed:
        raise RequestError(f"{format} reads images of any size, so leave max_pixels (--max-pixels) out")
    if type(max_pixels) is not int or not BLOCK**2 <= max_pixels <= MOST_IMAGE_PIXELS:
        raise RequestError(f"max_pixels must be from {BLOCK**2:,} to {MOST_IMAGE_PIXELS:,}, not {max_pixels!r}")
    return max_pixels // BLOCK**2 * (BLOCK // PATCH) ** 2
