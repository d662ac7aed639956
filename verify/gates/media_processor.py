"""Every pixel is near that of the vendor's own path, torchvision and OpenCV, which `media_input` knows by samples."""

from collections.abc import Iterator
from importlib.util import find_spec

from verify.checks import CannotRun, Check, require
from verify.gates.media_input import from_processor, from_product, near_in_pixels
from verify.media_cases import pixel_cases
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    require("av")
    if not (find_spec("torchvision") and find_spec("cv2")):
        raise CannotRun("needs torchvision and OpenCV: uv pip install torchvision opencv-python-headless")
    reference = bench.reference("qwen")
    with bench.loaded("qwen") as model:
        pairs = {
            name: (from_product(model, request).pixels, from_processor(reference, request).pixels)
            for name, request in pixel_cases().items()
        }
    yield near_in_pixels("pixels, live", pairs)
