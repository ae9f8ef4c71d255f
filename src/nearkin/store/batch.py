"""Checked rows on their way into a store."""

from typing import NamedTuple

from nearkin._arrays import AnyArray, Points
from nearkin.store.labels import Labels


class Batch(NamedTuple):
    """Points with named per-row columns and, for a classifier, each output's classes once these rows are in.

    The search knows four columns. ``"ids"`` default to a count. ``"weights"`` scale votes. ``"targets"`` are numbers,
    or integer codes of ``labels``. ``"groups"`` are non-negative integers: leaving a row out leaves out its group.
    """

    points: Points
    columns: dict[str, AnyArray]
    labels: tuple[Labels, ...] = ()
