"""Read a text file, gzipped or not, in pieces of whole lines."""

import contextlib
import gzip
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nearkin.files.options import BATCH_CHARACTERS, MAX_LINE_CHARACTERS
from nearkin.files.table import InputError


class Lines:
    """A text stream that counts lines, so that it can say where a file stops making sense."""

    def __init__(self, stream: IO[str], source: str, encoding: str) -> None:
        self._stream = stream
        self._source = source
        self._encoding = encoding
        self.count = 0

    def block(self) -> str:
        """The next few megabytes, up to the end of a line; empty at the end of the file."""
        return self._read(BATCH_CHARACTERS)

    def line(self) -> str:
        return self._read(0)

    def _read(self, characters: int) -> str:
        advice = "Name its encoding with --encoding, such as cp1252 or utf-16."
        try:
            start, rest = self._stream.read(characters), self._stream.readline(MAX_LINE_CHARACTERS)
            text = start + rest
            text.encode()  # Bytes that did not decode fail here, where their line is known.
        except UnicodeEncodeError as error:
            row = self.count + error.object.count("\n", 0, error.start) + 1
            raise InputError(f"{self._source}, row {row}: the file is not {self._encoding} text. {advice}") from None
        except UnicodeError:
            raise InputError(f"{self._source} is not {self._encoding} text. {advice}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self._source} is not a whole gzip file: {error}.") from None
        if len(rest) == MAX_LINE_CHARACTERS:
            row = self.count + start.count("\n") + 1
            raise InputError(f"{self._source}, row {row} is past the limit of {MAX_LINE_CHARACTERS:,} characters.")
        first = not self.count
        self.count += text.count("\n")
        return text.removeprefix("\ufeff") if first else text


@contextlib.contextmanager
def open_lines(path: Path, source: str, encoding: str) -> Iterator[Lines]:
    """Open a file, or standard input for ``-``. Every kind of line end is read as one newline."""
    how: dict[str, Any] = {"encoding": encoding, "errors": "surrogateescape"}
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with contextlib.ExitStack() as stack:
        try:
            if str(path) == "-":
                stream = stack.enter_context(open(sys.stdin.fileno(), closefd=False, **how))
            else:
                stream = stack.enter_context(opener(path, "rt", **how))
        except LookupError:
            raise InputError(f"--encoding {encoding!r} is not a known text encoding.") from None
        yield Lines(stream, source, encoding)
