"""Work side by side, and stopping it."""

import _thread
import random
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from d3_decide import D3Engine
from d3_decide.runtime.session import Session, Turn
from d3_decide.runtime.streams import SIDE_TOKENS, Streams, Task
from d3_decide.stopping import stop_when
from d3_decide.store.checks import drift
from d3_export.stand_in import tiny_config, write_random

QUESTIONS = {f"q{number}": {"type": "noul", "instructions": f"Is it {number}?"} for number in range(3)}


def mixed_requests():
    generator = np.random.default_rng(0)
    pictures = generator.integers(256, size=(3, 96, 128, 3), dtype=np.uint8)
    lengths = [*generator.integers(1, 300, 24), 700, 900, 2500]
    texts = [{"state": "".join(map(str, generator.integers(10, size=n))), "questions": QUESTIONS} for n in lengths]
    return [*texts, {"questions": QUESTIONS, "images": list(pictures)}]


@pytest.fixture
def turns(monkeypatch):
    """Each run's turn, with the kind of graph."""
    seen, run = [], Session.run

    def spy(session, inputs, **options):
        seen.append(("vision" if "patches" in inputs else "decoder", options.get("turn", Turn()).aside))
        return run(session, inputs, **options)

    monkeypatch.setattr(Session, "run", spy)
    return seen


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0), ("fp32", 1e-6)])
def test_answers_do_not_depend_on_the_number_of_streams(tmp_path, turns, precision, tolerance):
    config = tiny_config(num_attention_heads=2, num_key_value_heads=1, head_dim=256)
    write_random(tmp_path / "model", config, name="wide-heads")

    def answers(threads):
        with D3Engine(tmp_path / "model", precision=precision, intra_op_threads=threads) as engine:
            turns.clear()
            return list(engine.system_one_many(mixed_requests()))

    alone = answers(1)
    assert not any(aside for _, aside in turns)
    for threads in (2, 5):
        assert drift.measure(answers(threads), alone).worst <= tolerance
        assert {graph for graph, aside in turns if aside} == {"decoder", "vision"}


def test_lone_prompts_in_a_row_each_get_every_core(tiny_folder, turns):
    with D3Engine(tiny_folder, intra_op_threads=2) as engine:
        for number in range(100):
            engine.ask(str(number), None, "noul", "Is it?")
    assert turns == [("decoder", False)] * 100


def test_a_side_run_raises_its_own_error(tiny_folder):
    with D3Engine(tiny_folder, intra_op_threads=2) as engine:
        inputs = {"patches": np.zeros((1, 4, 3), np.uint8)}
        with pytest.raises(Exception, match=r"position_embeddings|patches"):
            engine._model._vision.session.run(inputs, turn=Turn(aside=True))


@pytest.mark.parametrize("seed", range(10))
def test_streams_keep_their_limits_and_each_callers_order(seed):
    generator, streams = random.Random(seed), Streams(count := 1 + seed % 5)
    lock, running, states = threading.Lock(), {}, []

    def task(name):
        session, tokens, pause = generator.choice("aaab"), generator.choice([50, 600, 600, 9000]), generator.random()

        def run(turn):
            with lock:
                running[name] = (session, tokens, turn.aside)
                states.append(list(running.values()))
            threading.Event().wait(pause / 500)
            with lock:
                del running[name]
            return name

        return Task(session, tokens, run)

    names = [[(caller, number) for number in range(generator.randrange(12))] for caller in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(streams.run, [list(map(task, own)) for own in names])) == names
    for state in states:
        sides = [tokens for _, tokens, aside in state if aside]
        assert len(state) - len(sides) <= 1 and len(sides) < count
        assert sum(sides) <= SIDE_TOKENS * (count - 1)
        assert len({session for session, _, _ in state}) == 1


@pytest.mark.parametrize(
    ("lead", "others", "asides"),
    [(5000, [100], [True]), (5000, [5000], [False]), (100, [900], [False]), (900, [500] * 3, [True, True, False])],
)
def test_what_goes_beside_a_lead_and_what_waits_to_lead(lead, others, asides):
    streams, leading, go, ran = Streams(2), threading.Event(), threading.Event(), []

    def held(turn):
        leading.set()
        assert go.wait(30)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(streams.run, [Task("a", lead, held)])
        assert leading.wait(30)
        pool.submit(streams.run, [Task("a", tokens, lambda turn: ran.append(turn.aside)) for tokens in others])
        while len(ran) < sum(asides) or (not all(asides) and not streams._calls and len(ran) < len(asides)):
            go.wait(0.001)
        go.set()
    assert ran == asides


def test_side_runs_take_a_bounded_share_of_memory(monkeypatch):
    monkeypatch.setattr("d3_decide.runtime.streams.usable_memory", lambda: 4 << 30)
    assert [Streams(count).side_tokens for count in (1, 2, 64)] == [0, SIDE_TOKENS, 4096]


@pytest.mark.parametrize("allowed", [0, 1])
def test_work_is_done_when_no_thread_can_be_started(monkeypatch, allowed):
    starts = [_thread.start_new_thread] * allowed

    def start(*arguments):
        if not starts:
            raise RuntimeError("can't start new thread")
        starts.pop()(*arguments)

    monkeypatch.setattr(_thread, "start_new_thread", start)
    tasks = [Task("a", 1, lambda turn, number=number: number) for number in range(2000)]
    assert Streams(3).run(tasks) == list(range(2000))


def test_callers_with_one_picture_do_not_each_encode_it(tiny_folder, turns):
    request = {"questions": QUESTIONS, "images": [np.zeros((256, 256, 3), np.uint8)]}
    with D3Engine(tiny_folder, intra_op_threads=2) as engine, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: engine.system_one(**request), range(8)))
    assert 1 <= sum(graph == "vision" for graph, _ in turns) <= 2


def test_a_failure_drops_the_rest_of_its_call_and_no_other():
    streams, ran = Streams(1), []

    def fail(turn):
        raise ZeroDivisionError

    def slow(turn):
        ran.append(turn)
        while not turn.options.terminate:
            threading.Event().wait(0.001)

    with pytest.raises(ZeroDivisionError):
        streams.run([Task("a", 1, slow), Task("a", 9, fail), Task("a", 1, slow)])
    assert len(ran) <= 1
    assert streams.run([Task("a", 1, lambda turn: 7)]) == [7]


@pytest.mark.parametrize("error", [KeyboardInterrupt, CancelledError])
def test_a_stop_cuts_the_run_short_and_leaves_the_engine_usable(tiny_folder, monkeypatch, error):
    engine = D3Engine(tiny_folder, intra_op_threads=2)
    before, begun, endings, run = engine.system_one(state="x", questions=QUESTIONS), [], [], Session.run

    def interrupted(*arguments, turn, **options):
        begun.append(True)
        if error is KeyboardInterrupt and not turn.aside:
            _thread.interrupt_main()
        while not turn.options.terminate:
            threading.Event().wait(0.001)
        try:
            run(*arguments, turn=turn, **options)
        except Exception as failure:
            endings.append(str(failure))
            raise

    with monkeypatch.context() as patch, stop_when(lambda: error is CancelledError and bool(begun)):
        patch.setattr(Session, "run", interrupted)
        with pytest.raises(error):
            engine.system_one(state="x", questions=QUESTIONS)
    assert endings and all("terminate" in ending for ending in endings)
    assert engine.system_one(state="x", questions=QUESTIONS) == before
