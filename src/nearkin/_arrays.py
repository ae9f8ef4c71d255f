"""Names for the kinds of array that pass between the layers."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
AnyArray: TypeAlias = NDArray[Any]

# A C-contiguous float array or a SciPy CSR array, with a row per instance or query.
Points: TypeAlias = Any
# Whatever a caller passes as data: an array, nested lists, a sparse matrix, or a pandas, polars or Arrow table.
Data: TypeAlias = Any
# What a model stores: arrays and plain values under explicit keys. One read from a file is checked before use.
State: TypeAlias = Mapping[str, Any]
