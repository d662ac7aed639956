"""Time an export of a full-size stand-in, its loading, and a prompt that fills its bucket beside the default engine."""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

from d3_decide import D3Engine, export_model
from d3_decide.cli.options import positive_integer
from d3_decide.store import SIZES
from d3_export.formats import FORMATS
from make_stand_in import cached_stand_in
from verify.cases import of_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=[name for name in FORMATS if FORMATS[name].is_fixed], required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="kept; if it exists, it is reused")
    parser.add_argument("--size", choices=SIZES, default="edge")
    parser.add_argument("--seq-len", type=positive_integer, default=256)
    parser.add_argument("--rounds", type=int, default=7, help="0 only exports")
    arguments = parser.parse_args()
    checkpoint = cached_stand_in(arguments.size)
    if not arguments.output.exists():
        started = time.perf_counter()
        export_model(checkpoint, arguments.output, format=arguments.format, seq_len=arguments.seq_len)
        print(f"export, with its check: {time.perf_counter() - started:.1f} s")
    if arguments.rounds < 1:
        return

    default = D3Engine(checkpoint, state_cache_bytes=0)
    started = time.perf_counter()
    exported = D3Engine(arguments.output)
    print(f"load: {time.perf_counter() - started:.1f} s")
    request = of_length(arguments.seq_len)

    def seconds(engine: D3Engine) -> float:
        started = time.perf_counter()
        if engine.system_one(**request)["usage"]["input_tokens"] != arguments.seq_len:
            sys.exit(f"{engine.folder.path} did not answer a prompt of {arguments.seq_len} tokens")
        return time.perf_counter() - started

    _warm_up, *rounds = [(seconds(default), seconds(exported)) for _ in range(1 + arguments.rounds)]
    usual, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"median of {len(rounds)}: default {usual:.3f} s, {arguments.format} {ours:.3f} s, {ours / usual:.2f} times")


if __name__ == "__main__":
    main()
