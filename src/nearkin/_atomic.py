"""Replace a file or a folder whole or not at all, and keep who may read it."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty draft beside ``path``, which takes its place if the block ends without an error.

    A kill or a full disk leaves the old file as it was. A symbolic link is followed, and so stays a link.
    """
    if os.path.isdir(path):
        raise _error(errno.EISDIR, path)
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay what it is.
        yield Path(path)
        return
    final = Path(os.path.realpath(path))
    draft = _draft_name(final)
    try:
        if final.exists():
            if not os.access(final, os.W_OK):
                raise _error(errno.EACCES, path)
            draft.touch(0o600, exist_ok=False)
            _copy_access(final, draft)
        else:
            draft.touch(exist_ok=False)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(path)  # The user has never heard of the draft.
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the place of ``path`` once it is whole. ``path`` must be new or empty."""
    final = path.resolve()
    draft = _draft_name(final)
    draft.mkdir(0o700 if final.exists() else 0o777)
    try:
        if final.exists():
            _copy_access(final, draft)
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    try:
        if final.is_dir():
            final.rmdir()  # Windows replaces no folder, even an empty one.
        os.replace(draft, final)
    except OSError as error:
        raise OSError(f"Cannot replace {path}: {error.strerror}. The results are in {draft}.") from None


def _draft_name(final: Path) -> Path:
    return final.with_name(f".{final.name[:40]}.{uuid.uuid4().hex[:12]}.tmp")


def _error(number: int, path: str | os.PathLike[str]) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def _copy_access(original: Path, draft: Path) -> None:
    """Give the draft the original's owner, group, mode and access control list, as far as this user is allowed to."""
    wanted = original.stat()
    if hasattr(os, "chown"):
        # Only root may change the owner, but any member of a group may change to that group.
        with contextlib.suppress(OSError):
            os.chown(draft, -1, wanted.st_gid)
        with contextlib.suppress(OSError):
            os.chown(draft, wanted.st_uid, -1)
    if hasattr(os, "removexattr"):
        # The draft may have inherited an access control list from its folder that the original does not have.
        with contextlib.suppress(OSError):
            os.removexattr(draft, "system.posix_acl_access")
    shutil.copystat(original, draft)
    os.utime(draft)  # copystat has copied the original's times too.
    if draft.stat().st_gid != wanted.st_gid:
        # The rights of the original's group must not pass to another group, which gets only what everyone has.
        mode = stat.S_IMODE(wanted.st_mode)
        everyone = mode & stat.S_IRWXO
        draft.chmod(mode & ~stat.S_IRWXG | everyone << 3)
