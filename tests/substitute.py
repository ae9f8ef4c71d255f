"""A pytest plug-in that puts nearkin's classes in scikit-learn's place, and records how each test function ends."""

import json
import os
from collections import defaultdict
from pathlib import Path

from sklearn import impute, neighbors
from sklearn.neighbors import _ball_tree, _kd_tree

import nearkin

outcomes = defaultdict(set)


def pytest_configure():
    for name in neighbors.__all__:
        setattr(neighbors, name, getattr(nearkin, name))
    impute.KNNImputer = nearkin.KNNImputer
    # The trees' tests take them from private modules, and compare them with scikit-learn's 32-bit trees.
    _kd_tree.KDTree = _kd_tree.KDTree64 = nearkin.KDTree
    _ball_tree.BallTree = _ball_tree.BallTree64 = nearkin.BallTree


def pytest_runtest_logreport(report):
    if report.when == "call" or report.outcome != "passed":
        outcomes[report.nodeid.partition("::")[2].partition("[")[0]].add(report.outcome)


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES_FILE"]).write_text(json.dumps({name: sorted(each) for name, each in outcomes.items()}))
