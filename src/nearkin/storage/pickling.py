"""Pickles hold the same versioned state as model files, and so name no internal class."""

import inspect
from typing import Any, Self

from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import nearkin
from nearkin._arrays import State
from nearkin.storage.migration import VERSION, migrate
from nearkin.storage.release1 import state_of

_KEY = "nearkin state"


class HasState:
    """Gives model files and pickles to a public class, from its two hooks."""

    def _export(self) -> dict[str, Any]:
        """All that ``fit`` settled, as arrays and plain values under explicit keys."""
        raise NotImplementedError

    def _restore(self, state: State) -> None:
        """Check exported state, and answer from it. Parameters and the columns' names are set already."""
        raise NotImplementedError

    def __copy__(self) -> Self:
        """Fitted state is immutable, so a copy shares it."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return _plain(vars(self)) | {_KEY: (VERSION, self._export() if is_fitted(self) else None)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        kind = next(each for each in type(self).__mro__ if is_public(each))
        version, state = pickled.pop(_KEY) if _KEY in pickled else (1, state_of(kind.__name__, pickled))
        if version > VERSION:
            raise ValueError(f"This pickle has format version {version}, and this nearkin reads up to {VERSION}.")
        # Parameters that are newer than the pickle take their defaults.
        parameters = inspect.signature(kind).parameters.values() if hasattr(self, "get_params") else ()
        vars(self).update({each.name: each.default for each in parameters}, **_plain(pickled))
        if state is not None:
            self._restore(migrate(kind.__name__, pickled, state, version))


def is_public(kind: type) -> bool:
    return kind.__name__ in nearkin.__all__ and kind is getattr(nearkin, kind.__name__)


def is_fitted(model: object) -> bool:
    try:
        if hasattr(model, "fit"):
            check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def _plain(attributes: dict[str, Any]) -> dict[str, Any]:
    """Without the internal objects that ``_restore`` makes again. What users and scikit-learn have set stays."""

    def is_internal(value: object) -> bool:
        parts = value if type(value) is tuple else [value]
        return any(type(each).__module__.startswith("nearkin.") and not isinstance(each, HasState) for each in parts)

    return {name: value for name, value in attributes.items() if not (name.startswith("_") and is_internal(value))}
