"""Hatchling's build, with machine code added to the wheel. An editable install compiles on first use instead.

NEARKIN_MACHINE_CODE chooses what is added: "host" (the default), "portable" or "none".
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from hatchling import build
from hatchling.build import *  # noqa: F403  # The rest of the backend's functions.
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.requirements import Requirement

# The jobs that are run here read no files and draw nothing, and installing these would take as long as compiling.
NOT_NEEDED_TO_COMPILE = {
    "jinja2",
    "matplotlib",
    "openpyxl",
    "polars",
    "python-calamine",
    "rich",
    "typer",
    "webencodings",
    "xlsxwriter",
}
PROGRAM = """
import json
from nearkin.warm_up.jobs import COMMON_JOBS
from nearkin.warm_up.processes import warm_up
print(json.dumps([str(each) for each in warm_up(COMMON_JOBS, portable={portable})]))
"""


def wanted_code():
    choice = os.environ.get("NEARKIN_MACHINE_CODE") or "host"
    if choice not in ("host", "portable", "none"):
        raise ValueError(f"NEARKIN_MACHINE_CODE must be host, portable or none; got {choice!r}.")
    return choice


def get_requires_for_build_wheel(config_settings=None):
    """Asked for here, since requirements in pyproject.toml would slow editable installs too."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [each for each in project["dependencies"] if Requirement(each).name not in NOT_NEEDED_TO_COMPILE]
    return build.get_requires_for_build_wheel(config_settings) + ([] if wanted_code() == "none" else needed)


class MachineCodeHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable" or wanted_code() == "none":
            return
        paths = [str(Path(self.root, "src")), *filter(None, [os.environ.get("PYTHONPATH")])]
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM.format(portable=wanted_code() == "portable")],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=subprocess.PIPE,
        )
        if result.returncode:
            self.app.display_warning("Compiling failed. The wheel has no machine code, and will compile on first use.")
            return
        for path in json.loads(result.stdout.splitlines()[-1]):
            build_data["force_include"][path] = f"nearkin/_compiled/machine_code/{Path(path).name}"
