"""What a bare ``import nearkin`` offers."""

import subprocess
import sys

PROGRAM = """
import inspect, sys
import nearkin
assert "numpy" not in sys.modules
from nearkin import *
inspect.getmembers(nearkin)
assert "dask" not in sys.modules
print(nearkin.diagnostics.__name__, nearkin.plots.__name__, nearkin.distributed.__name__)
"""


def test_submodules_load_on_first_use_and_no_sooner():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout.split() == ["nearkin.diagnostics", "nearkin.plots", "nearkin.distributed"], result.stderr
