import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import RBFNetworkRegressor

PLACEMENTS = ["kmeans", "grid", "instances", "em", "greedy"]


def activations(X, centers, widths, normalize=False):
    values = np.exp(-cdist(X, centers, "sqeuclidean") / (2 * np.square(widths)))
    return values / values.sum(axis=1, keepdims=True) if normalize else values


def hills(rows, seed=0, noise=0.05):
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (rows, 2))
    return X, np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + noise * random.normal(size=rows)


def rms(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.mark.slow
@parametrize_with_checks([RBFNetworkRegressor()])
def test_contract(estimator, check):
    check(estimator)


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 11), st.booleans(), st.sampled_from([1e-3, 2.0]))
def test_equals_ridge_on_the_formula(seed, columns, units, normalize, alpha):
    random = np.random.default_rng(seed)
    X, y, weights = random.normal(size=(37, columns)), random.normal(size=(37, 2)), random.uniform(0, 9, 37)
    centers, widths = random.normal(size=(units, columns)), random.uniform(0.7, 2, units)
    model = RBFNetworkRegressor(centers=centers, width=widths, alpha=alpha, normalize=normalize).fit(X, y, weights)
    features = activations(X, centers, widths, normalize)
    expected = Ridge(alpha, solver="svd").fit(features, y, weights)
    assert_allclose(model.transform(X), features, rtol=1e-12)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7, atol=1e-9)
    assert_allclose(model.predict(X), expected.predict(features), atol=1e-9)


