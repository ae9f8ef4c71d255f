"""Print what the tests need, a requirement a line. With --lowest, each is held to its lowest declared release."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def expanded(requirements):
    for each in requirements:
        if each.startswith("nearkin["):
            for extra in each.removeprefix("nearkin[").removesuffix("]").split(","):
                yield from expanded(project["optional-dependencies"][extra.strip()])
        else:
            yield each


for requirement in expanded([*project["dependencies"], "nearkin[test]"]):
    print(requirement.replace(">=", "==") if "--lowest" in sys.argv else requirement)
