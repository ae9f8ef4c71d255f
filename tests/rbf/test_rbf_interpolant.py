import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RBFInterpolator
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import RBFInterpolant

SCALE_FREE = ["linear", "thin_plate_spline", "cubic", "quintic"]
SHAPED = ["multiquadric", "inverse_multiquadric", "inverse_quadratic", "gaussian"]
both_modes = pytest.mark.parametrize("k", [None, 12])
strict = pytest.mark.filterwarnings("error")


def surface(rows, seed=0):
    X = np.random.default_rng(seed).uniform(0, 1, (rows, 2))
    return X, np.sin(5 * X[:, 0]) * np.cos(3 * X[:, 1])


def rms(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.fixture
def franke(shared):
    nodes, grid = pd.read_csv(shared / "data/franke100.csv"), pd.read_csv(shared / "reference/franke_grid.csv")
    return nodes[["x", "y"]], nodes["f1"], grid


@pytest.mark.slow
@parametrize_with_checks([RBFInterpolant(), RBFInterpolant("multiquadric", n_neighbors=8)])
def test_contract(estimator, check):
    check(estimator)


@strict
@pytest.mark.parametrize(
    ("column", "settings"),
    [
        ("thin_plate", {}),
        ("cubic", {"kernel": "cubic"}),
        ("multiquadric_eps5", {"kernel": "multiquadric", "epsilon": 5}),
        ("gaussian_eps5", {"kernel": "gaussian", "epsilon": 5, "degree": -1}),
    ],
)
def test_reference_values(franke, column, settings):
    X, y, grid = franke
    assert_allclose(RBFInterpolant(**settings).fit(X, y).predict(grid[["x", "y"]]), grid[column], rtol=0, atol=1e-8)


@strict
def test_automatic_epsilon_on_franke(franke):
    X, y, grid = franke
    assert rms(RBFInterpolant("multiquadric").fit(X, y), grid[["x", "y"]], grid["f1"]) <= 0.004


@pytest.mark.filterwarnings("ignore:The surface overshoots")
@both_modes
@pytest.mark.parametrize("kernel", SCALE_FREE + SHAPED)
@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(2, 3), st.sampled_from([None, 2]), st.sampled_from([0, 0.3, "each"]))
def test_equals_scipy(kernel, k, seed, columns, degree, smoothing):
    random = np.random.default_rng(seed)
    X, queries = random.uniform(0, 7, (25, columns)), random.uniform(-1, 8, (9, columns))
    y, smoothing = np.sin(X[:, :2]), random.choice([0, 0.1, 2], 25) if smoothing == "each" else smoothing
    options = {"kernel": kernel, "epsilon": 1.5, "degree": degree, "smoothing": smoothing}
    expected = RBFInterpolator(X, y, neighbors=k, **options)(queries)
    assert_allclose(RBFInterpolant(n_neighbors=k, **options).fit(X, y).predict(queries), expected, atol=1e-8)


@both_modes
@pytest.mark.parametrize("kernel", ["linear", "thin_plate_spline", "gaussian"])
def test_no_tail_equals_scipy(kernel, k):
    (X, y), queries = surface(30), surface(9, seed=1)[0]
    expected = RBFInterpolator(X, y + 5, neighbors=k, kernel=kernel, epsilon=4, degree=-1)(queries)
    model = RBFInterpolant(kernel, epsilon=4, degree=-1, n_neighbors=k).fit(X, y + 5)
    assert_allclose(model.predict(queries), expected, atol=1e-8)


def test_weights_and_repeats_divide_the_smoothing():
    (X, y), weights = surface(30), np.linspace(0.5, 3, 30)
    X[:5] = X[5]
    expected = RBFInterpolator(X, y, smoothing=0.01 / weights)(X)
    assert_allclose(RBFInterpolant(smoothing=0.01).fit(X, y, weights).predict(X), expected, atol=1e-10)


@strict
@both_modes
@pytest.mark.parametrize("kernel", SHAPED)
def test_automatic_epsilon_is_near_the_best(kernel, k):
    (X, y), test = surface(150), surface(400, seed=1)
    model = RBFInterpolant(kernel, n_neighbors=k).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-9)
    assert rms(model, *test) < rms(RBFInterpolant(kernel, epsilon=3 * model.epsilon_, n_neighbors=k).fit(X, y), *test)
    assert rms(model, *test) < rms(RBFInterpolant(n_neighbors=k).fit(X, y), *test) / 2


@strict
def test_automatic_epsilon_on_many_sites():
    assert rms(RBFInterpolant("multiquadric").fit(*surface(1300)), *surface(400, seed=1)) < 1e-4


