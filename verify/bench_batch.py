"""Measure d3 batch: throughput beside system_one_many, memory as rows grow, output after kills, and --update."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "export")]

from d3_decide.cli.options import add_engine_options, open_engine, positive_integer
from d3_decide.store import locate
from verify.benchmark.interfaces import batch_arguments, run_command

QUESTIONS = {"team": {"type": "choice", "instructions": "team", "criteria": {"billing": None, "technical": None}}}
WORDS = ("card", "charged", "twice", "refund", "late", "parcel", "broken", "login", "please", "today", "fee", "app")
LEAST_THROUGHPUT, MOST_GROWTH, MOST_DIFFERENCE = 0.95, 1.05, 1e-4


def tickets(count: int) -> list[str]:
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(5, 25))) for _ in range(count)]


def throughput(folder: Path, args: argparse.Namespace) -> bool:
    texts = tickets(args.rows or 200)
    arguments = [*batch_arguments(folder, texts, QUESTIONS, "out.jsonl"), "--overwrite"]
    requests = [{"state": text, "questions": QUESTIONS} for text in texts]
    engine = open_engine(args)
    singles = [engine.system_one(**request)["answers"] for request in requests[: args.singles]]

    sides: dict[str, Callable[[], object]] = {
        "system_one_many": lambda: list(engine.system_one_many(requests)),
        "d3 batch": lambda: run_command(engine, arguments),
    }
    frame = pd.DataFrame({"text": texts})
    sides["label"] = lambda: engine.label(frame, QUESTIONS, state="text")
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(args.rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            sides[name]()
            seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(f"{name}: {len(texts) / min(times):.2f} rows/s; seconds {[round(each, 3) for each in times]}")
    stored = [json.loads(line)["answers"] for line in (folder / "out.jsonl").read_bytes().splitlines()]
    difference = max(
        abs(share - batch["team"]["probabilities"][option])
        for single, batch in zip(singles, stored, strict=False)
        for option, share in single["team"]["probabilities"].items()
    )
    ratio = min(seconds["system_one_many"]) / max(map(min, seconds.values()))
    print(f"least ratio {ratio:.1%}; largest difference from {len(singles)} single calls {difference:.1e}")
    return ratio >= LEAST_THROUGHPUT and difference <= MOST_DIFFERENCE


def memory(folder: Path, args: argparse.Namespace) -> bool:
    peak = "from verify.benchmark.contenders import peak_memory; print(peak_memory())"
    batch = "import sys; from d3_decide.cli import main; assert not main(sys.argv[1:])"
    label = (
        "import sys, pandas, d3_decide; engine = d3_decide.D3Engine('tiny', intra_op_threads=1); "
        f"engine.label(pandas.read_csv(sys.argv[2]), {QUESTIONS}, state='text')"
    )
    locate("tiny")  # making it would count as the first run's memory
    peaks: dict[str, list[int]] = {"csv": [], "parquet": [], "label": []}
    for count in ((most := args.rows or 100_000) // 10, most):
        # Equal prompts in a group run once, which keeps this quick. Ids, and every 200th text, are distinct.
        texts = ["late fee" if number % 200 else f"fee {number}" for number in range(count)]
        arguments = [*batch_arguments(folder, texts, QUESTIONS, "out.csv"), "--model", "tiny", "--threads", "1"]
        pd.read_csv(folder / "in.csv").to_parquet(folder / "in.parquet")
        for way, found in peaks.items():
            arguments[1] = str(folder / ("in.parquet" if way == "parquet" else "in.csv"))
            command = [sys.executable, "-c", f"{label if way == 'label' else batch}; {peak}", *arguments, "--overwrite"]
            started = time.perf_counter()
            found.append(int(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout))
            print(f"{way}, {count:,} rows: {time.perf_counter() - started:.1f} s, peak {found[-1] / 2**20:.1f} MiB")
    return all(peaks[way][1] <= MOST_GROWTH * peaks[way][0] for way in ("csv", "parquet"))


def kills(folder: Path, args: argparse.Namespace) -> bool:
    """One job, killed again and again. Each kill comes a seeded time after the process first writes its journal."""
    texts, generator = tickets(args.rows or 6000), random.Random(0)
    program = [sys.executable, "-m", "d3_decide"]
    unbroken, broken = (
        [
            *program,
            *batch_arguments(folder, texts, QUESTIONS, name),
            "--model",
            "tiny",
            "--probabilities",
            "--threads",
            "1",
        ]
        for name in ("unbroken.csv", "broken.csv")
    )
    subprocess.run(unbroken, check=True)
    journal, reached = folder / "broken.csv.d3-resume", []

    def stamp() -> int | None:
        return journal.stat().st_mtime_ns if journal.exists() else None

    for _ in range(20):
        before = stamp()
        with subprocess.Popen(broken, stderr=subprocess.DEVNULL) as process:
            while stamp() == before and process.poll() is None:
                time.sleep(0.005)
            time.sleep(generator.uniform(0, 0.5))
            process.kill()
        saved = json.loads(journal.read_bytes())
        if not saved["running"]:
            sys.exit("the job ended before its twentieth kill; give more --rows")
        reached.append((saved["mark"]["rows"], (folder / "broken.csv").stat().st_size > saved["mark"]["size"]))
    subprocess.run(broken, check=True)
    same = (folder / "broken.csv").read_bytes() == (folder / "unbroken.csv").read_bytes()
    print(f"killed at rows {[rows for rows, _ in reached]}; {sum(tail for _, tail in reached)} left uncounted bytes")
    print(f"same bytes as an unbroken run: {same}")
    return same


def update(folder: Path, args: argparse.Namespace) -> bool:
    """Ten rows change. The update is then killed at seeded times, with one more change before each."""
    texts, generator = [f"{n} {text}" for n, text in enumerate(tickets(args.rows or 6000))], random.Random(0)

    def command(output: str, option: str) -> list[str]:
        arguments = [*batch_arguments(folder, texts, QUESTIONS, output), "--model", "tiny", "--precision", "int8"]
        return [sys.executable, "-m", "d3_decide", *arguments, option]

    def asked(output: str, option: str = "--update") -> int:
        said = subprocess.run(command(output, option), check=True, capture_output=True, text=True).stderr
        return int(said.partition(" and asked ")[2].partition(".")[0].replace(",", "") or 0)

    def change(count: int) -> None:
        for place in generator.sample(range(len(texts)), count):
            texts[place] += " again"

    asked("out.csv")
    change(10)
    started = time.perf_counter()
    first, seconds, drafts = asked("out.csv"), time.perf_counter() - started, 0
    for _ in range(20):
        change(1)
        with subprocess.Popen(command("out.csv", "--update"), stderr=subprocess.DEVNULL) as process:
            time.sleep(generator.uniform(0.4, 1) * seconds)
            process.kill()
        drafts += any(folder.glob("out.csv.d3-part*"))
    last, _ = asked("out.csv"), asked("fresh.csv", "--overwrite")
    same = (folder / "out.csv").read_bytes() == (folder / "fresh.csv").read_bytes()
    print(f"asked {first} in {seconds:.1f} s; {drafts} of 20 kills left drafts, and then it asked {last}")
    print(f"same bytes as a fresh run: {same}")
    return first == 10 and last <= 20 and same


def main() -> int:
    measures = {measure.__name__: measure for measure in (throughput, memory, kills, update)}
    parser = argparse.ArgumentParser(description=__doc__, epilog="All but throughput use the tiny model.")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--rows", type=positive_integer)
    parser.add_argument("--rounds", type=positive_integer, default=3)
    parser.add_argument("--singles", type=positive_integer, default=20, help="rows to compare with single calls")
    add_engine_options(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return int(not measures[args.measure](Path(folder), args))


if __name__ == "__main__":
    sys.exit(main())
