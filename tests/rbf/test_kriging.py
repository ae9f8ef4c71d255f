import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pykrige import OrdinaryKriging, OrdinaryKriging3D, UniversalKriging
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Matern
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin
from nearkin import KrigingRegressor

GIVEN = {"nugget": 0.1, "partial_sill": 2.0, "range": 0.6}
PYKRIGE = {"nugget": 0.1, "psill": 2.0, "range": 0.6}
CORRELATIONS = {
    "exponential": lambda h: np.exp(-3 * h),
    "spherical": lambda h: np.where(h < 1, 1 - 1.5 * h + 0.5 * h**3, 0),
    "gaussian": lambda h: np.exp(-((7 * h / 4) ** 2)),
    "matern": lambda h: (1 + 4.749031386 * h) * np.exp(-4.749031386 * h),
}
both_modes = pytest.mark.parametrize("k", [None, 9])


def survey(rows=40, seed=0, columns=2):
    random = np.random.default_rng(seed)
    X = random.random((rows, columns))
    return X, np.sin(5 * X[:, 0]) + X[:, -1] + random.normal(0, 0.2, rows), random.uniform(-0.1, 1.1, (13, columns))


def field(points, model, nugget, reach, random):
    covariances = CORRELATIONS[model](cdist(points, points) / reach) + nugget * np.eye(len(points))
    return np.linalg.cholesky(covariances) @ random.normal(size=len(points))


def textbook(X, y, query, model, trend, trend_at_query):
    """Generalised least squares for the trend, then simple kriging of its residuals."""
    K = 2.0 * CORRELATIONS[model](cdist(X, X) / 0.6) + 0.1 * np.eye(len(X))
    k, inverse = 2.0 * CORRELATIONS[model](cdist(X, [query])[:, 0] / 0.6), np.linalg.inv(K)
    spread = np.linalg.inv(trend.T @ inverse @ trend)
    slopes, left = spread @ trend.T @ inverse @ y, trend_at_query - trend.T @ inverse @ k
    return trend_at_query @ slopes + k @ inverse @ (y - trend @ slopes), 2.1 - k @ inverse @ k + left @ spread @ left


def assert_kriged(found, expected):
    assert_allclose(found[0], expected[0], rtol=0, atol=1e-9)
    assert_allclose(found[1] ** 2, expected[1], rtol=0, atol=1e-9)


@both_modes
@pytest.mark.parametrize("anisotropy", [None, (2.5, 30)])
@pytest.mark.parametrize("model", ["exponential", "spherical", "gaussian"])
def test_ordinary_kriging_equals_pykrige(model, anisotropy, k):
    (X, y, queries), (ratio, angle) = survey(), anisotropy or (1, 0)
    ours = KrigingRegressor(model, **GIVEN, anisotropy=anisotropy, n_neighbors=k).fit(X, y)
    theirs = OrdinaryKriging(*X.T, y, model, PYKRIGE, anisotropy_scaling=ratio, anisotropy_angle=angle)
    assert_kriged(ours.predict(queries, True), theirs.execute("points", *queries.T, backend="loop", n_closest_points=k))
    assert_array_equal(ours.predict(queries), ours.predict(queries, True)[0])


def test_universal_kriging_equals_pykrige():
    X, y, queries = survey()
    ours = KrigingRegressor("spherical", **GIVEN, degree=1).fit(X, y, X[:, 0] ** 3)
    drift = {"drift_terms": ["regional_linear", "specified"], "specified_drift": [X[:, 0] ** 3]}
    theirs = UniversalKriging(*X.T, y, "spherical", PYKRIGE, **drift)
    expected = theirs.execute("points", *queries.T, specified_drift_arrays=[queries[:, 0] ** 3])
    assert_kriged(ours.predict(queries, True, queries[:, 0] ** 3), expected)


