"""Pickles of every model, with the kinds that only a pickle can hold.

``python -m tests.storage.pickles FOLDER`` adds the pickles that a folder lacks. Those in pickles1/ and pickles2/ were
written by the releases of those formats, and are never written again.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist, cityblock

import nearkin
from tests.storage import samples
from tests.storage.samples import LABELS, QUERIES, VALUES, X

MAKERS = samples.MAKERS | {
    "KNeighborsRegressor-callables": lambda: nearkin.KNeighborsRegressor(weights=np.exp, metric=cityblock).fit(
        X, VALUES
    ),
    "KNeighborsClassifier-brute": lambda: nearkin.KNeighborsClassifier(algorithm="brute").fit(X, LABELS),
    "KNeighborsClassifier-unfitted": lambda: nearkin.KNeighborsClassifier(3, weights="distance"),
    "NearestNeighbors-in-place": lambda: nearkin.NearestNeighbors(algorithm="in_place").fit(X),
    "NearestNeighbors-precomputed": lambda: nearkin.NearestNeighbors(metric="precomputed").fit(cdist(X, X)),
    "LeastSquaresRegressor-basis": lambda: nearkin.LeastSquaresRegressor(basis=[np.sin, np.cos]).fit(X, VALUES),
    "LeastSquaresRegressor-reset": lambda: nearkin.LeastSquaresRegressor(2).fit(X, VALUES).set_params(degree=1),
    "LoessRegressor-reset": lambda: nearkin.LoessRegressor().fit(X, VALUES).set_params(degree=1, kernel="uniform"),
    "RBFInterpolant-reset": lambda: nearkin.RBFInterpolant().fit(X, VALUES).set_params(n_neighbors=9),
    "Explanation": lambda: nearkin.KNeighborsRegressor().fit(X, VALUES).explain(QUERIES),
    "Explanation-dates": lambda: samples.MAKERS["KNeighborsRegressor-dates"]().explain(QUERIES),
    "Explanation-table": lambda: samples.MAKERS["TableRegressor-sales"]().explain(samples.sales()[1:2]),
    "KDTree": lambda: nearkin.KDTree(X),
    "BallTree": lambda: nearkin.BallTree(X, metric="manhattan"),
}


def answers(name, model):
    if name == "Explanation":
        return {"predictions": model.predictions.tolist(), **model.to_frame().to_dict("list")}
    if name.startswith("Explanation"):
        return {"predictions": model.predictions.astype(str).tolist(), "id": model.to_frame()["id"].tolist()}
    if name.endswith("Tree"):
        return {"distances": model.query(QUERIES, 3)[0].tolist()}
    if name.endswith("precomputed"):
        return {"rows": model.kneighbors(cdist(QUERIES, X))[1].tolist()}
    return samples.answers(name, model.fit(X, LABELS) if name.endswith("unfitted") else model)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name, make in MAKERS.items():
        if not (folder / f"{name}.pickle").exists():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model := make()))
            (folder / f"{name}.json").write_text(json.dumps(answers(name, model)) + "\n")
