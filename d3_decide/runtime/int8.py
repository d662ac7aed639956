"""How many bits an int8 model's activations may use on this processor."""

from typing import Any

import numpy as np

from d3_decide.folder import ModelFolder
from d3_decide.runtime.session import CPU, Placement, Session


def activation_range(folder: ModelFolder, placement: Placement) -> dict[str, Any]:
    """Inputs that widen the graphs' default of 7 bits to 8, if products of 8 bits are exact here.

    An x86 processor without VNNI adds pairs of products in 16 bits, which saturates. The probe tries the worst case.
    """
    for graph in folder.graphs("probe", "int8"):
        levels = np.full((16, 64), 255, np.uint8)
        product = Session(folder.path / graph.file, Placement(placement.providers, 1)).run({"levels": levels})
        if (product == 64 * 255 * 127).all():
            return {"int8_levels": np.array(127, np.float32), "int8_zero": np.array(128, np.uint8)}
    return {}


def activation_bits(folder: ModelFolder) -> int | None:
    """None for a model in another precision."""
    if folder.metadata.precision != "int8":
        return None
    return 8 if activation_range(folder, Placement([(CPU, {})], 1)) else 7