def test_three_columns_equal_pykrige():
    X, y, queries = survey(columns=3)
    ours = KrigingRegressor("exponential", **GIVEN, anisotropy=(2, 40, 5)).fit(X, y)
    shape = {"anisotropy_scaling_y": 2, "anisotropy_scaling_z": 5, "anisotropy_angle_z": 40}
    expected = OrdinaryKriging3D(*X.T, y, "exponential", PYKRIGE, **shape).execute("points", *queries.T)
    assert_kriged(ours.predict(queries, True), expected)


@both_modes
@pytest.mark.parametrize("model", ["exponential", "spherical", "gaussian"])
def test_great_circles_equal_pykrige_across_the_date_line(model, k):
    X, y, queries = survey()
    X, queries = ((each * 40 + [30, 160] + 180) % 360 - 180 for each in (X, queries))
    reach = np.radians(25) * 6371.0088
    ours = KrigingRegressor(model, **GIVEN | {"range": reach}, metric="great_circle", n_neighbors=k).fit(X, y)
    theirs = OrdinaryKriging(X[:, 1], X[:, 0], y, model, PYKRIGE | {"range": 25}, coordinates_type="geographic")
    expected = theirs.execute("points", queries[:, 1], queries[:, 0], backend="loop", n_closest_points=k)
    assert_kriged(ours.predict(queries, True), expected)


def test_a_smooth_variogram_that_spans_the_globe_is_still_a_covariance():
    X, y, _ = survey(150)
    X = (X - 0.5) * [170, 360]
    model = KrigingRegressor("gaussian", nugget=1e-4, partial_sill=1, range=30_000, metric="great_circle").fit(X, y)
    assert (model.predict(None, True)[1] > 1.001e-2).all()


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_matern_is_scikit_learns_and_has_the_exponentials_correlation_at_its_range(smoothness):
    model = KrigingRegressor("matern", **GIVEN, smoothness=smoothness).fit(*survey()[:2])
    distances = np.linspace(0, 1, 6)
    length = 0.6 * np.sqrt(2 * smoothness) / {0.5: 3, 1.5: 4.749031386, 2.5: 5.924462619}[smoothness]
    assert_allclose(
        model.semivariance(distances), 2.1 - 2 * Matern(length, nu=smoothness)([[0]], distances[:, None])[0]
    )
    assert model.semivariance(0.6) == pytest.approx(2.1 - 2 * np.exp(-3))


@given(st.integers(0, 10**6), st.sampled_from(list(CORRELATIONS)), st.sampled_from([None, 12, 17]), st.integers(0, 2))
def test_any_trend_equals_the_textbook(seed, name, k, degree):
    X, y, queries = survey(25, seed)
    covariates = [np.cos(9 * each[:, 0] * each[:, 1] + 7 * each[:, 1]) for each in (X, queries)]
    model = KrigingRegressor(name, **GIVEN, degree=degree, n_neighbors=k).fit(X, y, covariates[0])
    powers = [(a, b) for a in range(degree + 1) for b in range(degree + 1 - a)]
    trend, at_queries = (
        np.column_stack([own, *(np.prod((points - 0.5) ** power, axis=1) for power in powers)])
        for points, own in zip((X, queries), covariates, strict=True)
    )
    nearest = cdist(queries, X).argsort(axis=1)[:, :k]
    expected = [
        textbook(X[rows], y[rows], queries[at], name, trend[rows], at_queries[at]) for at, rows in enumerate(nearest)
    ]
    values, errors = model.predict(queries, True, covariates[1])
    assert_allclose(np.column_stack([values, errors**2]), expected, rtol=1e-7, atol=1e-8)


def test_repeated_sites_count_as_separate_measurements():
    X, y, queries = survey()
    X[30:], queries[0] = X[[0, 0, 0, 1, 2, 3, 4, 5, 5, 6]], X[0]
    expected = [textbook(X, y, query, "matern", np.ones((40, 1)), np.ones(1)) for query in queries]
    assert_kriged(KrigingRegressor("matern", **GIVEN).fit(X, y).predict(queries, True), np.transpose(expected))