@strict
@pytest.mark.parametrize(("kernel", "k"), [("thin_plate_spline", None), ("cubic", 40), ("gaussian", None)])
def test_automatic_smoothing_removes_noise(kernel, k):
    X, y = surface(300)
    model = RBFInterpolant(kernel, smoothing="auto", n_neighbors=k)
    model.fit(1e6 * X, y + np.random.default_rng(1).normal(0, 0.2, 300))
    assert rms(model, 1e6 * X, y) < 0.08


@strict
@both_modes
@pytest.mark.parametrize("kernel", ["thin_plate_spline", "quintic", "multiquadric"])
@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1e3, 1.7e9)])
def test_units_do_not_matter(unit, offset, kernel, k):
    (X, y), queries, model = surface(40), surface(20, seed=1)[0], RBFInterpolant(kernel, n_neighbors=k)
    expected = model.fit(X, y).predict(queries)
    model.fit(X * unit + offset, y * unit + offset)
    assert_allclose((model.predict(queries * unit + offset) - offset) / unit, expected, atol=1e-7)


@strict
@both_modes
def test_polynomials_are_reproduced_in_columns_of_any_scale(k):
    X, queries = (surface(30, seed)[0] for seed in (0, 1))
    units, quadratic = np.array([1e3, 1e-6]), lambda X: 1 + X[:, 0] - 2 * X[:, 0] * X[:, 1] + 3 * X[:, 1] ** 2
    model = RBFInterpolant("linear", degree=2, n_neighbors=k).fit(X * units, quadratic(X))
    assert_allclose(model.predict(queries * units), quadratic(queries), atol=1e-9)


@strict
@both_modes
@pytest.mark.parametrize("kernel", SCALE_FREE + SHAPED)
def test_repeated_sites(kernel, k):
    model = RBFInterpolant(kernel, n_neighbors=k).fit([[0], [1], [1], [2], [3]], [0, 1, 3, 4, 6])
    assert_allclose(model.predict([[1], [3]]), [2, 6])
    assert_allclose(model.fit([[4, 4]] * 3, [1, 2, 6]).predict([[4, 4], [0, 9]]), 3)


@both_modes
@pytest.mark.parametrize("kernel", ["thin_plate_spline", "cubic", "gaussian"])
@pytest.mark.parametrize("gap", [1e-13, 1e-9, 1e-6, 1e-4])
def test_nearly_repeated_sites_never_blow_up_silently(gap, kernel, k):
    x, y = np.append(np.linspace(0, 1, 11), 0.5 + gap)[:, None], np.append(np.full(11, 3.0), 11)
    model = RBFInterpolant(kernel, epsilon=5, n_neighbors=k)
    with pytest.warns(UserWarning, match="Row 5 nearly repeats|regularised|overshoots"):
        found = model.fit(x, y).predict([[0.5], [0.45]])
    assert 2.99 < found[0] < 7.5
    if gap == 1e-13:
        assert_allclose(found[0], 7)


@pytest.mark.parametrize("k", [None, 25])
def test_flat_gaussian_is_regularised(k):
    x, between = np.linspace(0, 1, 25)[:, None], np.linspace(0, 1, 97)[:, None]
    with pytest.warns(UserWarning, match="ill-conditioned, and was regularised.*larger epsilon"):
        found = RBFInterpolant("gaussian", epsilon=1, n_neighbors=k).fit(x, np.abs(x[:, 0] - 0.5)).predict(between)
    assert_allclose(found, np.abs(between[:, 0] - 0.5), atol=0.06)


@strict
@both_modes
@pytest.mark.parametrize("kernel", ["thin_plate_spline", "quintic"])
@pytest.mark.parametrize("angle", [0, 0.3, np.pi / 2 - 1e-3])
def test_sites_on_a_line_give_no_slope_across_it(angle, kernel, k):
    along, across = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
    t, start = np.linspace(0, 20, 21), np.array([5e5, 5.4e6])
    model = RBFInterpolant(kernel, n_neighbors=k).fit(start + np.outer(t, along), np.sin(t / 2))
    line = RBFInterpolant(kernel, n_neighbors=k).fit(t[:, None], np.sin(t / 2))
    on, left, right = model.predict(start + 7.3 * along + np.outer([0, 1, -1], across))
    assert_allclose([on, left], [line.predict([[7.3]])[0], right], atol=1e-6)


@strict
@both_modes
def test_sites_on_a_circle_support_no_full_quadratic(k):
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    X = np.column_stack([np.cos(angles), np.sin(angles)])
    assert_allclose(RBFInterpolant("quintic", n_neighbors=k).fit(X, X[:, 0]).predict([[0.3, 0.2]]), 0.3, atol=1e-9)


