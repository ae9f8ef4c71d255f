import numpy as np
import pytest
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import nearkin
from nearkin import plots

SITES = np.random.default_rng(0).random((20, 2))
VALUES = np.sin(4 * SITES[:, 0])


@pytest.fixture
def model():
    return nearkin.KrigingRegressor("spherical", nugget=0.1, partial_sill=1, range=0.3).fit(SITES, VALUES)


def test_the_error_map_shows_each_places_standard_error(model):
    ax = plots.error_map(model, SITES, box=(0, 0, 1, 2), resolution=2, ax=Figure().subplots())
    expected = model.predict([[0.25, 0.5], [0.75, 0.5], [0.25, 1.5], [0.75, 1.5]], return_std=True)[1]
    assert_allclose(ax.images[0].get_array().ravel(), expected)
    assert ax.images[0].origin == "lower"


def test_the_variogram_shows_the_curve_and_the_pairs(model):
    ax = plots.variogram(model, bins=5, ax=Figure().subplots())
    distances, heights = ax.lines[0].get_data()
    shares = np.minimum(distances / 0.3, 1)
    assert_allclose(heights, 0.1 + 1.5 * shares - 0.5 * shares**3)
    assert_allclose(ax.collections[0].get_offsets(), model.empirical_variogram(5)[["distance", "semivariance"]])


def test_a_search_is_drawn_by_its_best_model(model):
    search = nearkin.LeaveOneOutSearch(model, {"degree": [0]}).fit(SITES, VALUES, covariates=SITES[:, 1])
    found, expected = (
        plots.error_map(each, SITES, covariates=SITES[:, 1], resolution=3, ax=Figure().subplots()).images[0].get_array()
        for each in (search, search.best_estimator_)
    )
    assert_allclose(found, expected)


def test_other_models_are_refused():
    shepard = nearkin.ShepardRegressor().fit(SITES, VALUES)
    with pytest.raises(ValueError, match="no standard errors"):
        plots.error_map(shepard, SITES)
    with pytest.raises(ValueError, match="needs a fitted KrigingRegressor"):
        plots.variogram(shepard)


def drawn(model, values, **arguments):
    return plots.interpolated_map(model, SITES, values, resolution=20, ax=Figure().subplots(), **arguments).images[0]


def test_the_exceedance_map_shows_each_places_chance(model):
    ax = plots.exceedance_map(model, SITES, 0.5, box=(0, 0, 1, 2), resolution=2, ax=Figure().subplots())
    expected = model.predict_exceedance([[0.25, 0.5], [0.75, 0.5], [0.25, 1.5], [0.75, 1.5]], 0.5)
    assert_allclose(ax.images[0].get_array().ravel(), expected)


def test_skewed_amounts_get_a_log_scale_and_negative_cells_a_colour_of_their_own():
    amounts = np.exp(5 * SITES[:, 0])
    image = drawn(nearkin.LeastSquaresRegressor().fit(SITES, amounts), amounts)
    assert isinstance(image.norm, LogNorm)
    assert image.colorbar.extend == "min"
    corner = image.to_rgba(image.get_array())[0, 0]
    assert corner[3] == 1
    assert np.abs(image.cmap(np.linspace(0, 1, 256)) - corner).max(axis=1).min() > 0.2
    assert type(drawn(nearkin.ShepardRegressor().fit(SITES, VALUES), VALUES).norm) is Normalize


def test_one_wild_value_does_not_wash_out_the_scale():
    values = np.append(VALUES[:-1], 1e3)
    sites = np.tile(SITES, (2, 1))
    model = nearkin.ShepardRegressor(n_neighbors=1).fit(SITES, values)
    image = plots.interpolated_map(
        model, sites, np.append(VALUES, values), resolution=9, ax=Figure().subplots()
    ).images[0]
    assert (image.norm.vmax, image.colorbar.extend) == (VALUES.max(), "max")


def test_covariates_come_from_a_function_or_from_the_nearest_site(model):
    def wetness(places):
        return np.where(places[:, 1] > 0.5, "wet", "dry")

    values = 3.0 * (SITES[:, 1] > 0.5)
    model.fit(SITES, values, wetness(SITES))
    exact = drawn(model, values, covariates=wetness, box=(0, 0, 1, 1)).get_array()
    assert_allclose(exact, np.repeat([0, 3], 200).reshape(20, 20), atol=1e-9)
    nearest = drawn(model, values, covariates=wetness(SITES), box=(0, 0, 1, 1)).get_array()
    assert_allclose(nearest[[0, -1]].mean(axis=1), [0, 3], atol=1e-9)
    assert plots.error_map(model, SITES, covariates=wetness, resolution=2, ax=Figure().subplots()).images