@both_modes
@pytest.mark.parametrize("nugget", [0, 0.1])
def test_leave_one_out_equals_refits(nugget, k):
    X, y, _ = survey(24)
    covariates = np.column_stack([np.cos(7 * X[:, 1]), np.arange(24) == 9])  # One row alone supports the second.
    X[20:], covariates[20:23] = X[[0, 0, 1, 2]], covariates[[0, 0, 1]]
    model = KrigingRegressor("spherical", **GIVEN | {"nugget": nugget}, anisotropy=(2, 10), n_neighbors=k)
    if not nugget:
        X[23] += 0.05
    refits = [
        clone(model)
        .fit(*(np.delete(each, row, 0) for each in (X, y, covariates)))
        .predict(X[[row]], True, covariates[[row]])
        for row in range(24)
    ]
    values, errors = np.array(refits)[:, :, 0].T
    assert_kriged(model.fit(X, y, covariates).predict(None, True), (values, errors**2))


def test_a_search_scores_each_setting_from_one_fit_and_leaves_copies_out_together():
    (X, y, _), model = survey(16), KrigingRegressor("spherical", **GIVEN)
    search = nearkin.LeaveOneOutSearch(model, {"degree": [0, 1]}, scoring="neg_mean_squared_error")
    for rows, fit_params in [(np.arange(16), {"covariates": X[:, 0] ** 2}), (np.arange(32) // 2, {})]:
        scores = search.fit(X[rows], y[rows], **fit_params).cv_results_["mean_test_score"]
        halved = clone(model).set_params(nugget=0.1 * 16 / len(rows))  # Two copies weigh as one with half the noise.
        errors = [halved.set_params(degree=degree).fit(X, y, **fit_params).predict(None) - y for degree in (0, 1)]
        assert_allclose(scores, -np.mean(np.square(errors), axis=1))


@both_modes
def test_an_explanation_lists_weights_that_give_the_prediction(k):
    X, y, queries = survey()
    model = KrigingRegressor("matern", **GIVEN, anisotropy=(2, 45), degree=1, n_neighbors=k).fit(X, y, X[:, 0] ** 2)
    explanation = model.explain(queries, queries[:, 0] ** 2)
    rows = explanation.to_frame()
    assert len(rows) == 13 * (k or 40)
    assert_allclose(rows["distance"], cdist(queries, X)[rows["query"], rows["id"]])
    assert_array_equal(rows["target"], y[rows["id"]])
    # The weights reproduce each term of the trend, and the prediction.
    for at_sites, expected in [(1, 1), (X[rows["id"], 1], queries[:, 1]), (rows["target"], explanation.predictions)]:
        assert_allclose(np.bincount(rows["query"], rows["weight"] * at_sites), expected, atol=1e-10)


@pytest.mark.parametrize(("root_distance", "limit"), [(False, 0.40), (True, 0.385)])
def test_defaults_match_the_textbook_on_meuse(shared, root_distance, limit):
    meuse = pd.read_csv(shared / "data" / "meuse.csv")
    y, covariates = np.log(meuse["zinc"]), np.sqrt(meuse[["dist"]]) if root_distance else None
    model = KrigingRegressor().fit(meuse[["x", "y"]], y, covariates)
    assert np.sqrt(np.mean((model.predict(None) - y) ** 2)) < limit
    assert model.partial_sill_ < 2.5 * y.var()


@pytest.mark.parametrize(("rows", "k", "fields"), [(15, None, 48), (100, None, 4), (500, 24, 1)])
def test_intervals_cover_simulated_fields(rows, k, fields):
    random, covered = np.random.default_rng(0), []
    for at in range(fields):
        X = random.random((rows + 400, 2))
        y = field(X, list(CORRELATIONS)[at % 4], [0.02, 0.3, 0.1][at % 3], 0.4, random)
        low, high = KrigingRegressor(n_neighbors=k).fit(X[:rows], y[:rows]).predict_interval(X[rows:]).T
        covered.append((low < y[rows:]) & (y[rows:] < high))
    assert 0.86 < np.mean(covered) < 0.94


def test_the_variogram_and_its_anisotropy_are_recovered():
    random = np.random.default_rng(1)
    X, (cosine, sine) = random.random((600, 2)), (np.cos(np.pi / 6), np.sin(np.pi / 6))
    y = field(X @ [[cosine, -4 * sine], [sine, 4 * cosine]], "gaussian", 0.1, 0.4, random)
    model = KrigingRegressor().fit(X, y)
    assert model.variogram_ == "gaussian"
    assert_allclose([model.nugget_, model.partial_sill_, model.range_, *model.anisotropy_], [0.1, 1, 0.4, 4, 30], 0.3)
    assert KrigingRegressor("gaussian").fit(X[:200], field(X[:200], "gaussian", 0.1, 0.4, random)).anisotropy_ is None


@pytest.mark.parametrize(
    "fixed", [{"nugget": 0.04}, {"nugget": 0}, {"partial_sill": 0.7}, {"partial_sill": 0}, {"range": 0.5}]
)
def test_what_is_given_stays_and_the_rest_is_fitted(fixed):
    X, y, _ = survey(80)
    model, ((name, value),) = KrigingRegressor("exponential", **fixed).fit(X, y), fixed.items()
    assert getattr(model, f"{name}_") == value
    values, errors = model.predict(None, True)
    assert np.std((values - y) / errors) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("stretch", "offset", "unit"), [(1e-150, 0, 1e100), (1e150, 0, 1e-100), (1e3, 1.7e9, 1)])
def test_units_do_not_matter(stretch, offset, unit):
    X, y, queries = survey()
    expected = KrigingRegressor("matern").fit(X, y).predict(queries, True)
    found = KrigingRegressor("matern").fit(X * stretch + offset, y * unit).predict(queries * stretch + offset, True)
    assert_allclose(np.divide(found, unit), expected, atol=1e-5)


def test_axes_of_unlike_scale_are_found_as_anisotropy():
    X, _, queries = survey(100)
    model = KrigingRegressor("matern").fit(X * [1e6, 1], np.sin(3 * X).sum(axis=1))
    assert_allclose(model.predict(queries * [1e6, 1]), np.sin(3 * queries).sum(axis=1), atol=0.15)


@both_modes
@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("case", ["constant", "plane", "line", "copies", "one place", "near repeats"])
@pytest.mark.filterwarnings("error")
def test_degenerate_surveys_give_sound_answers(case, degree, k):
    X, y, queries = survey(20)
    X, y = {
        "constant": (X, 0 * y + 7),
        "plane": (X, X @ [1, 2]),
        "line": (X[:, [0, 0]] * [1, 2], y),
        "copies": (np.tile(X, (2, 1)), np.tile(y, 2)),
        "one place": (0 * X + 3, y),
        "near repeats": (np.vstack([X, X + 1e-13]), np.append(y, y + 0.3)),
    }[case]
    model = KrigingRegressor("auto" if k and degree else "gaussian", degree=degree, n_neighbors=k).fit(X, y)
    for values, errors in (model.predict(queries, True), model.predict(None, True)):
        assert (np.abs(values - y.mean()) <= 3 * np.ptp(y)).all()
        assert ((errors >= 0) & (errors <= 5 * np.ptp(y))).all()
    assert case in ("constant", "plane") or model.predict(queries, True)[1].min() > 0.05


@both_modes
def test_without_a_nugget_the_map_passes_through_the_data(k):
    X, y, _ = survey()
    X[-1] = X[0]
    values, errors = KrigingRegressor("exponential", nugget=0, n_neighbors=k).fit(X, y).predict(X, True)
    assert_allclose(values, [(y[0] + y[-1]) / 2, *y[1:-1], (y[0] + y[-1]) / 2], atol=1e-10)
    assert_allclose(errors, 0, atol=1e-6)


@pytest.mark.parametrize("k", [None, 30])
def test_a_singular_system_is_regularised_with_a_warning(k):
    X, y, queries = survey(80)
    with pytest.warns(UserWarning, match="give the variogram a nugget"):
        found = (
            KrigingRegressor("gaussian", nugget=0, partial_sill=1, range=9, n_neighbors=k)
            .fit(X, y)
            .predict(queries, True)
        )
    assert np.abs(found).max() < 10


def test_covariates_may_be_categories_and_are_matched_by_name():
    X, y, _ = survey()
    table = pd.DataFrame({"wet": X[:, 0] ** 2, "soil": np.tile(["peat", "clay", "sand", "clay"], 10)})
    numbers = np.column_stack([table["wet"], table["soil"] == "clay", table["soil"] == "sand"])
    model = KrigingRegressor("spherical", **GIVEN)
    expected = clone(model).fit(X, y, numbers).predict(X + 0.1, True, numbers)
    asked = pl.DataFrame({"other": y, "soil": table["soil"].tolist(), "wet": table["wet"].to_numpy()})
    assert_allclose(model.fit(X, y, table).predict(X + 0.1, True, asked), expected)
    for covariates, message in [
        (None, "fitted with 2 covariates, but got 0"),
        (table[:3], "has 3 rows, but X has 40"),
        (table[["wet"]], "no column 'soil'"),
        (table.replace("sand", "rock"), "Row 2, column 'soil' holds 'rock', a level that no site has"),
        (table.assign(wet=table["wet"].where(table.index != 5)), "missing at row 5, column 'wet'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(X, covariates=covariates)


def test_the_empirical_variogram_is_matherons():
    model = KrigingRegressor("spherical", **GIVEN).fit(np.arange(5)[:, None], [0, 1, 3, 6, 10])
    assert_allclose(model.empirical_variogram(4), [[1, 30 / 8, 4], [2, 83 / 6, 3]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variogram": "spheric"}, "Did you mean 'spherical'"),
        ({"nugget": -1}, "non-negative"),
        ({"range": 0}, "positive"),
        ({"smoothness": 1}, "0.5, 1.5 or 2.5"),
        ({"anisotropy": 2}, r"\(ratio, angle\)"),
        ({"target_scale": "log"}, "not negative, but row"),
        ({"degree": 9}, "n_samples=40 with a trend of 55 terms"),
        ({"degree": 10**9}, "over 200 terms"),
        ({"max_sites": 30, "n_neighbors": None}, "Set n_neighbors"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        KrigingRegressor(**settings).fit(*survey()[:2])


def test_leave_one_out_takes_only_the_training_rows_own_covariates():
    X, y, _ = survey()
    model = KrigingRegressor("spherical", **GIVEN).fit(X, y, X[:, 0] ** 2)
    assert_array_equal(model.predict(None, covariates=X[:, 0] ** 2), model.predict(None))
    with pytest.raises(ValueError, match="their own covariates"):
        model.predict(None, covariates=X[:, 1])


@pytest.mark.parametrize(
    "settings", [{"anisotropy": (2, 20), "degree": 1}, {"metric": "great_circle", "n_neighbors": 9}]
)
def test_a_saved_or_pickled_model_answers_alike(settings, tmp_path):
    X, y, _ = survey()
    covariates = pd.DataFrame({"wet": X[:, 0] ** 2, "soil": ["peat", "clay"] * 20, "flat": 1})
    model = KrigingRegressor("matern", **settings).fit(X, y, covariates)
    nearkin.save(model, tmp_path / "a.nearkin")
    for copy in (nearkin.load(tmp_path / "a.nearkin"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(X + 0.1, True, covariates), model.predict(X + 0.1, True, covariates))
        assert_array_equal(copy.predict(None), model.predict(None))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@parametrize_with_checks([KrigingRegressor("exponential", range=10.0)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_intervals_stop_at_zero_for_amounts_that_are_not_skewed():
    random = np.random.default_rng(0)
    sites, queries, amounts = random.random((60, 2)), random.random((50, 2)), random.uniform(0.1, 3, 60)
    amounts += 6 * sites[:, 0]
    auto, linear = (KrigingRegressor(target_scale=scale).fit(sites, amounts) for scale in ("auto", "linear"))
    unbounded = linear.predict_interval(queries, 0.99)
    assert auto.target_scale_ == "linear" and unbounded.min() < 0
    np.testing.assert_allclose(auto.predict_interval(queries, 0.99), np.maximum(unbounded, 0))
