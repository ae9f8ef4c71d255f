import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import nearkin

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(40, 2)), columns=["a", "b"])
y = RANDOM.integers(3, size=40)
CHANGES = [
    (nearkin.LoessRegressor(), {"degree": 1}),
    (nearkin.LoessRegressor(n_neighbors=20), {"n_neighbors": None}),
    (nearkin.LoessClassifier(), {"alpha": 5.0}),
    (nearkin.LeastSquaresRegressor(), {"degree": 2}),
    (nearkin.RBFNetworkRegressor(5, width=1.0, random_state=0), {"normalize": True}),
    (nearkin.RBFNetworkClassifier(5, width=1.0, random_state=0), {"normalize": True}),
    (nearkin.RBFInterpolant(), {"kernel": "cubic"}),
    (nearkin.RBFInterpolant(n_neighbors=10), {"n_neighbors": 20}),
]


@pytest.mark.parametrize("model", [model for model, _ in CHANGES], ids=str)
def test_a_failed_fit_changes_nothing(model):
    model, wider = clone(model), np.hstack([X, X])
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(wider, y[:5])
    with pytest.raises(NotFittedError):
        model.predict(wider)
    before = model.fit(X, y).predict(X)
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(wider, y[:5])
    assert model.n_features_in_ == 2
    assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(("model", "change"), CHANGES, ids=str)
def test_a_file_keeps_the_fitted_form_whatever_the_parameters_now_say(model, change, tmp_path):
    model, path = clone(model).fit(X, y).set_params(**change), tmp_path / "model.nearkin"
    nearkin.save(model, path)
    assert_array_equal(nearkin.load(path).predict(X), model.predict(X))
    nearkin.save(model.fit(X, y), path)
    assert_array_equal(nearkin.load(path).predict(X), model.predict(X))


def test_the_unit_of_the_weights_does_not_move_an_automatic_span():
    spans = [nearkin.LoessRegressor("auto").fit(X, np.sin(2 * X["a"]), np.full(40, unit)).span_ for unit in (1, 1e307)]
    assert spans[0] == spans[1]
