import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from nearkin import LoessRegressor, plots

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.uniform(size=(60, 2))
X = np.sort(RANDOM.uniform(0, 10, 80))
Y = np.sin(X) + 0.2 * RANDOM.normal(size=80)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
@pytest.mark.parametrize("y", [None, POINTS[:, 0], np.where(POINTS[:, 0] > 0.5, "east", "west")])
def test_the_ringed_rows_are_the_nearest_and_the_outline_passes_the_last(p, y):
    query = np.array([0.4, 0.5])
    ax = plots.neighborhood(POINTS, y, query, n_neighbors=7, p=p, ax=Figure().subplots())
    distances = np.linalg.norm(POINTS - query, ord=p, axis=1)
    assert_allclose(ax.collections[-2].get_offsets(), POINTS[np.argsort(distances)[:7]])
    assert_allclose(np.linalg.norm(ax.patches[0].get_xy() - query, ord=p, axis=1), np.sort(distances)[6], rtol=1e-6)


def test_a_neighborhood_needs_two_columns():
    with pytest.raises(ValueError, match="2 columns each; got 3 and 2"):
        plots.neighborhood(np.ones((9, 3)), None, [0, 0])


@pytest.mark.parametrize("settings", [{"degree": 0}, {"degree": 1, "kernel": "gaussian"}, {"robust_iterations": 2}])
@pytest.mark.parametrize("in_dates", [False, True])
def test_the_drawn_polynomial_passes_through_the_prediction(settings, in_dates):
    rows, query = pd.DataFrame({"x": X}), 4.0
    if in_dates:
        rows, query = pd.DataFrame({"x": pd.to_datetime(X, unit="D").round("s")}), pd.Timestamp("1970-01-05")
    model = LoessRegressor(0.3, **settings).fit(rows, Y)
    _, polynomial, answer = plots.local_fit(model, rows, Y, query, ax=Figure().subplots()).lines
    assert_allclose(answer.get_xydata(), [[4.0, model.predict(pd.DataFrame({"x": [query]}))[0]]])
    assert_allclose(np.polyval(np.polyfit(*polynomial.get_data(), 2), 4.0), answer.get_ydata()[0], atol=1e-9)


def test_curves_of_several_groups_share_the_axes_and_the_legend():
    ax = Figure().subplots()
    for name, color, shift in [("_low", "red", 0), ("$high$", "green", 3)]:
        plots.smooth(LoessRegressor().fit(X[:, None], Y + shift), X, Y + shift, color=color, label=name, ax=ax)
    assert legend_of(ax) == ["_low", "$high$", "95% confidence band"]
    assert [to_rgba(line.get_color()) for line in ax.lines] == [to_rgba("red"), to_rgba("green")]
