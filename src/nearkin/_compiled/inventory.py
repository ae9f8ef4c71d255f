"""The compiled functions by name, so that one process can tell another what to compile."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from nearkin._compiled.jit import CachedFunction

_PACKAGE = "nearkin._compiled"


def machine_code(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """Return a function's code for arguments of exactly these types, which it then no longer checks.

    Numba takes several microseconds to tell the types of many arrays, which matters in a search for one query.
    """
    if not isinstance(function, CachedFunction):
        return function
    return function.compile(tuple(map(function.typeof_pyval, arguments)))


def functions() -> dict[str, CachedFunction]:
    """Every compiled function that Python can call, by its full name."""
    found = pkgutil.walk_packages(importlib.import_module(_PACKAGE).__path__, f"{_PACKAGE}.")
    members = [member for each in found for member in vars(importlib.import_module(each.name)).values()]
    return {f"{each.__module__}.{each.__name__}": each for each in members if isinstance(each, CachedFunction)}
