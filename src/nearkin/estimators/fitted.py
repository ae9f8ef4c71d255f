"""Keep a model's fitted state in step with its columns and its parameters."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def all_or_nothing(model: object) -> Iterator[None]:
    """Undo a fit that fails or is interrupted.

    Validation records the new width first, and the old state must never meet queries of that width.
    """
    before = dict(vars(model))
    try:
        yield
    except BaseException:
        vars(model).clear()
        vars(model).update(before)
        raise


def check_as_fitted(model: object, unchanged: bool) -> None:
    """Refuse to export state that loading would read under other parameters than it was fitted with."""
    if not unchanged:
        raise ValueError(f"This {type(model).__name__}'s parameters have changed since fit. Fit it again to save it.")
