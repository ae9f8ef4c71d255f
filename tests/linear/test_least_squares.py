import json
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import LeastSquaresRegressor

SOLVERS = ["qr", "normal", "gradient_descent"]
NIST = ["norris", "pontius", "noint1", "noint2", "longley", "filip", *(f"wampler{number}" for number in range(1, 6))]


def exact_fit(x, y, degree, alpha=0):
    """Polynomial coefficients in one column, constant first, by Gauss-Jordan elimination in fractions."""
    design = np.array([[Fraction(value) ** power for power in range(degree + 1)] for value in x])
    system = design.T @ np.column_stack([design, [Fraction(value) for value in y]])
    for row in range(1, degree + 1):
        system[row, row] += Fraction(alpha)
    for row in range(degree + 1):
        pivot = system[row] / system[row, row]
        system -= np.outer(system[:, row], pivot)
        system[row] = pivot
    return system[:, -1]


def correct_digits(values, certified):
    """NIST's log relative error of the worst value; absolute where the certified value is zero."""
    errors = np.abs(np.subtract(values, certified)) / np.where(certified, np.abs(certified), 1.0)
    return -np.log10(max(errors.max(), 1e-15))


@pytest.fixture
def noisy():
    random = np.random.default_rng(0)
    X = random.normal(size=(60, 3)) + 1
    return X, X @ [1.0, -2.0, 0.5] + X[:, 0] * X[:, 1] + random.normal(size=60), random.uniform(0.2, 3, 60)


@pytest.mark.slow
@parametrize_with_checks([LeastSquaresRegressor(), LeastSquaresRegressor(solver="gradient_descent", alpha=0.5)])
def test_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["qr", "normal"])
@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(shared, name, solver):
    certified = json.loads((shared / "reference/nist_strd_certified.json").read_text())[name]
    table = pd.read_csv(shared / "data" / certified["data"])
    intercept, X = certified["terms"][0] == "1", table.drop(columns="y")
    degree = (len(certified["terms"]) - intercept) // X.shape[1]
    model = LeastSquaresRegressor(degree, fit_intercept=intercept, solver=solver).fit(X, table["y"])
    first = 0 if intercept else 1
    assert model.rank_ == len(certified["terms"])
    assert correct_digits([model.intercept_, *model.coef_][first:], certified["coefficients"]) >= 13
    errors = [model.intercept_std_error_, *model.std_errors_][first:]
    assert correct_digits(errors, certified["std_errors"]) >= (12 if solver == "qr" else 7)
    assert correct_digits(model.residual_scale_, certified["residual_sd"]) >= 13


@given(st.integers(0, 2**32), st.integers(1, 6), st.sampled_from([0, 30, 1e4, 1.7e9]), st.sampled_from([0, 1e-6, 3]))
def test_equals_exact_arithmetic(seed, degree, offset, alpha):
    random = np.random.default_rng(seed)
    x, y = offset + random.uniform(0, 10, 20), random.normal(size=20)
    model, exact = LeastSquaresRegressor(degree, alpha=alpha).fit(x[:, None], y), exact_fit(x, y, degree, alpha)
    fitted = [float(sum(c * Fraction(value) ** power for power, c in enumerate(exact))) for value in x]
    assert_allclose(model.predict(x[:, None]), fitted, atol=1e-9)
    if not alpha:
        assert_allclose([model.intercept_, *model.coef_], exact.astype(float), rtol=1e-14)


@pytest.mark.parametrize("solver", SOLVERS)
def test_timestamps(solver):
    x = 1.7e9 + np.arange(10.0)[:, None]
    model = LeastSquaresRegressor(solver=solver).fit(x, 5 + 3 * np.arange(10))
    assert_allclose([model.coef_[0], model.intercept_], [3, 5 - 3 * 1.7e9], rtol=1e-12)
    assert_allclose(model.predict([[1.7e9 + 10]]), 35, rtol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("alpha", [0.0, 2.5])
def test_weighted_ridge_on_polynomial_features(noisy, solver, intercept, alpha):
    X, y, weights = noisy
    y, features = np.column_stack([y, 1e6 * y**2]), PolynomialFeatures(2, include_bias=False).fit(X)
    expected = Ridge(alpha, fit_intercept=intercept, solver="svd").fit(features.transform(X), y, weights)
    model = LeastSquaresRegressor(2, fit_intercept=intercept, alpha=alpha, solver=solver).fit(X, y, weights)
    assert model.terms_ == list(features.get_feature_names_out())
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-7)
    assert_allclose(model.predict(X), expected.predict(features.transform(X)), rtol=1e-7)


@pytest.mark.parametrize("alpha", [0.0, 20.0])
def test_standard_errors_follow_the_textbook(noisy, alpha):
    X, y, weights = noisy
    design = np.column_stack([np.ones(60), X])
    weighted = design * np.sqrt(weights)[:, None]
    operator = np.linalg.solve(weighted.T @ weighted + alpha * np.diag([0, 1, 1, 1]), weighted.T)
    rest = np.eye(60) - weighted @ operator
    variance = np.square(rest @ (y * np.sqrt(weights))).sum() / np.square(rest).sum()
    model = LeastSquaresRegressor(alpha=alpha).fit(X, y, weights)
    assert_allclose([model.intercept_std_error_, *model.std_errors_], np.sqrt(variance * (operator**2).sum(axis=1)))
    assert_allclose(model.predict(X, return_std=True)[1], np.sqrt(variance * ((design @ operator) ** 2).sum(axis=1)))


