"""A request's images and videos as transformers prepares them, with Pillow's resize in place of torchvision's."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

PATCHING = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
IMAGE_PIXELS = {"shortest_edge": 65_536, "longest_edge": 1_638_400}
LEAST_VIDEO_PIXELS, MOST_FRAME_PIXELS = 4096, 200_704
MOST_FRAMES, GIVEN_FRAME_RATE = 32, 2


@dataclass(frozen=True, eq=False)
class Media:
    text: str  # what stands before the state, with the pad tokens written out
    inputs: dict[str, torch.Tensor]  # pixels and grids, under the names that the model takes


def prepare_media(images: Sequence[Any] | None, videos: Sequence[np.ndarray] | None) -> Media:
    text, inputs = "", {}
    if images:
        processor = Qwen2VLImageProcessorPil(size=IMAGE_PIXELS, image_mean=[0.5] * 3, image_std=[0.5] * 3, **PATCHING)
        inputs |= processor([_open(image).convert("RGB") for image in images], return_tensors="pt")
        text += "".join(_marked("<|image_pad|>" * (h * w // 4)) for _, h, w in inputs["image_grid_thw"].tolist())
    if videos:
        texts, pixels, grids = zip(*map(_video, videos), strict=True)
        inputs |= {"pixel_values_videos": torch.cat(pixels), "video_grid_thw": torch.tensor(grids)}
        text += "".join(texts)
    return Media(text, inputs)


def given_frame_indices(total: int) -> list[int]:
    return even_count(np.linspace(0, total - 1, min(total, MOST_FRAMES)).round().astype(int).tolist())


def even_count(indices: list[int]) -> list[int]:
    return indices + indices[-1:] * (len(indices) % 2)


def _open(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    if isinstance(image, str) and image.startswith("data:"):
        image = base64.b64decode(image.partition(",")[2])
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def _video(frames: np.ndarray) -> tuple[str, torch.Tensor, list[int]]:
    indices = given_frame_indices(len(frames))
    limits = {"min_pixels": LEAST_VIDEO_PIXELS, "max_pixels": MOST_FRAME_PIXELS * len(indices)}
    height, width = smart_resize(len(indices), *frames[0].shape[:2], factor=32, **limits)
    resized = [Image.fromarray(frames[index]).resize((width, height), Image.Resampling.BICUBIC) for index in indices]
    pixels = (torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).contiguous() - 127.5) / 127.5
    # The processor cannot be made without torchvision, but this method needs no instance.
    patches, *grid = Qwen3VLVideoProcessor.patchify(None, pixels[None], **PATCHING)
    pads = _marked("<|video_pad|>" * (grid[1] * grid[2] // 4))
    times = (np.array(indices) / GIVEN_FRAME_RATE).reshape(-1, 2).mean(axis=1)
    return _marked("".join(f"<{time:.1f} seconds>{pads}" for time in times)), patches[0], grid


def _marked(text: str) -> str:
    return f"<|vision_start|>{text}<|vision_end|>"
