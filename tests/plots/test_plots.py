import io

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import nearkin
from nearkin import diagnostics, plots

# As mathematics, each of these would fail to parse.
EAST, NORTH, TARGET, LOW, HIGH = r"$\east{$ (m)", "<b>$n^^$</b>", r"$\frac$", "_$a__$", "$b^^$\x07"
R = np.random.default_rng(0)
X = pd.DataFrame(R.uniform(size=(80, 2)), columns=[EAST, NORTH])
NUMBERS = pd.Series(np.sin(5 * X[EAST]) + R.normal(0, 0.1, 80), name=TARGET)
LABELS = pd.Series(np.where(X[EAST] > 0.5, HIGH, LOW), name=TARGET)


def knn(y, rows=X, k=5):
    return (nearkin.KNeighborsRegressor if y is NUMBERS else nearkin.KNeighborsClassifier)(k).fit(rows, y)


def rbf(rows):
    return nearkin.RBFNetworkRegressor(5, width=0.2, random_state=0).fit(rows, NUMBERS)


def kriging():
    return nearkin.KrigingRegressor("spherical", nugget=0.1, partial_sill=1, range=0.3).fit(X, NUMBERS)


def search():
    grid = {"n_neighbors": [1, 3, 9], "weights": ["uniform", "distance"]}
    return nearkin.LeaveOneOutSearch(nearkin.KNeighborsRegressor(), grid).fit(X, NUMBERS)


DRAWINGS = [
    ("voronoi", lambda: (X, LABELS), [EAST, NORTH, TARGET, LOW]),
    ("voronoi", lambda: (pl.from_pandas(X), pl.from_pandas(NUMBERS)), [EAST, NORTH, TARGET]),
    ("voronoi", lambda: (X.to_numpy(),), ["x0", "x1"]),
    ("decision_surface", lambda: (knn(LABELS), X.to_numpy(), LABELS), [EAST, NORTH, TARGET, LOW]),
    ("decision_surface", lambda: (knn(NUMBERS), X), [EAST, NORTH, "prediction"]),
    ("interpolated_map", lambda: (nearkin.ShepardRegressor().fit(X, NUMBERS), X, NUMBERS), [EAST, NORTH, TARGET]),
    ("error_map", lambda: (kriging(), X), [EAST, NORTH, "standard error"]),
    ("exceedance_map", lambda: (kriging(), X, 0.5), [EAST, NORTH, "chance of more than 0.5"]),
    ("variogram", lambda: (kriging(),), ["spherical variogram", "Nugget 0.1; partial sill 1; range 0.3"]),
    ("smooth", lambda: (nearkin.LoessRegressor().fit(X[[EAST]], NUMBERS), X[EAST], NUMBERS), [EAST, TARGET]),
    ("local_fit", lambda: (nearkin.LoessRegressor().fit(X[[EAST]], NUMBERS), X[EAST], NUMBERS, 0.5), [EAST, TARGET]),
    ("neighborhood", lambda: (X, LABELS, [0.5, 0.5]), [EAST, NORTH, LOW]),
    ("rbf_units", lambda: (rbf(X),), [EAST, NORTH]),
    ("rbf_units", lambda: (rbf(X[[EAST]]), X[[EAST]], NUMBERS), [EAST, TARGET]),
    ("leave_one_out_curve", lambda: (search(),), ["n_neighbors", "weights=distance"]),
    ("bias_variance", lambda: (diagnostics.bias_variance(X.to_numpy(), NUMBERS),), [f"squared error of {TARGET}"]),
    ("learning_curve", lambda: (diagnostics.learning_curve(X, LABELS, knn(LABELS)),), ["held-out accuracy"]),
    ("distance_concentration", lambda: ({LOW: diagnostics.dimensionality(X)},), [LOW]),
    ("attribute_weights", lambda: (nearkin.TableRegressor().fit(X, NUMBERS),), [EAST, NORTH]),
    ("neighbors", lambda: (knn(LABELS, k=80).explain(X[:1]),), ["share of the vote"]),
    ("neighbors", lambda: (knn(NUMBERS).explain(X[:1]),), ["distance from the query"]),
    ("confusion", lambda: (diagnostics.evaluate(X, LABELS, knn(LABELS), cv=2),), [LOW, f"actual {TARGET}"]),
    ("calibration", lambda: (diagnostics.evaluate(X, LABELS, knn(LABELS), cv=2),), ["perfect calibration"]),
    ("precision_recall", lambda: (diagnostics.evaluate(X, LABELS, knn(LABELS), cv=2), LOW), ["precision", "recall"]),
    ("residuals", lambda: (diagnostics.evaluate(X, NUMBERS, knn(NUMBERS), cv=2),), [f"predicted {TARGET}"]),
]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_every_plot_is_drawn_here():
    assert {name for name, _, _ in DRAWINGS} == set(plots.__all__)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "arguments", "texts"), DRAWINGS, ids=[each[0] for each in DRAWINGS])
def test_names_are_drawn_as_typed(ax, name, arguments, texts):
    assert getattr(plots, name)(*arguments(), ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert set(texts) <= {text.get_text() for text in ax.figure.findobj(Text)}


def test_without_axes_a_figure_is_made():
    matplotlib.use("agg")
    ax = plots.attribute_weights({"a": 0.2, "b": 1.0, "c": 0.1}, top=2)
    assert [bar.get_width() for bar in ax.patches] == [1.0, 0.2]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "a"]
    matplotlib.pyplot.close(ax.figure)


