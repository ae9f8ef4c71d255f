import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime

from nearkin.neighbors.slopes import planes, restraint, tilted_influence, within_targets
from nearkin.tabular.soft_neighbors import SoftNeighbors

r = np.random.default_rng(0)


@pytest.mark.parametrize("kind", ["classes", "mean", "linear"])
def test_the_gradient_matches_finite_differences(kind):
    outcomes = r.integers(2, size=(7, 12)) * 1.0 if kind == "classes" else r.normal(size=(7, 12))
    coordinates = r.integers(30, size=7 * 12), r.normal(size=(30, 2)), r.normal(size=(7, 2))
    lists = SoftNeighbors(r.random((7, 12, 3)), outcomes, kind == "classes", coordinates if kind == "linear" else None)

    def slope(vector):
        return lists.slope(vector[:3], np.exp(vector[3]), np.exp(vector[4:]))

    at = np.array([1.0, 0.3, 2.0, 0.2, -1.0, -2.0])
    found = slope(at)
    expected = approx_fprime(at, lambda vector: slope(vector).losses.sum(), 1e-7)
    assert_allclose([*found.weights, found.sharpness, *found.ridges], expected, atol=1e-5)


def test_planes_match_ridge_regression():
    starts, ridges = np.array([0, 9, 11, 30]), np.array([0.1, 0.02, 0.5])
    instances, queries, targets, votes = (
        r.normal(size=(30, 3)),
        r.normal(size=(3, 3)) / 2,
        r.normal(size=30),
        r.random(30),
    )
    votes /= np.add.reduceat(votes, starts[:-1]).repeat(np.diff(starts))
    fits = planes(starts, np.arange(30), instances, queries, votes, targets, ridges)
    for query, entries in enumerate(map(slice, starts[:-1], starts[1:])):
        design = np.column_stack([np.ones(30), instances - queries[query]])[entries]
        solver = np.linalg.solve(design.T * votes[entries] @ design + np.diag([0, *ridges]), design.T * votes[entries])
        assert_allclose((votes * (1 + fits.tilts))[entries], solver[0], atol=1e-10)
        assert_allclose(fits.residuals[entries], targets[entries] - design @ solver @ targets[entries], atol=1e-10)


def test_extrapolation_is_held_back():
    starts, x, votes, ridges = np.array([0, 5]), np.arange(5.0), np.full(5, 0.2), np.array([1e-9])

    def influence(query):
        fits = planes(starts, np.arange(5), x[:, None], np.array([[query]]), votes, x, ridges)
        return tilted_influence(starts, votes, fits.tilts, restraint(starts, votes, fits, ridges))

    assert influence(6.0) @ x == pytest.approx(6)
    assert influence(1000.0) @ x == pytest.approx(2 + 4 * x.std())
    assert within_targets(starts, votes, influence(6.0), x) == pytest.approx([(4 - 2) / (6 - 2)])
