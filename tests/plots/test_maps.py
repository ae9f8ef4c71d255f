import numpy as np
import pytest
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


def test_other_models_are_refused():
    shepard = nearkin.ShepardRegressor().fit(SITES, VALUES)
    with pytest.raises(ValueError, match="no standard errors"):
        plots.error_map(shepard, SITES)
    with pytest.raises(ValueError, match="needs a fitted KrigingRegressor"):
        plots.variogram(shepard)
