import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import lowess
from tests import loess_oracle


def scatter(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    return x, np.sin(2 * x) + 0.3 * random.standard_t(3, rows)


def test_matches_r(shared):
    cars = pd.read_csv(shared / "data" / "cars.csv")
    for case in json.loads((shared / "reference" / "lowess.json").read_text())["cases"]:
        assert_allclose(lowess(cars.dist, cars.speed, case["f"], case["iter"])[:, 1], case["fitted"], rtol=1e-11)


def test_matches_nist(shared):
    table = pd.read_csv(shared / "reference" / "nist_loess_example.csv")
    assert_allclose(lowess(table.y, table.x, frac=1 / 3, it=0)[:, 1], table.published_fit, atol=5e-5)


@given(st.integers(0, 999), st.integers(40, 200), st.floats(0.25, 1), st.integers(0, 3), st.sampled_from([1, 3]))
def test_equals_the_oracle(seed, rows, frac, it, skew):
    x, y = scatter(rows, seed)
    x, at = x**skew, np.array([7.0, -0.3, 0.1, -40.0])
    result = lowess(y, x, frac, it, return_sorted=False)
    assert_allclose(result, loess_oracle.lowess(x, y, x, frac, it), rtol=1e-8, atol=1e-8)
    assert_allclose(lowess(y, x, frac, it, xvals=at), loess_oracle.lowess(x, y, at, frac, it), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("frac", [0.001, 0.02, 0.6])
def test_many_rows_equal_the_oracle_on_any_number_of_threads(frac):
    x, y = scatter(30_000)
    result = lowess(y, x, frac, it=0, n_jobs=2)
    some = result[::599]
    assert_allclose(some[:, 1], loess_oracle.lowess(x, y, some[:, 0], frac, 0), atol=1e-10)
    assert_array_equal(result, lowess(y, x, frac, it=0, n_jobs=1))


@pytest.mark.parametrize("gap", [30, 200, 5000])
def test_distant_clusters_equal_the_oracle(gap):
    x, y = scatter(300)
    x += gap * (np.arange(300) % 2)
    assert_allclose(lowess(y, x, return_sorted=False), loess_oracle.lowess(x, y, x, 2 / 3, 3), atol=1e-8)


def test_a_huge_outlier_leaves_distant_fits_alone():
    x, y = np.arange(2000.0), np.sin(np.arange(2000) / 100)
    spoiled = np.where(x == 1000, 1e18, y)
    far = np.abs(x - 1000) > 101
    assert_allclose(lowess(spoiled, x, 0.1, 0)[far, 1], lowess(y, x, 0.1, 0)[far, 1], atol=1e-12)


def test_delta_differs_from_statsmodels_only_by_its_fit_at_the_last_row_but_one():
    random = np.random.default_rng(1)
    x = np.sort(random.uniform(0, 10, 200))
    y = np.sin(x) + random.normal(0, 0.3, 200)
    exact, ours = (lowess(y, x, 0.3, 0, delta)[:, 1] for delta in (0, 0.5))
    rows = [0, 100, 191, 195, 198, 199]
    statsmodels = [0.4162374976, -0.8339704217, -0.1787094556, -0.2617662392, -0.4449457361, -0.4699507624]
    anchors = np.union1d(np.flatnonzero(np.abs(ours - exact) < 1e-13), [198])
    assert_allclose(np.interp(x[rows], x[anchors], exact[anchors]), statsmodels, atol=1e-8)
    assert_allclose(np.abs(ours[rows] - statsmodels).max(), 3.4e-4, atol=1e-5)


def test_delta_interpolates_between_exact_fits():
    x = np.arange(23.0)
    exact, quick = (lowess(np.sin(x), x, 0.4, 0, delta)[:, 1] for delta in (0, 5.5))
    anchors = [0, 5, 10, 15, 20, 22]
    assert_allclose(quick, np.interp(x, anchors, exact[anchors]), atol=1e-12)


def test_return_shapes_and_missing_rows():
    x, y = scatter(30)
    clean = lowess(y, x, return_sorted=False)
    gappy_x, gappy_y = np.append(x, [np.nan, 1]), np.append(y, [0, np.inf])
    assert_array_equal(lowess(gappy_y, gappy_x), np.column_stack([x, clean])[np.argsort(x)])
    assert_array_equal(lowess(gappy_y, gappy_x, return_sorted=False), [*clean, np.nan, np.nan])
    assert_allclose(lowess(y, x, xvals=[x[3], np.nan, x[0]]), [clean[3], np.nan, clean[0]])
    assert lowess(y, x, xvals=[]).shape == (0,)


def test_zero_bandwidth_gives_group_means():
    y = [0, 2, 4, 10, 1, 5, 7, 11, 3, 3, 9, 21]
    assert_allclose(lowess(y, np.repeat([1, 2, 3], 4), 1 / 3, 0)[:, 1], np.repeat([4, 6, 9], 4))
    assert_allclose(lowess(y, np.repeat([1, 2, 3], 4), 1 / 3, 0, xvals=[1.2, 1.5]), [4, 5])
    assert_allclose(lowess([1, 2, 6], [5, 5, 5], it=0)[:, 1], 3)
    assert_array_equal(lowess([4], [2]), [[2, 4]])


@pytest.mark.parametrize("it", [1, 2, 3, 4])
def test_zero_median_residual_does_not_oscillate(it):
    assert_allclose(lowess(50.0 * (np.arange(21) == 10), np.arange(21), 1 / 3, it)[:, 1], 0, atol=1e-12)


def test_new_points():
    x = np.arange(12)
    assert_allclose(lowess(0.3 * x + 1, x, 0.25, xvals=[2.5, 6, 9.5, 13]), [1.75, 2.8, 3.85, 4.9])


@pytest.mark.parametrize("unit", [1e-200, 1e-9, 1e200])
def test_units_do_not_matter(unit):
    x, y = scatter(80)
    assert_allclose(lowess(y * unit, x * unit, 0.3) / unit, lowess(y, x, 0.3), atol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"endog": [1, 2]}, "same length; got 3 and 2"),
        ({"exog": [[1], [2], [3]]}, r"one-dimensional; got shape \(3, 1\)"),
        ({"endog": ["a", 1, 2]}, "endog must be numeric"),
        ({"endog": [], "exog": []}, "at least one row"),
        ({"endog": [1, np.nan, 3], "missing": "raise"}, "endog contains NaN at row 1"),
        ({"frac": 1.5}, "between 0 and 1"),
        ({"it": -1}, "it must be"),
        ({"delta": 1, "xvals": [1]}, "delta must be 0"),
        ({"missing": "skip"}, "missing must be one of"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        lowess(**{"endog": [1, 2, 3], "exog": [1, 2, 3], **arguments})


@pytest.mark.parametrize("kind", ["masked", "NaT", "NaT in a time zone"])
def test_every_spelling_of_a_missing_value_is_dropped(kind):
    y, days = np.array([1.0, 3, 2, 7, 5, 9]), np.array([0, 1, 2, 4, 5, 7])
    times = np.where(days == 2, np.datetime64("NaT", "s"), days.astype("M8[D]").astype("M8[s]"))
    x = {"masked": np.ma.masked_equal(days, 2), "NaT": times}.get(kind, pd.Series(times).dt.tz_localize("UTC"))
    expected = lowess(y, np.where(days == 2, np.nan, days), 1.0, 0, return_sorted=False)
    assert_allclose(lowess(y, x, 1.0, 0, return_sorted=False), expected)
    with pytest.raises(ValueError, match="row 2"):
        lowess(y, x, missing="raise")


def test_conversion_loses_nothing_in_silence():
    with pytest.warns(UserWarning, match="precision is lost"):
        lowess([0, 1, 2], 1_700_000_000_000_000_000 + np.array([0, 40, 100]))
    with pytest.raises(ValueError, match="complex"):
        lowess(np.array([1, 2j, 3]), range(3))
