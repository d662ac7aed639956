"""Images and videos become the token ids, grids, positions and pixels that transformers' processor makes of them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from verify.cases import Request
from verify.checks import Check, all_equal, digest, require, verdict
from verify.media_cases import CLIP_FILES, layouts, pixel_cases
from verify.workbench import ROOT, Workbench

if TYPE_CHECKING:
    from d3_decide.inference.model import LoadedModel
    from d3_reference import Reference

GOLDEN_LAYOUTS = ROOT / "artifacts" / "golden-layouts.json"
GOLDEN_PIXELS = ROOT / "artifacts" / "golden-pixels.npz"
GREY_LEVELS = 2
SAMPLES = 6000


@dataclass(frozen=True)
class Input:
    """What the network is given for a request's one question."""

    ids: list[int]
    grids: list[list[int]]  # one for each image or pair of frames
    positions: list[list[int]]  # [tokens, 3]
    pixels: np.ndarray  # [patches, 1536], 0 to 255

    def layout(self) -> dict[str, str]:
        return {"token ids": digest(self.ids), "grids": digest(self.grids), "positions": digest(self.positions)}

    def sample(self) -> np.ndarray:
        return self.pixels.ravel()[np.random.default_rng(0).integers(0, self.pixels.size, SAMPLES)]


def run(bench: Workbench) -> Iterator[Check]:
    recorded = json.loads(GOLDEN_LAYOUTS.read_bytes())
    cases = pixel_cases()
    if find_spec("av") is None:
        yield Check("video files", "skipped", 'needs av: uv pip install ".[verify]"')
        cases = {name: request for name, request in cases.items() if name not in CLIP_FILES}
    with bench.loaded("qwen") as model:
        ours = [from_product(model, request).layout() for request in layouts()]
        inputs = {name: from_product(model, request) for name, request in cases.items()}

    yield from _same_layouts("golden", ours, recorded["layouts"])
    expected = [recorded["pixel cases"][name] for name in inputs]
    yield all_equal(
        "pixel cases' layouts", [item.layout() for item in inputs.values()], expected, [*inputs], "requests"
    )
    with np.load(GOLDEN_PIXELS) as samples:
        yield near_in_pixels("pixels, golden", {name: (item.sample(), samples[name]) for name, item in inputs.items()})

    require("torch", "transformers")
    reference = bench.reference("qwen")
    yield from _same_layouts("live", ours, [_from_reference(reference, request).layout() for request in layouts()])
    arrays = [name for name in inputs if name not in CLIP_FILES]  # the reference reads no video files
    pairs = {name: (inputs[name].pixels, _from_reference(reference, cases[name]).pixels) for name in arrays}
    yield near_in_pixels("pixels, live", pairs)


def from_processor(reference: Reference, request: Request) -> Input:
    from d3_reference.processor import process  # needs torchvision and OpenCV

    return _from_tensors(reference, *process(reference, request))


def _from_reference(reference: Reference, request: Request) -> Input:
    (prompt,) = reference.prompts(**request).values()
    return _from_tensors(reference, prompt.ids, prompt.media.inputs)


def _from_tensors(reference: Reference, ids: list[int], inputs: dict[str, Any]) -> Input:
    import torch

    grids = torch.cat([inputs[name] for name in ("image_grid_thw", "video_grid_thw") if name in inputs]).tolist()
    pixels = torch.cat([inputs[name] for name in ("pixel_values", "pixel_values_videos") if name in inputs])
    return Input(
        ids,
        [[height, width] for pairs, height, width in grids for _ in range(pairs)],
        reference.positions(torch.tensor([ids]), inputs)[:, 0].T.tolist(),
        pixels.mul_(127.5).add_(127.5).round_().byte().numpy(),
    )


def from_product(model: LoadedModel, request: Request) -> Input:
    prepared = model.prepare(request)
    (prompt,) = prepared.prompts()
    return Input(
        prompt.tokens.tolist(),
        [list(picture.grid) for picture in prepared.pictures],
        [[int(value) if value.is_integer() else value for value in row] for row in prompt.positions.tolist()],
        np.concatenate([picture.patches for picture in prepared.pictures]),
    )


def _same_layouts(source: str, ours: list[dict[str, str]], theirs: list[dict[str, str]]) -> Iterator[Check]:
    for part in ours[0]:
        got, expected = ([layout[part] for layout in side] for side in (ours, theirs))
        yield all_equal(f"{part}, {source}", got, expected, range(len(got)), "layouts")


def near_in_pixels(name: str, pairs: dict[str, tuple[np.ndarray, np.ndarray]]) -> Check:
    gaps = {case: int(np.abs(ours.astype(np.int16) - theirs).max()) for case, (ours, theirs) in pairs.items()}
    worst, count = max(gaps, key=gaps.__getitem__), sum(ours.size for ours, _ in pairs.values())
    detail = f"{count:,} values, worst gap {gaps[worst]} of {GREY_LEVELS} grey levels ({worst})"
    return verdict(name, gaps[worst] <= GREY_LEVELS, detail)
