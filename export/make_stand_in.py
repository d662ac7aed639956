"""Write a stand-in: a checkpoint in the vendor's layout whose answers are not Decision 3.0's.

tiny and d3.1-tiny are random and take a few MB. The sizes are random, with the real geometry and vocabulary.
trained and trained-360m are SmolLM2-135M-Instruct and SmolLM2-360M-Instruct, fetched from the Hub and rewritten.
trained-hybrid is small, has d3's structure, and is trained on Banking77 in a few minutes.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from banking77 import DATA_FILE
from d3_decide.store.published import TINY_MODELS, TINY_STATE_ONCE, pins
from d3_export import stand_in
from d3_export.checkpoint import MANIFEST_FILE
from d3_export.config import AttentionMode
from qwen_vocabulary import COMMON_CONFIGS, stock_tokenizer
from trained_stand_in import ORIGINALS, write_trained

SHARDS = {"edge": 1, "lite": 1, "nano": 1, "mini": 2, "flash": 4, "d3.1-nano": 1}
SIZES = tuple(SHARDS)
HYBRID = "trained-hybrid"
NAMES = (*TINY_MODELS, *SIZES, *ORIGINALS, HYBRID)


def size_config(size: str) -> dict[str, Any]:
    return json.loads((COMMON_CONFIGS.parent / f"{size}.json").read_bytes())


def write_with_real_vocabulary(folder: Path, config: dict[str, Any], *, name: str, **options: Any) -> None:
    codes = json.loads((COMMON_CONFIGS / "decision_config.json").read_bytes())["codes"]
    stand_in.write_random(folder, config, name=name, tokenizer=stock_tokenizer(), codes=codes, **options)
    for file in ("tokenizer_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        shutil.copyfile(COMMON_CONFIGS / file, folder / file)
    stand_in.write_manifest(folder, f"{name}-random")


def write_stand_in(name: str, folder: Path, banking77: Path | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if name in TINY_MODELS:
        stand_in.write_tiny(folder, is_state_once=name == TINY_STATE_ONCE)
    elif name in ORIGINALS:
        write_trained(name, folder)
    elif name == HYBRID:
        if banking77 is None:
            raise ValueError(f"{HYBRID} needs Banking77 to train on")
        from hybrid_stand_in import write_hybrid  # needs torch

        write_hybrid(folder, banking77)
    else:
        mode = AttentionMode.PREFIX_BIDIR if name == "d3.1-nano" else AttentionMode.NONCAUSAL
        write_with_real_vocabulary(
            folder, size_config(name), name=pins()[name].model_name, attention_mode=mode, shards=SHARDS[name]
        )


def stand_in_cache() -> Path:
    cache = Path(os.environ.get("D3_STAND_INS") or Path(__file__).parents[1] / "build" / "stand-ins")
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def write_in_mode(checkpoint: Path, mode: str, output_directory: Path) -> None:
    """The same weights in another attention mode."""
    checkpoint.copy(output_directory)
    decision = json.loads((checkpoint / "decision_config.json").read_bytes()) | {"attention_mode": mode}
    (output_directory / "decision_config.json").write_bytes(json.dumps(decision).encode())
    stand_in.write_manifest(output_directory, json.loads((checkpoint / MANIFEST_FILE).read_bytes())["model_name"])


def cached_stand_in(name: str, banking77: Path | None = None) -> Path:
    """The stand-in's folder under D3_STAND_INS (default: build/stand-ins), made on first use.

    `NAME@MODE` is that stand-in's weights in another attention mode.
    """
    base_name, _, mode = name.partition("@")
    if base_name not in NAMES:
        raise ValueError(f"there is no stand-in {name!r}; choose from {', '.join(NAMES)}")
    folder = stand_in_cache() / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as partial:
                if mode:
                    write_in_mode(cached_stand_in(base_name, banking77), mode, Path(partial, name))
                else:
                    write_stand_in(name, Path(partial, name), banking77)
                Path(partial, name).rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--out", type=Path, help="a new or empty folder (default: the cache that the gates use)")
    parser.add_argument("--data", type=Path, metavar="DIR", help=f"for {HYBRID}: the folder that holds {DATA_FILE}")
    arguments = parser.parse_args()
    banking77 = arguments.data and arguments.data / DATA_FILE
    if arguments.name == HYBRID and not (banking77 and banking77.is_file()):
        parser.error(f"{HYBRID} needs --data, a folder that holds {DATA_FILE}")
    out = arguments.out
    if out is None:
        out = cached_stand_in(arguments.name, banking77)
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        parser.error(f"{out} is not an empty folder")
    else:
        write_stand_in(arguments.name, out, banking77)
    print(out)


if __name__ == "__main__":
    main()
