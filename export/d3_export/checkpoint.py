"""A checkpoint folder in the vendor's layout. Only data is read: its code is never run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from d3_export.config import CODE_COUNT, VisionConfig, check_preprocessor, decision_config, text_config, vision_config
from d3_export.errors import ExportError
from d3_export.layout import text_shapes, vision_shapes
from d3_export.parameters import Parameter
from d3_export.safetensors import Floats, Shape, StoredTensor, read_header, require_file

MANIFEST_FILE = "MODEL_MANIFEST.json"
INDEX_FILE = "model.safetensors.index.json"
READOUT = "readout.weight"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.json("config.json")
        self.text = text_config(self.config)
        self.decision = decision_config(self.json("decision_config.json"))
        self.manifest = self.json(MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else {}
        self.tensors: dict[str, StoredTensor] = {}
        for name in self._weight_files():
            for stored_name, tensor in read_header(folder / name).items():
                # The vendor's loader takes each name with or without this prefix.
                if (key := stored_name.removeprefix("model.")) in self.tensors:
                    raise ExportError(f"unsupported checkpoint: {folder} holds the tensor {key} twice")
                self.tensors[key] = tensor
        self.tensors |= {f"readout.{key}": value for key, value in read_header(folder / "readout.safetensors").items()}
        self.require("language_model.", text_shapes(self.text))
        self.require("readout.", {READOUT: (CODE_COUNT, self.text.hidden_size)})

    def json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        require_file(path)
        try:
            value = json.loads(path.read_bytes())
        except ValueError as error:
            raise ExportError(f"{path} is cut short or is not JSON: {error}") from error
        if not isinstance(value, dict):
            raise ExportError(f"{path} must hold a JSON object")
        return value

    def require(self, prefix: str, shapes: Mapping[str, Shape]) -> None:
        """The tensors under `prefix` must be exactly these: one more, such as a bias, would be silently left out."""
        for name, shape in shapes.items():
            if name not in self.tensors:
                raise ExportError(f"unsupported checkpoint: {self.folder} has no tensor {name}")
            if (found := self.tensors[name].shape) != shape:
                raise ExportError(f"unsupported checkpoint: {name} is {list(found)}, and must be {list(shape)}")
        for name in self.tensors:
            if name.startswith(prefix) and name not in shapes:
                raise ExportError(f"unsupported checkpoint: the network has no place for the tensor {name}")

    def vision_tower(self) -> VisionConfig | None:
        if not any(name.startswith("visual.") for name in self.tensors):
            return None
        config = vision_config(self.config)
        self.require("visual.", vision_shapes(config))
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            if (self.folder / name).exists():
                check_preprocessor(name, self.json(name))
        return config

    def parameter(self, name: str) -> Parameter:
        def read() -> Floats:
            values = self.tensors[name].read()
            if not np.isfinite(values).all():
                raise ExportError(f"{self.tensors[name].path} is damaged: {name} holds NaN or infinity")
            return values

        return Parameter(name, self.tensors[name].shape, read)

    def deciding_files(self) -> list[Path]:
        """Those that the answers depend on."""
        names = [*self._weight_files(), "readout.safetensors", "config.json", "decision_config.json", "tokenizer.json"]
        return [self.folder / name for name in names]

    def _weight_files(self) -> list[str]:
        # transformers also prefers the single file when a folder has both.
        if (self.folder / "model.safetensors").exists() or not (self.folder / INDEX_FILE).exists():
            return ["model.safetensors"]
        files = self.json(INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or any(
            type(name) is not str or Path(name).name != name for name in files.values()
        ):
            raise ExportError(f"{self.folder / INDEX_FILE}: weight_map must name files in the same folder")
        return sorted(set(files.values()))
