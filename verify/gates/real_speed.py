"""Times real weights beside transformers, turn by turn. It judges nothing: the machine may be busy or shared."""

from collections.abc import Iterator

from d3_decide.runtime.machine import default_threads
from d3_decide.store import locate
from verify.benchmark import speed
from verify.benchmark.arithmetic import Arithmetic
from verify.benchmark.contenders import Entry
from verify.benchmark.workloads import WORKLOADS
from verify.checks import Check, require
from verify.gates.real_weights import checkpoint_of
from verify.workbench import Workbench

TIMED = ("readme", "700-tokens-1q", "224x224-1q")
PEER_PRECISIONS = {"fp32": "fp32", "int8": "bf16"}


def run(bench: Workbench) -> Iterator[Check]:
    require("torch", "transformers")
    checkpoint, threads = checkpoint_of(bench), default_threads()
    for precision, peer in PEER_PRECISIONS.items():
        folder = locate(bench.real_size, precision)
        arithmetic = Arithmetic(checkpoint, folder)
        names = [name for name in TIMED if not (folder.media_refusal() and "images" in WORKLOADS[name](1)[0])]
        works = {name: arithmetic.work(WORKLOADS[name](1)) for name in names}
        pair = (
            Entry("d3", precision, folder.path, threads, "cpu"),
            Entry("transformers", peer, checkpoint, threads, "cpu"),
        )
        for workload, rounds in speed.race(pair, works, checkpoint, 1, speed.FEWEST_ROUNDS, None).rounds.items():
            ours, theirs = (1000 * speed.typical(rounds[entry.name]) for entry in pair)
            detail = f"{ours:.0f} ms; transformers {peer} {theirs:.0f} ms, {theirs / ours:.2f} times as long"
            yield Check(f"{workload}, {precision}", "measured", detail)
