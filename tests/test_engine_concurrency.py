"""An engine among threads and processes."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from d3_decide import D3Engine, D3Error

QUESTIONS = {"q": {"type": "noul"}}
needs_affinity = pytest.mark.skipif(
    not (Path("/proc/self/task").is_dir() and hasattr(os, "sched_setaffinity")),
    reason="needs an affinity mask, and counts threads in /proc",
)


def noul(engine, state):
    return engine.system_one(state=state, questions=QUESTIONS)["answers"]["q"]["noul"]


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("seq_len", [None, 128])
def test_threads_sharing_an_engine_get_their_own_answers(engine, tiny_folder, seq_len):
    states = [str(number) * number * 8 for number in range(1, 17)]
    with D3Engine(tiny_folder, seq_len=seq_len) as shared, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda state: noul(shared, state), states))
    assert answers == pytest.approx([noul(engine, state) for state in states], abs=2e-5)


def test_closing_under_busy_threads_gives_answers_or_a_clear_error(tiny_folder):
    engine = D3Engine(tiny_folder)
    expected = noul(engine, "x")
    started = threading.Barrier(4, timeout=60)

    def work():
        started.wait()
        with pytest.raises(D3Error, match="closed"):
            for _ in range(1000):
                assert noul(engine, "x") == expected

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        started.wait()
        noul(engine, "x")
        engine.close()
        for worker in workers:
            worker.result()


COUNT_THREADS = """
import json, os, sys, time
def count(expected):
    # A thread that was joined stays listed until the system runs its last steps. A pool's threads stay for good.
    for _ in range(1500):
        if (listed := len(os.listdir("/proc/self/task"))) <= expected:
            break
        time.sleep(0.01)
    return listed
from d3_decide import D3Engine
counts = {"imported": count(1)}
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
default = D3Engine(sys.argv[1])
default.ask("x", None, "noul", "Is it?")
counts["one cpu"] = count(1)
three = D3Engine(sys.argv[1], intra_op_threads=3)
three.ask("x", None, "noul", "Is it?")
counts["three asked for"] = count(3)
print(json.dumps(counts))
"""


@needs_affinity
def test_threads_follow_the_affinity_mask_unless_set(tiny_folder):
    assert run_python(COUNT_THREADS, tiny_folder) == {"imported": 1, "one cpu": 1, "three asked for": 3}


FORK = """
import json, os, signal, sys
from d3_decide import D3Engine, D3Error
engine = D3Engine(sys.argv[1], intra_op_threads=2)
ask = lambda: engine.system_one(state="x", questions={"q": {"type": "noul"}})
before = ask()
codes = {}
for plan in ("ask", "close", "exit"):
    if os.fork() == 0:
        signal.alarm(15)
        if plan == "ask":
            try:
                assert ask() == before
            except D3Error as error:
                assert "fork" in str(error)
        if plan == "close":
            engine.close()
        sys.exit(0)
    codes[plan] = os.waitstatus_to_exitcode(os.wait()[1])
assert ask() == before
print(json.dumps(codes))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_hangs_nor_crashes(tiny_folder):
    assert run_python(FORK, tiny_folder) == {"ask": 0, "close": 0, "exit": 0}
