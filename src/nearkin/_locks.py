"""Locks that a forked child does not inherit. It has none of its parent's threads, so none would release them."""

import functools
import os
import sys
import threading


class Lock:
    """A re-entrant lock, of which each process has its own."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[os.getpid()].release()


def _renew_property_locks() -> None:
    """Python 3.11 computes each ``cached_property`` under a lock that all instances share."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("nearkin.")]
    for kind in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_property_locks)
