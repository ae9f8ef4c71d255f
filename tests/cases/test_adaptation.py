import numpy as np
import pytest

from nearkin.cases.reuse import _RIDGES, local_slopes


def naive_slopes(features, solutions):
    """Refit without each case, for each ridge."""
    sizes = np.linalg.norm(features - features.mean(axis=0), axis=0)
    scaled = features / sizes

    def fit(rows, ridge):
        x, y = scaled[rows], solutions[rows]
        if np.isinf(ridge):
            return np.zeros(x.shape[1]), y.mean()
        design = np.vstack([x - x.mean(axis=0), np.sqrt(ridge) * np.eye(x.shape[1])])
        slopes = np.linalg.lstsq(design, np.r_[y - y.mean(), np.zeros(x.shape[1])])[0]
        return slopes, y.mean() - x.mean(axis=0) @ slopes

    def error(row, ridge):
        slopes, intercept = fit(rows != row, ridge)
        return abs(solutions[row] - scaled[row] @ slopes - intercept)

    rows = np.arange(len(features))
    return fit(rows, min(_RIDGES, key=lambda ridge: sum(error(row, ridge) for row in rows)))[0] / sizes


def awkward_cases(seed):
    """Two attributes that move together, and one that a single case has."""
    random = np.random.default_rng(seed)
    size, kind = random.normal(size=20), np.arange(20) % 2
    features = np.column_stack([size, 0.5 + kind / 2, 1 - kind / 3, np.arange(20) == 7])
    return features, 2 * size + 3 * kind + random.normal(size=20)


@pytest.mark.parametrize("seed", range(20))
def test_slopes_equal_those_from_refitting_without_each_case(seed):
    features, solutions = awkward_cases(seed)
    features = np.delete(features, 2, axis=1)  # The oracle itself cannot bear attributes that move together.
    np.testing.assert_allclose(local_slopes(features, solutions), naive_slopes(features, solutions), rtol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_rounding_does_not_move_the_slopes(seed):
    features, solutions = awkward_cases(seed)
    order = np.random.default_rng(seed).permutation(len(features))
    np.testing.assert_allclose(
        local_slopes(features[order], solutions[order]), local_slopes(features, solutions), rtol=1e-9
    )


def test_cases_that_do_not_differ_have_no_slopes():
    assert not local_slopes(np.ones((5, 2)), np.arange(5.0)).any()
