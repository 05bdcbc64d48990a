"""Runs kernels on several threads, with progress reporting and cancellation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from threading import Thread

import numpy as np

from dmql.common.array_types import Int64s

delay_callback: ContextVar[Callable[[str], None]] = ContextVar("delay_callback", default=lambda message: None)
"""The callback that tells the user why a statement is delayed."""


class QueryCancelledError(Exception):
    """The statement was cancelled."""


@dataclass(frozen=True)
class Progress:
    """A statement's current activity and its completed units. `total` is None if it is unknown."""

    activity: str
    done: int
    total: int | None
    unit: str

    def __str__(self) -> str:
        if not self.total:
            return f"{self.activity}: {self.done:,} {self.unit}".rstrip()
        if self.unit:
            return f"{self.activity}: {min(self.done, self.total):,} of {self.total:,} {self.unit}"
        return f"{self.activity}: {100 * min(self.done, self.total) // self.total}%"


class ThreadPool:
    """The threads, memory limit, cancellation flag and progress of one statement."""

    def __init__(self, threads: int, memory_limit: int | None = None) -> None:
        self.threads = threads
        self.memory_limit = memory_limit
        self.stop_flag = np.zeros(1, np.int64)
        """Nonzero once the statement is cancelled. A long-running kernel polls it with `atomic_load`."""
        self._trackers: tuple[Callable[[], Progress], ...] = ()

    @property
    def progress(self) -> Progress | None:
        """The progress of the innermost tracked activity. Any thread may read it."""
        trackers = self._trackers
        return trackers[-1]() if trackers else None

    @contextmanager
    def track_progress(self, activity: str, total: int | None = None, unit: str = "") -> Iterator[Int64s]:
        """Yield a counter of completed units: Python sets `counter[0]`, and kernels use `atomic_add`.

        Enter it on the statement's own thread, around `map`.
        """
        counter, outer = np.zeros(1, np.int64), self._trackers
        self._trackers = (*outer, lambda: Progress(activity, int(counter[0]), total, unit))
        try:
            yield counter
        finally:
            self._trackers = outer

    def limit_by_memory(self, count: int, item_bytes: int) -> int:
        """Return `count`, capped at the number of items of `item_bytes` that fit in the memory limit."""
        return count if self.memory_limit is None else min(count, self.memory_limit // item_bytes)

    def cancel_jobs(self) -> None:
        self.stop_flag[0] = 1

    def check_cancelled(self) -> None:
        if self.stop_flag[0]:
            raise QueryCancelledError

    def map[T, R](self, function: Callable[[T], R], jobs: Iterable[T]) -> list[R]:
        """Return the results of `function` in the order of `jobs`. If any job fails, raise the first job's error."""
        queue, results, errors = deque(enumerate(jobs)), dict[int, R](), dict[int, BaseException]()

        def run_worker() -> None:
            while not errors:
                try:
                    index, job = queue.popleft()
                except IndexError:
                    return
                try:
                    self.check_cancelled()
                    results[index] = function(job)
                    self.check_cancelled()
                except BaseException as error:
                    errors[index] = error

        # Starting threads per call is cheap, and leaves no idle threads that a fork would lose.
        with ExitStack() as stack:
            for _ in range(min(self.threads, len(queue)) - 1):
                thread = Thread(target=copy_context().run, args=(run_worker,))
                thread.start()
                stack.callback(thread.join)
            run_worker()
        try:
            if errors:
                raise errors[min(errors)]
        finally:
            # The tracebacks refer to this frame, and that cycle would keep the jobs' arrays alive.
            errors.clear()
        return [results[index] for index in range(len(results))]

    def map_ranges[R](self, function: Callable[[int, int], R], stop: int, size: int, start: int = 0) -> list[R]:
        """Call `function(first, last)` on ranges of `size`, which are the same for any number of threads."""
        return self.map(lambda first: function(first, min(first + size, stop)), range(start, stop, size))
