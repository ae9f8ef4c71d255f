"""Connect to a Dask cluster, run tasks on it, and explain the loss of a worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeAlias

import dask
from dask.distributed import Client, Future, LocalCluster, Security, default_client, get_worker
from distributed.comm import resolve_address
from distributed.deploy import Cluster

Connection: TypeAlias = Client | Cluster | str | None

LOCAL_CLUSTER_SETTINGS = {
    # Dask's profiler and its frequent ticks only feed a dashboard, and take a few percent of a core in every process.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    # Schedulers and workers serve web pages even without a dashboard, and ask nobody for a certificate there.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
REFIT_ADVICE = "Fit again. To outlive a worker, read from a source that does not change, such as Parquet files."
_LOOPBACK = "127.0.0.1"
_RESULTS_PER_MERGE = 8

# The clients that were opened here, by address. The one under None owns a local cluster.
_open_clients: dict[str | None, Client] = {}


def connect(connection: Connection) -> Client:
    """A client for a cluster or an address. ``None`` means the current client, or else a cluster on this machine."""
    if isinstance(connection, Client):
        return connection
    if connection is None:
        try:
            return default_client()
        except ValueError:
            connection = dask.config.get("scheduler-address", None)
    address = getattr(connection, "scheduler_address", connection)
    if not isinstance(address, str | None):
        raise ValueError(f"client must be a Dask client, a cluster, a scheduler's address or None; got {connection!r}.")
    if address not in _open_clients or _open_clients[address].status != "running":
        security = getattr(connection, "security", None)
        _open_clients[address] = start_local_cluster() if address is None else open_client(address, security)
    return _open_clients[address]


def open_client(address: str, security: Security | None = None) -> Client:
    """A new client of the scheduler at ``address``. It does not become Dask's default client."""
    # The address is checked first, because a client that fails on it hangs for a minute when it is garbage collected.
    resolve_address(address)
    return Client(address, security=security, set_as_default=False)


def start_local_cluster(**options: Any) -> Client:
    """A client that owns a new cluster on this machine, which nobody else can use.

    A cluster runs any code that it is sent. So it listens on the loopback address alone, and accepts only connections
    that hold a TLS key which is made for this cluster and kept in memory.
    """
    with dask.config.set(LOCAL_CLUSTER_SETTINGS):
        cluster = LocalCluster(
            host=_LOOPBACK,
            security=Security.temporary(),
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
            **options,
        )
    return _OwningClient(cluster, set_as_default=False)


class _OwningClient(Client):
    """A client that also closes its cluster. Dask's client does so only for a cluster it made, which has no TLS."""

    def close(self, *arguments: Any, **options: Any) -> None:
        was_running = self.status == "running"
        super().close(*arguments, **options)
        if was_running:
            self.cluster.close()


def submit(client: Client, function: Callable[..., object], *arguments: object, on: str | None = None) -> Future:
    """Start a task. It prefers the worker ``on``, but runs elsewhere if that worker dies."""
    placement: dict[str, Any] = {} if on is None else {"workers": [on], "allow_other_workers": True}
    return client.submit(function, *arguments, pure=False, **placement)


def upload(client: Client, value: object) -> Future:
    """Send a value to the cluster once, for many tasks to use.

    ``client.scatter`` would be quicker, but its value is lost with the worker that holds it.
    """
    return submit(client, _Opaque(value).unwrap)


class _Opaque:
    """Hides a value from Dask, which would otherwise search it for tasks."""

    def __init__(self, value: object) -> None:
        self.value = value

    def unwrap(self) -> object:
        return self.value


def workers_holding(client: Client, futures: Sequence[Future]) -> list[str | None]:
    """For each future, a worker that has its result, or ``None`` while a lost result is being computed again."""
    workers = client.who_has(futures)
    return [min(workers.get(future.key) or (), default=None) for future in futures]


def tree_reduce(
    client: Client, merge: Callable[..., object], parts: Sequence[Future], *arguments: Future, on: str | None = None
) -> Future:
    """Merge results on the workers, a few adjacent ones at a time, so that the order never depends on timing."""
    while len(parts) > 1:
        starts = range(0, len(parts), _RESULTS_PER_MERGE)
        groups = [list(parts[start : start + _RESULTS_PER_MERGE]) for start in starts]
        parts = [submit(client, merge, group, *arguments, on=on) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def worker_threads(n_jobs: int | None) -> int:
    """The number of threads that ``n_jobs`` means on a worker, where "every core" is the threads that Dask gave it."""
    if n_jobs is None or n_jobs == -1:
        return int(get_worker().state.nthreads)
    return n_jobs


@contextlib.contextmanager
def requiring_every_worker(client: Client) -> Iterator[None]:
    """Fail if a worker is lost in the block. A shuffle that runs again may pair the rows of X and y differently."""
    workers = client.nthreads().keys()
    yield
    if lost := workers - client.nthreads().keys():
        raise RuntimeError(
            f"The worker {min(lost)} was lost during a shuffle, so X and y may not match. {REFIT_ADVICE}"
        )


@contextlib.contextmanager
def reporting_lost_rows() -> Iterator[None]:
    """Say why the stored rows are gone, where Dask would report only a cancelled task."""
    try:
        yield
    except CancelledError as error:
        raise RuntimeError(
            "The stored rows are gone: the client was closed, or a worker was lost with data that has no source, "
            f"as from client.scatter. {REFIT_ADVICE}"
        ) from error
