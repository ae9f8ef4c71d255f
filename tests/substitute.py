"""A pytest plug-in that puts nearkin's classes in scikit-learn's place, and records how each test function ends."""

import json
import os
from collections import defaultdict
from pathlib import Path

from sklearn import neighbors

import nearkin

outcomes = defaultdict(set)


def pytest_configure():
    for name in set(nearkin.__all__) & set(neighbors.__all__):
        setattr(neighbors, name, getattr(nearkin, name))


def pytest_runtest_logreport(report):
    if report.when == "call" or report.outcome != "passed":
        outcomes[report.nodeid.partition("::")[2].partition("[")[0]].add(report.outcome)


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES_FILE"]).write_text(json.dumps({name: sorted(each) for name, each in outcomes.items()}))
