import gc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The libraries and the tests are a million objects that live on, and the collector would walk them again and again.
gc.set_threshold(20_000)

# Few tests, but long ones. The first compiles on every core what the others need.
LONGEST = ["test_warm_up.py", "test_sklearn_suite.py", "test_docs.py", "test_cache.py", "test_cpus.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Long files first, so that no process is left working alone at the end."""
    for item in items:
        if item.path.parent.name == "distributed":  # These start clusters of processes.
            item.add_marker(pytest.mark.slow)
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: ([*LONGEST, item.path.name].index(item.path.name), -sizes[item.path]))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of data sets and reference values that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the data sets and reference values in ../shared")
    return folder
