"""What ``--method`` takes: every public regressor and classifier, by the stem of its name."""

import re

import nearkin

_SHORT = {
    "Table": "auto",
    "KNeighbors": "knn",
    "RadiusNeighbors": "radius",
    "RBFNetwork": "rbf",
    "LeastSquares": "linear",
}


def methods() -> dict[str, str]:
    """Each method's stem. Only names are read, so ``--help`` imports no estimator."""
    stems = re.findall(r"(\w+)(?:Regressor|Classifier)\b", " ".join(dir(nearkin)))
    return dict(sorted((_SHORT.get(stem, stem.lower()), stem) for stem in stems))


def checked_method(method: str) -> str:
    if method not in methods():
        raise ValueError(f"--method must be one of {', '.join(methods())}; got {method!r}.")
    return method


def estimator_name(method: str, has_classes: bool) -> str | None:
    name = methods()[method] + ("Classifier" if has_classes else "Regressor")
    return name if name in dir(nearkin) else None
