"""What a bare ``import nearkin`` offers, and the rules that its source keeps."""

import importlib
import inspect
import re
import subprocess
import sys

import nearkin
from docs.build_api import MODULES, own_members

PROGRAM = """
import inspect, sys
import nearkin
assert "numpy" not in sys.modules
from nearkin import *
inspect.getmembers(nearkin)
assert {"plots", "diagnostics"} <= set(dir(nearkin))
assert "dask" not in sys.modules
print(nearkin.diagnostics.__name__, nearkin.plots.__name__, nearkin.distributed.__name__)
"""


def test_submodules_load_on_first_use_and_no_sooner():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout.split() == ["nearkin.diagnostics", "nearkin.plots", "nearkin.distributed"], result.stderr


def public_callables():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            member = getattr(module, name)
            if getattr(member, "__module__", "").startswith("nearkin"):
                methods = own_members(member) if inspect.isclass(member) else {}
                yield from ((f"{name}.{key}", each) for key, each in methods.items() if inspect.isfunction(each))
                if inspect.isfunction(member) or "Parameters" in member.__doc__ or hasattr(member, "fit"):
                    yield name, member


def test_every_public_parameter_is_documented():
    undocumented = {}
    for name, member in public_callables():
        section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w+\n-{3}|\Z)", inspect.getdoc(member) or "", re.M | re.S)
        listed = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", section[1] if section else "", re.M)))
        if missing := set(inspect.signature(member).parameters) - {"self", *listed}:
            undocumented[name] = sorted(missing)
    assert not undocumented


def test_public_classes_are_pickled_under_the_package_name():
    """No move of a module can then break a pickle."""
    classes = [each for each in map(nearkin.__getattr__, nearkin.__all__) if inspect.isclass(each)]
    assert not [each for each in classes if each.__module__.startswith("nearkin.")]
