"""Run scikit-learn's own neighbour tests, as installed, against our classes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sklearn.neighbors

import nearkin

DELIBERATE = {
    "test_auto_algorithm": "It reads the private _fit_method.",
    "test_k_and_radius_neighbors_duplicates": "Among equal rows it expects a later one. We take the earliest.",
    "test_neigh_predictions_algorithm_agnosticity": "It tells k from radius by a private mixin, and so asks for k > n.",
    "test_neighbors_metrics": "It expects kd_tree to refuse some metrics. Every algorithm takes every metric.",
    "test_neighbors_minkowski_semimetric_algo_error": "It expects trees to refuse p < 1. Ours is exact there.",
    "test_neighbors_minkowski_semimetric_algo_warn": "It expects a warning for p < 1, which needs none here.",
    "test_neighbors_validate_parameters": "It expects haversine on 3 columns to fail in predict, not in fit.",
    "test_precomputed_sparse_invalid": "It expects k + 1 stored cells per row. We need only k besides the row itself.",
    "test_predict_sparse_ball_kd_tree": "It expects trees to refuse sparse queries. Ours answers them.",
}
# These test scikit-learn's private parts, not the public classes.
PRIVATE = {
    "test_lof": "It reads _fit_X.",
    "test_kd_tree_numerical_consistency": "It expects a radius's rows in the order of KDTree32's leaves.",
    "test_ball_tree_numerical_consistency": "It expects ties and a radius's rows in the order of BallTree32's leaves.",
}
FILES = ["neighbors", "lof", "kde", "kd_tree", "ball_tree", "neighbors_tree"]
# The heaps and sorts are not ours, and the test with joblib starts processes to try what test_pickle does.
# scikit-learn 1.10 adds two tests of the counters in its own trees, which it deprecates and which ours do not keep.
LEFT_OUT = "not (heap or simultaneous_sort or with_joblib or test_thread_safety or test_stats_deprecated)"


def test_every_name_of_sklearn_neighbors_imports():
    assert set(sklearn.neighbors.__all__) <= set(nearkin.__all__)


@pytest.mark.slow
def test_all_pass_but_the_deliberate_differences(tmp_path):
    package = Path(sklearn.__file__).parent
    suites = [*(package / f"neighbors/tests/test_{name}.py" for name in FILES), package / "impute/tests/test_knn.py"]
    command = [sys.executable, "-m", "pytest", "-p", "tests.substitute", "-p", "no:cacheprovider", "-c", os.devnull]
    result = subprocess.run(
        [*command, "--quiet", "--tb=line", "-k", LEFT_OUT, *map(str, suites)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "OUTCOMES_FILE": str(tmp_path / "outcomes.json")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    failed = {name for name, ends in outcomes.items() if "failed" in ends}
    passed = {name for name, ends in outcomes.items() if "passed" in ends} - failed
    assert failed == {*DELIBERATE, *PRIVATE}, result.stdout[-4000:]
    assert len(passed) >= 120
    print(f"{len(passed)} of {len(outcomes)} test functions pass")
