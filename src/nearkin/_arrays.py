"""Names for the kinds of array and of data that pass between the layers.

They are named aliases, so that ``help`` shows ``FloatArray`` in a signature and not its long definition.
"""

from collections.abc import Mapping, Set
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import TypeAliasType

FloatArray = TypeAliasType("FloatArray", NDArray[np.floating[Any]])
IntArray = TypeAliasType("IntArray", NDArray[np.integer[Any]])
BoolArray = TypeAliasType("BoolArray", NDArray[np.bool_])
AnyArray = TypeAliasType("AnyArray", NDArray[Any])


class Indexable(Protocol):
    """A container of rows or columns: a pandas, polars or Arrow table or column, a dict, or a sparse matrix."""

    def __getitem__(self, key: Any, /) -> Any: ...


# Whatever a caller passes as rows, targets, weights or ids, before it has been checked.
Data = TypeAliasType("Data", ArrayLike | Indexable | Set[Any] | None)
# Checked rows: a C-contiguous float array or a SciPy CSR array. SciPy ships no types, so this cannot be narrower.
Points: TypeAlias = Any
# What a model stores: arrays and plain values under explicit keys. State that comes from a file is checked before use.
State: TypeAlias = Mapping[str, Any]
