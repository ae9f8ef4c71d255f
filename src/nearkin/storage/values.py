"""Values as JSON and back. What JSON lacks becomes an object with one key, which names its kind."""

import datetime
import decimal
import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray
from nearkin.storage.container import ARRAY_KINDS, Json


class Encoder:
    """Turns values into JSON, in which an array is replaced by its position in ``arrays``.

    ``encode_model`` encodes a nested model, and gives ``None`` for anything else. ``where`` names a value in errors.
    """

    def __init__(self, encode_model: Callable[[object, "Encoder", str], Json]) -> None:
        self.arrays: list[AnyArray] = []
        self._encode_model = encode_model

    def encode(self, value: object, where: str) -> Json:
        if isinstance(value, np.datetime64 | np.timedelta64):
            return {"scalar": self._keep(np.asarray(value), where)}
        if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
            value = float(value) if isinstance(value, np.floating) else value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, list | range):
            return self._each(value, where)
        if isinstance(value, tuple):
            return {"tuple": self._each(value, where)}
        if isinstance(value, set | frozenset):
            return {"set": self._each(sorted(value, key=repr), where)}
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, where), self.encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
            return {"dict": pairs}
        if isinstance(value, np.ndarray):
            return self._encode_array(value, where)
        if sparse.issparse(value):
            matrix = sparse.csr_array(value)
            parts = [self._keep(part, where) for part in (matrix.data, matrix.indices, matrix.indptr)]
            return {"csr": [*parts, [int(size) for size in matrix.shape]]}
        return self._encode_object(value, where)

    def _each(self, values: Iterable[object], where: str) -> list[Json]:
        return [value if type(value) is str else self.encode(value, where) for value in values]

    def _keep(self, array: AnyArray, where: str) -> int:
        if array.dtype.kind not in ARRAY_KINDS or (array.dtype.kind == "f" and array.itemsize > 8):
            raise ValueError(f"{where} holds values of type {array.dtype}, which a model file cannot hold.")
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _encode_array(self, array: AnyArray, where: str) -> Json:
        if isinstance(array, np.ma.MaskedArray):
            return {"masked": self._each([array.data, np.ma.getmaskarray(array)], where)}
        if array.dtype.kind in "OT":
            return {"objects": [list(array.shape), self._each(array.ravel().tolist(), where)]}
        if array.dtype.kind == "U":
            # The width could be that of a longer text which has been removed.
            array = array.astype(f"U{np.strings.str_len(array).max(initial=1)}")
        return {"array": self._keep(array, where)}

    def _encode_object(self, value: object, where: str) -> Json:
        for kind in (datetime.datetime, datetime.date, datetime.time):
            if isinstance(value, kind):
                return {kind.__name__: kind.isoformat(value)}  # type: ignore[arg-type]
        if isinstance(value, datetime.timedelta):
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        if isinstance(value, decimal.Decimal):
            return {"decimal": str(value)}
        if isinstance(value, uuid.UUID):
            return {"uuid": value.hex}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(), where)}
        if (model := self._encode_model(value, self, where)) is not None:
            return {"model": model}
        if callable(value):
            raise ValueError(
                f"{where} is a callable, so the model cannot be saved: a model file holds data and never code. "
                "Use a named option instead, or pickle the model if everyone who opens it trusts you."
            )
        if hasattr(value, "__array__"):
            return self._encode_array(np.asarray(value), where)
        raise ValueError(f"{where} is a {type(value).__name__}, which a model file cannot hold.")


class Decoder:
    """Turns JSON back into values, and raises on anything that the encoder would not have written."""

    def __init__(self, arrays: Sequence[AnyArray], decode_model: Callable[[Json, "Decoder"], object]) -> None:
        self._unused = dict(enumerate(arrays))
        self._kinds: dict[str, Callable[[Json], object]] = {
            "float": float,
            "tuple": lambda items: tuple(self.decode(items)),
            "set": lambda items: set(self.decode(items)),
            "dict": lambda pairs: dict(self.decode(pairs)),
            "array": self._take,
            "scalar": lambda number: self._take(number)[()],
            "objects": lambda parts: self._objects(*parts),
            "masked": lambda parts: np.ma.MaskedArray(*self.decode(parts)[:2]),
            "csr": lambda parts: self._csr(*parts),
            "datetime": datetime.datetime.fromisoformat,
            "date": datetime.date.fromisoformat,
            "time": datetime.time.fromisoformat,
            "timedelta": lambda parts: datetime.timedelta(*parts),
            "decimal": decimal.Decimal,
            "uuid": uuid.UUID,
            "bytes": bytes.fromhex,
            "random_state": self._random_state,
            "model": lambda entry: decode_model(entry, self),
        }

    def decode(self, value: Json) -> Any:
        if isinstance(value, list):
            return [item if type(item) is str else self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind not in self._kinds:
            raise ValueError(f"it holds a value of the unknown kind {kind[:40]!r}")
        return self._kinds[kind](content)

    def _take(self, number: int) -> AnyArray:
        # One use each, so that a small file cannot fill memory with copies.
        if number not in self._unused:
            raise ValueError(f"array {number!r} is absent, or is used twice")
        return self._unused.pop(number)

    def _objects(self, shape: list[int], items: list[Json]) -> AnyArray:
        return np.fromiter(self.decode(items), dtype=object, count=len(items)).reshape(shape)

    def _csr(self, data: int, indices: int, starts: int, shape: list[int]) -> sparse.csr_array:
        matrix = sparse.csr_array((self._take(data), self._take(indices), self._take(starts)), shape=tuple(shape))
        matrix.check_format(full_check=True)
        return matrix

    def _random_state(self, content: Json) -> np.random.RandomState:
        state = self.decode(content)
        key, position = state[1], state[2]
        if not 0 <= position <= len(key):
            raise ValueError("a random state points past its own key")
        generator = np.random.RandomState()
        generator.set_state(state)
        return generator
