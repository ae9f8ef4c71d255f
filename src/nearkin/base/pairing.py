"""Rows are paired with their targets by position, which an index may contradict."""

from nearkin._arrays import Data
from nearkin._errors import warn_caller


def warn_if_misaligned(X: Data, y: Data) -> None:
    """Warn where two pandas objects have the same row labels in different orders."""
    rows, targets = getattr(X, "index", None), getattr(y, "index", None)
    if not (hasattr(rows, "sortlevel") and hasattr(targets, "sortlevel")) or rows is None or targets is None:
        return
    if len(rows) == len(targets) and not rows.equals(targets) and rows.isin(targets).all() and targets.isin(rows).all():
        warn_caller(
            "X and y have the same index in a different order, but rows are paired by position. Pass y.loc[X.index] "
            "to pair them by index, or y.to_numpy() if the order is right.",
            UserWarning,
        )
