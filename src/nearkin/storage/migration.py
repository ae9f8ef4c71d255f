"""Lift stored state from the format that wrote it to today's, one version at a time.

A released format never changes. To store something new after a release, raise ``VERSION`` and add a step.
"""

from collections.abc import Callable

from nearkin._arrays import State
from nearkin.storage import release2

VERSION = 3


def migrate(name: str, parameters: State, state: State, version: int) -> State:
    """The state of a model of the public class ``name``."""
    for step in _STEPS[version - 1 :]:
        state = step(name, parameters, state)
    return state


def _from_version_1(name: str, parameters: State, state: State) -> State:
    """Version 2 has groups, spellings and the choice of index, and reads no fitted form from the parameters."""
    added: dict[str, object] = {}
    if "ids" in state and "next_id" in state and name != "CaseBase":
        added |= {"weights": None, "groups": None, "targets": None}
        added["index"] = {"algorithm": parameters.get("algorithm", "auto")}
    if name in ("TableClassifier", "TableRegressor"):
        added |= {"class_weight": None, "frame_index": None, "notes": []}
    if name == "TableClassifier":
        state = {**state, "targets": state["targets"][:, None], "classes": [state["classes"]]}
        state = {**state, "declared": [state["declared"]]}
    if "schema" in state:
        state = {**state, "schema": {**state["schema"], "spellings": {}}}
    if "encoding" in state:
        codings = [{"topics": 0, "effects": None, **each} for each in state["encoding"]["codings"]]
        state = {**state, "encoding": {**state["encoding"], "codings": codings, "scorer": None}}
    if name == "CaseBase":
        state = {**state, "attributes": [{**each, "spelling": None} for each in state["attributes"]]}
    if name in ("LoessRegressor", "LoessClassifier"):
        added["settings"] = {
            **{key: parameters[key] for key in ("n_neighbors", "bandwidth", "kernel", "degree")},
            "span": state["span"],
            "robust_iterations": parameters.get("robust_iterations", 0),
            "tolerance": parameters["tolerance"] if parameters.get("surface") == "interpolate" else None,
            "alpha": parameters.get("alpha", 0.0),
        }
    if name == "LeastSquaresRegressor":
        added |= {"degree": parameters["degree"], "interactions": parameters["interactions"]}
    if name in ("RBFNetworkRegressor", "RBFNetworkClassifier"):
        added["normalize"] = parameters["normalize"]
    if name == "RBFInterpolant":
        added |= {key: parameters[key] for key in ("kernel", "degree", "n_neighbors")}
    return {**added, **state}


_STEPS: list[Callable[[str, State, State], State]] = [_from_version_1, release2.upgrade]
