"""The vendor's own way with media: transformers' Qwen3VLProcessor on torchvision, and OpenCV for video files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata

from d3_reference import media
from d3_reference.model import Reference
from d3_reference.prompts import render

_COMMON = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, **media.PATCHING}


def process(reference: Reference, request: Mapping[str, Any]) -> tuple[list[int], dict[str, torch.Tensor]]:
    """The token ids of a request's one question, and the pixels and grids that go with them."""
    images = [Image.fromarray(image) for image in request.get("images", ())]
    videos = [_sampled(video) for video in request.get("videos", ())]
    # With the cap, and room for any number of frames, the processor holds each frame to that many pixels.
    video_processor = Qwen3VLVideoProcessor(
        size={"shortest_edge": media.LEAST_VIDEO_PIXELS, "longest_edge": media.MOST_FRAME_PIXELS * media.MOST_FRAMES},
        cap_pixels_per_frame=True,
        max_video_tokens=media.MOST_FRAME_PIXELS // 32**2,
        do_sample_frames=False,
        **_COMMON,
    )
    image_processor = Qwen2VLImageProcessor(size=media.IMAGE_PIXELS, **_COMMON)
    slots = ["<|image_pad|>"] * len(images) + ["<|video_pad|>"] * len(videos)
    marks = "".join(f"<|vision_start|>{slot}<|vision_end|>" for slot in slots)
    (question,) = request["questions"].values()
    given = {"videos": [frames for frames, _ in videos], "video_metadata": [about for _, about in videos]}
    inputs = Qwen3VLProcessor(image_processor, reference.tokenizer, video_processor)(
        text=[render(request["state"], question, reference.codes, media=marks)],
        images=images or None,
        **(given if videos else {}),
        add_special_tokens=False,
        return_tensors="pt",
    )
    return inputs["input_ids"][0].tolist(), dict(inputs)


def _sampled(video: np.ndarray | Path) -> tuple[np.ndarray, VideoMetadata]:
    if isinstance(video, Path):
        video, rate = _read(video)
        sampler = Qwen3VLVideoProcessor(max_frames=media.MOST_FRAMES)
        indices = media.even_count(sampler.sample_frames(VideoMetadata(len(video), fps=rate)).tolist())
    else:
        indices, rate = media.given_frame_indices(len(video)), media.GIVEN_FRAME_RATE
    return video[indices], VideoMetadata(len(video), fps=rate, frames_indices=indices)


def _read(path: Path) -> tuple[np.ndarray, float]:
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
    try:
        count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        frames = [cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB) for _ in range(count)]
        return np.stack(frames), capture.get(cv2.CAP_PROP_FPS)
    finally:
        capture.release()
