"""Machine code on disk: one self-checking file for each function, signature and CPU.

With no shared index, processes cannot cross their writes. A stale or damaged file is a miss, and an unwritable folder
is passed over.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from nearkin._compiled.cpus import Target, current_target, runnable_targets

_PACKAGE = Path(__file__).parent
# Filled when a wheel is built, and only ever read.
SHIPPED = _PACKAGE / "machine_code"
# What this process has read or written. A wheel ships these.
files_in_use: set[Path] = set()

_SIBLING_IMPORT = re.compile(rb"from nearkin\._compiled\.([\w.]+) import")
_CHECKSUM_BYTES = 32
_LONGEST_WAIT_SECONDS = 60


def _folders() -> list[Path]:
    """All are read, since whoever filled one may have had rights that this process lacks.

    Loading machine code runs it. The package's own folder is as safe as its source, but any other must be private.
    """
    if numba.config.CACHE_DIR:
        own, other = [], Path(numba.config.CACHE_DIR, "nearkin")
    else:
        own, other = [_PACKAGE / "__pycache__"], Path(user_cache_dir("numba", False), "nearkin")
        if not other.is_absolute():
            # The XDG specification says to ignore an XDG_CACHE_HOME that is empty or relative.
            other = Path(os.path.expanduser("~/.cache/numba/nearkin"))
    return [*own, other] if _is_private(other) else own


def _is_private(folder: Path) -> bool:
    """Whether only this user or root can put files into an absolute folder, or swap it for another."""
    if not folder.is_absolute():
        return False
    if not hasattr(os, "geteuid"):  # Windows has no such modes, and keeps each user's cache private by itself.
        return True
    real = Path(os.path.realpath(folder))
    for place in {folder, *folder.parents, real, *real.parents}:
        try:
            status = place.stat()
        except FileNotFoundError:
            continue
        except OSError:
            return False
        # In a sticky folder such as /tmp, others can add entries but not replace ours.
        is_sticky_parent = status.st_mode & stat.S_ISVTX and place not in (folder, real)
        if status.st_uid not in (0, os.geteuid()) or (_others_can_write(status) and not is_sticky_parent):
            return False
    return True


def _others_can_write(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, under the user's number, and let that group write."""
    has_own_group = status.st_gid == status.st_uid == os.geteuid()
    return bool(status.st_mode & (stat.S_IWOTH if has_own_group else stat.S_IWOTH | stat.S_IWGRP))


def writable_folder() -> Path | None:
    """Where new machine code is kept, if anywhere."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.parent.mkdir(0o755, parents=True, exist_ok=True)
            folder.mkdir(0o755, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


@functools.cache
def _source_digest(module: str) -> bytes:
    """Digest of a module and of the siblings it imports. Numba alone would miss a change in a sibling."""
    source = _PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    # This module stores code, and has no part in making it.
    siblings = sorted({name.decode() for name in _SIBLING_IMPORT.findall(source)} - {module, "cache"})
    return hashlib.sha256(source + b"".join(map(_source_digest, siblings))).digest()


class CachedCode:
    """The place of one function's machine code for one signature."""

    def __init__(self, function: Callable[..., object], signature: object) -> None:
        self._module, self._name = function.__module__.removeprefix("nearkin._compiled."), function.__name__
        self._signature = signature

    def read(self) -> bytes | None:
        for target in runnable_targets(current_target()):
            for folder in (SHIPPED, *_folders()):
                with contextlib.suppress(OSError):
                    content = (path := self._path(folder, target)).read_bytes()
                    payload = content[_CHECKSUM_BYTES:]
                    if content[:_CHECKSUM_BYTES] == self._checksum(payload, target):
                        files_in_use.add(path)
                        return payload
        return None

    def write(self, payload: bytes) -> None:
        if (folder := writable_folder()) is None:
            return
        target, draft = current_target(), folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(self._checksum(payload, target) + payload)
                files_in_use.add(draft.replace(self._path(folder, target)))
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Make other processes wait for this code, rather than compile it too. The lock only saves work."""
        with contextlib.ExitStack() as held:
            if (folder := writable_folder()) is not None:
                with contextlib.suppress(OSError, ImportError):  # A disk or a system without locks.
                    path = self._path(folder, current_target()).with_suffix(".lock")
                    held.callback(_remove, path)
                    _wait_for_lock(held.enter_context(path.open("ab")))
            yield

    def _key(self, target: Target) -> bytes:
        python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
        settings = int(numba.config.OPT), bool(numba.config.BOUNDSCHECK)
        tools = python, numba.__version__, llvmlite.__version__, settings
        return _source_digest(self._module) + repr((self._name, self._signature, tuple(target), tools)).encode()

    def _path(self, folder: Path, target: Target) -> Path:
        return folder / f"{self._module}.{self._name}.{hashlib.sha256(self._key(target)).hexdigest()[:16]}.nbc"

    def _checksum(self, payload: bytes, target: Target) -> bytes:
        return hashlib.sha256(self._key(target) + payload).digest()


def _wait_for_lock(file: IO[bytes]) -> None:
    """A fork waits for the compiler. ``filelock`` holds up its users during a fork, so the two would deadlock."""
    import fcntl

    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
