"""Time d3-decide beside transformers and llama.cpp: in one run, turn by turn, on the same threads.

Markdown tables go to stdout, and progress to stderr.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

from d3_decide.cli.options import positive_integer
from d3_decide.runtime.machine import default_threads
from d3_decide.store import MODEL_NAMES, locate
from make_stand_in import cached_stand_in, stand_in_cache
from verify.benchmark import kernels, machine, memory, report, speed
from verify.benchmark.arithmetic import Arithmetic
from verify.benchmark.contenders import Entry
from verify.benchmark.in_openvino import exported
from verify.benchmark.llama import LlamaBench
from verify.benchmark.workloads import WORKLOADS

PEERS = ("transformers:fp32", "transformers:bf16")
DEFAULTS = {"cpu": ("d3:fp32", "d3:int8", *PEERS), "cuda": ("d3:fp32", "d3:fp16", *PEERS)}
LLAMA = ("llama.cpp:bf16", "llama.cpp:q8_0")
INTERFACES = ("d3-batch:int8", "d3-http:int8")  # on workloads of many requests
ENCODING_ONCE = ("transformers-once:fp32", "transformers-once:bf16")  # a picture, however many questions it has
CONTENDERS = (*DEFAULTS["cpu"], "d3:fp16", *INTERFACES, *LLAMA, *ENCODING_ONCE, "openvino:bf16")
PROFILED = ("readme", "20-tokens-20q", "700-tokens-3q", "4000-tokens-1q", "640x480-3q")

Outcome = tuple[dict[str, Any], list[str]]  # the figures, and their tables


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", choices=MODEL_NAMES, default="edge", help="the stand-in to time")
    add("--checkpoint", type=Path, help="time this checkpoint folder instead, such as real weights")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=f"of {', '.join(WORKLOADS)}")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"of {', '.join(CONTENDERS)}")
    add("--llama-bench", type=Path, metavar="PATH", help="a native build of this program adds llama.cpp")
    add("--device", choices=DEFAULTS, default="cpu")
    add("--threads", type=positive_integer, default=default_threads())
    add("--seconds", type=float, default=4, help="repeat a workload's round until it has had this long")
    add("--rounds", type=positive_integer, default=speed.FEWEST_ROUNDS, help="the fewest for a workload")
    add("--json", type=Path, help="also write the results to this file")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--chart", type=Path, help="draw the shares of the matrix peak in this SVG or PNG file")
    mode("--profile", action="store_true", help="instead, show each kind of kernel's share of our time")
    mode("--memory", action="store_true", help="instead, follow our memory through long and mixed requests")
    add("--long-tokens", type=positive_integer, default=16_384, help="the long state's length, for --memory")
    add("--mixed-requests", type=positive_integer, default=500, help="how many, for --memory")
    arguments = parser.parse_args()

    names = dict.fromkeys(arguments.contenders or DEFAULTS[arguments.device] + (LLAMA if arguments.llama_bench else ()))
    ours = [name for name in names if name.startswith("d3:")]
    arguments.contenders = ours if arguments.profile or arguments.memory else list(names)
    if not ours:
        parser.error("--contenders needs at least one of d3's precisions")
    if (arguments.llama_bench or set(names) & set(LLAMA)) and not Path(arguments.llama_bench or "").is_file():
        parser.error("llama.cpp needs --llama-bench with the path of that program")
    if arguments.device != "cpu" and (arguments.llama_bench or arguments.chart or arguments.profile):
        parser.error("--llama-bench, --chart and --profile are for the CPU")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} to write {path.name} in")
    return arguments


def make_entry(name: str, checkpoint: Path, arguments: argparse.Namespace) -> Entry:
    library, precision = name.split(":")
    model = checkpoint
    if library.startswith("d3"):
        model = locate(checkpoint, precision).path
    elif library == "llama.cpp":
        from verify.benchmark.gguf_file import cached_gguf

        model = cached_gguf(checkpoint, precision, stand_in_cache())
    return Entry(library, precision, model, arguments.threads, arguments.device)


def run_speed(entries: list[Entry], checkpoint: Path, arguments: argparse.Namespace) -> Outcome:
    def matrix_peaks() -> dict[str, float]:
        return machine.matrix_peaks(arguments.threads, arguments.seconds / 2) if arguments.device == "cpu" else {}

    arithmetic = Arithmetic(checkpoint, locate(next(entry.model for entry in entries if entry.library == "d3")))
    works = {name: arithmetic.work(WORKLOADS[name](1)) for name in arguments.workloads or WORKLOADS}
    llama = LlamaBench(arguments.llama_bench.absolute()) if arguments.llama_bench else None
    before = matrix_peaks()
    with tempfile.TemporaryDirectory() as scratch:
        texts = [work for work in works.values() if not work.has_media]
        lengths = [
            length for work in (*texts, arithmetic.work(WORKLOADS["readme"](1))) for length in work.prompt_lengths
        ]
        entries = [
            replace(entry, model=exported(checkpoint, lengths, Path(scratch, "export")))
            if entry.library == "openvino"
            else entry
            for entry in entries
        ]
        timings = speed.race(entries, works, checkpoint, arguments.seconds, arguments.rounds, llama)
    peaks = {name: max(peak, before[name]) for name, peak in matrix_peaks().items()}
    ours = report.standings(entries, works, timings, peaks)
    means = {name: report.geometric_mean(rows) for name, rows in ours.items()}
    results = {"peaks": peaks, "work": works, "timings": timings, "standings": ours, "geometric_means": means}
    sections = list(report.sections(entries, works, timings, peaks, ours))
    if llama and llama.version:
        results["llama.cpp"] = {"version": llama.version, "flash_attention": llama.flash_attention}
        sections.append(f"llama.cpp: {llama.version}.")
    return results, sections


def run_profile(entries: list[Entry], checkpoint: Path, arguments: argparse.Namespace) -> Outcome:
    workloads = arguments.workloads or PROFILED
    found = {entry.name: {workload: kernels.profile(entry, workload) for workload in workloads} for entry in entries}
    return {"profiles": found}, [kernels.profile_table(name, profiles) for name, profiles in found.items()]


def run_memory(entries: list[Entry], checkpoint: Path, arguments: argparse.Namespace) -> Outcome:
    amounts = (arguments.long_tokens, arguments.mixed_requests)
    found = {entry.name: memory.measure(entry, *amounts) for entry in entries}
    return {"memory": found}, [memory.memory_table(found, *amounts)]


def main() -> None:
    arguments = parse_arguments()
    checkpoint = arguments.checkpoint or cached_stand_in(arguments.size)
    entries = [make_entry(name, checkpoint, arguments) for name in arguments.contenders]
    model_name = checkpoint.resolve().name if arguments.checkpoint else f"{arguments.size} stand-in"
    setting = {"model": model_name, "device": arguments.device, "threads": arguments.threads} | machine.describe()
    run = run_profile if arguments.profile else run_memory if arguments.memory else run_speed
    results, sections = run(entries, checkpoint, arguments)
    print("; ".join(f"{name}: {value}" for name, value in setting.items()) + ".", *sections, sep="\n\n")
    if arguments.json:
        text = json.dumps({"setting": setting} | results, indent=1, default=asdict)
        arguments.json.write_text(text + "\n", encoding="utf-8")
    if arguments.chart:
        from verify.benchmark.chart import draw

        library = {entry.name: results["standings"][entry.name] for entry in entries if entry.library == "d3"}
        draw(arguments.chart, library, results["peaks"], model_name)


if __name__ == "__main__":
    main()
