"""A small fitted model of each kind, and the questions that it is asked.

``python -m tests.storage.samples FOLDER`` adds the model files that a folder lacks, each with its answers. Those in
version1/ and version2/ were written by the releases of those formats. They are never written again, because every later
version of nearkin must open them.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

import nearkin

STEPS = np.arange(46.0)
POINTS = np.column_stack([STEPS * 0.618 % 1, STEPS * 0.414 % 1]).round(3)
X, QUERIES = POINTS[:40], POINTS[40:]
VALUES = (np.sin(3 * X[:, 0]) + X[:, 1] + np.cos(STEPS[:40] ** 2) / 10).round(3)
LABELS = np.where(VALUES > 1.2, "high", "low")
DATES = np.datetime64("2020-01-01") + (100 * VALUES).astype("timedelta64[D]")
COVARIATES = pd.DataFrame({"height": np.cos(STEPS), "soil": np.where(STEPS % 3, "clay", "sand")})
VECTORS = np.sin(np.arange(1.0, 3007)[:, None] ** 1.5 * np.arange(1, 9) ** 0.5).astype(np.float32)


def birds():
    """Penguins, with a made-up column of each further type."""
    table = nearkin.load_penguins()[3::7].reset_index(drop=True)
    rows = np.arange(len(table))
    return table.assign(
        tag=[f"T{row:03}" for row in rows],
        seen=pd.Timestamp("2020-01-01") + pd.to_timedelta(rows * 37 % 500, "D"),
        build=pd.cut(table["bill_depth_mm"], 3, labels=["slim", "usual", "stout"]),
        ringed=rows % 3 == 0,
        lat=-64 - rows % 7 / 10,
        lon=-64 - rows % 5 / 10,
        remark=[f"seen on the shore of {island} by day {row % 9} alone" for row, island in enumerate(table["island"])],
    )


def sales():
    """Enough rows, with a threshold and an interaction, for a table model to grow trees."""
    rows = np.arange(406)
    area, age, town = 50 + rows * 61 % 150, rows * 17 % 80, rows * 7 % 23
    price = area * np.where(age > 40, 2, 3) + 40 * (town % 3) + 15 * np.cos(rows**2)
    table = pd.DataFrame({"area": area, "age": np.where(rows % 31 == 0, np.nan, age), "price": price.round()})
    return table.assign(
        town=[f"town {each}" for each in town], band=np.array(["low", "mid", "top"])[(price // 250).astype(int)]
    )


def on_sales(model, target, **arguments):
    table = sales()[6:]
    return model.fit(table[["area", "age", "town"]], table[target], **arguments)


def changed(model, y):
    return model.fit(X[:35], y[:35]).add(X[35:], y[35:], ids=np.arange(100, 105)).remove([3, 101])


def on_birds(model, target):
    table = birds()[6:].dropna(subset=target)
    return model.fit(table.drop(columns=target), table[target])


def case_base():
    similarities = {"island": {("Dream", "Biscoe"): 0.5}, "body_mass_g": "at_least"}
    similarities["species"] = ("taxonomy", {"small": ["Adelie", "Chinstrap"], "large": ["Gentoo"]})
    return nearkin.CaseBase(birds(), id_column="tag", weights={"island": 2}, similarities=similarities).remove("T001")


MAKERS = {
    "NearestNeighbors": lambda: nearkin.NearestNeighbors(n_neighbors=3, metric="manhattan").fit(X),
    "NearestNeighbors-sparse": lambda: nearkin.NearestNeighbors(metric="cosine").fit(sparse.csr_array(X + 0.1)),
    "KNeighborsClassifier": lambda: changed(nearkin.KNeighborsClassifier(3, class_weight={"low": 2}), LABELS),
    "KNeighborsRegressor": lambda: nearkin.KNeighborsRegressor(
        weights="distance", metric="mahalanobis", metric_params={"VI": np.array([[2, 0.5], [0.5, 1]])}
    ).fit(X, np.column_stack([VALUES, -VALUES]), sample_weight=1 + STEPS[:40] % 3),
    "RadiusNeighborsClassifier": lambda: nearkin.RadiusNeighborsClassifier(0.4).fit(X, LABELS),
    "RadiusNeighborsRegressor": lambda: nearkin.RadiusNeighborsRegressor(0.4).fit(X, VALUES),
    "KNeighborsTransformer": lambda: nearkin.KNeighborsTransformer(n_neighbors=2).fit(X),
    "RadiusNeighborsTransformer": lambda: nearkin.RadiusNeighborsTransformer(radius=0.2).fit(X),
    "LoessRegressor": lambda: changed(nearkin.LoessRegressor("auto", 1, robust_iterations=1), VALUES),
    "LoessClassifier": lambda: nearkin.LoessClassifier().fit(X, LABELS),
    "ShepardRegressor": lambda: changed(nearkin.ShepardRegressor("auto"), VALUES),
    "ShepardClassifier": lambda: nearkin.ShepardClassifier(n_neighbors=9).fit(X, LABELS),
    "LeastSquaresRegressor": lambda: nearkin.LeastSquaresRegressor(2).fit(X, VALUES),
    "RBFNetworkRegressor": lambda: nearkin.RBFNetworkRegressor(6, random_state=0).fit(X, VALUES),
    "RBFNetworkClassifier": lambda: nearkin.RBFNetworkClassifier(6, random_state=0).fit(X, LABELS),
    "RBFInterpolant": lambda: nearkin.RBFInterpolant().fit(X, VALUES),
    "RBFInterpolant-local": lambda: nearkin.RBFInterpolant(n_neighbors=9).fit(X, VALUES),
    "LeaveOneOutSearch": lambda: nearkin.LeaveOneOutSearch(
        nearkin.KNeighborsRegressor(), {"n_neighbors": range(1, 5), "weights": ["uniform", "distance"]}
    ).fit(X, VALUES),
    "TableClassifier": lambda: on_birds(nearkin.TableClassifier(id_column="tag"), "species").remove(["T009"]),
    "TableClassifier-uniform": lambda: on_birds(nearkin.TableClassifier(attribute_weights="uniform"), "sex"),
    "TableRegressor": lambda: on_birds(nearkin.TableRegressor(local_model="linear"), "body_mass_g"),
    "TableEncoder": lambda: nearkin.TableEncoder(n_components=4).fit(birds()[6:]),
    "Pipeline": lambda: on_birds(
        make_pipeline(nearkin.TableEncoder(n_components=3), nearkin.ShepardRegressor()), "body_mass_g"
    ),
    "CaseBase": case_base,
    "TableImputer": lambda: nearkin.TableImputer(id_column="tag").fit(birds()[6:]),
    "TableOutlierDetector": lambda: nearkin.TableOutlierDetector(0.1, id_column="tag").fit(birds()[3:]),
    "LocalOutlierFactor": lambda: nearkin.LocalOutlierFactor(4, contamination=0.2, novelty=True).fit(X),
    "KernelDensity": lambda: nearkin.KernelDensity(bandwidth="scott").fit(X, sample_weight=1 + STEPS[:40] % 3),
    "KrigingRegressor": lambda: nearkin.KrigingRegressor(degree=1).fit(X, VALUES),
    "KrigingRegressor-local": lambda: nearkin.KrigingRegressor("matern", n_neighbors=9).fit(X, VALUES),
    "KNNImputer": lambda: nearkin.KNNImputer(missing_values=QUERIES[0, 0], add_indicator=True).fit(POINTS),
    "TableRegressor-sales": lambda: on_sales(nearkin.TableRegressor(), "price").remove([5]),
    "TableClassifier-sales": lambda: on_sales(nearkin.TableClassifier(), "band", groups=np.arange(400) // 2),
    "KNeighborsRegressor-dates": lambda: nearkin.KNeighborsRegressor().fit(X, DATES),
    "KrigingRegressor-covariates": lambda: nearkin.KrigingRegressor().fit(X, VALUES, covariates=COVARIATES[:40]),
    "NearestNeighbors-recall": lambda: nearkin.NearestNeighbors(recall=0.9).fit(VECTORS[6:]),
}


def queries_for(name):
    if name.endswith("-sales"):
        return sales()[:6]
    if name.endswith("-recall"):
        return VECTORS[:6]
    return birds()[:6] if name.startswith(("Table", "Pipeline")) else QUERIES


def answers(name, model):
    """What a model says, as lists."""
    if name == "CaseBase":
        query = {"island": "Dream", "body_mass_g": 4000, "species": "Adelie", "remark": "shore of Dream"}
        found = model.retrieve(query)
        said = {"id": found["id"], "similarity": found["similarity"], "reuse": [model.reuse(query, "bill_length_mm")]}
        return {key: np.asarray(value).tolist() for key, value in said.items()}
    if name == "TableImputer":
        filled = model.transform(birds()[:13].mask(np.eye(13, birds().shape[1], dtype=bool)))
        numbers = filled.select_dtypes("float")
        return filled.drop(columns=numbers.columns).map(str).to_dict("list") | numbers.to_dict("list")
    if name.endswith("-dates"):
        return {"predict": model.predict(QUERIES).astype(str).tolist()}
    if name.endswith("-covariates"):
        return {"predict": model.predict(QUERIES, covariates=COVARIATES[40:]).tolist()}
    queries = queries_for(name)
    methods = ["predict", "transform", "predict_interval", "familiarity"] + ["predict_proba"] * is_classifier(model)
    methods += ["score_samples"]
    said = {method: getattr(model, method)(queries) for method in methods if hasattr(model, method)}
    if hasattr(model, "kneighbors"):
        said["distances"], said["rows"] = model.kneighbors(queries)
    if hasattr(model, "ids_"):
        said["ids"] = model.ids_
    return {key: (value.toarray() if sparse.issparse(value) else value).tolist() for key, value in said.items()}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name, make in MAKERS.items():
        if not (folder / f"{name}.nearkin").exists():
            nearkin.save(model := make(), folder / f"{name}.nearkin")
            (folder / f"{name}.json").write_text(json.dumps(answers(name, model)) + "\n")
