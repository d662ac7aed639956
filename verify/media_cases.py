"""The seeded images and videos that the gates ask about. After changing them, make both kinds of golden data again."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from verify.cases import README_REQUEST, Cases, Request, words

CLIPS = Path(__file__).resolve().parents[1] / "artifacts" / "golden-clips"
CLIP_FILES = ("h264.mp4", "vp9.webm")
_ONE_QUESTION = {"state": "late", "questions": {"route": README_REQUEST["questions"]["route"]}}


def picture(height: int, width: int, seed: int, noise: int = 48) -> np.ndarray:
    """Hard-edged blocks of colour under noise. Only integers are drawn, so it is the same on any machine."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256 - noise, (height // 23 + 1, width // 37 + 1, 3), np.uint8)
    grain = rng.integers(0, noise + 1, (height, width, 3), np.uint8)
    return blocks.repeat(23, axis=0).repeat(37, axis=1)[:height, :width] + grain


def frames(count: int, height: int, width: int, seed: int, noise: int = 48) -> np.ndarray:
    return np.stack([picture(height, width, 1000 * seed + index, noise) for index in range(count)])


def layouts() -> Iterator[Request]:
    """200 mixes of images and videos. Sides fall on and beside the points where the size rules change."""
    rng = random.Random(3)

    def sides(longest: int) -> tuple[int, int]:
        def side() -> int:
            on_a_half = 32 * rng.randrange(longest // 32) + 16
            return rng.choice([rng.randint(12, 40), on_a_half, rng.randint(12, longest), rng.randint(12, longest)])

        return side(), side()

    def image() -> np.ndarray:
        large = (rng.randint(900, 1500), rng.randint(1200, 2000))
        edge = rng.choice([(1280, 1280), (1297, 1280), (256, 256), (239, 256), (10, 2000), (1, 1), (1080, 1920)])
        return np.zeros((*rng.choices([sides(500), large, edge], [30, 1, 2])[0], 3), np.uint8)

    def video() -> np.ndarray:
        if rng.random() < 0.15:
            size = rng.choice([(448, 448), (465, 448), (720, 1280), (rng.randint(400, 900), rng.randint(400, 900))])
            return np.zeros((rng.randint(1, 4), *size, 3), np.uint8)
        return np.zeros((rng.choice([1, 2, 3, 4, 7, 31, 32, 33, rng.randint(1, 120)]), *sides(130), 3), np.uint8)

    for index in range(200):
        images, videos = rng.choice([(1, 0), (0, 1), (1, 1), (1, 1), (2, 1), (1, 2), (3, 2), (4, 0), (0, 3)])
        yield _ONE_QUESTION | {
            "state": words(index % 9, index),
            "images": [image() for _ in range(images)],
            "videos": [video() for _ in range(videos)],
        }


def pixel_cases() -> Cases:
    """Enlarged, kept, rounded and reduced; pure noise is the worst case for a resize."""
    images = {
        "64x48 image": picture(48, 64, 1),
        "256x256 image": picture(256, 256, 2),
        "336x400 image": picture(400, 336, 3),
        "640x500 noise": picture(500, 640, 4, noise=255),
        "300x20 strip": picture(20, 300, 5),
        "1920x1080 image": picture(1080, 1920, 6),
    }
    videos = {
        "one frame": frames(1, 20, 50, 1),
        "5 frames of noise": frames(5, 90, 120, 2, noise=255),
        "75 frames": frames(75, 48, 80, 3),
        "4 frames of 1280x720": frames(4, 720, 1280, 4),
    } | {name: CLIPS / name for name in CLIP_FILES}
    return {name: _ONE_QUESTION | {"images": [image]} for name, image in images.items()} | {
        name: _ONE_QUESTION | {"videos": [video]} for name, video in videos.items()
    }


def vision_cases() -> Cases:
    wide, tall = picture(200, 330, 1), picture(90, 50, 2)
    others = [picture(256, 256, 3), picture(30, 600, 4)]
    return {
        "1 image": README_REQUEST | {"images": [wide]},
        "another image of that size": README_REQUEST | {"images": [picture(200, 330, 5)]},
        "2 images": _ONE_QUESTION | {"images": [wide, tall]},
        "those two swapped": _ONE_QUESTION | {"images": [tall, wide]},
        "3 images": _ONE_QUESTION | {"images": [tall, *others]},
        "4 images": README_REQUEST | {"images": [wide, tall, *others]},
        "the same image twice": _ONE_QUESTION | {"images": [wide, wide]},
        "1,200 patches": _ONE_QUESTION | {"images": [picture(480, 640, 6)]},
        "a side longer than the position table": _ONE_QUESTION | {"images": [picture(900, 100, 7)]},
        "no media": _ONE_QUESTION,
        "video": README_REQUEST | {"videos": [frames(5, 70, 100, 1)]},
        "2 videos": _ONE_QUESTION | {"videos": [frames(1, 20, 50, 2), frames(40, 32, 32, 3)]},
        "image and video": image_and_video() | README_REQUEST,
    }


def image_and_video() -> Request:
    return _ONE_QUESTION | {"images": [picture(200, 330, 1)], "videos": [frames(4, 128, 192, 4)]}


def full_size_image_cases() -> Cases:
    return {"640x480": README_REQUEST | {"images": [picture(480, 640, 1)]}}
