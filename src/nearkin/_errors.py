"""Errors and warnings, and the safe quoting of users' text in them.

An error knows where in the data it arose, so that a caller can say that in its own numbering.
"""

import re
import sys
import warnings
from collections.abc import Iterable
from typing import Self

# These characters move the cursor, change colours or reverse the direction of writing. Tabs and newlines are harmless.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """A file or a flag that cannot be used. The message says where, why, and what would settle it."""


class RowError(ValueError):
    """Input that is refused because of one row or cell.

    Attributes
    ----------
    row : int
        The row's position in the input, counted from 0.
    column : str, int or None
        The column's name or position, if one cell is at fault.

    Examples
    --------
    >>> import nearkin
    >>> try:
    ...     nearkin.NearestNeighbors().fit([[1, 2], [3, float("nan")]])
    ... except nearkin.RowError as error:
    ...     print(error.row, error.column, error)
    1 1 Input X contains NaN at row 1, column 1.
    """

    __module__ = "nearkin"

    def __init__(self, before: str, row: int, column: str | int | None, after: str) -> None:
        # The message is the place, such as "row 3, column 'age'", between the two texts.
        super().__init__(before, row, column, after)
        self.before, self.row, self.column, self.after = before, int(row), column, after

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.before}{'row' if self.before else 'Row'} {self.row}{column}{self.after}"

    def renumbered(self, row: int, source: str = "") -> Self:
        """The same error in another numbering.

        Parameters
        ----------
        row : int
            What the row is called there.
        source : str, optional
            Where it is called so, such as the name of a file.
        """
        before = self.before
        if source:
            before = f"{source}: {before}" if before else f"{source}, "
        return type(self)(before, row, self.column, self.after)


class RowTypeError(RowError, TypeError):
    """A cell of a type that cannot be read at all, for which scikit-learn's contract asks a ``TypeError``."""


class CellWarning(UserWarning):
    """Cells were read in a way that their author may not have meant: as missing, as categories, or in a time zone."""

    __module__ = "nearkin"


class ColumnWarning(UserWarning):
    """A warning about one column, whose name is in ``column``."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


class LeakWarning(ColumnWarning):
    """One column alone gives the target away, so it may have been filled in after the target was known.

    Attributes
    ----------
    column : str
    """

    __module__ = "nearkin"


class DriftWarning(ColumnWarning):
    """In a batch of queries, a column has clearly left the range that it had in training, or has gone empty.

    Attributes
    ----------
    column : str
    """

    __module__ = "nearkin"


def warn_caller(message: str | Warning, category: type[Warning] = CellWarning) -> None:
    """Warn at the line that called into nearkin, however deep the cause lies."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("nearkin", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def quoted(value: object) -> str:
    """Return a cell as a message shows it: in quotes, with control characters escaped, and cut short."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Iterable[object], most: int = 12) -> str:
    """Return the first few of some names or cells, quoted for a message."""
    shown = [quoted(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def printable(text: str) -> str:
    r"""The text with each control character written as an escape, such as ``\x1b``."""
    return _CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
