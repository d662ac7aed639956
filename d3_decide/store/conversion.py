"""A conversion: its verified checkpoint, and the call to the converter.

This is the only module that imports the converter, and only the work of converting imports it.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from d3_decide.errors import ModelError, missing_extra
from d3_decide.folder import ModelFolder
from d3_decide.messages import Progress, say
from d3_decide.metadata import Metadata, Source
from d3_decide.runtime.machine import default_threads
from d3_decide.store import checkpoint, published
from d3_decide.store.checks.fidelity import Baseline
from d3_decide.store.local import origin, staging
from d3_decide.store.local.places import require_space
from d3_decide.store.published import BYTES_PER_WEIGHT, TINY_STATE_ONCE, Pin
from d3_decide.store.remote import hub

try:
    from d3_export import stand_in
    from d3_export.calibration import NO_SAMPLES, Samples
    from d3_export.checkpoint import Checkpoint
    from d3_export.convert import DECODER_FLOAT_STEPS, TOWER_FLOAT_STEPS, USUAL_BUCKETS, convert
    from d3_export.errors import ExportError
    from d3_export.formats import DEFAULT_FORMAT, DEFAULT_PATCHES, check_options
    from d3_export.safetensors import read_header
except ModuleNotFoundError as error:
    raise missing_extra("convert", "Converting a checkpoint") from error

_CORE_SECONDS_A_WEIGHT = 5e-7  # measured on lite; docs/performance.md has the times
_MOST_USEFUL_CORES = 6
Steps = list[tuple[str, ...]]


@dataclass(frozen=True)
class Job:
    checkpoint: Path
    staged: Path
    precision: str
    seq_lens: Sequence[int]
    vision: bool
    pin: Pin | None
    twin: ModelFolder | None  # the store's fp32 conversion of the same weights
    made_from: Source
    format: str = DEFAULT_FORMAT
    patches: int = DEFAULT_PATCHES

    @cached_property
    def is_calibrated(self) -> bool:
        """The tiny models are for trying things out, and so must be quick."""
        name = Checkpoint(self.checkpoint).manifest.get("model_name")
        return self.precision == "int8" and name not in ("d3-tiny-random", "d3.1-tiny-random")

    def calibration_time(self) -> str:
        weights = converted_bytes(self.checkpoint, "fp32", self.vision)[0] / BYTES_PER_WEIGHT["fp32"]
        minutes = weights * _CORE_SECONDS_A_WEIGHT / min(default_threads(), _MOST_USEFUL_CORES) / 60
        return f"{math.ceil(minutes)} minutes" if minutes > 1 else "a minute"

    def float_steps(self) -> tuple[Steps, Steps]:
        """What the decoder and the vision tower may leave in float, in ever larger steps."""
        kept = None if self.precision == "int8" else 1
        return list(DECODER_FLOAT_STEPS[:kept]), list(TOWER_FLOAT_STEPS[:kept])

    def convert(self, float_projections: Sequence[str] = (), baseline: Baseline | None = None) -> ModelFolder:
        """In place of the last attempt, so that the disk holds one at a time."""
        if self.staged.exists():
            shutil.rmtree(self.staged)
        self.staged.mkdir()
        needed = sum(converted_bytes(self.checkpoint, self.precision, self.vision, float_projections))
        require_space({self.staged.parents[1]: needed})
        with self._samples(baseline) as samples:
            metadata = convert(
                self.checkpoint,
                self.staged,
                format=self.format,
                patches=self.patches,
                precision=self.precision,
                seq_lens=self.seq_lens,
                vision=self.vision,
                float_projections=float_projections,
                samples=samples,
            )
        return ModelFolder(self.staged, Metadata.parse(metadata))

    @contextmanager
    def _samples(self, baseline: Baseline | None) -> Iterator[Samples]:
        if baseline is None:
            yield NO_SAMPLES
            return
        source, done = Checkpoint(self.checkpoint), count(1)
        tower = source.vision_tower() if baseline.pictures else None
        say("Calibrating int8 on other built-in requests.")
        with Progress(len(source.text.layer_types) + (tower.depth if tower else 0), "layers") as progress:
            yield Samples(baseline.prompts, baseline.pictures, default_threads(), lambda: progress.show(next(done)))


def converted_bytes(
    folder: Path, precision: str, vision: bool = True, float_projections: Sequence[str] = ()
) -> tuple[int, int]:
    """Estimates for a checkpoint's graphs and for its embedding table."""
    graphs, table = 0.0, 0
    for path in checkpoint.weight_files(folder):
        for name, tensor in read_header(folder / path).items():
            if name.endswith("embed_tokens.weight"):
                table += math.prod(tensor.shape) * (4 if tensor.dtype == "F32" else 2)
            elif vision or "visual." not in name:
                is_float = any(part in name for part in float_projections)
                graphs += math.prod(tensor.shape) * BYTES_PER_WEIGHT["fp32" if is_float else precision]
    return round(graphs), table


@contextmanager
def started(
    source: str | Path,
    out: Path,
    precision: str,
    lengths: Sequence[int] | None,
    *,
    vision: bool = True,
    size: str | None = None,
) -> Iterator[Job]:
    """A job on the verified or fetched checkpoint. What it stages is removed at the end, unless it was installed."""
    staging.require_usable(out)
    lengths = USUAL_BUCKETS if lengths is None else lengths
    try:
        check_options(precision, lengths)
        with staging.workspace(out) as workspace:
            if isinstance(source, Path):
                say(f"Verifying {source}. It is converted into {out}.")
            pin = checkpoint.verify(source, size) if isinstance(source, Path) else published.pins().get(source)
            twin = origin.stored_fp32(source, pin, vision=vision)
            if isinstance(source, Path):
                folder = source
            elif pin:
                folder = hub.fetch(pin, out, precision, is_fp32_needed=twin is None)
            else:
                stand_in.write_tiny(folder := workspace / source, is_state_once=source == TINY_STATE_ONCE)
            yield Job(folder, workspace / "model", precision, lengths, vision, pin, twin, origin.record(source, pin))
    except ExportError as error:
        raise ModelError(f"cannot convert {source}: {error}") from error
