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
    """A public class that implements ``_export`` and ``_restore`` can be saved as a model file, and pickled."""

    def _export(self) -> dict[str, Any]:
        """Everything that ``fit`` learned, as arrays and plain values under explicit keys."""
        raise NotImplementedError

    def _restore(self, state: State) -> None:
        """Check exported state, and take it as the fitted state. The parameters and column names are already set."""
        raise NotImplementedError

    def __copy__(self) -> Self:
        """Fitted state is immutable, so a copy shares it."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = self._export() if is_fitted(self) else None
        return _without_internal_objects(vars(self)) | {_KEY: (VERSION, state)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        # A user's subclass is migrated as the public class that it derives from.
        kind = next(each for each in type(self).__mro__ if is_public(each))
        if _KEY in pickled:
            version, state = pickled.pop(_KEY)
        else:
            version, state = 1, state_of(kind.__name__, pickled)
        if version > VERSION:
            raise ValueError(f"This pickle has format version {version}, and this nearkin reads up to {VERSION}.")
        # Parameters that are newer than the pickle take their defaults.
        parameters = inspect.signature(kind).parameters.values() if hasattr(self, "get_params") else ()
        vars(self).update({each.name: each.default for each in parameters})
        vars(self).update(_without_internal_objects(pickled))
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


def _without_internal_objects(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes other than our own objects, which ``_restore`` makes again. Whatever else was set stays."""

    def is_internal(value: object) -> bool:
        parts = value if type(value) is tuple else [value]
        return any(type(each).__module__.startswith("nearkin.") and not isinstance(each, HasState) for each in parts)

    return {name: value for name, value in attributes.items() if not (name.startswith("_") and is_internal(value))}
