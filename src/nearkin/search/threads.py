"""Spread serial, GIL-free work over a pool of Python threads.

Numba's own ``parallel=True`` is unsafe after a fork and under several calling threads, so it is never used.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import joblib
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Workers:
    """The process's pool, and a count of the threads at work so that nested or concurrent calls share the cores."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="nearkin")
        self.lock = threading.Lock()
        self.busy = 0
        self.inside = threading.local()
        self.blas_users = 0
        self.blas_limits: Any = None


_workers = functools.cache(_Workers)
_libraries = functools.cache(ThreadpoolController)
_usable_cores = functools.cache(joblib.cpu_count)
if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_workers.cache_clear)
    os.register_at_fork(after_in_child=_usable_cores.cache_clear)


def thread_count(n_jobs: int | None) -> int:
    """Threads for ``n_jobs``: ``None`` and -1 mean every usable core, capped by ``OMP_NUM_THREADS``."""
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = min(_usable_cores(), int(cap)) if cap.isdigit() and int(cap) > 0 else _usable_cores()
    return max(1, cores + 1 + (n_jobs or -1))


def blocks(count: int, largest: int, n_jobs: int | None = 1, smallest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into even slices of at most ``largest``: a multiple of the threads, if sizes allow."""
    threads = thread_count(n_jobs)
    needed = -(-count // max(1, largest))
    parts = max(needed, min(-(-needed // threads) * threads, count // max(1, smallest)))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS from starting threads of its own inside our tasks. The last of several callers restores it."""
    workers = _workers()
    with workers.lock:
        if not workers.blas_users:
            workers.blas_limits = _libraries().limit(limits=1, user_api="blas")
        workers.blas_users += 1
    try:
        yield
    finally:
        with workers.lock:
            workers.blas_users -= 1
            if not workers.blas_users:
                workers.blas_limits.restore_original_limits()


def run(work: Callable[[Task], Result], tasks: Sequence[Task], n_jobs: int | None) -> list[Result]:
    """``[work(task) for task in tasks]`` on threads.

    Ctrl-C or an error stops the call once the running tasks end, so keep each well under a second.
    """
    if len(tasks) <= 1:
        return [work(task) for task in tasks]
    workers = _workers()
    results: list[Any] = [None] * len(tasks)
    waiting = list(enumerate(tasks))[::-1]

    def drain() -> None:
        was_inside, workers.inside.now = getattr(workers.inside, "now", False), True
        try:
            while True:
                with workers.lock:
                    if not waiting:
                        return
                    position, task = waiting.pop()
                results[position] = work(task)
        finally:
            workers.inside.now = was_inside
            with workers.lock:
                waiting.clear()

    caller = 0 if getattr(workers.inside, "now", False) else 1
    with workers.lock:
        extra = max(0, min(len(tasks) - 1, thread_count(n_jobs) - workers.busy - caller))
        workers.busy += extra + caller
    try:
        helpers = [workers.pool.submit(drain) for _ in range(extra)]
        drain()
        for helper in helpers:
            helper.result()
    finally:
        with workers.lock:
            waiting.clear()
            workers.busy -= extra + caller
    return results