def test_a_surface_shows_the_prediction_at_each_pixel(ax):
    table = X.assign(third=R.uniform(size=80))[:79]
    model = nearkin.LeastSquaresRegressor().fit(table, table @ [1, 10, 100])
    plots.decision_surface(model, table, columns=["third", EAST], box=(0, 0, 4, 2), resolution=2, ax=ax)
    expected = np.add.outer([0.5, 1.5], [100, 300]) + 10 * table[NORTH].median()
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    assert ax.images[0].origin == "lower"


def test_a_surface_of_a_raw_table_uses_its_heaviest_columns(ax):
    table = nearkin.load_penguins()
    X, weights = table.drop(columns="species"), {"body_mass_g": 3, "bill_depth_mm": 2}
    model = nearkin.TableClassifier(attribute_weights=weights).fit(X, table["species"])
    plots.decision_surface(model, X, table["species"], resolution=20, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("bill_depth_mm", "body_mass_g")
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == 342


def test_a_map_has_north_up_and_crosses_the_date_line(ax):
    sites = pd.DataFrame({"lat": [-10, -20, -15.0], "long": [178, 179, -177.0]})
    model = nearkin.ShepardRegressor(metric="great_circle", radius=200).fit(sites, [1, 2, 3])
    plots.interpolated_map(model, sites, resolution=30, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("long", "lat")
    assert ax.get_xlim() == pytest.approx((177.75, 183.25))
    values = ax.images[0].get_array()
    assert (values[-1, 0], values[15, -1]) == (1, 3)
    assert values.mask.any()


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_a_band_is_the_models_interval(ax, kind):
    x = X[[EAST]].to_numpy()
    model = nearkin.LoessRegressor().fit(x, NUMBERS)
    plots.smooth(model, x[:, 0], NUMBERS, level=0.8, kind=kind, ax=ax)
    grid, fitted = ax.lines[0].get_data()
    np.testing.assert_allclose(fitted, model.predict(grid[:, None]))
    edges = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(edges), np.unique(model.predict_interval(grid[:, None], 0.8, kind)))


def test_a_smooth_along_dates(ax):
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=80, freq="D")})
    plots.smooth(nearkin.TableRegressor().fit(table, np.arange(80.0)), table, np.arange(80.0), ax=ax)
    days, fitted = ax.lines[0].get_data()
    np.testing.assert_allclose(fitted, days - matplotlib.dates.date2num(table["day"][0]), atol=3)


def test_rbf_units_sum_to_the_prediction(ax):
    model = rbf(X[[EAST]].to_numpy())
    plots.rbf_units(model, ax=ax)
    *bumps, total = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(total, np.sum(bumps, axis=0) + model.intercept_)
    np.testing.assert_allclose(total, model.predict(ax.lines[0].get_xdata()[:, None]))


def test_the_leave_one_out_curves_hold_every_score(ax):
    fitted = search()
    plots.leave_one_out_curve(fitted, ax=ax)
    drawn = np.concatenate([line.get_ydata() for line in ax.lines[:2]])
    assert sorted(drawn) == sorted(fitted.cv_results_["mean_test_score"])
    assert ax.lines[2].get_xydata().tolist() == [[fitted.best_params_["n_neighbors"], fitted.best_score_]]


def test_votes_are_those_of_the_chosen_query(ax):
    model = nearkin.KNeighborsClassifier(2, weights="distance").fit([[0], [4], [9]], ["a", "b", "b"])
    plots.neighbors(model.explain([[8], [1]]), 1, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [0.75, 0.25]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a: 75%", "b: 25%"]


def test_labels_that_are_floats_are_drawn_as_votes(ax):
    model = nearkin.KNeighborsClassifier(2, weights="distance").fit([[0], [4], [9]], [0.0, 1.0, 1.0])
    plots.neighbors(model.explain([[1]]), classes=model.classes_, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [0.75, 0.25]


@pytest.mark.parametrize(
    "targets",
    [
        pd.to_datetime([10, 30, 90], unit="D"),
        pd.to_datetime([10, 30, 90], unit="D", utc=True).tz_convert("Asia/Tokyo"),
        pd.to_timedelta([10, 30, 90], unit="s"),
    ],
)
def test_a_regressor_of_times_is_drawn_by_its_targets(ax, targets):
    model = nearkin.KNeighborsRegressor(2, weights="distance").fit([[0], [4], [9]], pd.Series(targets))
    plots.neighbors(model.explain([[1]]), ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[1, 10], [3, 30]]
    assert list(ax.lines[0].get_ydata()) == [15, 15]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plots.voronoi(X[[EAST]], ax=ax), "2 numeric columns"),
        (lambda ax: plots.voronoi(X, LABELS[:5], ax=ax), r"shape \(80,\)"),
        (lambda ax: plots.smooth(knn(NUMBERS), X, column="west", ax=ax), "no column 'west'"),
        (lambda ax: plots.neighbors(rbf(X).explain(X[:1]), ax=ax), "lazy model"),
        (lambda ax: plots.neighbors(knn(NUMBERS).explain(X[:1]), 1, ax=ax), "below the 1"),
        (lambda ax: plots.rbf_units(knn(NUMBERS), ax=ax), "RBF network"),
    ],
)
def test_bad_input_is_named(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(ax)
