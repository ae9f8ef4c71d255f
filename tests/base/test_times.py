"""Dates, times and durations as predictors, spans and targets; and the order of rows and of coordinates."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import ClassifierMixin, RegressorMixin

import nearkin
from nearkin import CellWarning, KNeighborsRegressor, LoessRegressor, NearestNeighbors, lowess

DAYS = np.datetime64("2024-01-01") + np.arange(60)
STEPS = np.arange(60.0)
WAVE = np.sin(STEPS / 3)


def public(role):
    found = (getattr(nearkin, name) for name in nearkin.__all__)
    classes = (each for each in found if isinstance(each, type) and each.__module__.startswith("nearkin"))
    return [each for each in classes if issubclass(each, role)]


def copies(model, folder):
    nearkin.save(model, folder / "m.nearkin")
    return model, nearkin.load(folder / "m.nearkin"), pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("stored", [DAYS, DAYS.astype("M8[ns]"), DAYS.tolist(), pd.Series(DAYS), pl.Series(DAYS)])
@pytest.mark.parametrize("asked", [np.array(["2024-01-31"], "M8[ns]"), [datetime.date(2024, 1, 31)], DAYS[30:31]])
def test_lowess_takes_times_in_any_unit(stored, asked):
    assert_allclose(lowess(STEPS, stored, xvals=asked), [30])


@pytest.mark.parametrize("dates", [DAYS, DAYS.astype("M8[ns]"), pd.Series(DAYS).dt.tz_localize("Asia/Tokyo")])
def test_lowess_gives_dates_back_as_dates(dates):
    line = lowess(WAVE[::-1], dates[::-1], 0.3)
    assert list(pd.to_datetime(line[:, 0])) == list(pd.to_datetime(dates))
    assert_allclose(line[:, 1].astype(float), lowess(WAVE, STEPS, 0.3)[:, 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda reach: LoessRegressor(bandwidth=reach),
        lambda reach: nearkin.ShepardRegressor(radius=reach),
        lambda reach: nearkin.RadiusNeighborsRegressor(reach),
    ],
)
def test_a_distance_between_dates_needs_a_unit(make):
    dates = pd.DataFrame({"week": DAYS})
    with pytest.raises(ValueError, match='"6D"'):
        make(6).fit(dates, WAVE)
    expected = make(6).fit(STEPS[:, None], WAVE).predict(STEPS[:, None])
    assert_allclose(make("6D").fit(dates, WAVE).predict(dates), expected, atol=1e-9)


def test_lowess_keeps_the_unit_of_exog_for_numbers():
    assert_array_equal(lowess(WAVE, DAYS, 0.3, delta=pd.Timedelta("5D")), lowess(WAVE, DAYS, 0.3, delta=5))
    assert_array_equal(lowess(DAYS, STEPS, xvals=[30]), DAYS[30:31])
    with pytest.raises(ValueError, match="xvals holds times"):
        lowess(WAVE, STEPS, xvals=DAYS)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"day": DAYS.tolist()}),
        pd.DataFrame({"day": pd.period_range("2024-01-01", periods=60)}),
        pa.table({"day": DAYS}),
        [[day] for day in DAYS.tolist()],
        [[day] for day in DAYS],
        np.array(DAYS.tolist())[:, None],
    ],
)
def test_dates_of_any_type_equal_datetime64(table):
    expected = LoessRegressor(0.3).fit(DAYS[:, None], WAVE).predict(DAYS[:, None])
    assert_array_equal(LoessRegressor(0.3).fit(table, WAVE).predict(table), expected)


@pytest.mark.parametrize("span", [pd.Timedelta("6h"), datetime.timedelta(hours=6), np.timedelta64(360, "m"), "6h"])
def test_a_reach_may_be_a_span_of_time(span, tmp_path):
    hours = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=60, freq="h")})
    expected = LoessRegressor(bandwidth=6).fit(STEPS[:, None], WAVE).predict(STEPS[:, None])
    for model in copies(LoessRegressor(bandwidth=span).fit(hours, WAVE), tmp_path):
        assert_allclose(model.predict(hours), expected, atol=1e-9)
    assert sorted(NearestNeighbors(radius=span).fit(hours).radius_neighbors(hours[:1])[1][0]) == list(range(7))
    with pytest.raises(ValueError, match="one predictor"):
        LoessRegressor(bandwidth=span).fit(hours.assign(size=WAVE), WAVE)


@pytest.mark.parametrize("model", [KNeighborsRegressor(1), nearkin.TableRegressor(1, local_model="mean")])
def test_a_time_without_a_zone_is_read_in_the_fitted_one(model, tmp_path):
    hours = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=60, freq="h", tz="Asia/Tokyo")})
    for each in copies(model.fit(hours, STEPS), tmp_path):
        with pytest.warns(CellWarning, match="Asia/Tokyo") as caught:
            assert each.predict(pd.DataFrame({"at": pd.to_datetime(["2024-01-02"])})) == [24]
        assert caught[0].filename == __file__
        assert each.predict(pd.DataFrame({"at": pd.to_datetime(["2024-01-02"], utc=True)})) == [33]


@pytest.mark.parametrize("kind", public(RegressorMixin))
def test_every_regressor_answers_dates_with_dates(kind, tmp_path):
    X, later = STEPS[::2, None] / 8, np.round(STEPS + 2 * WAVE)[::2]
    seed = {"random_state": 0} if "random_state" in kind().get_params() else {}
    # These are days since 1970.
    plain, dated, dates = kind(**seed).fit(X, later + 19_723), kind(**seed), DAYS[0] + later.astype(int)
    expected = np.datetime64(0, "s") + np.round(plain.predict(X) * 86_400).astype(int)
    for model in copies(dated.fit(X, dates), tmp_path):
        assert_array_equal(model.predict(X), expected)
        assert_allclose(model.score(X, pd.Series(dates.astype("M8[ns]"))), plain.score(X, later + 19_723))
    assert_array_equal(dated.explain(X[:2]).predictions, expected[:2])
    if hasattr(dated, "predict_interval"):
        low, high = dated.predict_interval(X).T
        assert ((low <= expected) & (expected <= high)).all()
    assert dated.fit(X, later).predict(X).dtype == np.float64


@pytest.mark.parametrize(
    ("y", "mean"),
    [
        (pd.Series(pd.to_timedelta(["1h", "2h"])), np.timedelta64(90, "m")),
        ([datetime.time(8), datetime.time(9)], datetime.time(8, 30)),
        (pl.Series([datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)]), np.datetime64("2024-01-02")),
        (pd.Series(pd.date_range("2024", periods=2, tz="Asia/Tokyo")), pd.Timestamp("2024-01-01 12:00+09:00")),
        (["31/01/2024", "02/02/2024"], np.datetime64("2024-02-01")),
        (pd.Series(["$8,000", "$9,000"]), 8500),
    ],
)
def test_targets_come_back_as_they_were_given(y, mean):
    model = KNeighborsRegressor(2).fit([[0], [1]], y)
    assert model.predict([[0]])[0] == mean
    assert model.add([[0], [1]], y).set_params(n_neighbors=4).predict([[0]])[0] == mean


def test_explanations_and_errors_of_dates():
    model = LoessRegressor().fit(STEPS[:, None], DAYS + (np.arange(60) % 3))
    assert set(model.explain([[3]]).to_frame()["target"].to_numpy("M8[D]")) <= set(DAYS)
    plain = LoessRegressor().fit(STEPS[:, None], STEPS + np.arange(60) % 3)
    error = model.predict([[3]], return_std=True)[1] / np.timedelta64(1, "D")
    assert_allclose(error, plain.predict([[3]], return_std=True)[1], atol=1e-5)
    with pytest.raises(ValueError, match="row 1"):
        KNeighborsRegressor(1).fit([[0], [1]], np.array(["2024", "NaT"], "M8[D]"))


@pytest.mark.parametrize("kind", [*public(RegressorMixin), *public(ClassifierMixin), nearkin.TableEncoder])
def test_targets_in_another_order_are_refused(kind):
    X, y = pd.DataFrame({"x": STEPS[:12] / 8}), pd.Series(np.arange(12) // 6)
    with pytest.raises(ValueError, match=r"y.loc\[X.index\].*y.to_numpy\(\)"):
        kind().fit(X, y[::-1])


@pytest.mark.filterwarnings("error")
def test_unrelated_indexes_are_paired_by_position():
    X, y = pd.DataFrame({"x": STEPS}, index=STEPS + 5), pd.Series(WAVE)
    assert KNeighborsRegressor(1).fit(X, y).score(X[::-1], y[::-1].set_axis(X.index[::-1])) == 1


@pytest.mark.parametrize("names", [("lon", "lat"), ("Longitude", "Latitude"), ("pickupLng", "pickupLat")])
@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_coordinates_are_found_by_their_names(names, table, tmp_path):
    places = table({names[0]: [10, 11], names[1]: [60, 60]})
    for model in copies(NearestNeighbors(metric="great_circle").fit(places), tmp_path):
        assert_allclose(model.kneighbors(places, 2)[0], [[0, 55.6]] * 2, atol=0.01)
    assert_allclose(model.fit([[10, 60], [11, 60]]).kneighbors(None, 1)[0], 111.2, atol=0.01)


def test_a_record_is_one_row_to_a_model_of_numbers():
    X = pd.DataFrame({"a": STEPS, "b": WAVE})
    model = KNeighborsRegressor(1).fit(X, STEPS)
    assert model.predict(X.iloc[3]) == model.predict({"b": 1, "a": 3, "tags": ["u", "v"]}) == [3]
    assert model.add({"a": 99, "b": 0}, 7).predict({"a": 98, "b": 0}) == [7]


def test_one_record_and_one_target_are_one_row():
    X = pd.DataFrame({"size": STEPS / 7, "colour": ["red", "blue"] * 30})
    model, record = nearkin.TableRegressor().fit(X, WAVE), {"size": 1.5, "colour": "red"}
    assert model.predict(record | {"tags": ["a", "b"]}) == model.predict(pd.DataFrame([record]))
    assert model.predict(X.iloc[0]) == model.predict(X[:1])
    assert model.add(record, 1).add(X.iloc[0], 2).n_samples_fit_ == 62


def test_a_search_scores_dates_in_days():
    X, later = STEPS[:, None], np.round(STEPS + 4 * WAVE).astype(int)
    plain, dated = (
        nearkin.LeaveOneOutSearch(KNeighborsRegressor(), {"n_neighbors": [1, 2]}).fit(X, y)
        for y in (later, (DAYS[0] + later).astype("M8[ns]"))
    )
    assert_allclose(dated.cv_results_["mean_test_score"], plain.cv_results_["mean_test_score"])
    assert_allclose((dated.predict(X) - DAYS[0]) / np.timedelta64(1, "D"), plain.predict(X))
