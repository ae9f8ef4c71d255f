"""The one place for compile options and for the policy of the compile cache."""

import contextlib
import functools
import hashlib
import pickle
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

Function = TypeVar("Function", bound=Callable[..., Any])

# Each is called before a function is compiled, so that a front end can say why it waits.
compile_listeners: list[Callable[[], None]] = []

_FOLDER = Path(__file__).parent
_SIBLING_IMPORT = re.compile(rb"from nearkin\._compiled\.([\w.]+) import")
_CHECKSUM_BYTES = 32


def compiled(*, allocates: bool = False, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """Compile a function that Python calls: on first use, without the GIL, and cached on disk.

    Without ``allocates`` the function cannot create or return arrays, and pays for no reference counts.
    ``reorder_sums`` lets sums vectorise; it suits screens and moment sums, and keeps NaN and infinity tests.
    """

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(function, **_options(allocates, reorder_sums))
        if not numba.config.DISABLE_JIT:
            dispatcher._cache = _Cache(function)
        return cast(Function, dispatcher)

    return decorate


def subroutine(
    *, inline: bool = False, allocates: bool = False, reorder_sums: bool = False
) -> Callable[[Function], Function]:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""

    def decorate(function: Function) -> Function:
        options = _options(allocates, reorder_sums)
        return cast(Function, numba.njit(function, no_cpython_wrapper=True, forceinline=inline, **options))

    return decorate


def _options(allocates: bool, reorder_sums: bool) -> dict[str, Any]:
    return {
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "_nrt": allocates,
        "fastmath": {"contract", "reassoc"} if reorder_sums else False,
    }


@functools.cache
def _source_digest(path: Path) -> bytes:
    """Digest of a module and of the siblings it imports. Numba alone would miss a change in a sibling."""
    source = path.read_bytes()
    siblings = sorted(
        {_FOLDER / f"{name.decode().replace('.', '/')}.py" for name in _SIBLING_IMPORT.findall(source)} - {path}
    )
    return hashlib.sha256(source + b"".join(map(_source_digest, siblings))).digest()


class _CacheFiles:
    """One self-checking file per signature. With no shared index, processes cannot cross their writes."""

    def __init__(self, folder: str, function: Callable[..., Any]) -> None:
        self._stem = f"{folder}/{function.__module__}.{function.__name__}"
        self._stamp = _source_digest(Path(function.__code__.co_filename)) + numba.__version__.encode()

    def load(self, key: tuple[Any, ...]) -> Any:
        content = self._path(key).read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == self._checksum(payload) else None

    def save(self, key: tuple[Any, ...], data: Any) -> None:
        payload = dumps(data)
        draft = Path(f"{self._stem}.{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(self._checksum(payload) + payload)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: tuple[Any, ...]) -> Path:
        signature, cpu = key[:2]
        variant = repr((signature, cpu, self._stamp, numba.core.utils.PYVERSION)).encode()
        return Path(f"{self._stem}.{hashlib.sha256(variant).hexdigest()[:16]}.nbc")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp + payload).digest()


class _Cache(NullCache):
    """Numba's cache, opened on first use. A stale, damaged or unwritable cache is a miss, never an error."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _on_disk(self) -> Any:
        try:
            cache = FunctionCache(self._function)
        except RuntimeError:  # No folder is writable.
            return NullCache()
        cache._cache_file = _CacheFiles(cache.cache_path, self._function)
        return cache

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            if (result := self._on_disk.load_overload(signature, context)) is not None:
                return result
        for listener in compile_listeners:
            listener()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            self._on_disk.save_overload(signature, result)
