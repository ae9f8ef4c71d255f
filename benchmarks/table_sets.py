"""The tables on which the table models are scored, and the random forest that they are compared with."""

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from benchmarks.harness import DATA


def read(file, target, *dropped):
    table = pd.read_csv(DATA / file)
    return table.drop(columns=[target, *dropped]), table[target]


def noise(rows, columns, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, columns))).add_prefix("noise")


def noisy_penguins():
    X, y = read("penguins.csv", "species")
    return X.join(noise(len(X), 50)), y


def bundled(load):
    X, y = load(return_X_y=True, as_frame=True)
    return X, y if load is datasets.load_diabetes else y.astype(str)


def friedman(rows):
    X, y = datasets.make_friedman1(rows, 10, noise=1.0, random_state=0)
    return pd.DataFrame(X).add_prefix("x"), pd.Series(y)


def labels(r, logits):
    return pd.Series(np.where(r.logistic(size=len(logits)) < logits, "yes", "no"))


def interaction(r):
    X = noise(1500, 20)
    return X, labels(r, 8 * X.noise0 * X.noise1)


def skewed(r):
    X = np.exp(1.3 * noise(2000, 8))
    return X, np.log(X.noise0 / X.noise1) + np.sqrt(X.noise2) + r.normal(0, 0.5, len(X))


def skewed_target(r):
    X = np.exp(0.8 * noise(2000, 8))
    return X, (2 * X.noise0 + X.noise1 * X.noise2) * r.lognormal(0, 0.2, len(X))


def outliers(r):
    X = noise(1500, 8)
    y = labels(r, 3 * X.noise0 + 3 * np.abs(X.noise1) - 2.4)
    return X.mask(r.random(X.shape) < 0.02, 9999.0), y


def many_levels(r, classes):
    X, shops, items = noise(4000, 4), r.integers(300, size=4000), r.zipf(1.3, 4000) % 1000
    signal = r.normal(size=300)[shops] + X.noise0 + np.sin(2 * X.noise1)
    X = X.assign(shop=[f"s{shop}" for shop in shops], item=[f"i{item}" for item in items])
    return X, labels(r, 2.5 * signal) if classes else signal + r.normal(0, 0.4, len(X))


def imbalance(r):
    X = noise(4000, 12)
    return X, labels(r, 3 * X.noise0 + 2 * X.noise1 * X.noise2 - 7)


def rules(r):
    X = noise(3000, 4).assign(**{f"c{at}": r.choice(list("abcde")[: 2 + at % 4], 3000) for at in range(8)})
    signal = 3 * (X.noise0 > 0.5) + 2 * ((X.c1 == "a") & (X.noise1 < 0)) + (X.c3 > "b") * X.noise2
    return X, signal + r.normal(0, 0.5, len(X))


def gaps(r):
    causes = r.normal(size=(1500, 3))
    X = 0.4 * noise(1500, 12, seed=1) + causes @ r.normal(size=(3, 12))
    return X.mask(r.random(X.shape) < 0.25), pd.Series(
        causes[:, 0] + causes[:, 1] * causes[:, 2] + r.normal(0, 0.3, 1500)
    )


def generated(make, *arguments):
    return lambda: make(np.random.default_rng(1), *arguments)


ACCURACY_TARGETS = {
    "penguins": lambda: read("penguins.csv", "species"),
    "penguins + 50 noise columns": noisy_penguins,
    "sonar": lambda: read("sonar.csv", "Class"),
    "pima_missing": lambda: read("pima_missing.csv", "diabetes"),
    "housevotes84": lambda: read("housevotes84.csv", "Class"),
    "letter": lambda: read("letter.csv", "lettr", "split"),
}
OTHER_TARGETS = {
    "California housing": lambda: read("california_housing.csv.gz", "median_house_value"),
    "sms_spam": lambda: read("sms_spam.csv", "label"),
}
FURTHER = {
    "iris": lambda: bundled(datasets.load_iris),
    "wine": lambda: bundled(datasets.load_wine),
    "breast cancer": lambda: bundled(datasets.load_breast_cancer),
    "digits": lambda: bundled(datasets.load_digits),
    "diabetes": lambda: bundled(datasets.load_diabetes),
    "cars93": lambda: read("cars93.csv", "Price", "Min.Price", "Max.Price", "Make", "Model", "Cylinders"),
    "meuse": lambda: read("meuse.csv", "zinc", "cadmium", "copper", "lead"),
    "quakes": lambda: read("quakes.csv", "depth"),
    "Friedman 1, 300 rows": lambda: friedman(300),
    "Friedman 1, 3,000 rows": lambda: friedman(3000),
    "interaction among 20 columns": generated(interaction),
    "skewed columns": generated(skewed),
    "skewed columns and target": generated(skewed_target),
    "2% wild cells": generated(outliers),
    "300 levels, classes": generated(many_levels, True),
    "300 levels, numbers": generated(many_levels, False),
    "4% positives": generated(imbalance),
    "thresholds and categories": generated(rules),
    "25% missing cells": generated(gaps),
}


def is_regression(y):
    return pd.api.types.is_numeric_dtype(y)


def folds(X):
    """Five shuffled folds, or only the first above 5,000 rows."""
    return list(KFold(5, shuffle=True, random_state=0).split(X))[: 1 if len(X) > 5000 else 5]


def forest(X, y):
    """scikit-learn's default forest on all cores, behind the imputer and encoders that it needs."""
    words = [name for name in X.select_dtypes(exclude="number") if name != "text"]
    many = [name for name in words if X[name].nunique() > 50]
    steps = make_column_transformer(
        (SimpleImputer(strategy="median"), list(X.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), [name for name in words if name not in many]),
        (TargetEncoder(cv=KFold(5, shuffle=True, random_state=0)), many),
        *([(TfidfVectorizer(), "text")] if "text" in X else []),
    )
    trees = RandomForestRegressor if is_regression(y) else RandomForestClassifier
    return make_pipeline(steps, trees(random_state=0, n_jobs=-1))
