import pytest
from dask.distributed import Client


@pytest.fixture(scope="session")
def client():
    """Two worker processes on loopback. It is not the default client, so other tests' Dask work stays local."""
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **options) as client:
        yield client
