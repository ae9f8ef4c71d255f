import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import RBFNetworkClassifier, load_penguins


def blobs(rows, priors, gap, seed=0):
    """Unit Gaussians along a line, their labels, and the true probabilities."""
    random = np.random.default_rng(seed)
    y = random.choice(len(priors), rows, p=priors)
    X = random.normal(size=(rows, 2)) + np.outer(y, [gap, 0])
    density = priors * np.exp(-((X[:, :1] - gap * np.arange(len(priors))) ** 2) / 2)
    return X, y, density / density.sum(axis=1, keepdims=True)


@pytest.mark.slow
@parametrize_with_checks([RBFNetworkClassifier()])
def test_contract(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_letter(shared):
    table = pd.read_csv(shared / "data/letter.csv")
    X, y, train = table.drop(columns=["lettr", "split"]), table["lettr"], table["split"] == "train"
    X = (X - X[train].mean()) / X[train].std()
    model = RBFNetworkClassifier(1000, random_state=0).fit(X[train], y[train])
    right, confidence = (model.predict(X[~train]) == y[~train]).to_numpy(), model.predict_proba(X[~train]).max(axis=1)
    assert right.mean() >= 0.935
    assert np.abs(np.bincount((confidence * 10).astype(int), confidence - right)).sum() / len(right) < 0.02


@pytest.mark.parametrize(("priors", "gap"), [([0.5, 0.5], 2), ([0.97, 0.03], 1), ([0.8, 0.2], 0), ([0.2, 0.5, 0.3], 2)])
def test_probabilities_approach_the_true_ones(priors, gap):
    model = RBFNetworkClassifier(30, random_state=0).fit(*blobs(3000, priors, gap)[:2])
    X, _, truth = blobs(3000, priors, gap, seed=1)
    assert np.abs(model.predict_proba(X) - truth).mean() < 0.025
    assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))


def test_scores_are_ridge_fits_of_indicators():
    X, y, _ = blobs(90, [0.2, 0.5, 0.3], 2)
    weights = np.linspace(0.5, 3, 90)
    model = RBFNetworkClassifier(7, alpha=0.3).fit(X, y, weights)
    expected = Ridge(0.3).fit(model.transform(X), np.eye(3)[y], weights).predict(model.transform(X))
    assert_allclose(model.decision_function(X), expected, atol=1e-9)


def test_raw_measurements_in_mixed_units():
    table = load_penguins().dropna().sample(frac=1, random_state=0)
    X, y = table[["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]], table["species"]
    assert RBFNetworkClassifier(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.96


def test_separable_classes_leave_some_doubt():
    X, y, _ = blobs(40, [0.5, 0.5], 30)
    confidence = RBFNetworkClassifier(random_state=0).fit(X, y).predict_proba(X).max(axis=1)
    assert 0.9 < confidence.min() <= confidence.max() < 0.9999


def test_one_class():
    model = RBFNetworkClassifier().fit(np.eye(3), ["a"] * 3)
    assert_array_equal(model.predict([[5, 5, 5]]), ["a"])
    assert_array_equal(model.predict_proba([[5, 5, 5]]), [[1]])


def test_several_outputs_and_saved_state():
    X, y, _ = blobs(150, [0.3, 0.3, 0.4], 12)
    X, labels = pl.DataFrame(X), np.column_stack([np.array(["x", "y", "z"])[y], np.where(y, "yes", "no")])
    model, copy = RBFNetworkClassifier(12, random_state=0).fit(X, labels), RBFNetworkClassifier(12)
    assert_array_equal(model.predict(X), labels)
    assert [each.shape for each in model.predict_proba(X)] == [(150, 3), (150, 2)]
    copy.n_features_in_, copy.feature_names_in_ = 2, model.feature_names_in_
    copy._restore(model._export())
    assert_array_equal(np.hstack(copy.predict_proba(X)), np.hstack(model.predict_proba(X)))
    with pytest.raises(ValueError, match="coefficients"):
        copy._restore(model._export() | {"classes": [np.array(["x", "y"]), np.array(["no", "yes"])]})
