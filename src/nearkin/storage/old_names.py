"""The first release's pickles name internal modules. Here those names lead to today's public classes or to stand-ins.

A stand-in only keeps what the pickle gives it, for ``release1`` to turn into state. So no class of today must keep the
name or the fields that it had then.
"""

import functools
import importlib
import sys
from collections import namedtuple
from types import ModuleType

import nearkin

GONE = {
    "estimators": "cases explanation graphs knn labels least_squares loess_classifier radius rbf_classifier "
    "rbf_interpolant rbf_regressor shepard table_base table_classifier table_encoder table_regressor",
    "learn": "calibration class_scores evidence interpolation least_squares loess_scales loess_settings monomials "
    "sites units",
    "search": "store",
    "tables": "attribute cases categories coding lexicon projection quantities rule schema similarity text",
}
_NOW_PACKAGES = ("estimators.loess", "estimators.neighbors", "tables.columns", "tables.encoding")
_TUPLES = {
    "Calibration": "smoothing sharpness bias",
    "Kernel": "code least_degree power",
    "Part": "name width prior linear size",
    "Record": "rows outcomes spreads remoteness",
    "Store": "points columns metric algorithm facts next_id",
}


def forward() -> None:
    gone = [f"nearkin.{package}.{name}" for package, names in GONE.items() for name in names.split()]
    modules = [sys.modules.setdefault(name, ModuleType(name)) for name in gone]
    for module in modules + [importlib.import_module(f"nearkin.{name}") for name in _NOW_PACKAGES]:
        vars(module)["__getattr__"] = _class_named


@functools.cache
def _class_named(name: str) -> type:
    if not name[0].isupper():
        raise AttributeError(name)
    if name in dir(nearkin):
        return getattr(nearkin, name)
    # A lexicon was pickled as a call to `restored` with its state.
    return (
        namedtuple(name, _TUPLES[name])
        if name in _TUPLES
        else type(name, (), {"restored": dict, "__module__": __name__})
    )
