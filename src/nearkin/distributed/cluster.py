"""Reach a cluster, and combine its tasks' results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask
from dask.distributed import Client, Future, default_client, get_worker
from distributed.comm import resolve_address
from distributed.deploy import Cluster

Connection: TypeAlias = Client | Cluster | str | None
_FAN_IN = 8
_LOOPBACK = "127.0.0.1"
# Dask's profiler and its frequent ticks feed a dashboard, and take a few percent of a core in every process.
LESS_HOUSEKEEPING = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"}
# The clients opened here, by address. The one at None owns a local cluster.
_opened: dict[str | None, Client] = {}


def connect(client: Connection) -> Client:
    """A client, given one, a cluster, an address or ``None``: the current client, or else a cluster on this machine."""
    if isinstance(client, Client):
        return client
    if client is None:
        try:
            return default_client()
        except ValueError:
            client = dask.config.get("scheduler-address", None)
    address = getattr(client, "scheduler_address", client)
    if not isinstance(address, str | None):
        raise ValueError(f"client must be a Dask client, a cluster, a scheduler's address or None; got {client!r}.")
    if address not in _opened or _opened[address].status != "running":
        _opened[address] = open_client(address)
    return _opened[address]


def open_client(address: str | None) -> Client:
    """A new client that leaves Dask's default alone. Without an address, it owns a cluster on this machine."""
    if address is not None:
        # A client that stumbles over its address itself hangs for a minute when it is collected.
        resolve_address(address)
        return Client(address, set_as_default=False)
    with dask.config.set(LESS_HOUSEKEEPING):
        return Client(set_as_default=False, **local_options())


def local_options() -> dict[str, Any]:
    """For a LocalCluster that no other machine can reach. A scheduler serves HTTP even without a dashboard."""
    return {"host": _LOOPBACK, "scheduler_kwargs": {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}}


def submit(client: Client, function: Callable[..., object], *arguments: object, on: str | None = None) -> Future:
    """A task that prefers the worker ``on``, but outlives it."""
    place: dict[str, Any] = {} if on is None else {"workers": [on], "allow_other_workers": True}
    return client.submit(function, *arguments, pure=False, **place)


def upload(client: Client, value: object, on: str | None = None) -> Future:
    """A value that reaches each worker once. Scattering would be quicker, but would not survive a worker's death."""
    return submit(client, _Parcel(value).open, on=on)


def holders(client: Client, futures: Sequence[Future]) -> list[str | None]:
    """A worker that has each result, or ``None`` while it is being made again."""
    places = client.who_has(futures)
    return [min(places.get(future.key) or (), default=None) for future in futures]


def fold(
    client: Client, merge: Callable[..., object], parts: Sequence[Future], *more: Future, on: str | None = None
) -> Future:
    """Merge results on the workers, a few neighbours at a time and always in the same order."""
    while len(parts) > 1:
        groups = [list(parts[first : first + _FAN_IN]) for first in range(0, len(parts), _FAN_IN)]
        parts = [submit(client, merge, group, *more, on=on) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def threads_here(n_jobs: int | None) -> int:
    """``n_jobs`` on a worker, where every core means the threads that it was given."""
    return get_worker().state.nthreads if n_jobs in (None, -1) else int(n_jobs or 1)


class _Parcel:
    """Keeps Dask from searching a value for tasks."""

    def __init__(self, value: object) -> None:
        self.value = value

    def open(self) -> object:
        return self.value