def test_no_ridge_keeps_weak_directions():
    x = np.linspace(0, 1, 40)[:, None]
    features = activations(x, x[::3], 0.3)
    y = np.abs(x[:, 0] - 0.4)
    design = np.column_stack([np.ones(40), features])
    assert np.linalg.cond(design) > 1e9
    model = RBFNetworkRegressor(centers=x[::3], width=0.3, alpha=0).fit(x, y)
    assert_allclose(model.predict(x), design @ np.linalg.lstsq(design, y, rcond=1e-15)[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_franke_with_fifty_units(shared, seed):
    nodes, grid = pd.read_csv(shared / "data/franke100.csv"), pd.read_csv(shared / "reference/franke_grid.csv")
    model = RBFNetworkRegressor(50, random_state=seed).fit(nodes[["x", "y"]], nodes["f1"])
    assert rms(model, grid[["x", "y"]], grid["f1"]) <= 0.012


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("centers", PLACEMENTS)
def test_every_placement_learns_and_repeats(centers, normalize):
    X, y = hills(400)
    settings = {"centers": centers, "normalize": normalize, "random_state": 3}
    model = RBFNetworkRegressor(40, **settings).fit(X, y)
    assert model.centers_.shape == (40, 2)
    assert rms(model, *hills(500, seed=1, noise=0)) < 0.05
    assert_allclose(model.transform(X), activations(X, model.centers_, model.widths_, normalize), atol=1e-12)
    reversed_rows = RBFNetworkRegressor(40, **settings, n_jobs=1).fit(X[::-1], y[::-1])
    assert_allclose(reversed_rows.predict(X), model.predict(X), rtol=0, atol=1e-9)
    assert_array_equal(RBFNetworkRegressor(40, **settings).fit(X, y).coef_, model.coef_)
    if centers in ("instances", "greedy"):
        assert len(np.unique(model.centers_, axis=0)) == 40
        assert not cdist(model.centers_, X).min(axis=1).any()


def test_grid_and_spacing():
    model = RBFNetworkRegressor(9, centers="grid", width="spacing").fit([[0, 10], [4, 14], [1, 11]], [1, 2, 3])
    assert_array_equal(model.centers_, [[a, b] for a in (0, 2, 4) for b in (10, 12, 14)])
    assert_allclose(model.widths_, 2)
    model = RBFNetworkRegressor(centers=[[0], [1], [8]], width="spacing").fit([[0], [5]], [1, 2])
    assert_allclose(model.widths_**2, [(1 + 64) / 2, (1 + 49) / 2, (49 + 64) / 2])


def test_em_finds_means_and_deviations():
    random = np.random.default_rng(0)
    X = np.vstack([random.normal(0, 0.3, (1500, 2)), random.normal(4, 1.5, (1500, 2))])
    model = RBFNetworkRegressor(2, centers="em", width="em", random_state=0).fit(X, X[:, 0])
    order = np.argsort(model.widths_)
    assert_allclose(model.centers_[order], [[0, 0], [4, 4]], atol=0.1)
    assert_allclose(model.widths_[order], [0.3, 1.5], rtol=0.05)


def test_greedy_equals_trying_every_candidate():
    X, y = hills(40)
    features, chosen = activations(X, X, 0.8), []

    def objective(units):
        ridge = Ridge(0.1).fit(features[:, units], y)
        return np.square(y - ridge.predict(features[:, units])).sum() + 0.1 * np.square(ridge.coef_).sum()

    for _ in range(5):
        chosen.append(min(set(range(40)) - set(chosen), key=lambda unit: objective([*chosen, unit])))
    assert_array_equal(RBFNetworkRegressor(5, centers="greedy", width=0.8, alpha=0.1).fit(X, y).centers_, X[chosen])
    assert 5 < len(RBFNetworkRegressor(centers="greedy", random_state=0).fit(*hills(400)).centers_) < 60


def test_per_unit_widths_follow_the_density():
    random = np.random.default_rng(0)
    x = random.lognormal(0, 1.5, (600, 1))
    y = np.sin(2 * np.log(x[:, 0]))
    shared, auto = (
        RBFNetworkRegressor(40, centers="instances", width=width, random_state=0).fit(x, y)
        for width in ("shared", "auto")
    )
    assert np.ptp(shared.widths_) == 0
    assert auto.widths_.max() > 10 * auto.widths_.min()
    assert rms(auto, x, y) < rms(shared, x, y)


@pytest.mark.parametrize("normalize", [False, True])
def test_refinement_recovers_the_true_units(normalize):
    X = np.random.default_rng(0).uniform(-2, 2, (300, 2))
    centers, widths = np.array([[-1.0, 0.5], [0.8, -0.3], [0.2, 1.2]]), np.array([0.5, 0.9, 0.7])
    y = activations(X, centers, widths, normalize) @ [2, -3, 1]
    settings = {"centers": centers + 0.2, "width": 0.7, "alpha": 1e-9, "normalize": normalize, "random_state": 0}
    assert rms(RBFNetworkRegressor(**settings).fit(X, y), X, y) > 0.1
    model = RBFNetworkRegressor(**settings, refine_iterations=200).fit(X, y)
    assert rms(model, X, y) < 1e-3
    if not normalize:
        assert_allclose(model.centers_, centers, atol=1e-3)
        assert_allclose(model.widths_, widths, atol=1e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1.7e9)])
def test_units_do_not_matter(unit, offset):
    X, y = hills(200)
    expected = RBFNetworkRegressor(30, random_state=0).fit(X, y).predict(X)
    model = RBFNetworkRegressor(30, random_state=0).fit(X * unit + offset, y * unit + offset, np.full(200, unit))
    assert_allclose((model.predict(X * unit + offset) - offset) / unit, expected, atol=1e-4)


def test_columns_in_different_units_are_standardised():
    (X, y), (new, truth), units = hills(300), hills(300, seed=1, noise=0), np.array([1e-3, 1e4])
    model = RBFNetworkRegressor(40, random_state=0).fit(X * units, y)
    assert_allclose(model.scales_, (X * units).std(axis=0))
    assert rms(model, new * units, truth) < 0.05
    assert rms(RBFNetworkRegressor(40, standardize=False, random_state=0).fit(X * units, y), new * units, truth) > 0.3


def test_one_wild_value_does_not_silence_its_column():
    (X, y), (new, truth), units = hills(300), hills(300, seed=1, noise=0), np.array([1e4, 1e-3])
    X[0, 0] = 1e6
    assert rms(RBFNetworkRegressor(40, random_state=0).fit(X * units, y), new * units, truth) < 0.05


