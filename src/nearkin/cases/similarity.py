"""Local similarities: how well a case's value meets the value asked for, from 0 to 1."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.data.inference import UNSPACED
from nearkin.data.table import label_of, suggestion

GRADED = ("linear", "at_least", "at_most")
_NAMES = (*GRADED, "equal", "text", "table", "taxonomy")
_WORD = re.compile(f"[{UNSPACED}]|[^\\W{UNSPACED}]+")


@dataclass(frozen=True)
class Measure:
    """A kind of similarity and its detail.

    The detail is a scale or None for the graded kinds, ``{asked: {held: similarity}}`` for a table, each label's path
    from the root for a taxonomy, and the function for a callable.
    """

    kind: str
    detail: Any = None

    def spelled(self) -> Any:
        """The measure as a user would give it, in plain data that ``read_measure`` reads back."""
        if self.kind == "taxonomy":
            tree: dict[str, Any] = {}
            for path in self.detail.values():
                branch = tree
                for label in path:
                    branch = branch.setdefault(label, {})
            return self.kind, tree
        if self.kind == "callable":
            return self.detail
        return self.kind if self.detail is None else (self.kind, self.detail)

    def between_labels(self, asked: str) -> Callable[[str], float]:
        """The similarity of any label to ``asked``, under equality, a table or a taxonomy."""
        if self.kind == "table":
            return lambda held: self.detail.get(asked, {}).get(held, float(held == asked))
        if self.kind == "taxonomy":
            path = self.detail.get(asked, (asked,))
            return lambda held: _kinship(path, self.detail.get(held, (held,)))
        return lambda held: float(held == asked)


def read_measure(name: str, given: Any) -> Measure:
    """The measure that a user means by a name, a (name, detail) pair, a bare table or a function."""
    if callable(given):
        return Measure("callable", given)
    if isinstance(given, Mapping):
        given = ("table", given)
    kind, detail = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    if not isinstance(kind, str) or kind not in _NAMES:
        raise ValueError(
            f"The similarity of {name!r} must be a function or one of {', '.join(_NAMES)}; "
            f"got {kind!r}.{suggestion(str(kind), _NAMES)}"
        )
    if kind in ("table", "taxonomy"):
        if not isinstance(detail, Mapping):
            raise ValueError(f"The {kind} for {name!r} needs a dict: ({kind!r}, {{...}}); got {detail!r}.")
        return Measure(kind, _read_pairs(name, detail) if kind == "table" else _read_paths(name, detail))
    if detail is None:
        return Measure(kind)
    if kind not in GRADED:
        raise ValueError(f"The similarity {kind!r} of {name!r} takes no argument; got {detail!r}.")
    if not (isinstance(detail, numbers.Real) and 0 < float(detail) < math.inf):
        raise ValueError(f"The scale of {name!r} must be a positive number (days, for dates); got {detail!r}.")
    return Measure(kind, float(detail))


def shortfall(kind: str, asked: float, held: FloatArray) -> FloatArray:
    """The signed change that would make each held value meet the one asked for."""
    change = asked - held
    if kind == "at_least":
        return np.maximum(change, 0.0)
    return np.minimum(change, 0.0) if kind == "at_most" else change


def words_of(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def word_overlap(asked: frozenset[str], held: frozenset[str]) -> float:
    """The cosine of two sets of words. Words have no rarity weights, so no case's text affects another's score."""
    return len(asked & held) / math.sqrt(len(asked) * len(held)) if asked and held else 0.0


def checked(similarity: Any, source: str) -> float:
    """``similarity``, if it is a number from 0 to 1."""
    if not (isinstance(similarity, numbers.Real | np.bool_) and 0 <= float(similarity) <= 1):
        raise ValueError(f"A similarity must be a number from 0 to 1, but {source} gives {similarity!r}.")
    return float(similarity)


def _kinship(asked: tuple[str, ...], held: tuple[str, ...]) -> float:
    """Wu and Palmer's similarity of two paths from the root, or 1 if ``held`` is a kind of ``asked``."""
    shared = sum(one == other for one, other in zip(asked, held, strict=False))
    return 1.0 if shared == len(asked) else 2 * shared / (len(asked) + len(held))


def _read_pairs(name: str, given: Mapping[Any, Any]) -> dict[str, dict[str, float]]:
    pairs = {}
    for key, value in given.items():
        if isinstance(value, Mapping):
            pairs.update({(key, held): similarity for held, similarity in value.items()})
        elif isinstance(key, tuple) and len(key) == 2:
            pairs[key] = value
        else:
            raise ValueError(
                f"The table for {name!r} must be {{(asked, held): similarity}} or {{asked: {{held: similarity}}}}; "
                f"got {key!r}: {value!r}. Give a taxonomy as ('taxonomy', tree)."
            )
    table: dict[str, dict[str, float]] = {}
    for pair, value in pairs.items():
        asked, held = map(label_of, pair)
        table.setdefault(asked, {})[held] = similarity = checked(value, f"the table for {name!r} at {pair}")
        table.setdefault(held, {}).setdefault(asked, similarity)
    return table


def _read_paths(name: str, tree: Mapping[Any, Any]) -> dict[str, tuple[str, ...]]:
    paths: dict[str, tuple[str, ...]] = {}

    def visit(branch: Any, above: tuple[str, ...]) -> None:
        if isinstance(branch, list | tuple | set | frozenset):
            for child in branch:
                visit(child if isinstance(child, Mapping) else {child: ()}, above)
        elif isinstance(branch, Mapping):
            for node, children in branch.items():
                if (label := label_of(node)) in paths:
                    raise ValueError(f"{label!r} stands twice in the taxonomy of {name!r}.")
                paths[label] = (*above, label)
                visit(children, paths[label])
        else:
            raise ValueError(
                f"In the taxonomy of {name!r}, {above[-1]!r} must map to a list or dict of its kinds; got {branch!r}."
            )

    visit(tree, ())
    return paths
