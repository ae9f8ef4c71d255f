"""Suspect labels and condensing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_moons

from nearkin.diagnostics import condense, suspect_labels


@pytest.mark.parametrize("max_rows", [None, 1200])
def test_flipped_digits_rank_first(max_rows):
    r, (X, truth) = np.random.default_rng(0), load_digits(return_X_y=True)
    flipped, y = r.choice(len(X), 90, replace=False), truth.copy()
    y[flipped] = (y[flipped] + r.integers(1, 10, 90)) % 10
    result = suspect_labels(X, y, max_rows=max_rows)
    assert np.isin(result.ranking[:90], flipped).mean() >= 0.9
    assert np.isin(flipped, result.rows).mean() >= 0.9
    assert (result.suggested[flipped] == truth[flipped]).mean() >= 0.9
    assert result.to_frame()["row"].tolist() == result.ranking[: len(result)].tolist()


def test_slipped_numbers_are_found_and_their_neighbours_are_not_blamed():
    r = np.random.default_rng(0)
    X = r.uniform(size=(1000, 2))
    y = 5 + X[:, 0] + r.normal(0, 0.05 + 0.2 * X[:, 1])
    assert not len(suspect_labels(X, y))
    y[[7, 400]] *= 100
    y[900] += 3
    assert sorted(suspect_labels(X, y).rows) == [7, 400, 900]


def test_labels_are_printed_without_their_control_characters():
    y = np.repeat(["a", "\x1b[2J"], 30)
    y[5] = y[-1]
    assert "\\x1b[2J" in repr(suspect_labels(np.arange(60), y))


def check_consistent(X, y, result):
    distances = cdist(X, X[result.rows])
    nearest = distances == distances.min(axis=1, keepdims=True)
    wrong = (nearest & (y[result.rows] != y[:, None])).any(axis=1)
    assert set(np.flatnonzero(wrong)) - set(result.edited) == set(result.conflicting)


@given(st.integers(0, 10_000), st.integers(2, 120), st.sampled_from(["hart", "both"]))
def test_a_condensed_set_classifies_every_consistent_row_however_ties_break(seed, count, method):
    r = np.random.default_rng(seed)
    X = r.integers(6, size=(count, 2))
    y = np.where(r.random(count) < 0.2, r.integers(3, size=count), X[:, 0] // 2)
    result = condense(X, y, method)
    if len(result):
        check_consistent(X, y, result)
    for row in result.conflicting if method == "hart" else []:
        twins = y[(X[row] == X).all(axis=1)]
        assert (twins != y[row]).sum() >= (twins == y[row]).sum()


def test_condensing_keeps_few_rows_and_editing_fewer():
    X, y = make_moons(3000, noise=0.25, random_state=0)
    hart, both = condense(X, y), condense(X, y, "both")
    check_consistent(X, y, hart)
    assert len(both) < len(hart) / 3 < 3000 / 15
    assert np.array_equal(X[hart], X[hart.rows])


def test_editing_drops_the_rows_that_three_neighbours_outvote():
    X, y = make_moons(400, noise=0.3, random_state=0)
    outvoted = (y[np.argsort(cdist(X, X))[:, 1:4]].sum(axis=1) >= 2) != y
    result = condense(X, y, "wilson")
    assert result.edited.tolist() == np.flatnonzero(outvoted).tolist()
    assert result.rows.tolist() == np.flatnonzero(~outvoted).tolist()
