"""The classes of a classifier whose rows come and go."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray

# As in scikit-learn, this is "balanced", a weight for each label, or a list with one of those for each output.
ClassWeight = str | dict[Any, float] | list[Any] | None


@dataclass(frozen=True)
class Labels:
    """Every label that has been seen, and how many stored rows have it.

    A row holds its label as a *code*, which is the label's position in ``values`` and never changes. The ``classes``
    are the labels that are in use, sorted. A ``declared`` label stays in use even while no row has it.
    """

    values: AnyArray
    counts: IntArray
    declared: BoolArray

    @classmethod
    def none(cls, like: AnyArray) -> "Labels":
        """Start with no labels, but with the dtype of ``like``."""
        return cls(like[:0].copy(), np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool))

    @cached_property
    def codes_in_use(self) -> IntArray:
        """The code of each class."""
        in_use = np.flatnonzero((self.counts > 0) | self.declared)
        return in_use[np.argsort(self.values[in_use], kind="stable")]

    @cached_property
    def classes(self) -> AnyArray:
        return self.values[self.codes_in_use]

    @cached_property
    def sizes(self) -> IntArray:
        """The number of rows in each class."""
        return self.counts[self.codes_in_use]

    @cached_property
    def class_of_code(self) -> IntArray:
        """The position in ``classes`` of each code."""
        positions = np.full(len(self.values), -1)
        positions[self.codes_in_use] = np.arange(len(self.codes_in_use))
        return positions

    def with_rows(self, labels: AnyArray, *, declare: bool = False) -> tuple[IntArray, "Labels"]:
        """Return the codes of new rows, and the labels with those rows counted. ``declare`` counts none of them."""
        names, which = distinct(labels)
        if len(self.values) and isinstance(names[0], str | bytes) != isinstance(self.values[0], str | bytes):
            raise ValueError(f"The label {names.tolist()[0]!r} is not of the kind of {self.values.tolist()[0]!r}.")
        code_of = {value: code for code, value in enumerate(self.values.tolist())}
        codes = np.array([code_of.setdefault(value, len(code_of)) for value in names.tolist()])
        is_new = codes >= len(self.values)
        values = np.concatenate([self.values, names[is_new]]) if is_new.any() else self.values
        counts = np.zeros(len(values), dtype=np.int64)
        counts[: len(self.values)] = self.counts
        declared = np.zeros(len(values), dtype=bool)
        declared[: len(self.values)] = self.declared
        if declare:
            declared[codes] = True
        else:
            counts[codes] += np.bincount(which)
        return codes[which], Labels(values, counts, declared)

    def without_rows(self, codes: IntArray) -> "Labels":
        return Labels(self.values, self.counts - np.bincount(codes, minlength=len(self.counts)), self.declared)

    def of_rows(self, codes: IntArray) -> "Labels":
        """Keep the same classes, but count only the rows with these codes."""
        return Labels(self.values, np.bincount(codes, minlength=len(self.counts)), self.declared | (self.counts > 0))

    def weights(self, class_weight: object, *, strict: bool = False) -> FloatArray:
        """Return the weight of each class.

        With ``strict``, a key that is no class is taken for a typing error, unless every class has its weight.
        """
        if isinstance(class_weight, str) and class_weight == "balanced":
            return self.sizes.sum() / (np.count_nonzero(self.sizes) * np.maximum(self.sizes, 1))
        if not isinstance(class_weight, dict):
            raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")
        classes = self.classes.tolist()
        unknown = [key for key in class_weight if key not in self.values.tolist()] if strict else []
        if unknown and any(label not in class_weight for label in classes):
            raise ValueError(f"class_weight has {unknown}, which are not among the classes {classes}.")
        weights = np.array([class_weight.get(label, 1.0) for label in classes], dtype=np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"class_weight must hold finite, non-negative numbers; got {class_weight!r}.")
        return weights


def distinct(labels: AnyArray) -> tuple[AnyArray, IntArray]:
    """Return the distinct labels and each row's position among them. Unlike ``np.unique``, this sorts no strings."""
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)
    seen: dict[Any, int] = {}
    which = np.array([seen.setdefault(label, len(seen)) for label in labels.tolist()])
    return np.array(list(seen), dtype=object), which
