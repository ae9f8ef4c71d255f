"""``--threshold``: predict one class wherever its probability is high enough."""

from typing import NamedTuple, Self

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.base.lazy import LazyClassifier
from nearkin.cli import terminal
from nearkin.cli.model import Model
from nearkin.io.table import InputError, listed, matching_columns, quoted

_AFFIRMATIVE = {"1", "1.0", "true", "yes"}


class Threshold(NamedTuple):
    """The class at ``position`` wins from the probability ``least`` on, and below it the likeliest other class does."""

    position: int
    least: float

    @classmethod
    def read(cls, given: str, model: Model) -> Self:
        """From ``P`` or ``CLASS=P``."""
        name, least = parsed(given)
        if not model.has_classes or isinstance(model.final.classes_, list):
            raise InputError("--threshold needs a model that predicts classes.")
        labels = [str(label) for label in model.final.classes_]
        if name is not None:
            if len(matches := matching_columns(name, labels)) != 1:
                raise InputError(f"--threshold: there is no class {quoted(name)}. The classes are {listed(labels)}.")
            return cls(labels.index(matches[0]), least)
        if len(labels) != 2:
            raise InputError(f"With {len(labels)} classes, --threshold takes CLASS=P. They are {listed(labels)}.")
        position = _sought(model, labels)
        terminal.note(
            f"Predicting {quoted(labels[position])} where its probability is {least:g} or more. "
            "--threshold CLASS=P names another class."
        )
        return cls(position, least)

    def picked(self, chances: FloatArray) -> IntArray:
        """The position of each row's predicted class."""
        ranked = chances.copy()
        ranked[:, self.position] = np.where(chances[:, self.position] >= self.least, 2, -1)
        return ranked.argmax(axis=1)


def parsed(given: str) -> tuple[str | None, float]:
    name, equals, number = given.rpartition("=")
    try:
        least = float(number)
    except ValueError:
        least = np.nan
    if not 0 <= least <= 1:
        raise InputError(f"--threshold takes a probability from 0 to 1, as P or CLASS=P; got {quoted(given)}.")
    return name.strip() if equals else None, least


def _sought(model: Model, labels: list[str]) -> int:
    """Of two classes, the one that means yes, or else the rarer, or else the later."""
    if len(affirmative := [at for at, label in enumerate(labels) if label.casefold() in _AFFIRMATIVE]) == 1:
        return affirmative[0]
    sizes = model.final._snapshot().labels[0].sizes if isinstance(model.final, LazyClassifier) else (0, 0)
    return int(sizes[1] <= sizes[0])
