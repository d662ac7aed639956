"""The bounded queue before the engine, in which light requests pass heavy ones.

Three threads do the work. One prepares and runs light requests. One prepares the others, which may mean decoding large
pictures, and one runs those. In each lane, requests take turns, a slice of their questions at a time.
"""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

from starlette.exceptions import HTTPException

from d3_decide.engine import D3Engine
from d3_decide.errors import TooManyPixels
from d3_decide.inference.prepare import Prepared
from d3_decide.runtime.streams import is_urgent
from d3_decide.server.slices import SLICE_TOKENS, slices_of
from d3_decide.stopping import stop_when
from d3_decide.types import Request, Response

MAX_PIXELS = 420_000_000  # to decode for one request; two photos of 200 megapixels fit
_HEAVY_NICENESS = 5
_LIGHT_QUESTIONS, _LIGHT_CHARACTERS, _LIGHT_IMAGE_BYTES, _LIGHT_PIXELS = 16, 16_384, 4 << 20, 2_100_000
_MOST_PATCHES_HELD = 65_536  # 100 MB; with more decoded and unanswered, the next request's media wait


@dataclass
class Spent:
    """What a request has cost so far."""

    queued_s: float = 0
    run_s: float = 0  # preparing it, and every run that it was part of
    tokens: int = 0


@dataclass(eq=False)
class _Job:
    request: Request
    spent: Spent
    is_light: bool
    future: Future[Response] = field(default_factory=Future)  # left pending while it runs, so it can be cancelled
    slices: deque[Prepared] = field(default_factory=deque)
    response: Response | None = None
    patches: int = 0
    waiting_since: float = field(default_factory=time.perf_counter)

    def record(self, part: Response) -> None:
        answered = self.slices.popleft()
        notice = answered.notice
        self.spent.tokens += part["usage"]["input_tokens"] - (answered.state_tokens if self.response else 0)
        if self.response is None:
            self.response = cast(Response, {**part, "x_notice": notice}) if notice else part
        else:
            self.response["answers"].update(part["answers"])
            self.response["usage"]["input_tokens"] = self.spent.tokens
        if not self.slices:
            with suppress(InvalidStateError):
                self.future.set_result(self.response)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


def seems_light(document: dict[str, Any], request: Request) -> bool:
    """Whether it is quick to prepare, which then shows whether it is quick to run."""
    questions = request["questions"]
    if not isinstance(questions, dict) or len(questions) > _LIGHT_QUESTIONS or request.get("videos"):
        return False
    texts = [(each.get("instructions"), each.get("criteria")) for each in questions.values() if isinstance(each, dict)]
    characters = len(json.dumps([document.get("state"), texts], ensure_ascii=False))
    return characters <= _LIGHT_CHARACTERS and sum(map(len, request.get("images") or ())) <= _LIGHT_IMAGE_BYTES


class _Lane:
    def __init__(self, name: str, *, urgent: bool = False) -> None:
        self.waiting: deque[_Job] = deque()
        self.thread = ThreadPoolExecutor(1, f"d3-{name}", _set_priority, (urgent,))


def _set_priority(urgent: bool) -> None:
    is_urgent.set(urgent)
    if not urgent and sys.platform == "linux":  # where it holds for this thread and its runs, not the whole process
        with suppress(OSError):
            os.nice(_HEAVY_NICENESS)