def test_small_noisy_columns_are_not_magnified():
    X, y = hills(300)
    X = np.hstack([X, np.random.default_rng(1).normal(0, 1e-3, (300, 5))])
    assert_array_equal(RBFNetworkRegressor(40, random_state=0).fit(X, y).scales_, 1)


def test_many_rows_and_concentrated_weights():
    X, y = hills(30_000)
    trusted = np.arange(len(X)) < 400
    model = RBFNetworkRegressor(40, random_state=0).fit(X, np.where(trusted, y, 9), np.where(trusted, 1, 1e-9))
    assert rms(model, *hills(500, seed=1, noise=0)) < 0.05


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("centers", PLACEMENTS)
def test_degenerate_data(centers, normalize):
    model = RBFNetworkRegressor(centers=centers, normalize=normalize, refine_iterations=2, random_state=0)
    assert_allclose(model.fit([[3.0, 1.0]], [7]).predict([[0, 0], [1e300, 0]]), 7)
    assert_allclose(model.fit(np.zeros((8, 2)), np.arange(8)).predict([[0, 0]]), 3.5)
    assert_allclose(model.fit(hills(20)[0], np.full(20, 0.1)).predict([[0, 0]]), 0.1)
    assert np.isfinite(model.fit(*hills(20)).predict([[-1e300, 1e300]])).all()


def test_repeated_sites_and_spare_centers():
    X, y = [[0], [1], [1], [2], [3]], [0, 1, 3, 4, 6]
    with pytest.warns(UserWarning, match="only 4 distinct rows"):
        model = RBFNetworkRegressor(5, width=0.5, alpha=0).fit(X, y)
    assert_allclose(model.predict(X), [0, 2, 2, 4, 6], atol=1e-9)


def test_transform_feeds_a_pipeline():
    X, y = hills(200)
    table = pd.DataFrame(X, columns=["a", "b"])
    pipeline = make_pipeline(RBFNetworkRegressor(30, random_state=0), LinearRegression()).set_output(transform="pandas")
    assert pipeline.fit(table, y).score(table, y) > 0.98
    assert pipeline[0].transform(table).columns[1] == "rbfnetworkregressor1"
    assert isinstance(pipeline[0].predict(table), np.ndarray)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_centers": 4}, "n_centers=4 exceeds the number of rows, n_samples=3"),
        ({"n_centers": 10**9, "centers": "grid"}, "at most 10,000"),
        ({"n_centers": "Auto"}, "Did you mean 'auto'"),
        ({"centers": "k-means"}, "Did you mean 'kmeans'"),
        ({"centers": [[0, 0]]}, r"shape \(units, 3\); got \(1, 2\)"),
        ({"centers": [[0, 0, np.nan]]}, "NaN at row 0, column 2"),
        ({"width": 0}, "width must be a positive"),
        ({"width": "em"}, "needs centers='em'"),
        ({"n_centers": 2, "width": [1, 1, 1]}, r"one value per unit \(2\)"),
        ({"n_centers": 2, "width": [1, -1]}, r"width\[1\]"),
        ({"alpha": -1}, "alpha must be a non-negative"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        RBFNetworkRegressor(**settings).fit(np.eye(3), [1, 2, 3])


def test_nan_target():
    with pytest.raises(ValueError, match="NaN at row 2"):
        RBFNetworkRegressor().fit(np.eye(3), [1, 2, np.nan])


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_saved_state(outputs):
    X, y = hills(50)
    model = RBFNetworkRegressor(8, normalize=True, standardize=True).fit(X, np.multiply.outer(y, np.ones(outputs)))
    copy = RBFNetworkRegressor(**model.get_params())
    copy.n_features_in_ = 2
    copy._restore(model._export())
    assert_array_equal(copy.predict(X), model.predict(X))
    for key, value in {"centers": np.zeros((8, 3)), "widths": np.zeros(8), "coefficients": np.zeros(7)}.items():
        with pytest.raises(ValueError, match=key):
            copy._restore(model._export() | {key: value})
