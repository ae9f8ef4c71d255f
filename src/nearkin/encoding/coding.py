"""The base of every coding, which turns one column's cells into blocks of coordinates, and the words that one knows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray, Points, State
from nearkin.base.fitted import from_state, to_state
from nearkin.data.table import Table

# A damaged file must not make a lexicon allocate more values than this.
_MOST_VALUES = 2**29


class Part(NamedTuple):
    """A block of ``width`` coordinates that share one multiplier, which is ``prior`` in a column of weight 1.

    ``size`` is a typical difference between two rows along it.
    """

    name: str
    width: int
    prior: float = 1.0
    size: float = 1.0


class Supervision(NamedTuple):
    """What a coding may learn from: a sparse column of ``targets`` for each class, or one for each standardised output.

    Rows of one of the ``groups`` are always left out together, so they lie in one of the ``folds``.
    """

    targets: Points
    weights: FloatArray
    groups: IntArray
    folds: IntArray
    n_jobs: int | None

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1


@dataclass(frozen=True, eq=False)
class Coding:
    """The fixed scales of one attribute, which is one column or a latitude with its longitude.

    A coding reads clean tables. It gives *coordinates*, between which distances are measured, and *features*, from
    which a table model makes its first guess.
    """

    kind: ClassVar[str]
    # These are the names of the fields in a model file, in their order.
    keys: ClassVar[tuple[str, ...]]
    columns: tuple[str, ...]

    @property
    def parts(self) -> list[Part]:
        raise NotImplementedError

    def encode(self, table: Table, p: int) -> list[Points]:
        """One block of coordinates for each part, for a Minkowski distance of order ``p``."""
        raise NotImplementedError

    @property
    def feature_levels(self) -> list[int]:
        """For each feature, the number of its codes if it is a category, and 0 if it is a quantity."""
        return [0] * sum(part.width for part in self.parts)

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        """The features, in blocks. ``blocks`` is what ``encode`` gave for the same table."""
        return blocks

    def coordinate_names(self) -> list[list[str]]:
        """A name for each coordinate of each part."""
        column = "+".join(self.columns)
        names = []
        for part in self.parts:
            stem = column if part.name == "value" else f"{column}:{part.name}"
            names.append([stem] if part.width == 1 else [f"{stem}{at}" for at in range(part.width)])
        return names

    def known(self, table: Table) -> BoolArray:
        """Which rows have a value that the stored rows can be compared with."""
        return ~table.columns[self.columns[0]].missing

    def deviations(self, table: Table) -> FloatArray:
        """The rows' positions in plain standard deviations. An attribute that is not a quantity gives no columns."""
        return np.empty((table.rows, 0))

    def counted(self, table: Table, sign: int) -> Self:
        """The coding once these rows have been stored (+1) or removed (-1)."""
        return self

    def export(self) -> dict[str, Any]:
        return to_state(self, self.keys)

    @classmethod
    def restore(cls, state: State) -> Self:
        return from_state(cls, state, cls.keys)


@dataclass(frozen=True, eq=False)
class Lexicon:
    """The levels of a category or the terms of a text column, which change as rows come and go.

    Each word has a slot. For each slot, ``counts`` has the stored rows that use its word, and ``values`` has what was
    learned about it. The first ``fitted`` slots hold the words seen at fit, and the values of the others are NaN.

    A word that no stored row uses is unknown, exactly as in a saved model, which omits it. If it was seen at fit, it
    keeps its slot and its values in memory, so that adding its rows back restores the model.
    """

    slots: dict[str, int]
    counts: IntArray
    values: FloatArray
    fitted: int

    @classmethod
    def of(cls, words: Sequence[str], counts: IntArray, values: FloatArray) -> Self:
        order = sorted(range(len(words)), key=words.__getitem__)
        slots = {words[position]: slot for slot, position in enumerate(order)}
        return cls(slots, counts[order], values[order], len(words))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles, like model files, hold nothing of removed rows."""
        return Lexicon.restore, (self.export(),)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and word in self.slots and bool(self.counts[self.slots[word]])

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self.slots)

    def __len__(self) -> int:
        return int(np.count_nonzero(self.counts))

    @property
    def capacity(self) -> int:
        return len(self.counts)

    def lookup(self, words: Sequence[str]) -> IntArray:
        """The slot of each word, or -1 if it is unknown."""
        slots = np.array([self.slots.get(word, -1) for word in words], dtype=np.intp)
        listed = np.flatnonzero(slots >= 0)
        slots[listed[self.counts[slots[listed]] == 0]] = -1
        return slots

    def words(self) -> list[str]:
        """The word in each slot, or an empty string for a free slot."""
        words = [""] * self.capacity
        for word, slot in self.slots.items():
            words[slot] = word
        return words

    def counted(self, words: Sequence[str], changes: IntArray) -> "Lexicon":
        """The lexicon after the counts of these distinct words have changed."""
        slots, counts, values = self.slots, self.counts.copy(), self.values
        new_words = sorted(word for word in words if word not in slots)
        if new_words:
            free = self.fitted + np.flatnonzero(counts[self.fitted :] == 0)
            if len(free) < len(new_words):
                # The capacity at least doubles, because the stored rows must be encoded again whenever it changes.
                extra = max(self.capacity, len(new_words))
                free = np.append(free, self.capacity + np.arange(extra))
                counts = np.pad(counts, (0, extra))
                values = np.pad(values, ((0, extra), (0, 0)), constant_values=np.nan)
            slots = slots | dict(zip(new_words, free.tolist(), strict=False))
        counts[[slots[word] for word in words]] += changes
        unused = {word for word in words if slots[word] >= self.fitted and not counts[slots[word]]}
        if unused:
            slots = {word: slot for word, slot in slots.items() if word not in unused}
        return Lexicon(slots, counts, values, self.fitted)

    def export(self) -> dict[str, Any]:
        words = list(self)
        slots = self.lookup(words)
        sizes = {"capacity": self.capacity, "fitted": self.fitted}
        return {"words": words, "slots": slots, "counts": self.counts[slots], "values": self.values[slots], **sizes}

    @classmethod
    def restore(cls, state: State) -> "Lexicon":
        slots, capacity = np.asarray(state["slots"], dtype=np.intp), state["capacity"]
        width = np.shape(state["values"])[1]
        has_room = 0 <= state["fitted"] <= capacity <= _MOST_VALUES // max(8, width)
        are_in_range = ((slots >= 0) & (slots < capacity)).all()
        if not (has_room and are_in_range and len(np.unique(slots)) == len(state["words"])):
            raise ValueError("The slots of a column's levels or terms are out of range.")
        counts = np.zeros(capacity, dtype=np.intp)
        counts[slots] = state["counts"]
        values = np.full((capacity, width), np.nan)
        values[slots] = state["values"]
        return cls(dict(zip(state["words"], slots.tolist(), strict=True)), counts, values, state["fitted"])
