"""Work with more stored rows, or more queries, than one machine can hold. This needs the ``dask`` extra."""

try:
    import dask.array
    import dask.dataframe
    import dask.distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        'nearkin.distributed needs Dask. In the folder that holds the source of nearkin, run: pip install ".[dask]"'
    ) from error

from nearkin.distributed.partitions import predict_partitions
from nearkin.distributed.sharded import Sharded

__all__ = ["Sharded", "predict_partitions"]
