"""Folds and losses, against scikit-learn and naive counts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from nearkin.base import held_out

r = np.random.default_rng(0)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.integers(2, 6))
def test_folds_divide_no_group_and_have_equal_numbers_of_them(groups, n_folds):
    labels = held_out.fold_labels(np.array(groups), n_folds, np.random.default_rng(0))
    pairs = set(zip(groups, labels, strict=True))
    assert len(pairs) == len(set(groups))
    sizes = np.bincount([fold for _, fold in pairs])
    assert len(sizes) == min(n_folds, len(pairs))
    assert np.ptp(sizes) <= 1


def test_stratified_folds_share_out_a_rare_class():
    classes = r.permutation(np.repeat([0, 1], [190, 10]))
    labels = held_out.fold_labels(np.arange(200), 5, np.random.RandomState(0), classes)
    assert np.bincount(labels, classes).tolist() == [2] * 5


def test_mean_losses_equal_scikit_learns():
    actual, predicted, weights = r.poisson(2, (50, 2)) * 1.0, r.uniform(1, 3, (50, 2)), r.uniform(size=50)
    losses = held_out.squared_losses(actual, predicted, weights)
    assert 1 - np.average(losses, weights=weights) == pytest.approx(
        metrics.r2_score(actual, predicted, sample_weight=weights)
    )
    deviances = held_out.poisson_deviances(actual[:, 0], predicted[:, 0])
    assert deviances.mean() == pytest.approx(metrics.mean_poisson_deviance(actual[:, 0], predicted[:, 0]))
    classes, probabilities = r.integers(3, size=50), r.dirichlet([1, 1, 1], 50)
    assert held_out.log_losses(classes, probabilities).mean() == pytest.approx(metrics.log_loss(classes, probabilities))
    assert held_out.brier_losses(classes, probabilities).mean() == pytest.approx(
        metrics.brier_score_loss(classes, probabilities)
    )


def test_repeating_rows_within_their_group_leaves_the_standard_error():
    values = r.normal(size=30)
    assert held_out.standard_error(values) == pytest.approx(stats.sem(values))
    assert held_out.standard_error(values.repeat(4), np.arange(30).repeat(4)) == pytest.approx(stats.sem(values))
