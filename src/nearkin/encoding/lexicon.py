"""The levels of a category or the terms of a text column, as rows come and go."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import FloatArray, IntArray

_MOST_VALUES = 2**29


@dataclass(frozen=True, eq=False)
class Lexicon:
    """Each word's slot; and by slot, the stored rows that use it and what was learned about it at fit (or NaN).

    A word that no stored row uses is unknown, exactly as in a saved model, which omits it. If it was there at fit,
    it keeps its slot and its values in memory, so that adding its rows back restores the model.
    """

    slots: dict[str, int]
    counts: IntArray
    values: FloatArray
    fitted: int

    @classmethod
    def of(cls, words: Sequence[str], counts: IntArray, values: FloatArray) -> "Lexicon":
        order = sorted(range(len(words)), key=words.__getitem__)
        return cls({words[at]: slot for slot, at in enumerate(order)}, counts[order], values[order], len(words))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles, like model files, hold nothing of removed rows."""
        return Lexicon.restored, (self.state(),)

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
        """The words' slots, -1 for unknown ones."""
        slots = np.array([self.slots.get(word, -1) for word in words], dtype=np.intp)
        known = np.flatnonzero(slots >= 0)
        slots[known[self.counts[slots[known]] == 0]] = -1
        return slots

    def words(self) -> list[str]:
        """The word in each slot, or an empty string."""
        words = [""] * self.capacity
        for word, slot in self.slots.items():
            words[slot] = word
        return words

    def counted(self, words: Sequence[str], changes: IntArray) -> "Lexicon":
        """The lexicon after these distinct words' counts change. Capacity doubles, so widths seldom change."""
        slots, counts, values = self.slots, self.counts.copy(), self.values
        if new := sorted(word for word in words if word not in slots):
            free = self.fitted + np.flatnonzero(counts[self.fitted :] == 0)
            if len(free) < len(new):
                extra = max(self.capacity, len(new))
                free = np.append(free, self.capacity + np.arange(extra))
                counts = np.pad(counts, (0, extra))
                values = np.pad(values, ((0, extra), (0, 0)), constant_values=np.nan)
            slots = slots | dict(zip(new, free.tolist(), strict=False))
        counts[[slots[word] for word in words]] += changes
        if gone := [word for word in words if slots[word] >= self.fitted and not counts[slots[word]]]:
            slots = dict(slots)
            for word in gone:
                del slots[word]
        return Lexicon(slots, counts, values, self.fitted)

    def state(self) -> dict[str, Any]:
        words = [word for word, slot in self.slots.items() if self.counts[slot]]
        slots = self.lookup(words)
        sizes = {"capacity": self.capacity, "fitted": self.fitted}
        return {"words": words, "slots": slots, "counts": self.counts[slots], "values": self.values[slots], **sizes}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Lexicon":
        slots, capacity = np.asarray(state["slots"], dtype=np.intp), state["capacity"]
        largest = _MOST_VALUES // max(8, np.shape(state["values"])[1])
        in_range = 0 <= state["fitted"] <= capacity <= largest and ((slots >= 0) & (slots < capacity)).all()
        if not in_range or len(np.unique(slots)) != len(state["words"]):
            raise ValueError("The slots of a column's levels or terms are out of range.")
        counts, values = np.zeros(capacity, dtype=np.intp), np.full((capacity, state["values"].shape[1]), np.nan)
        counts[slots], values[slots] = state["counts"], state["values"]
        return cls(dict(zip(state["words"], slots.tolist(), strict=True)), counts, values, state["fitted"])
