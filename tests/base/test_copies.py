import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from nearkin.base.copies import leave_out_groups


def together(labels):
    return labels[:, None] == labels


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("copied", [30, 200])
def test_copies_are_left_out_together(convert, classes, copied):
    r = np.random.default_rng(0)
    X, y = r.normal(size=(200, 20)) * (r.random((200, 20)) < 0.5), r.normal(size=200)
    source = r.permutation(np.r_[:200, :copied])
    labels = leave_out_groups(convert(X[source]), (y > 0)[source] if classes else y[source])
    assert_array_equal(together(labels), together(source))


def test_copies_are_found_in_one_column_and_with_missing_cells():
    r = np.random.default_rng(0)
    x, source = r.normal(size=(100, 1)), np.r_[:100, :100]
    for X in (x, np.hstack([x, np.where(x > 0, np.nan, 0.0)])):
        assert_array_equal(together(leave_out_groups(X[source], r.integers(2, size=100)[source])), together(source))


def test_distinct_rows_stand_alone():
    X = np.random.default_rng(0).normal(size=(50, 2))
    assert leave_out_groups(X, None) is None
    assert leave_out_groups(X, X, np.arange(50)) is None


@pytest.mark.parametrize(("columns", "levels"), [(1, 3), (1, 200), (2, 2), (3, 5), (5, 4), (10, 2)])
@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_discrete_data_repeats_by_itself(columns, levels, noise):
    r = np.random.default_rng(0)
    X = r.integers(levels, size=(600, columns))
    assert leave_out_groups(X, (X.sum(axis=1) + (r.random(600) < noise)) % 2) is None


def test_replicates_are_witnesses_but_their_copies_are_not():
    r = np.random.default_rng(0)
    doses, source = r.integers(10, size=(100, 1)) / 7, np.r_[:100, :100]
    y = doses[:, 0] + r.normal(size=100)
    assert leave_out_groups(doses, y) is None
    assert_array_equal(together(leave_out_groups(doses[source], y[source])), together(source))


def test_a_copy_joins_two_groups():
    X = np.random.default_rng(0).normal(size=(40, 2))
    X[39] = X[0]
    groups = np.arange(40) // 4 * 7
    labels = leave_out_groups(X, X[:, 0], groups)
    assert_array_equal(together(labels), together(np.where(groups == 63, 0, groups)))
