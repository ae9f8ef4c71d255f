"""Read vectors from ``.npy`` and ``.fvecs`` files, and from a list column of a Parquet file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin._arrays import AnyArray
from nearkin._errors import InputError, listed
from nearkin.data.table import matching_columns

# Each vector of these files is its length in four bytes, and then its values.
_RECORD_TYPES = {".fvecs": "<f4", ".bvecs": "u1"}
_PARQUET = (".parquet", ".pq")


class VectorFile(NamedTuple):
    """``vectors`` is a matrix or a list column. ``others`` has the rest of the columns, if the format has any."""

    vectors: AnyArray | pl.Series
    others: pl.DataFrame


def read_vectors(path: Path, column: str | None = None) -> VectorFile:
    """``column`` names a Parquet file's list column, if it has several."""
    ending = path.suffix.lower()
    if ending not in (".npy", *_RECORD_TYPES, *_PARQUET):
        raise InputError(f"{path} is not a file of vectors. Those end in .npy, .fvecs, .bvecs or .parquet.")
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} {'is empty, or is not a file' if path.exists() else 'does not exist'}.")
    if ending in _PARQUET:
        found = _from_parquet(path, column)
    else:
        found = VectorFile(_from_npy(path) if ending == ".npy" else _from_records(path, ending), pl.DataFrame())
    if 0 in found.vectors.shape:
        raise InputError(f"{path} holds no vectors.")
    return found


def _from_npy(path: Path) -> AnyArray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise InputError(f"{path} holds {array.dtype} values of shape {array.shape}, not a row of numbers per vector.")
    return np.atleast_2d(np.asarray(array))


def _from_records(path: Path, ending: str) -> AnyArray:
    dtype, size = np.dtype(_RECORD_TYPES[ending]), path.stat().st_size
    width = int(np.fromfile(path, "<i4", count=1)[0]) if size >= 4 else 0
    record_bytes = 4 + width * dtype.itemsize
    if width <= 0 or size % record_bytes:
        raise InputError(
            f"{path} is cut short or is no {ending} file: {size:,} bytes are not vectors of {width:,} values."
        )
    records = np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, record_bytes)
    widths = records[:, :4].view("<i4")[:, 0]
    if (differs := widths != width).any():
        raise InputError(
            f"{path}, row {differs.argmax() + 1}: this vector is not {width:,} values long, as the first is."
        )
    return records[:, 4:].view(dtype)


def _from_parquet(path: Path, column: str | None) -> VectorFile:
    try:
        table = pl.read_parquet(path, glob=False, hive_partitioning=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is damaged, or is not a Parquet file: {str(error).splitlines()[0]}") from None
    lists = [
        name for name, kind in table.schema.items() if isinstance(kind, pl.List | pl.Array) and kind.inner.is_numeric()
    ]
    if not lists:
        raise InputError(f"{path} has no column of vectors. Its columns are {listed(table.columns)}.")
    chosen = lists if len(lists) == 1 or column is None else matching_columns(column, lists)
    if len(chosen) != 1:
        raise InputError(f"{path} has vectors in the columns {listed(lists)}. Choose one with --column.")
    return VectorFile(table.get_column(chosen[0]), pl.DataFrame([each for each in table if each.name not in lists]))
