"""Calls into a user's own environment: each with a time limit and, if asked, side by side.

One at a time they run in the main thread, where an alarm ends the one that hangs. Side by side, each episode has a
thread of its own from `start` to `close`, as browsers and databases need, and one that hangs is left behind.
"""

import queue
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from skillforge.benchmark import Benchmark
from skillforge.episodes import Step, Task


class _Alarm(BaseException):
    """No Exception, so that an environment's own loop of retries does not swallow it."""


def _too_slow(seconds: float) -> TimeoutError:
    return TimeoutError(f"the environment gave no answer in {seconds} s: fix it, or raise --env-timeout")


def _within(seconds: float, call: Callable[..., Any], *args: Any) -> Any:
    is_nested = signal.getitimer(signal.ITIMER_REAL)[0] > 0
    if not seconds or is_nested or threading.current_thread() is not threading.main_thread():
        return call(*args)

    def ring(*_: object) -> None:
        raise _Alarm

    before = signal.signal(signal.SIGALRM, ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # and again each second, until it is heard
            return call(*args)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Alarm as alarm:
        raise _too_slow(seconds) from alarm  # whose traceback shows where it hung
    finally:
        signal.signal(signal.SIGALRM, before)


class _InTurn:
    """An environment whose calls have a time limit."""

    def __init__(self, start: Callable[[], Any], seconds: float) -> None:
        self._seconds = seconds
        self._env = _within(seconds, start)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._env, name)
        return partial(_within, self._seconds, value) if name in ("reset", "step", "close") else value


class _InThread:
    """An environment in its own thread. It starts and resets at once, without being waited for."""

    def __init__(self, start: Callable[[], Any], seconds: float, places: threading.Semaphore) -> None:
        self._seconds = seconds
        self._places = places
        self._env: Any = None
        self._hangs = False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()
        self._first = self._send(partial(self._start, start))

    def _start(self, start: Callable[[], Any]) -> Step:
        self._env = start()
        return self._env.reset()

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            call()

    def _send(self, work: Callable[[], Any]) -> Future[Any]:
        """Waits for a free place. The time limit starts then, and the place is free again when the answer is in."""
        self._places.acquire()
        answer: Future[Any] = Future()
        answer.add_done_callback(lambda _: self._places.release())
        timer = threading.Timer(self._seconds, self._give_up, [answer])
        timer.daemon = True

        def call() -> None:
            with suppress(InvalidStateError):  # it has been given up
                try:
                    answer.set_result(work())
                except BaseException as error:
                    answer.set_exception(error)
            timer.cancel()

        if self._seconds:
            timer.start()
        self._calls.put(call)
        return answer

    def _give_up(self, answer: Future[Any]) -> None:
        with suppress(InvalidStateError):  # the answer came just now
            self._hangs = True
            answer.set_exception(_too_slow(self._seconds))

    def reset(self) -> Step:
        return self._first.result()

    def begin_step(self, action: str) -> Future[Any]:
        return self._send(lambda: self._env.step(action))

    def step(self, action: str) -> Step:
        return self.begin_step(action).result()

    def close(self) -> None:
        try:
            if self._hangs:  # its own thread is stuck, and closing may be what frees it
                _within(self._seconds, self._env.close)
            else:
                self._send(lambda: self._env.close()).result()
        finally:
            self._calls.put(None)


def _side_by_side(envs: Sequence[_InThread], actions: Sequence[str]) -> list[Step | Exception]:
    answers = [env.begin_step(action) for env, action in zip(envs, actions, strict=True)]
    return [answer.exception() or answer.result() for answer in answers]  # type: ignore[misc]


def _as_a_batch(step_all: Any, seconds: float, envs: Sequence[Any], actions: Sequence[str]) -> Any:
    """A benchmark's own `step_all` is one call. It gets its own environments, and not our wrappers."""
    try:
        return _within(seconds, step_all, [env._env if isinstance(env, _InTurn) else env for env in envs], actions)
    except TimeoutError as error:
        return [error] * len(envs)


def guard(benchmark: Benchmark, seconds: float, workers: int) -> None:
    """Puts guarded ones in place of the benchmark's `start` and `step_all`."""
    start = benchmark.start
    has_own_batches = type(benchmark).step_all is not Benchmark.step_all
    threaded = workers > 1 and benchmark.thread_safe and not has_own_batches
    places = threading.Semaphore(workers)

    def guarded_start(task: Task) -> Any:
        return _InThread(partial(start, task), seconds, places) if threaded else _InTurn(partial(start, task), seconds)

    vars(benchmark)["start"] = guarded_start
    if threaded:
        vars(benchmark)["step_all"] = _side_by_side
    elif has_own_batches:
        vars(benchmark)["step_all"] = partial(_as_a_batch, benchmark.step_all, seconds)