class WorkQueue:
    def __init__(self, engine: D3Engine, capacity: int) -> None:
        self._engine, self._capacity = engine, capacity
        self._lock = threading.Lock()
        self._light, self._unprepared, self._heavy = _Lane("light", urgent=True), _Lane("media"), _Lane("heavy")
        self._jobs: set[_Job] = set()

    @property
    def accepted(self) -> int:
        """Waiting or running."""
        return len(self._jobs)

    def _require_room(self, is_light: bool) -> None:
        """Each kind has its own places, so that heavy requests cannot take them all."""
        if sum(job.is_light == is_light for job in self._jobs) >= self._capacity:
            raise HTTPException(429, "the queue is full; try again shortly", {"Retry-After": "1"})

    def submit(self, request: Request, spent: Spent, is_light: bool) -> Future[Response]:
        """Cancelling the future frees its place, drops what has not run, and stops work that is mostly its own."""
        job = _Job(request, spent, is_light)
        with self._lock:
            self._require_room(is_light)
            self._jobs.add(job)
        job.future.add_done_callback(self._release)
        self._line_up(job, self._light if is_light else self._unprepared)
        return job.future

    def _release(self, future: Future[Response]) -> None:
        with self._lock:
            self._jobs.remove(job := next(job for job in self._jobs if job.future is future))
            for lane in (self._light, self._unprepared, self._heavy):
                if job in lane.waiting:
                    lane.waiting.remove(job)
                    job.spent.queued_s += time.perf_counter() - job.waiting_since

    def _line_up(self, job: _Job, lane: _Lane) -> None:
        with self._lock:
            if job.future.done():
                return
            if job.is_light and lane is not self._light:
                self._require_room(is_light=False)
                job.is_light = False
            lane.waiting.append(job)
            lane.thread.submit(self._take_turn, lane)

    def _next_job(self, lane: _Lane) -> _Job | None:
        with self._lock:
            return lane.waiting.popleft() if lane.waiting else None

    def _take_turn(self, lane: _Lane) -> None:
        group, tokens = [], 0
        while tokens < self._engine.group_tokens and (job := self._next_job(lane)):
            if not job.slices and (own_lane := self._prepare(job, lane)) is not lane:
                try:
                    self._line_up(job, own_lane)
                except HTTPException as refusal:
                    job.fail(refusal)
                continue
            group.append(job)
            tokens += job.slices[0].work_tokens
        self._run(group)
        for job in group:
            self._line_up(job, lane)

    def _prepare(self, job: _Job, lane: _Lane) -> _Lane:
        """Returns the lane to go on in."""
        is_light = lane is self._light
        while not is_light and (job.request.get("images") or job.request.get("videos")) and not job.future.done():
            with self._lock:
                if sum(other.patches for other in self._jobs) <= _MOST_PATCHES_HELD:
                    break
            wait([job.future], timeout=0.05)
        try:
            with _timed([job]), stop_when(job.future.done):
                prepared = self._engine.prepare(job.request, max_pixels=_LIGHT_PIXELS if is_light else MAX_PIXELS)
                job.slices = slices_of(prepared)
        except Exception as error:
            if is_light and isinstance(error, TooManyPixels):
                return self._unprepared
            job.fail(error)
            return self._heavy  # it is done, and so is not lined up
        job.patches = sum(len(picture.patches) for picture in prepared.pictures)
        return self._light if prepared.work_tokens + job.patches <= SLICE_TOKENS else self._heavy

    def _run(self, group: list[_Job]) -> None:
        if not (group := [job for job in group if not job.future.done()]):
            return
        try:
            with _timed(group), stop_when(lambda: _is_mostly_abandoned(group)):
                responses = self._engine.run([job.slices[0] for job in group])
        except CancelledError:
            self._run(group)
            return
        except Exception as error:
            if len(group) == 1:
                group[0].fail(error)
            else:  # one request's failure must not be its neighbours'
                for job in group:
                    self._run([job])
            return
        for job, response in zip(group, responses, strict=True):
            job.record(response)


@contextmanager
def _timed(group: Sequence[_Job]) -> Iterator[None]:
    started = time.perf_counter()
    for job in group:
        job.spent.queued_s += started - job.waiting_since
    try:
        yield
    finally:
        for job in group:
            job.waiting_since = time.perf_counter()
            job.spent.run_s += job.waiting_since - started


def _is_mostly_abandoned(group: list[_Job]) -> bool:
    return 2 * sum(job.slices[0].work_tokens for job in group if job.future.done()) > sum(
        job.slices[0].work_tokens for job in group
    )
