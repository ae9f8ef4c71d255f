"""Spread work over a pool of Python threads. Each task is serial, and releases the GIL in compiled code.

Numba's own ``parallel=True`` is unsafe after a fork and under several calling threads, so it is never used.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import joblib
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")


class _ThreadState(threading.local):
    is_working = False


class _Workers:
    """The process's pool. It counts the busy threads, so that nested or concurrent calls share the cores."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="nearkin")
        self.lock = threading.Lock()
        self.busy = 0
        self.this_thread = _ThreadState()
        self.blas_users = 0
        self.blas_limits: Any = None


_workers = functools.cache(_Workers)
_libraries = functools.cache(ThreadpoolController)
_usable_cores = functools.cache(joblib.cpu_count)
if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_workers.cache_clear)
    os.register_at_fork(after_in_child=_usable_cores.cache_clear)


def thread_count(n_jobs: int | None) -> int:
    """Count the threads that ``n_jobs`` asks for. ``None`` and -1 mean every usable core, up to ``OMP_NUM_THREADS``."""
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = min(_usable_cores(), int(cap)) if cap.isdigit() and int(cap) > 0 else _usable_cores()
    # As in joblib, -1 means all the cores, -2 all but one, and so on.
    return max(1, cores + 1 + (n_jobs or -1))


def blocks(count: int, largest: int, n_jobs: int | None = 1, smallest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into even slices of at most ``largest``.

    Their number is raised to a multiple of the threads, as far as that leaves each at least ``smallest`` long.
    """
    threads = thread_count(n_jobs)
    needed = math.ceil(count / max(1, largest))
    balanced = math.ceil(needed / threads) * threads
    parts = max(needed, min(balanced, count // max(1, smallest)))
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
    """Compute ``[work(task) for task in tasks]`` on threads.

    Ctrl-C or an error stops the call once the running tasks end, so keep each task well under a second.
    """
    if len(tasks) <= 1:
        return [work(task) for task in tasks]
    workers = _workers()
    results: list[Any] = [None] * len(tasks)
    waiting = list(enumerate(tasks))[::-1]

    def drain() -> None:
        was_working = workers.this_thread.is_working
        workers.this_thread.is_working = True
        try:
            while True:
                with workers.lock:
                    if not waiting:
                        return
                    position, task = waiting.pop()
                results[position] = work(task)
        finally:
            workers.this_thread.is_working = was_working
            with workers.lock:
                waiting.clear()

    # The calling thread works too. In a nested call it has been counted as busy already.
    caller = 0 if workers.this_thread.is_working else 1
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


class Lock:
    """A re-entrant lock, of which each process has its own.

    A forked child has none of its parent's threads, so none would release a lock that it inherited.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[os.getpid()].release()


def _renew_property_locks() -> None:
    """Give a forked child new locks for each ``cached_property``, since a thread of its parent may have held one.

    Python 3.11 computes such a property under a lock that all instances share.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("nearkin.")]
    for kind in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_property_locks)
