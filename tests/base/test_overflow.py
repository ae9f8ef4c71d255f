"""At the ends of float64, the eager models give the answer of ordinary units, or say that it cannot be represented."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from nearkin import KrigingRegressor, LeastSquaresRegressor, RBFInterpolant, RBFNetworkRegressor, RowError

pytestmark = pytest.mark.filterwarnings("error")

X, QUERIES = np.split(np.random.default_rng(0).uniform(-1, 1, (49, 2)), [40])
Y = np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1]) + np.random.default_rng(1).normal(0, 0.05, 40)
INTERPOLANTS = [RBFInterpolant(), RBFInterpolant("multiquadric", smoothing="auto", n_neighbors=12)]
CUBIC, NETWORK = LeastSquaresRegressor(3), RBFNetworkRegressor(12, random_state=0)
KRIGING = KrigingRegressor("matern", anisotropy=None)
EVERY = [*INTERPOLANTS, CUBIC, NETWORK, KRIGING]


@pytest.mark.parametrize(
    ("model", "x_unit", "y_unit"),
    [
        *((model, unit, 1) for model in EVERY for unit in (1e307, 1e-300)),
        *((model, 1, unit) for model in (*INTERPOLANTS, CUBIC) for unit in (1e307, 1e-300)),
        (NETWORK, 1, 1e-300),
    ],
    ids=str,
)
def test_an_answer_that_fits_is_right(model, x_unit, y_unit):
    scaled = pickle.loads(pickle.dumps(clone(model).fit(X * x_unit, Y * y_unit)))
    assert_allclose(scaled.predict(QUERIES * x_unit) / y_unit, clone(model).fit(X, Y).predict(QUERIES), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "x_unit", "y_unit", "subject"),
    [
        *((model, 1.7e308, 1, "distances") for model in (INTERPOLANTS[0], NETWORK, KRIGING)),
        *((KRIGING, 1, unit, "variance") for unit in (1e307, 1e-300)),
        *((model, 1, 1.5e308, "coefficients") for model in (NETWORK, CUBIC)),
    ],
    ids=str,
)
def test_a_model_that_does_not_fit_is_refused(model, x_unit, y_unit, subject):
    with pytest.raises(ValueError, match=f"The .*{subject} .*cannot be represented"):
        clone(model).fit(X * x_unit, Y * y_unit)


@pytest.mark.parametrize("model", [RBFInterpolant(), RBFInterpolant(n_neighbors=12), CUBIC], ids=str)
def test_an_answer_that_does_not_fit_names_its_row(model):
    model = clone(model).fit(X, (Y + X[:, 0]) * 1e307)
    with pytest.raises(RowError, match="prediction for row 1 cannot be represented"):
        model.predict([[0, 0], [1e6, 0]])


def test_terms_that_overflow_but_cancel_are_not_listed():
    with pytest.raises(RowError, match="explanation for row 0 cannot be represented"):
        RBFInterpolant(smoothing=1e-4).fit(X, Y * 1e307 + 1e306 * (-1) ** np.arange(40)).explain(QUERIES)


def test_a_far_querys_standard_error_survives_its_square():
    model = LeastSquaresRegressor().fit(X, Y)
    assert_allclose(model.predict([[1e300, 0]], True)[1], 1e200 * model.predict([[1e100, 0]], True)[1])
