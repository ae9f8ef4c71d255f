"""Replace a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty draft beside ``path``, which takes its place if the block ends without an error.

    A kill or a full disk leaves the old file as it was. Links are followed, and permissions are kept.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay what it is.
        yield Path(path)
        return
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{final.name[:40]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        draft.touch(exist_ok=False)
        if final.exists():
            if not os.access(final, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
            shutil.copymode(final, draft)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
