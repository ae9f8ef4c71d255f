"""Turn the state of format 2 into that of format 3."""

from nearkin._arrays import State


def upgrade(name: str, parameters: State, state: State) -> State:
    """The state of a model of the public class ``name``, in format 3."""
    return state
