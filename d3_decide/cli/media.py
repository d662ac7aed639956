"""Images and videos on the command line: their options, their paths in a request file, and an early check."""

import argparse
from pathlib import Path
from typing import Any

from d3_decide.cli.options import add_max_pixels_option, chosen_model
from d3_decide.errors import UsageError
from d3_decide.rows.media_paths import MEDIA_FIELDS
from d3_decide.settings import Settings
from d3_decide.types import Request

_SUFFIXES = {
    "--image": {".avif", ".bmp", ".gif", ".heic", ".jpeg", ".jpg", ".pdf", ".png", ".tif", ".tiff", ".webp"},
    "--video": {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"},
}


def add_media_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("media", "Every question sees all of them: the images, then the videos.")
    group.add_argument("--image", dest="images", action="append", metavar="FILE", help="an image or a PDF; repeatable")
    group.add_argument(
        "--video", dest="videos", action="append", metavar="FILE", help="a video; repeatable; needs the 'video' extra"
    )
    add_max_pixels_option(group)
    parser.set_defaults(refuse_strays=_refuse_stray_media)


def _refuse_stray_media(args: argparse.Namespace, strays: list[str]) -> None:
    """After `--image a.png b.png`, argparse takes b.png for the request file, or for nothing."""
    for name in filter(None, (getattr(args, "file", None), *strays)):
        for option, given in (("--image", args.images or ()), ("--video", args.videos or ())):
            suffixes = _SUFFIXES[option] | {Path(path).suffix.lower() for path in given} - {"", ".json"}
            if not name.startswith("-") and Path(name).suffix.lower() in suffixes:
                raise UsageError(f"{name} needs its own {option}; repeat {option} before each file")


def media_from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that were given: `images`, `videos`, both or neither."""
    return {field: paths for field in MEDIA_FIELDS if (paths := getattr(args, field))}


def require_readable_media(args: argparse.Namespace, request: Request) -> None:
    """Headers are always read. The engine decodes the rest itself, so that is done here only ahead of a download."""
    images, videos = request.get("images") or (), request.get("videos") or ()
    if not images and not videos:
        return
    from d3_decide import store
    from d3_decide.media import open_images, open_videos

    settings = Settings(max_image_pixels=getattr(args, "max_image_pixels", None))  # refuses what the engine would
    media = [
        *open_images(images, max_pixels=settings.max_image_pixels, vendor_quirks=settings.vendor_quirks),
        *open_videos(videos, vendor_quirks=settings.vendor_quirks),
    ]
    if store.needs_fetching(chosen_model(args), args.precision):
        for medium in media:
            medium.decode()
