import importlib.util
import pickle
import socket

import pytest

from d3_decide.batch import on_ray, ray_cluster
from d3_decide.batch.job import Job, answer_rows
from d3_decide.batch.on_ray import Shares, answer_rows_on_ray, fill_window, share_out
from d3_decide.errors import D3Error, DeviceError, RequestError
from d3_decide.rows import Row

QUESTIONS = {"urgent": {"type": "noul", "instructions": "Is it urgent?"}}
CELLS = ["007", "NA", "", "2024-01-02", None, 2**70, 1.0, True, {"a": [1, "x"]}, "nul\0"]


def start(address):
    return next(answer_rows_on_ray(address, "tiny", {}, Job(QUESTIONS), []))


def test_missing_extra(monkeypatch):
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: None)
    with pytest.raises(D3Error, match=r"\.\[ray\]"):
        start("local")


def test_addresses_are_checked_before_ray_is_asked(monkeypatch):
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: True)
    for address in ("", "auto", ":1", "head:port", "ray://head:1"):
        with pytest.raises(RequestError, match="HOST:PORT"):
            start(address)
    monkeypatch.setattr(ray_cluster, "_CONNECT_SECONDS", 1)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(D3Error, match="no Ray cluster answers"):
            start(f"127.0.0.1:{not_listening.getsockname()[1]}")


def test_shares():
    mixed = [{"CPU": 16, "GPU": 2}, {"CPU": 8}, {"memory": 1}]
    assert share_out([{"CPU": 2}], "auto", None) == Shares(2, 1, 0)
    assert share_out(mixed, "cpu", None) == Shares(6, 4, 0)
    assert share_out(mixed, "cpu", 10) == Shares(1, 10, 0)
    assert share_out(mixed, "cuda", None) == share_out(mixed, "auto", None) == Shares(2, 8, 1)
    with pytest.raises(DeviceError, match="no GPU"):
        share_out([{"CPU": 2}], "cuda", None)
    with pytest.raises(RequestError, match="without a number"):
        share_out(mixed, "cuda:1", None)
    with pytest.raises(RequestError, match="17 thread"):
        share_out(mixed, "cpu", 17)


def test_a_window_is_bounded_by_rows_and_by_bytes(monkeypatch):
    rows = iter(range(10**9))
    fill_window([], rows, workers=2)
    assert next(rows) == 8192
    monkeypatch.setattr(on_ray, "_WINDOW_BYTES", 1)
    fill_window([], rows, workers=2)
    assert next(rows) == 8193 + 32


def test_rows_before_a_reading_failure_are_kept():
    def rows():
        yield from range(40)
        raise RequestError("unreadable")

    window = []
    with pytest.raises(RequestError):
        fill_window(window, rows(), workers=1)
    assert [row for chunk in window for row in pickle.loads(chunk)] == list(range(40))


@pytest.fixture
def psutil():
    """Skips without Ray, which must not be imported before the job."""
    if not importlib.util.find_spec("ray") or ray_cluster.default_threads() < 2:
        pytest.skip("needs the ray extra and two cores")
    return pytest.importorskip("psutil")


def test_two_workers_give_the_same_rows_when_one_is_killed(psutil, engine, tiny_folder, monkeypatch, capfd):

    monkeypatch.setattr(ray_cluster, "default_threads", lambda: 2)
    monkeypatch.setattr(on_ray, "_WINDOW_CHUNKS_PER_WORKER", 10)
    monkeypatch.setenv("RAY_ADDRESS", "not an address")  # local must ignore it
    job = Job(QUESTIONS, ("text",))
    rows = [
        Row(n, n, {"text": f"ticket {n}", "cell": CELLS[n % len(CELLS)]}, "bad row" if n % 50 == 7 else None)
        for n in range(700)
    ]
    unread = iter(rows)
    stream = answer_rows_on_ray("local", tiny_folder, {}, job, unread)
    try:
        results = [next(stream) for _ in range(64)]
        assert unread.__length_hint__() == 60
        started = psutil.Process().children(recursive=True)
        workers = [process for process in started if "MapWorker" in " ".join(process.cmdline())]
        assert len(workers) == 2
        listening = {
            connection.laddr.ip
            for process in [psutil.Process(), *started]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
        workers[0].kill()
        results += [next(stream) for _ in range(len(rows) - 64)]
        started += psutil.Process().children(recursive=True)
        assert not list(stream)
    finally:
        stream.close()
    _, alive = psutil.wait_procs(started, timeout=5)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    printed = capfd.readouterr()
    assert not printed.out and "Ray: " in printed.err
    assert repr([result.row for result in results]) == repr(rows)
    assert [result.row.number for result in results if result.ends_group] == [*range(31, 700, 32), 699]
    for result, expected in zip(results, answer_rows(engine, job, rows), strict=True):
        assert result.error == expected.error
        if not expected.error:
            assert result.answers["urgent"] == pytest.approx(expected.answers["urgent"], abs=1e-5)


def test_a_model_that_a_worker_cannot_open(tmp_path):
    worker = on_ray._Worker(tmp_path / "absent", {}, Job(QUESTIONS))
    error = pickle.loads(worker({"rows": pickle.dumps([])})["results"])
    assert isinstance(error, D3Error)
    assert "worker cannot open the model" in str(error) and "absent" in str(error)
