"""Lift stored state from the format that wrote it to today's, one version at a time.

A released format never changes. To store something new after a release, raise ``VERSION`` and add a step.
"""

from collections.abc import Callable

from nearkin._arrays import State
from nearkin.storage import release1, release2

VERSION = 3


def migrate(name: str, parameters: State, state: State, version: int) -> State:
    """The state of a model of the public class ``name``, lifted from format ``version`` to today's."""
    for step in _STEPS[version - 1 :]:
        state = step(name, parameters, state)
    return state


# Step i lifts format i + 1 to the next.
_STEPS: list[Callable[[str, State, State], State]] = [release1.upgrade, release2.upgrade]
