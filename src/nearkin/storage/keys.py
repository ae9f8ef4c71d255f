"""Records as state under explicit keys, so that renaming a field cannot change a model file."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nearkin._arrays import State

Record = TypeVar("Record")


def to_state(record: Any, keys: Sequence[str]) -> dict[str, Any]:
    """The fields of a dataclass or named tuple, in their order, under one key each."""
    values = (
        record if isinstance(record, tuple) else [getattr(record, each.name) for each in dataclasses.fields(record)]
    )
    return dict(zip(keys, values, strict=True))


def from_state(kind: Callable[..., Record], state: State, keys: Sequence[str]) -> Record:
    return kind(*(state[key] for key in keys))
