import pytest
from dask.distributed import Client

from nearkin.distributed.cluster import local_options


@pytest.fixture(scope="session")
def client():
    """Two worker processes on loopback. It is not the default client, so other tests' Dask work stays local."""
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **local_options()) as client:
        yield client
