"""Read a text file, gzipped or not, in pieces of whole lines."""

import contextlib
import gzip
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nearkin.io.options import BATCH_CHARACTERS, MAX_BYTES, MAX_LINE_CHARACTERS, ReadOptions
from nearkin.io.table import InputError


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
            row = self.count + count_lines(error.object[: error.start]) + 1
            raise InputError(f"{self._source}, row {row}: the file is not {self._encoding} text. {advice}") from None
        except UnicodeError:
            raise InputError(f"{self._source} is not {self._encoding} text. {advice}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self._source} is not a whole gzip file: {error}.") from None
        if len(rest) == MAX_LINE_CHARACTERS:
            row = self.count + count_lines(start) + 1
            raise InputError(f"{self._source}, row {row} is past the limit of {MAX_LINE_CHARACTERS:,} characters.")
        first = not self.count
        self.count += count_lines(text)
        return text.removeprefix("\ufeff") if first else text


def count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


@contextlib.contextmanager
def open_lines(path: Path, source: str, encoding: str, newline: str | None = None) -> Iterator[Lines]:
    """Open a file, or standard input for ``-``. ``newline`` is that of ``open``."""
    how: dict[str, Any] = {"encoding": encoding, "errors": "surrogateescape", "newline": newline}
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


def measure_text(path: Path, options: ReadOptions) -> tuple[int, int]:
    """The lines of a file that are not empty or within quotes, and its characters. Nothing is parsed or held."""
    rows = characters = quotes = 0
    with open_lines(path, str(path), options.encoding) as lines:
        while (block := lines.block()) and characters <= MAX_BYTES:
            pieces = block.split('"') if options.quotes else [block]
            outside = '"'.join(pieces[quotes % 2 :: 2])
            rows += outside.count("\n") - outside.count("\n\n")
            characters, quotes = characters + len(block), quotes + len(pieces) - 1
    return rows, characters
