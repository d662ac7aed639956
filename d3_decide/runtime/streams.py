"""Runs independent work side by side, on one session's threads and one copy of its weights.

The lead run has a thread of its own, and shares each node out among the session's pool. A side run takes one of the
pool's threads for itself. So every core is busy with a run or, when there are few, helps with one.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from d3_decide.runtime.forks import on_fork
from d3_decide.runtime.machine import usable_memory
from d3_decide.runtime.session import Turn
from d3_decide.stopping import check_stop
from d3_decide.types import Floats

SIDE_TOKENS = 1024  # what the side runs may hold at once, for each thread
_MEMORY_FOR_A_TOKEN = 1 << 20  # several times what a token needs, so that side runs take a small share of memory
_POLL_S = 0.05  # also lets Ctrl-C through on Windows, where an endless wait would block it

# For a thread with short work only. Rather than wait for others' runs, its own take one thread more.
is_urgent = ContextVar("is_urgent", default=False)


@dataclass(frozen=True)
class Task:
    session: object
    tokens: int  # the measure of its time and memory
    run: Callable[[Turn], Floats]


@dataclass(eq=False)
class _Job:
    task: Task
    reports: SimpleQueue[_Job]
    turn: Turn = field(default_factory=Turn)
    is_urgent: bool = field(default_factory=is_urgent.get)
    must_lead: bool = False
    is_running: bool = False
    outcome: Any = None  # the result, or an exception

    def attempt(self) -> None:
        try:
            self.outcome = self.task.run(self.turn)
        except BaseException as error:
            self.outcome = error

    def report(self) -> None:
        del self.task  # the caller may now close the model, and expects its files to be unmapped
        self.is_running = False
        self.reports.put(self)


class Streams:
    def __init__(self, count: int) -> None:
        self.count = count
        self.side_tokens = min(SIDE_TOKENS * (count - 1), usable_memory() // _MEMORY_FOR_A_TOKEN)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._calls: list[deque[_Job]] = []  # each caller's waiting jobs; callers take turns
        self._running: list[_Job] = []
        self._overtaking: list[_Job] = []  # at most one, beyond the count

    def run(self, tasks: Sequence[Task]) -> list[Floats]:
        """Results in order. Ctrl-C may come at any line, so the caller takes no lock and changes no shared state."""
        if not tasks:
            return []
        reports = SimpleQueue[_Job]()
        jobs = [_Job(task, reports) for task in tasks]
        # Only the lead can get every core. So the largest job goes first, and an odd one out does not go aside.
        call = deque(sorted(jobs, key=lambda job: -job.task.tokens))
        call[-1].must_lead = len(call) > self.count and len(call) % self.count == 1
        try:
            if not _in_new_thread(self._begin, call):
                self._begin(call)
            for _ in jobs:
                while not (job := _next_report(reports)):
                    check_stop()
                if isinstance(job.outcome, BaseException):
                    raise job.outcome
                check_stop()
            return [job.outcome for job in jobs]
        finally:
            for job in jobs:
                job.turn.options.terminate = True  # a run ends with its current node, and a waiting job is dropped
            for job in jobs:
                while job.is_running:
                    _next_report(reports)
                job.outcome = None  # an exception's traceback leads back to its job
            while not reports.empty():
                reports.get()

    def _begin(self, call: deque[_Job]) -> None:
        with self._lock:
            self._calls.append(call)
            admitted = self._admit()
        self._work(admitted)

    def _work(self, jobs: list[_Job]) -> None:
        """Runs one of the jobs here and the others on new threads, and likewise those that it makes room for."""
        while jobs:
            job = jobs.pop()
            jobs = [other for other in jobs if not _in_new_thread(self._work, [other])]
            job.attempt()
            with self._lock:  # before the report, or the caller's next run would go aside for a lead that has ended
                (self._overtaking if job in self._overtaking else self._running).remove(job)
                jobs += self._admit()
            job.report()

    def _admit(self) -> list[_Job]:
        self._calls = [call for call in self._calls if not call[0].turn.options.terminate]
        admitted = []
        while len(self._running) < self.count and (call := self._next_call()):
            admitted.append(job := self._take(call))
            job.turn.aside = self._lead() is not None
            self._running.append(job)
        urgent = next((call for call in self._calls if call[0].is_urgent), None)
        if urgent and not any(job.is_urgent for job in self._running + self._overtaking):
            admitted.append(job := self._take(urgent))
            self._overtaking.append(job)
        return admitted

    def _take(self, call: deque[_Job]) -> _Job:
        self._calls = [other for other in self._calls if other is not call]
        job = call.popleft()
        if call:
            self._calls.append(call)
        job.is_running = True
        return job

    def _next_call(self) -> deque[_Job] | None:
        lead = self._lead()
        room = self.side_tokens - sum(job.task.tokens for job in self._running if job is not lead)
        for call in self._calls:
            job = call[0]
            if self._running and job.task.session is not self._running[0].task.session:
                break  # each session has its own pool, so two at once would take more threads than were asked for
            if lead and job.is_urgent and not lead.is_urgent:
                continue  # aside, it would wait for the pool's thread to finish its part of a long node
            # A side run that far outlasted the lead would leave the lead's core idle.
            if lead is None or (job.task.tokens <= min(room, 2 * lead.task.tokens) and not job.must_lead):
                return call
        return None

    def _lead(self) -> _Job | None:
        return next((job for job in self._running if not job.turn.aside), None)


def _next_report(reports: SimpleQueue[_Job]) -> _Job | None:
    with suppress(Empty):
        return reports.get(timeout=_POLL_S)
    return None


def _in_new_thread(work: Callable[..., None], *arguments: object) -> bool:
    """False if no thread can be had. Not threading.Thread, whose start and end can swallow a Ctrl-C."""
    with suppress(RuntimeError):
        _thread.start_new_thread(work, arguments)
        return True
    return False
