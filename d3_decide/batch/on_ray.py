"""Runs a job on Ray Data, one engine to a worker.

Ray Data cannot read from a stream in this process, so rows go in windows of bounded size, each a dataset of its own.
They travel pickled, so that Arrow never guesses a cell's type.
"""

import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from d3_decide.batch.job import Job, Result, Results, answer_rows
from d3_decide.batch.ray_cluster import cluster
from d3_decide.engine import D3Engine
from d3_decide.errors import D3Error, DeviceError, ModelError, RequestError
from d3_decide.rows import Row

_CHUNK_ROWS = 32
_WINDOW_CHUNKS_PER_WORKER = 128  # workers open the model anew for each window
_WINDOW_BYTES = 64 << 20
_USUAL_THREADS = 4
_RETRIES = 5  # Ray's default is no limit, and a row that kills its worker would hang the job


@dataclass(frozen=True)
class Shares:
    workers: int
    threads: int
    gpus: int


def answer_rows_on_ray(
    address: str, model: str | os.PathLike[str], engine_options: dict[str, Any], job: Job, rows: Iterable[Row]
) -> Results:
    """As `answer_rows`. A cluster that it started stops when the iterator ends or is closed."""
    with cluster(address):
        import ray.data

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        shares = share_out(nodes, engine_options.get("device", "cpu"), engine_options.get("intra_op_threads"))
        job = replace(job, base=job.base.absolute())
        worker_arguments = (model, engine_options | {"intra_op_threads": shares.threads}, job)
        remaining = iter(rows)
        while True:
            window: list[bytes] = []
            try:
                fill_window(window, remaining, shares.workers)
            except Exception:
                yield from _answer_window(window, shares, worker_arguments)  # the rows before a failure still count
                raise
            if not window:
                return
            yield from _answer_window(window, shares, worker_arguments)


def share_out(nodes: Sequence[dict[str, float]], device: str, threads: int | None) -> Shares:
    """Equal workers that fit the cluster's machines; a GPU has one worker."""
    if device.startswith("cuda:"):
        raise RequestError("Ray gives each worker its GPU: use the device cuda, without a number")
    sizes = [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    with_gpus = [(cores, gpus) for cores, gpus in sizes if gpus and device != "cpu"]
    if device == "cuda" and not with_gpus:
        raise DeviceError("the Ray cluster has no GPU")
    if with_gpus:
        threads = threads or max(1, min(cores // gpus for cores, gpus in with_gpus))
        workers = sum(min(gpus, cores // threads) for cores, gpus in with_gpus)
    else:
        threads = threads or max(1, min([_USUAL_THREADS, *(cores // 2 for cores, _ in sizes)]))
        workers = sum(cores // threads for cores, _ in sizes)
    if not workers:
        raise RequestError(f"no machine in the Ray cluster has room for a worker with {threads} thread(s)")
    return Shares(workers, threads, gpus=int(bool(with_gpus)))


def fill_window(window: list[bytes], rows: Iterator[Row], workers: int) -> None:
    """Appends pickled chunks. If reading fails, the window holds every row read until then."""
    size = 0
    while len(window) < workers * _WINDOW_CHUNKS_PER_WORKER and size < _WINDOW_BYTES:
        chunk: list[Row] = []
        try:
            chunk.extend(islice(rows, _CHUNK_ROWS))
        finally:
            if chunk:
                window.append(pickle.dumps(chunk))
        if len(chunk) < _CHUNK_ROWS:
            return
        size += len(window[-1])


def _answer_window(window: list[bytes], shares: Shares, worker_arguments: tuple[Any, ...]) -> Iterator[Result]:
    import ray.data

    if not window:
        return
    answered = ray.data.from_items([{"rows": chunk} for chunk in window], override_num_blocks=len(window)).map(
        _Worker,
        fn_constructor_args=worker_arguments,
        compute=ray.data.ActorPoolStrategy(size=min(shares.workers, len(window)), max_tasks_in_flight_per_actor=2),
        num_cpus=shares.threads,
        num_gpus=shares.gpus,
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
    )
    try:
        for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for pickled in batch["results"].to_pylist():
                if isinstance(results := pickle.loads(pickled), D3Error):
                    raise results
                yield from results
    except ray.exceptions.RayError as error:
        raise D3Error(f"a Ray worker failed; each needs d3-decide installed and memory for a model: {error}") from error


class _Worker:
    """Failures go back as values: Ray would bury their messages in tracebacks."""

    def __init__(self, model: str | os.PathLike[str], engine_options: dict[str, Any], job: Job) -> None:
        self._job = job
        self._engine: D3Engine | D3Error
        try:
            self._engine = D3Engine(model, **engine_options)
        except D3Error as error:
            self._engine = ModelError(f"a Ray worker cannot open the model {os.fspath(model)!r}: {error}")

    def __call__(self, chunk: dict[str, bytes]) -> dict[str, bytes]:
        return {"results": pickle.dumps(self._answer(pickle.loads(chunk["rows"])))}

    def _answer(self, rows: list[Row]) -> list[Result] | D3Error:
        if isinstance(self._engine, D3Error):
            return self._engine
        try:
            *others, last = answer_rows(self._engine, self._job, rows)
        except D3Error as error:
            return error
        # A run that resumes at the end of a chunk forms the chunks of an unbroken run.
        return [*(replace(result, ends_group=False) for result in others), last]
