"""Let the module names in old pickles resolve, although those modules no longer exist.

Releases 1 and 2 pickled classes under the names of internal modules. Such a name now leads to an empty module, which
hands out today's public class of that name, or else a stand-in. A stand-in only keeps the attributes that the pickle
gives it, so that ``storage/release1.py`` can turn them into state.
"""

import functools
from collections import namedtuple
from importlib.machinery import ModuleSpec
from types import ModuleType

import nearkin

_OLD_PACKAGES = ("nearkin.estimators", "nearkin.learn", "nearkin.tables", "nearkin.search.store")
# These classes were named tuples, so a pickle gives their fields by position.
_TUPLE_FIELDS = {
    "Calibration": "smoothing sharpness bias",
    "Kernel": "code least_degree power",
    "Part": "name width prior linear size",
    "Record": "rows outcomes spreads remoteness",
    "Store": "points columns metric algorithm facts next_id",
}


class OldModuleFinder:
    """An import hook, which makes an old module when something first asks for it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if any(name == package or name.startswith(f"{package}.") for package in _OLD_PACKAGES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An old module has no code to run."""


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> type:
        if not name[0].isupper():
            raise AttributeError(name)
        return _class_named(name)


@functools.cache
def _class_named(name: str) -> type:
    if name in nearkin.__all__:
        return getattr(nearkin, name)
    if name in _TUPLE_FIELDS:
        return namedtuple(name, _TUPLE_FIELDS[name])
    # Old pickles of text columns call `Lexicon.restored(state)`, and `dict` just hands that state back.
    # The other stand-ins never use it.
    return type(name, (), {"restored": dict, "__module__": __name__})
