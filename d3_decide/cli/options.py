"""The options that choose a model and set up its engine, for every command that runs one."""

import argparse
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

from d3_decide.engine import D3Engine
from d3_decide.errors import RequestError
from d3_decide.settings import DEFAULT_SIZE, Settings
from d3_decide.types import Precision

# An option whose dest is one of these is that keyword of D3Engine, which has the defaults.
_ENGINE_KEYWORDS = ("precision", *(field.name for field in fields(Settings)))
_PRECISION_HELP = "default: fp32, or a converted folder's own"


def positive_integer(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def parse_byte_count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of bytes, not {text!r}")
    return int(text)


def _device(text: str) -> str:
    try:
        return Settings(device=text).device
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_options(parser: argparse.ArgumentParser, precision_help: str = _PRECISION_HELP) -> None:
    add = parser.add_argument_group("model").add_argument
    sizes = f"edge, lite, nano, mini, flash or d3.1-nano (default: {DEFAULT_SIZE}); "
    sizes += "or tiny or d3.1-tiny, random stand-ins with no download"
    add("--model", metavar="SIZE", help=sizes)
    add("--model-dir", type=Path, metavar="FOLDER", help="a converted folder or a checkpoint, used in place of --model")
    add("--precision", choices=get_args(Precision), help=precision_help)


def add_engine_options(parser: argparse.ArgumentParser, precision_help: str = _PRECISION_HELP) -> None:
    add_model_options(parser, precision_help)
    group = parser.add_argument_group("engine")
    device, flag = group.add_mutually_exclusive_group(), partial(group.add_argument, action="store_true", default=None)
    device.add_argument("--device", type=_device, help="cpu (default), cuda, cuda:N or auto")
    device.add_argument("--gpu", dest="device", action="store_const", const="cuda", help="the same as --device cuda")
    flag("--require-gpu", help="fail rather than run on the CPU")
    add_count(group, "--threads", "default: the physical cores that this process may use", dest="intra_op_threads")
    add_count(group, "--seq-len", "pad each prompt to the smallest bucket of N or more that fits it (default: none)")
    add_count(group, "--max-tokens", "refuse a question whose prompt is longer than this")
    flag("--permutation-average", help="also ask each choice with its options reversed, and average the two")


def add_count(group: argparse._ActionsContainer, option: str, help: str, **settings: Any) -> None:
    group.add_argument(option, type=positive_integer, metavar="N", help=help, **settings)


def add_max_pixels_option(group: argparse._ActionsContainer) -> None:
    effect = "shrink each image to N pixels or fewer: faster, with less detail (default: 1638400)"
    add_count(group, "--max-pixels", effect, dest="max_image_pixels")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else, on stdout")


def chosen_model(args: argparse.Namespace) -> str | Path:
    model: str | Path = args.model_dir or (DEFAULT_SIZE if args.model is None else args.model)
    return model


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {name: value for name in _ENGINE_KEYWORDS if (value := getattr(args, name, None)) is not None}


def open_engine(args: argparse.Namespace, model: Path | None = None, **overrides: Any) -> D3Engine:
    return D3Engine(model or chosen_model(args), **engine_options(args) | overrides)