@strict
@both_modes
def test_extrapolation_is_not_called_overshoot(k):
    X = surface(30)[0]
    assert_allclose(RBFInterpolant(n_neighbors=k).fit(X, X[:, 0]).predict([[50, 0]]), 50)


def test_too_large_a_global_fit_is_refused():
    with pytest.raises(ValueError, match=r"200,000 sites needs 320\.0 GB.*n_neighbors"):
        RBFInterpolant(n_neighbors=None).fit(*surface(200_000))


@strict
def test_local_answers_do_not_depend_on_batch_or_threads():
    (X, y), (queries, truth) = surface(3000), surface(1500, seed=1)
    model = RBFInterpolant(n_neighbors=30).fit(X, y)
    assert rms(model, queries, truth) < 1e-3
    assert_array_equal(
        RBFInterpolant(n_neighbors=30, n_jobs=1).fit(X, y).predict(queries[:7]), model.predict(queries)[:7]
    )
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(queries), model.predict(queries))


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, [1, np.nan, 3], "NaN at row 1"),
        ({"kernel": "thin_plate"}, [1, 2, 3], "Did you mean 'thin_plate_spline'"),
        ({"epsilon": 0}, [1, 2, 3], "epsilon must be a positive"),
        ({"degree": -2}, [1, 2, 3], "at least -1"),
        ({"degree": 50}, [1, 2, 3], "more than 2,000 terms"),
        ({"smoothing": -1}, [1, 2, 3], "non-negative"),
        ({"smoothing": [1, 2]}, [1, 2, 3], r"or 3; got shape \(2,\)"),
        ({"n_neighbors": 0}, [1, 2, 3], "n_neighbors must be an integer"),
    ],
)
def test_bad_input(settings, y, message):
    with pytest.raises(ValueError, match=message):
        RBFInterpolant(**settings).fit(np.eye(3), y)


@both_modes
@pytest.mark.parametrize("kernel", ["cubic", "gaussian"])
def test_saved_state(kernel, k):
    (X, y), queries = surface(30), surface(9, seed=1)[0]
    model = RBFInterpolant(kernel, smoothing="auto", n_neighbors=k).fit(X, y)
    copy = RBFInterpolant(**model.get_params())
    copy.n_features_in_ = 2
    copy._restore(model._export())
    assert_array_equal(copy.predict(queries), model.predict(queries))
    key = "values" if k else "coefficients"
    with pytest.raises(ValueError, match=key):
        copy._restore(model._export() | {key: np.zeros((29, 1))})


@both_modes
def test_axes_of_unlike_scale_get_a_warning_and_an_option_that_scales(k):
    X, queries = np.split(np.random.default_rng(0).random((300, 2)), [200])
    y, units = np.sin(3 * X).sum(axis=1), [1e6, 1]
    with pytest.warns(
        UserWarning, match="Scale the columns, or set standardize=True|overshoots|ill-conditioned"
    ) as said:
        RBFInterpolant(n_neighbors=k).fit(X * units, y)
    assert "standardize=True" in str(said[0].message)
    model = pickle.loads(pickle.dumps(RBFInterpolant(n_neighbors=k, standardize=True).fit(X * units, y)))
    assert rms(model, queries * units, np.sin(3 * queries).sum(axis=1)) < 0.01
    by_hand = RBFInterpolant(n_neighbors=k).fit(X / X.std(axis=0), y)
    assert_allclose(model.predict(queries * units), by_hand.predict(queries / X.std(axis=0)), atol=1e-9)
    assert_allclose(np.sort(model.centers_, axis=0), np.sort(X * units, axis=0))


@strict
def test_a_long_narrow_survey_in_one_unit_gets_no_warning():
    X = np.random.default_rng(0).random((200, 2)) * [30, 1]
    assert_array_equal(RBFInterpolant().fit(X, np.sin(X[:, 0]) + np.sin(X[:, 1])).scales_, 1)


@both_modes
@pytest.mark.parametrize("smoothing", [0, 0.01])
def test_none_predicts_each_row_as_a_refit_without_it_would(smoothing, k):
    (X, y), weights = surface(24), np.arange(24.0) % 5
    X[20:] = X[[1, 1, 2, 3]]
    model = RBFInterpolant(smoothing=smoothing, n_neighbors=k)
    refits = [model.fit(X, y, weights * (np.arange(24) != row)).predict(X[[row]])[0] for row in range(24)]
    assert_allclose(pickle.loads(pickle.dumps(model.fit(X, y, weights))).predict(None), refits, atol=1e-8)