def test_intervals_of_a_mean():
    model = LeastSquaresRegressor(0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    reach = 3.182446305 * np.sqrt(20 / 3)  # Student's t on 3 degrees of freedom, times the standard deviation.
    assert_allclose(model.predict_interval([[9]], 0.95, "confidence"), [[4 - reach / 2, 4 + reach / 2]])
    assert_allclose(model.predict_interval([[9]], 0.95), [4 + np.array([-1, 1]) * reach * np.sqrt(1.25)])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("unit", [1e-200, 1e-9, 1e200])
def test_units_do_not_matter(noisy, solver, unit):
    X, y, weights = noisy
    plain = LeastSquaresRegressor(2).fit(X, y, weights)
    model = LeastSquaresRegressor(2, solver=solver).fit(X * unit, y * unit, weights * unit)
    assert_allclose(model.predict(X * unit) / unit, plain.predict(X), atol=1e-8)
    assert_allclose(model.std_errors_[:3], plain.std_errors_[:3])


@pytest.mark.parametrize("solver", SOLVERS)
def test_redundant_columns_lower_the_rank(noisy, solver):
    X, y, _ = noisy
    plain = LeastSquaresRegressor().fit(X, y)
    padded = np.column_stack([X, X[:, 0] + 27315.15, np.full(60, 0.1), np.where(X[:, 0] > 1, 0.3, 0.1 + 0.2)])
    model = LeastSquaresRegressor(solver=solver).fit(padded[:, :5], y)
    assert model.rank_ == LeastSquaresRegressor(solver=solver).fit(padded, y).rank_ == 4
    assert_allclose(model.coef_, [plain.coef_[0] / 2, *plain.coef_[1:], plain.coef_[0] / 2, 0], atol=1e-8)
    assert_allclose(model.std_errors_, [np.nan, *plain.std_errors_[1:], np.nan, np.nan])


@pytest.mark.parametrize("solver", SOLVERS)
def test_fewer_rows_than_terms(solver):
    assert_allclose(LeastSquaresRegressor(3, solver=solver).fit([[2.0]], [7.0]).predict([[5.0]]), 7)
    model = LeastSquaresRegressor(5, solver=solver).fit([[0], [1], [3]], [1, 5, 2])
    assert model.rank_ == 3
    assert_allclose(model.predict([[0], [1], [3]]), [1, 5, 2])


@pytest.mark.parametrize("solver", ["qr", "normal"])
def test_many_blocks_of_rows(solver):
    random = np.random.default_rng(1)
    X, y = random.normal(size=(40_001, 4)).astype(np.float32), random.normal(size=40_001)
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(X)), X]), y)[0]
    model = LeastSquaresRegressor(solver=solver).fit(X, y)
    assert_allclose([model.intercept_, *model.coef_], expected, rtol=1e-10)


def test_negligible_ridge_on_terms_that_agree_to_rounding():
    X = np.random.default_rng(0).uniform(0, 3, (40, 2))
    model = LeastSquaresRegressor(2, fit_intercept=False, alpha=1e-6).fit(X + 1.7e9, X @ [1, 2])
    assert_allclose(model.predict(X + 1.7e9), X @ [1, 2], atol=1e-5)


def test_basis_functions_and_pure_powers():
    x = np.linspace(0, 6, 30)[:, None]
    y = 1 + 2 * np.sin(x[:, 0]) - 3 * np.cos(x[:, 0])
    for basis in ([np.sin, np.cos], lambda X: np.hstack([np.sin(X), np.cos(X)])):
        assert_allclose(LeastSquaresRegressor(basis=basis).fit(x, y).coef_, [2, -3])
    table = pd.DataFrame({"a": x[:, 0], "b": np.sin(x[:, 0])})
    model = LeastSquaresRegressor(2, interactions=False).fit(table, table["a"] + 4 * table["b"] ** 2)
    assert model.terms_ == ["a", "b", "a^2", "b^2"]
    assert_allclose(model.coef_, [1, 0, 0, 4], atol=1e-12)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables(table):
    X = table({"a": [0, 1, 2, 4], "b": [1.0, 0.0, 5.0, 2.0]})
    assert_allclose(LeastSquaresRegressor().fit(X, [1, 2, 9, 10]).predict(X), [1, 2, 9, 10])


def test_gradient_descent_says_when_it_stops_early(noisy):
    with pytest.warns(ConvergenceWarning, match="3 steps"):
        LeastSquaresRegressor(2, solver="gradient_descent", max_iter=3).fit(*noisy)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, [1, np.nan, 3], "NaN at row 1"),
        ({"solver": "qrr"}, [1, 2, 3], "Did you mean 'qr'"),
        ({"alpha": -1}, [1, 2, 3], "alpha must be a non-negative"),
        ({"degree": 0, "fit_intercept": False}, [1, 2, 3], "at least 1"),
        ({"degree": 10**9}, [1, 2, 3], "at most 100"),
        ({"degree": 90}, [1, 2, 3], "129,765 terms"),
        ({"basis": "sin"}, [1, 2, 3], "function"),
        ({"basis": lambda X: X[0, :2]}, [1, 2, 3], r"shape \(2,\) for 3 rows"),
        ({"basis": lambda X: np.where(X, X, np.inf)}, [1, 2, 3], "infinity at row 0, column 1"),
    ],
)
def test_bad_input(settings, y, message):
    with pytest.raises(ValueError, match=message):
        LeastSquaresRegressor(**settings).fit(np.eye(3), y)


def test_saved_state(noisy):
    model, copy = LeastSquaresRegressor(2).fit(*noisy), LeastSquaresRegressor(2)
    copy.n_features_in_ = 3
    copy._restore(model._export())
    assert_array_equal(copy.predict_interval(noisy[0]), model.predict_interval(noisy[0]))
    assert_array_equal(copy.std_errors_, model.std_errors_)
    with pytest.raises(ValueError, match="column_exponents"):
        copy._restore(model._export() | {"column_exponents": np.zeros(2)})
